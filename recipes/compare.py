"""Trains several settings on the same data and budget, over several seeds, and writes one table and one plot.

  python -m recipes.compare --output_dir=runs/norms --seeds=3 \\
      --setting='LayerNorm: --set=norm=layer' --setting='AdaNorm: --set=norm=ada' \\
      -- lm_train --preset=plain-nano --train=corpus.txt --steps=1000

After -- comes a training recipe, and the flags that all the runs share. Run the same command again to resume, or
with more settings or seeds to add them.
"""

import sys
from collections.abc import Sequence

from recipes.cli import command, flags
from recipes.cli.processes import split_at_dashes


def main(argv: Sequence[str]) -> int:
    definitions = [
        flags.repeated("setting", "A row of the table: its flags, after a name and a colon if you like. Repeat it."),
        flags.text("output_dir", "The folder for the runs, the table and the plot.", "runs/compare"),
        flags.whole("seeds", "How many times each setting is trained.", 3),
        flags.text("metric", "The validation score to compare.", "loss"),
        flags.text("lengths", "Also score each model on --valid with these values of --seq_len, with commas between."),
        flags.whole("parallel", "Runs at a time, each on its share of the cores.", 1),
    ]
    own, shared = split_at_dashes(argv)
    options = command.parse("compare", __doc__, definitions, own)
    options.shared = shared
    return command.run("compare", options)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
