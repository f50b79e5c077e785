"""Answers a stream of inputs."""

import dataclasses
import itertools
import json
import sys

from kzoo.decoding.options import settle
from recipes.cli import console
from recipes.cli.flags import with_values
from recipes.jobs.loading import decoding_arguments, load_for_text, read_model_inputs
from recipes.options.inference import PredictOptions
from recipes.runs.checks import at_most_one, read_options

_SORTED_TOGETHER = 1024  # examples
# JSON allows these raw, but some readers would end the line there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def run(options: PredictOptions) -> None:
    model, ignored = load_for_text(options.saved, options.command, "images", "clips")
    reading = with_values(options.reading, ignored)
    generates, decoding = model.generates, decoding_arguments(options.decoding, model)
    settle(model.decoding if model.generates else {}, decoding)  # so that an error shows before anything is typed
    at_most_one(source_column=reading.source_column, text_column=reading.text_column)
    reading = dataclasses.replace(reading, text_column=reading.text_column or reading.source_column)
    keep = [name.strip() for name in options.keep_columns.split(",")] if options.keep_columns else []
    rows = read_model_inputs(model, options.input, read_options(reading), keep)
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
        if options.decoding.seed is not None:  # a prompt that comes again gets another sample
            decoding["seed"] = options.decoding.seed + total
        results = model.infer(texts, pairs, batch_size=options.batch_size, precision=options.precision, **decoding)
        if "on_text" in decoding:
            console.say("")
        for row, result in zip(group, results, strict=True):
            # A copied column never hides the answer: the true `label` comes out as `input_label`.
            kept = {f"input_{name}" if name in result else name: value for name, value in row.kept.items()}
            print(json.dumps(kept | result, ensure_ascii=False).translate(_LINE_BREAKS))
        sys.stdout.flush()
        total += len(group)
