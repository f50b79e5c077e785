"""Trains a translator, or any sequence-to-sequence model, on raw parallel text.

  python -m recipes.translator_train --train_source=train.en --train_target=train.de --output_dir=runs/en-de
  python -m recipes.translator_train --train=pairs.tsv --source_column=2 --target_column=1
  python -m recipes.translator_train --train=pairs.tsv --model=Helsinki-NLP/opus-mt-en-de
  python -m recipes.translator_train --train=dialogues.jsonl --preset=hran

The default is ten epochs. Run the same command again to resume.
"""

import sys
from collections.abc import Sequence

from recipes.cli import command, flags


def main(argv: Sequence[str]) -> int:
    definitions = [
        *flags.parallel_files(),
        *flags.training("By default, --batch_tokens=2048."),
        *flags.new_generator(
            "transformer-tiny (the default), -base, -big; sutskever, bahdanau, luong, pointer-generator, hran; "
            "captioner-tiny (the default for a table of images' paths)"
        ),
        flags.source_prefix(),
        flags.number(
            "max_ratio",
            "Leave out pairs this far off the usual ratio of lengths; 0 keeps all, as dialogues do.",
            2.5,
            True,
        ),
        flags.choice(
            "best_metric", "bleu chrf rouge1 rouge2 rougeL loss", "Keep the weights that are best by this.", "bleu"
        ),
        flags.whole("patience", "Stop after this many validations with no new best; 0 never stops.", 0, least=0),
        flags.switch("prepare_only", "Learn the vocabulary and fill the cache, then stop."),
        flags.choice("documents", "auto lines files", "Whether two folders pair up by line or by file.", "auto"),
        *flags.parallel_columns(),
        flags.turns(),
        *flags.reading(tables=False, text_column=False),
    ]
    return command.run("translate", command.parse("translator_train", __doc__, definitions, argv))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
