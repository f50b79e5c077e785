"""For a trained model of any kind: batches to learn from, and a way to score it and its copies."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

import kzoo
from kzoo import InputError
from kzoo.data import Metadata
from kzoo.data.batching import by_length
from kzoo.data.windows import classifier_inputs
from kzoo.io import Corpus, read_inputs
from kzoo.io.sources import split_sources
from kzoo.tasks.task import DEFAULT_SEQ_LEN
from recipes.cli.command import Options
from recipes.jobs.labelled import columns_of
from recipes.jobs.parallel_text import open_parallel
from recipes.jobs.rows import read_rows
from recipes.jobs.scoring import pair_batches, score_rows, score_tokens, score_translations, sources_and_references
from recipes.runs import setup

_ROWS, _TIMED_ROWS = 32, 128


@dataclasses.dataclass
class Trial:
    batches: tf.data.Dataset
    metric: str
    score: Callable[[Any], dict[str, Any]]  # on the validation data, in float32
    work: Callable[[Any], Any]  # a sample of the model's usual work, to be timed
    fingerprint: str  # of both data sets


def trial_for(model: Any, options: Options) -> Trial:
    if model.kind == "seq2seq":
        return _on_pairs(model, options)
    if options.train_source or options.valid_source:
        raise InputError(f"--train_source and --valid_source are for a translator, not a {type(model).__name__}.")
    setup.require(options, "train", "valid")
    make = {"masked_lm": _on_raw_text, "causal_lm": _on_raw_text, "embedder": _on_own_vectors}.get(model.kind, _on_rows)
    return make(model, options)


def _on_rows(model: Any, options: Options) -> Trial:
    train, valid = (
        read_rows(model, split_sources(x), setup.read_options(options)) for x in (options.train, options.valid)
    )
    settings = {name: getattr(model, name) for name in ("seq_len", "windows", "labels") if hasattr(model, name)}
    batches = getattr(kzoo.data, model.data_function)(
        train, model.tokenizer, batch_size=options.batch_size or _ROWS, seed=options.seed, **settings
    )
    metric = {"label": "accuracy", "number": "pearson"}.get(getattr(model, "target", ""), "f1")
    sample = valid.take(range(min(len(valid), _TIMED_ROWS)))
    return Trial(
        batches,
        metric,
        lambda model: score_rows(model, valid),
        lambda model: model.infer(sample.texts, getattr(sample, "pairs", None)),
        setup.digest([columns_of(train), columns_of(valid)]),
    )


def _on_pairs(model: Any, options: Options) -> Trial:
    options.turns = model.turns
    train, valid = open_parallel(options, "train"), open_parallel(options, "valid")
    if not (train and valid):
        raise InputError("Give --train and --valid, or their _source and _target flags. See --help.")
    pairs, tokenizer, prefix = list(valid[0]), model.tokenizer, model.source_prefix
    sources, references = sources_and_references(pairs)
    settings = {name: getattr(options, name) for name in ("batch_size", "seed", "cache_dir")}
    batches = kzoo.data.translation(train, tokenizer, seq_len=model.seq_len, source_prefix=prefix, **settings)
    scored = pair_batches(model, pairs, _ROWS)
    return Trial(
        batches,
        "bleu",
        lambda model: _token_scores(model, scored) | score_translations(model.generate(sources, seed=0), references),
        lambda model: model.generate(sources[:_TIMED_ROWS], seed=0),
        setup.digest([[text.fingerprint() for text in train], pairs]),
    )


def _on_raw_text(model: Any, options: Options) -> Trial:
    reading, is_causal = setup.read_options(options), model.kind == "causal_lm"
    corpora = [Corpus(source, reading, verbatim=is_causal) for source in (options.train, options.valid)]
    # A published model's length is the most that it can read.
    seq_len = options.seq_len or (
        min(DEFAULT_SEQ_LEN, model.seq_len) if model.backbone.config.published else model.seq_len
    )
    settings = {"seq_len": seq_len, "batch_size": options.batch_size or _ROWS, "cache_dir": options.cache_dir}
    make = getattr(kzoo.data, model.data_function)
    batches = make(corpora[0], model.tokenizer, seed=options.seed, **settings)
    scored = make(corpora[1], model.tokenizer, training=False, **settings)
    return Trial(
        batches,
        "loss",
        lambda model: _token_scores(model, scored),
        lambda model: _token_scores(model, scored.take(2)),
        setup.digest([corpus.fingerprint() for corpus in corpora]),
    )


def _token_scores(model: Any, batches: tf.data.Dataset) -> dict[str, Any]:
    if not model.compiled:
        model.compile(precision="float32", jit_compile=False)
    return score_tokens(model, batches)


def _on_own_vectors(model: Any, options: Options) -> Trial:
    """An embedder needs no labels: it should give the vectors that it gave with all its heads."""

    def vectors_of(model: Any, texts: list[str]) -> np.ndarray:
        vectors = np.array([row["embedding"] for row in model.infer(texts)], np.float32)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    train, valid = (
        [row.text for row in read_inputs(source, setup.read_options(options)) if row.text]
        for source in (options.train, options.valid)
    )
    if not (train and valid):
        raise InputError(f"{options.valid if train else options.train} has no text.")
    ids, targets, expected = model.tokenizer(train), vectors_of(model, train), vectors_of(model, valid)

    def take(rows: tf.Tensor) -> tuple[Any, Any]:
        return classifier_inputs(model.tokenizer, tf.gather(ids, rows), None, model.seq_len), tf.gather(targets, rows)

    def score(model: Any) -> dict[str, Any]:
        cosine = float((vectors_of(model, valid) * expected).sum(axis=1).mean())
        return {"loss": 1 - cosine, "cosine": cosine, "rows": len(valid)}

    weights, lengths = np.ones(len(train), np.float32), np.minimum(ids.row_lengths(), model.seq_len)
    size = options.batch_size or _ROWS
    metadata = Metadata(model.kind, seq_len=model.seq_len)
    batches = by_length(
        take, weights, lengths, metadata, batch_size=size, training=True, fixed_shapes=False, seed=options.seed
    )
    return Trial(batches, "cosine", score, lambda model: model.infer(valid[:_TIMED_ROWS]), setup.digest([train, valid]))
