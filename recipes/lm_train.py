"""Trains a language model on raw text.

  python -m recipes.lm_train
  python -m recipes.lm_train --train=book.txt --output_dir=runs/lm --minutes=30

With no --train it runs for three minutes on the docstrings of the installed packages. With --train the
default is three epochs. Run the same command again to resume.
"""

import sys
from collections.abc import Sequence

from recipes.cli import command, flags


def main(argv: Sequence[str]) -> int:
    definitions = [
        *flags.training(),
        *flags.new_generator(
            "gpt-nano (the default), -mini, -small, -base, -large; gpt2, gpt2-medium, -large, -xl; lstm-lm; "
            "plain-nano, whose parts --set can swap; xl-nano, switch-nano"
        ),
        flags.text("prompt", "What the samples go on from. By default, the start of some held-out text."),
        flags.switch("prepare_only", "Learn the vocabulary and fill the cache, then stop."),
        *flags.corpus(),
        *flags.reading(tables=False),
    ]
    return command.run("language_model", command.parse("lm_train", __doc__, definitions, argv))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
