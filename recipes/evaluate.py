"""Scores a model on labelled data, parallel text or raw text, as suits it. Prints one JSON object.

python -m recipes.evaluate --model=runs/classifier --data=test.csv
python -m recipes.evaluate --model=runs/translator --data=test.en --reference=test.de
"""

import sys
from collections.abc import Sequence

from recipes.cli import command, flags


def main(argv: Sequence[str]) -> int:
    definitions = [
        flags.model("The model to score"),
        *flags.model_settings(),
        flags.text("data", "Files, folders or globs, with commas between."),
        flags.text("reference", "The labels or the translations, one a line, if --data holds only texts."),
        flags.whole("by_length", "For a translator: also score the rows in this many groups, by their sources' words."),
        flags.whole("batch_size", "Rows computed at once.", 32),
        flags.precision("float32"),
        flags.cache(),
        *flags.corpus(),
        *flags.reading(),
        *flags.parallel_columns(),
        *flags.decoding(),
    ]
    return command.run("evaluate", command.parse("evaluate", __doc__, definitions, argv))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
