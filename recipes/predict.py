"""Prints a model's answer to each row of the input, as JSON Lines, in order.

  echo 'A fine film.' | python -m recipes.predict --model=runs/classifier
  python -m recipes.predict --model=runs/classifier --input=new.csv --keep_columns=id

A BERT fills in each [MASK]. A model of pairs, or of questions and contexts, takes two texts with a tab between.
A language model or a translator gives what it generates under `text`, and shows it as it
goes if you type at it.
"""

import sys
from collections.abc import Sequence

from recipes.cli import command, flags


def main(argv: Sequence[str]) -> int:
    definitions = [
        flags.model("The model to ask"),
        *flags.model_settings(),
        flags.text(
            "input",
            "A table, or a file with a text or an image's path on each line, or images. By default, standard input.",
        ),
        flags.text("keep_columns", "Columns to copy into each result, with commas between."),
        flags.whole("batch_size", "Examples computed at once.", 32),
        flags.precision("float32"),
        *flags.decoding(),
        *flags.reading(),
        flags.text("source_column", "The same as --text_column."),
    ]
    return command.run("predict", command.parse("predict", __doc__, definitions, argv))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
