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
from recipes.options.training import CompareOptions


def main(argv: Sequence[str]) -> int:
    own, shared = split_at_dashes(argv)
    values = command.parse("compare", __doc__, flags.definitions(CompareOptions), own)
    return command.run("compare", CompareOptions, values | {"shared": tuple(shared)})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
