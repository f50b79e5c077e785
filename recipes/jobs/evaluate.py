"""Scores a saved model."""

import json

from kzoo import InputError
from recipes.cli.command import Options
from recipes.runs import setup


def run(options: Options) -> None:
    setup.require(options, "model", "data")
    setup.at_most_one(options, "source_column", "text_column")
    model = setup.load_for_text(options, "images", "clips")
    generation = setup.decoding_options(options, model) | (
        {"by_length": options.by_length} if options.by_length else {}
    )
    if generation and not model.scores_generated_text:
        flag = next(iter(generation))
        raise InputError(f"A {type(model).__name__} is scored without generating, so --{flag} does not apply.")
    data = model.read_data(options.data, setup.read_options(options), options.reference)
    settings = {"batch_size": options.batch_size, "precision": options.precision, "cache_dir": options.cache_dir}
    print(json.dumps(model.score_data(data, **settings, **generation), ensure_ascii=False))
