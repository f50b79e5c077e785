"""Writes a page that shows what a model attends to, and what that is worth.

  python -m recipes.explain --model=runs/sentiment --text='A fine film.' --output=report.html
  python -m recipes.explain --model=google-bert/bert-base-uncased --data=sentences.txt

The page is one file, and needs no network. --data adds plots over a corpus.
"""

import sys
from collections.abc import Sequence

from recipes.cli import command, flags


def main(argv: Sequence[str]) -> int:
    definitions = [
        flags.model("The model to explain"),
        flags.text("text", "The text to draw. By default, the first of --data."),
        flags.text("pair", "An encoder's second text, or a translator's target. By default it writes its own."),
        flags.text("output", "The page.", "report.html"),
        flags.text("arrays", "Also write the numbers to this .npz file."),
        flags.whole(
            "max_tokens", "A longer text is cut here. Default: 128, or a recurrent model's --seq_len.", least=5
        ),
        flags.whole("probes", "More make attribution slower and more exact; 0 leaves it out.", 2, least=0),
        flags.text("label", "The class whose causes are shown. By default, the predicted one."),
        flags.whole("gradient_steps", "More make integrated gradients slower and more exact.", 32, least=3),
        flags.text("data", "Texts for the corpus plots: a table, or a file with a text on each line."),
        flags.whole("rows", "Use this many of the first rows of --data.", 500),
        flags.text("parses", "A CoNLL-U file, to find syntactic heads."),
        flags.choice("mapping", "linear mlp", "The map back to the inputs, for token identifiability.", "linear"),
        flags.whole("seed", "Fixes the probes and the held-out texts.", 0, least=0),
        *flags.model_settings(),
        *flags.reading(),
    ]
    return command.run("explain", command.parse("explain", __doc__, definitions, argv))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
