"""Scores a saved model."""

import dataclasses
import json
from typing import Any

import kzoo
from kzoo import InputError
from kzoo.io import Corpus, ParallelText, read_captions
from kzoo.io.sources import split_sources
from recipes.cli.command import Options
from recipes.jobs.classifier_report import warn_of_one_label
from recipes.jobs.rows import read_rows
from recipes.jobs.scoring import (
    pair_batches,
    score_by_length,
    score_rows,
    score_tokens,
    score_translations,
    sources_and_references,
)
from recipes.runs import setup

_MOST_TOKENS = 4096  # in a batch of raw text, where each has a logit for the whole vocabulary


def run(options: Options) -> None:
    setup.require(options, "model", "data")
    model = setup.load_for_text(options, "images", "clips")
    if (decoding := setup.decoding_options(options, model)) and model.kind != "seq2seq":
        raise InputError(f"A language model is scored without writing, so --{next(iter(decoding))} does not apply.")
    if options.by_length and model.kind != "seq2seq":
        raise InputError(f"--by_length is for a translator, not a {type(model).__name__}.")
    score = {"masked_lm": _on_raw_text, "causal_lm": _on_raw_text, "seq2seq": _translator}.get(model.kind, _on_rows)
    print(json.dumps(score(model, options), ensure_ascii=False))


def _on_rows(model: Any, options: Options) -> dict[str, Any]:
    source, reading = split_sources(options.data), setup.read_options(options)
    if options.reference:
        if model.kind in ("tagger", "span_answerer"):
            raise InputError(f"A {type(model).__name__} finds its references in --data, and takes no --reference.")
        source, reading = [*source, options.reference], dataclasses.replace(reading, label_column=options.reference)
    rows = read_rows(model, source, reading)
    scores = score_rows(model, rows, batch_size=options.batch_size, precision=options.precision)
    warn_of_one_label(scores)
    return scores


def _translator(model: Any, options: Options) -> dict[str, Any]:
    setup.at_most_one(options, "source_column", "text_column")
    options.source_column = options.source_column or options.text_column
    options.turns = model.turns
    config, reading = model.backbone.config, setup.read_options(options)
    pairs: list[Any] = list(
        ParallelText(options.data, options.reference, reading)
        if config.reads == "text"
        else read_captions(options.data, config.size, reading)
    )
    sources, references = sources_and_references(pairs)
    settings = {"batch_size": options.batch_size, "precision": options.precision}
    results = model.infer(sources, **settings, **setup.decoding_options(options, model))
    model.compile(precision=options.precision)
    scores = score_tokens(model, pair_batches(model, pairs, options.batch_size))
    translations = [result["text"] for result in results]
    scores |= score_translations(translations, references)
    if options.by_length:
        scores["by_length"] = score_by_length(sources, translations, references, options.by_length)
    return scores


def _on_raw_text(model: Any, options: Options) -> dict[str, Any]:
    if options.reference:
        raise InputError("A pretrained model is scored on raw text, and takes no --reference.")
    is_causal = model.kind == "causal_lm"
    batches = getattr(kzoo.data, model.data_function)(
        Corpus(options.data, setup.read_options(options), verbatim=is_causal),
        model.tokenizer,
        seq_len=model.seq_len,
        batch_size=min(options.batch_size, max(1 + getattr(model, "next_sentence", 0), _MOST_TOKENS // model.seq_len)),
        training=False,
        cache_dir=options.cache_dir,
        **(
            {"in_order": bool(model.carried_size)}
            if is_causal
            else {"next_sentence": model.next_sentence and not model.backbone.config.published}
        ),
    )
    model.compile(precision=options.precision)
    return score_tokens(model, batches, batches.metadata.bytes_per_token)
