"""Talks in the terminal, with a model that writes its replies or finds them in a table.

  python -m recipes.chat --model=runs/hran
  python -m recipes.chat --model=sentence-transformers/all-MiniLM-L6-v2 --table=faq.csv

Each line is a turn. /reset forgets the turns so far, and Ctrl-D ends.
"""

import sys
from collections.abc import Sequence

from recipes.cli import command, flags


def main(argv: Sequence[str]) -> int:
    definitions = [
        flags.model("A model that writes, or an embedder"),
        flags.text("table", "For an embedder: questions and their answers, or dialogues."),
        flags.whole("answers", "For an embedder: how many of the best to show, with their scores. Default: 3."),
        *(flag for flag in flags.model_settings() if flag.name in ("seq_len", "source_prefix", "turns", "imports")),
        flags.precision("float32"),
        *(flag for flag in flags.decoding() if flag.name != "n_best"),
        *flags.parallel_columns(),
        *flags.reading(tables=False, text_column=False),
    ]
    return command.run("chat", command.parse("chat", __doc__, definitions, argv))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
