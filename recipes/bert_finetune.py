"""Fine-tunes a pretrained encoder to classify texts or pairs, or to predict a number.

  python -m recipes.bert_finetune --model=runs/bert --train=train.csv --output_dir=runs/classifier

The default is three epochs, or 300 steps if that is more. Run the same command again to resume.
"""

import sys
from collections.abc import Sequence

from recipes.cli import command, flags


def main(argv: Sequence[str]) -> int:
    definitions = [
        flags.text("model", "The model folder to start from."),
        *flags.training(),
        *flags.classifying(),
        flags.whole("freeze", "Do not train the embeddings and this many of the lowest blocks.", least=0),
        *flags.reading(),
    ]
    return command.run("classify", command.parse("bert_finetune", __doc__, definitions, argv))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
