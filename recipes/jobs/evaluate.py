"""Scores a saved model."""

import json
from typing import Any

import kzoo
from kzoo import InputError
from kzoo.data.classification import count_cut, report_cut
from kzoo.io import Corpus, read_examples, split_sources
from kzoo.tasks import Classifier
from recipes.cli.command import Options
from recipes.jobs.scoring import score_classifier, score_masked_lm
from recipes.runs import setup


def run(options: Options) -> None:
    setup.require(options, "model", "data")
    model = kzoo.load(options.model)
    if model.tokenizer is None:
        raise InputError(f"{options.model} has no tokenizer, so it cannot take text.")
    scores = _classifier(model, options) if isinstance(model, Classifier) else _masked_lm(model, options)
    print(json.dumps(scores, ensure_ascii=False))


def _classifier(model: Any, options: Options) -> dict[str, Any]:
    source = split_sources(options.data)
    if options.reference:
        source, options.label_column = [*source, options.reference], options.reference
    examples = read_examples(
        source, setup.read_options(options), target=model.target, labels=model.labels, paired=model.paired
    )
    room = model.seq_len, model.windows
    report_cut(count_cut(model.tokenizer, examples.texts, examples.pairs, *room), len(examples), *room)
    return score_classifier(model, examples, batch_size=options.batch_size, precision=options.precision)


def _masked_lm(model: Any, options: Options) -> dict[str, Any]:
    if options.reference:
        raise InputError("A pretrained model is scored on raw text, and takes no --reference.")
    batches = kzoo.data.masked_lm(
        Corpus(options.data, setup.read_options(options)),
        model.tokenizer,
        seq_len=model.seq_len,
        batch_size=options.batch_size,
        training=False,
        next_sentence=model.next_sentence,
        cache_dir=options.cache_dir,
    )
    model.compile(precision=options.precision)
    return score_masked_lm(model, batches)
