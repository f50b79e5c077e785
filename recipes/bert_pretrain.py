"""Pretrains a BERT on raw text, by masked language modelling.

  python -m recipes.bert_pretrain
  python -m recipes.bert_pretrain --train='corpus/*.txt' --output_dir=runs/bert --minutes=60

With no --train it runs for three minutes on the docstrings of the installed packages. With --train the
default is three epochs. Run the same command again to resume.
"""

import sys
from collections.abc import Sequence

from recipes.cli import command, flags


def main(argv: Sequence[str]) -> int:
    definitions = [
        *flags.training(),
        *flags.new_encoder(),
        flags.text("model", "A model folder to go on from, instead of a --preset."),
        flags.number("mask_rate", "The share of tokens masked in training. Validation always masks 0.15."),
        flags.switch("whole_word", "Mask whole words."),
        flags.switch("next_sentence", "Add next-sentence prediction, for the bert-* presets."),
        flags.switch("prepare_only", "Learn the vocabulary and fill the cache, then stop."),
        *flags.corpus(),
        *flags.reading(tables=False),
    ]
    return command.run("pretrain", command.parse("bert_pretrain", __doc__, definitions, argv))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
