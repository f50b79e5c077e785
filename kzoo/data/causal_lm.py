"""Batches for a language model, from raw text."""

import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kzoo.data.chunks import NOTHING, Chunks
from kzoo.data.dataset import Dataset
from kzoo.data.in_order import one_after_another, side_by_side
from kzoo.data.mixtures import Mixture, Text, caches_of, weighted_sources
from kzoo.data.seeking import finish, in_full_batches, no_autograph
from kzoo.errors import require_positive, require_seq_len
from kzoo.tokenizers import Tokenizer


@no_autograph
def causal_lm(
    data: Text | Sequence[Text],
    tokenizer: Tokenizer,
    *,
    seq_len: int = 128,
    batch_size: int = 32,
    training: bool = True,
    in_order: bool = False,
    weights: Sequence[float] | None = None,
    seed: int = 0,
    cache_dir: str | os.PathLike | None = None,
) -> Dataset:
    """Full rows, whose targets are the next tokens. Each pass predicts every token once.

    A file of plain text is one stream. Documents are packed with an end token between them, and attention stays
    inside each. The arguments are as for `masked_lm`; make a `kzoo.io.Corpus` with `verbatim=True`.
    With `in_order`, each row reads on from the same row of the batch before, for a model that carries its state.
    """
    require_positive(batch_size=batch_size)
    require_seq_len(seq_len)
    caches = caches_of(weighted_sources(data, weights, training), tokenizer, cache_dir, as_stream=True)
    mixture = Mixture(caches, lambda cache: Chunks(cache, seq_len + 1, overlap=1), weights, batch_size, seed)

    def make_rows(chunks: tf.Tensor) -> tuple[Any, Any, Any]:
        is_token = (chunks != NOTHING) & (chunks < tokenizer.vocab_size)  # marks stand only at a shard's ends
        ids = tf.where(is_token, chunks, tokenizer.end_id)
        documents = tf.cumsum(tf.cast(ids[..., :-1] == tokenizer.end_id, tf.int32), axis=-1)
        is_scored = tf.cast(is_token[..., :-1] & is_token[..., 1:], tf.float32)
        return {"token_ids": ids[..., :-1], "document_ids": documents}, ids[..., 1:], is_scored

    def reading_on(chunks: tf.Tensor, is_new: tf.Tensor) -> tuple[Any, Any, Any]:
        inputs, *others = make_rows(chunks)
        inputs["document_ids"] += tf.cast(is_new, tf.int32)[:, None]  # a carried state belongs to document 0
        return inputs | {"row_ids": tf.range(batch_size), "row_count": tf.fill([batch_size], batch_size)}, *others

    def from_step(step: int) -> tf.data.Dataset:
        if in_order:
            return finish(side_by_side(caches, mixture.weights, batch_size, seq_len, seed, step).map(reading_on))
        return finish(mixture.batches_from(step).map(make_rows))

    def one_pass() -> Dataset:
        return causal_lm(caches, tokenizer, seq_len=seq_len, batch_size=batch_size, training=False, in_order=in_order)

    bytes_per_token = sum(cache.text_bytes for cache in caches) / sum(cache.tokens for cache in caches)
    metadata = mixture.metadata("causal_lm", seq_len, in_order=in_order, bytes_per_token=bytes_per_token)
    if training:
        return mixture.training_set(metadata, from_step, one_pass)
    if in_order:
        return Dataset(finish(one_after_another(caches, batch_size, seq_len, seed).map(reading_on)), metadata)
    return Dataset(in_full_batches(mixture.each_once().map(make_rows), batch_size, mixture.steps_per_epoch), metadata)
