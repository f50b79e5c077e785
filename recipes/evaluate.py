"""Scores a model on labelled data or, for a pretrained one, on raw text. Prints one JSON object.

python -m recipes.evaluate --model=runs/classifier --data=test.csv
"""

import sys
from collections.abc import Sequence

from recipes.cli import command, flags


def main(argv: Sequence[str]) -> int:
    definitions = [
        flags.text("model", "A model folder."),
        flags.text("data", "Files, folders or globs, with commas between."),
        flags.text("reference", "The labels, one a line, if --data holds only texts."),
        flags.whole("batch_size", "Rows computed at once.", 32),
        flags.precision("float32"),
        flags.cache(),
        *flags.corpus(),
        *flags.reading(),
    ]
    return command.run("evaluate", command.parse("evaluate", __doc__, definitions, argv))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
