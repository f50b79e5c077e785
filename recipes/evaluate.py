"""Scores a model on labelled data, parallel text or raw text, by its task. Prints one JSON object.

python -m recipes.evaluate --model=runs/classifier --data=test.csv
python -m recipes.evaluate --model=runs/translator --data=test.en --reference=test.de
"""

import sys
from collections.abc import Sequence

from recipes.cli import command, flags
from recipes.options.common import model_help
from recipes.options.inference import EvaluateOptions


def main(argv: Sequence[str]) -> int:
    definitions = flags.definitions(EvaluateOptions, model=model_help("The model to score"))
    return command.run("evaluate", EvaluateOptions, command.parse("evaluate", __doc__, definitions, argv))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
