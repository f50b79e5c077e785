"""For a trained model of any kind: batches to learn from, and a way to score it and its copies."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo import InputError
from kzoo.data import Metadata
from kzoo.data.batching import by_length
from kzoo.data.windows import classifier_inputs
from kzoo.io import Corpus, ParallelText, read_inputs
from kzoo.mode import Mode
from kzoo.tasks.task import DEFAULT_SEQ_LEN
from kzoo.training.text_scores import sources_and_references
from recipes.cli.command import Options
from recipes.jobs.labelled import columns_of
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
    if not model.scores_generated_text and (options.train_source or options.valid_source):
        raise InputError(f"--train_source and --valid_source are for a translator, not a {type(model).__name__}.")
    if model.pruned_without_labels:
        setup.require(options, "train", "valid")
        return _on_own_vectors(model, options)
    train = _read(model, options, "train", options.train, options.train_source, options.train_target)
    valid = _read(model, options, "valid", options.valid, options.valid_source, options.valid_target)
    settings = {"batch_size": options.batch_size, "cache_dir": options.cache_dir}
    if isinstance(train, Corpus):
        return _on_raw_text(model, train, valid, options, settings)
    batches = model.make_dataset(train, seed=options.seed, **settings)
    if isinstance(train, ParallelText):
        pairs = list(valid)
        sources = sources_and_references(pairs)[0][:_TIMED_ROWS]
        return Trial(
            batches,
            model.main_metric,
            lambda model: _without_xla(model).score_data(pairs, seed=0),
            lambda model: model.generate(sources, seed=0),
            setup.digest([[train.fingerprint()], pairs]),
        )
    sample = valid.take(range(min(len(valid), _TIMED_ROWS)))
    return Trial(
        batches,
        model.main_metric,
        lambda model: model.score_data(valid),
        lambda model: model.infer(sample.texts, sample.pairs),
        setup.digest([columns_of(train), columns_of(valid)]),
    )


def _read(model: Any, options: Options, part: str, table: str | None, source: str | None, target: str | None) -> Any:
    setup.at_most_one(options, part, f"{part}_source")
    setup.require(options, *([f"{part}_source", f"{part}_target"] if source or target else [part]))
    return model.read_data(table or source, setup.read_options(options), target)


def _on_raw_text(model: Any, train: Corpus, valid: Corpus, options: Options, settings: dict[str, Any]) -> Trial:
    # A pretrained model's length is the most that it can read.
    usual = min(DEFAULT_SEQ_LEN, model.seq_len) if model.backbone.config.published else model.seq_len
    with Mode(seq_len=options.seq_len or usual).applied():
        batches = model.make_dataset(train, seed=options.seed, **settings)
        scored = model.make_dataset(valid, training=False, **settings)
    sample = scored.take(2)
    return Trial(
        batches,
        model.main_metric,
        lambda model: _without_xla(model).score_batches(scored),
        lambda model: _without_xla(model).score_batches(sample),
        setup.digest([train.fingerprint(), valid.fingerprint()]),
    )


def _without_xla(model: Any) -> Any:
    """Each copy is scored once or twice, which would not repay XLA."""
    if not model.compiled:
        model.compile(precision="float32", jit_compile=False)
    return model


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
