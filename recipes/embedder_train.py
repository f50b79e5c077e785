"""Trains an embedder for search, on pairs, on triples with hard negatives, or on scored pairs.

  python -m recipes.embedder_train --model=sentence-transformers/all-MiniLM-L6-v2 --train=pairs.csv
  python -m recipes.embedder_train --model=runs/bert --train=pairs.csv --valid=held_out.csv --output_dir=runs/search
  python -m recipes.embedder_train --model=runs/search --train=pairs.csv --mine_negatives=1 --epochs=2

A table has columns such as query, passage and negative, or anchor and positive, or two texts and a score. A folder in
BEIR's layout works too. The default is one epoch, or up to ten for a small set. Run the same command again to resume.
"""

import sys
from collections.abc import Sequence

from recipes.cli import command, flags
from recipes.options.common import model_help
from recipes.options.runs import batch_size_help
from recipes.options.search import EmbedderOptions


def main(argv: Sequence[str]) -> int:
    definitions = flags.definitions(
        EmbedderOptions,
        without=["documents", "turns", "label_separator", "train_weights", "batch_tokens"],
        model=model_help("The encoder or the embedder to start from"),
        batch_size=batch_size_help("A larger batch gives each query more negatives. Default: 64 for each device."),
        seq_len="The most tokens of a text that training and the trained model read. By default, an embedder trains "
        "on the first 128 and keeps its own length, and any other model is treated as in bert_finetune.",
        text_column="The column of the queries, by name or number.",
        pair_column="The column of the passages.",
        label_column="The column of the scores, for scored pairs.",
        source_column="The same as --text_column, but any column of scores is ignored.",
        target_column="The same as --pair_column, but any column of scores is ignored.",
        train_source="The queries in line-aligned files, instead of a --train table.",
        train_target="The passages that go with --train_source, in the same order.",
    )
    return command.run("embed", EmbedderOptions, command.parse("embedder_train", __doc__, definitions, argv))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
