"""Scores a saved model."""

import json
from typing import Any

import kzoo
from kzoo import InputError
from kzoo.data.classification import count_cut, report_cut
from kzoo.data.translation import scoring_batches
from kzoo.io import Corpus, ParallelText, read_examples, split_sources
from recipes.cli.command import Options
from recipes.jobs.scoring import score_classifier, score_tokens, score_translations
from recipes.runs import setup


def run(options: Options) -> None:
    setup.require(options, "model", "data")
    model = kzoo.load(options.model)
    if model.tokenizer is None:
        raise InputError(f"{options.model} has no tokenizer, so it cannot take text.")
    if (decoding := setup.decoding_options(options, model)) and model.kind != "seq2seq":
        raise InputError(f"A language model is scored without writing, so --{next(iter(decoding))} does not apply.")
    score = {"classifier": _classifier, "seq2seq": _translator}.get(model.kind, _on_raw_text)
    print(json.dumps(score(model, options), ensure_ascii=False))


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


def _translator(model: Any, options: Options) -> dict[str, Any]:
    options.source_column = options.source_column or options.text_column
    pairs = list(ParallelText(options.data, options.reference, setup.read_options(options)))
    sources, references = map(list, zip(*pairs, strict=True))
    settings = {"batch_size": options.batch_size, "precision": options.precision}
    results = model.infer(sources, **settings, **setup.decoding_options(options, model))
    model.compile(precision=options.precision)
    scores = score_tokens(model, scoring_batches(pairs, model.tokenizer, model.seq_len, options.batch_size))
    return scores | score_translations([result["text"] for result in results], references)


def _on_raw_text(model: Any, options: Options) -> dict[str, Any]:
    if options.reference:
        raise InputError("A pretrained model is scored on raw text, and takes no --reference.")
    is_causal = model.kind == "causal_lm"
    batches = getattr(kzoo.data, model.data_function)(
        Corpus(options.data, setup.read_options(options), verbatim=is_causal),
        model.tokenizer,
        seq_len=model.seq_len,
        batch_size=options.batch_size,
        training=False,
        cache_dir=options.cache_dir,
        **({} if is_causal else {"next_sentence": model.next_sentence}),
    )
    model.compile(precision=options.precision)
    return score_tokens(model, batches, batches.facts.get("bytes_per_token"))
