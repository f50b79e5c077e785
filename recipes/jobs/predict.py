"""Answers a stream of rows."""

import itertools
import json
import sys

from kzoo.decoding.options import settle
from recipes.cli import console
from recipes.cli.command import Options
from recipes.jobs.rows import input_rows
from recipes.runs import setup

_SORTED_TOGETHER = 1024  # rows
# JSON allows these raw, but some readers would end the line there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def run(options: Options) -> None:
    setup.require(options, "model")
    model = setup.load_for_text(options, "images", "clips")
    generates, decoding = model.generates, setup.decoding_options(options, model)
    settle(model.decoding if model.generates else {}, decoding)  # so that an error shows before anything is typed
    setup.at_most_one(options, "source_column", "text_column")
    options.text_column = options.text_column or options.source_column
    keep = [name.strip() for name in options.keep_columns.split(",")] if options.keep_columns else []
    rows = input_rows(model, options.input, setup.read_options(options), keep)
    is_typed = options.input is None and sys.stdin.isatty()
    if is_typed:
        console.say(
            f"Type a {'text' if model.backbone.config.reads == 'text' else 'path'} and press Enter. Ctrl-D ends."
        )
    total = 0
    while group := list(itertools.islice(rows, 1 if is_typed else max(_SORTED_TOGETHER, options.batch_size))):
        texts, pairs = [row.text for row in group], None if group[0].pair is None else [row.pair for row in group]
        if generates and is_typed:
            decoding["on_text"] = lambda text: print(text, end="", file=sys.stderr, flush=True)
        if "seed" in decoding:  # a prompt that comes again gets another sample
            decoding["seed"] = options.seed + total
        results = model.infer(texts, pairs, batch_size=options.batch_size, precision=options.precision, **decoding)
        if "on_text" in decoding:
            console.say("")
        for row, result in zip(group, results, strict=True):
            # A copied column never hides the answer: the true `label` comes out as `input_label`.
            kept = {f"input_{name}" if name in result else name: value for name, value in row.kept.items()}
            print(json.dumps(kept | result, ensure_ascii=False).translate(_LINE_BREAKS))
        sys.stdout.flush()
        total += len(group)
