"""Batches for masked-LM pretraining, from raw text."""

import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kzoo.data.cache import TokenCache
from kzoo.data.chunks import Chunks, within_documents
from kzoo.data.dataset import Dataset
from kzoo.data.masking import mask_tokens
from kzoo.data.mixtures import Mixture, Text, caches_of, weighted_sources
from kzoo.data.rows import packed_rows, sentence_pair_rows
from kzoo.data.seeking import FOREVER, finish, in_full_batches, key_of, no_autograph
from kzoo.errors import InputError, require_positive, require_seq_len
from kzoo.tokenizers import Tokenizer

TRAINING_MASK_RATE = 0.4
VALIDATION_MASK_RATE = 0.15


@no_autograph
def masked_lm(
    data: Text | Sequence[Text],
    tokenizer: Tokenizer,
    *,
    seq_len: int = 128,
    batch_size: int = 32,
    training: bool = True,
    mask_rate: float | None = None,
    whole_word: bool = False,
    next_sentence: bool = False,
    weights: Sequence[float] | None = None,
    seed: int = 0,
    cache_dir: str | os.PathLike | None = None,
) -> Dataset:
    """Full rows of packed documents with fresh masks. The batch at step n depends on `seed` and n alone.

    Args:
        data: files, folders or globs, or a `kzoo.io.Corpus`; or several of them.
        training: if true the batches are endless, and `fit` counts one pass over the text as an epoch. If false
            they are one pass, the same every time.
        mask_rate: the share of tokens to predict: by default 0.4 in training, and 0.15 otherwise.
        whole_word: masks all of a word's pieces or none.
        next_sentence: makes each row a pair, for `MaskedLM(next_sentence=True)`. Targets and weights become
            dictionaries of "tokens" and "next_sentence".
        weights: each source's share of the rows; by default, its share of the text.
        cache_dir: where tokens are kept; `~/.cache/kzoo` by default.
    """
    mask_rate = mask_rate if mask_rate is not None else TRAINING_MASK_RATE if training else VALIDATION_MASK_RATE
    require_positive(batch_size=batch_size)
    if tokenizer.mask_id is None:
        raise InputError(f"A {type(tokenizer).__name__} tokenizer has no mask token. Masked LMs need WordPiece.")
    require_seq_len(seq_len)
    if not 0 < mask_rate < 1:
        raise InputError(f"mask_rate must be between 0 and 1, not {mask_rate}.")
    if next_sentence and batch_size < 2:
        raise InputError("Next-sentence prediction needs a batch_size of 2 or more.")

    caches = caches_of(weighted_sources(data, weights, training), tokenizer, cache_dir)
    length = seq_len - 2 - next_sentence

    def chunks_of(cache: TokenCache) -> Chunks:
        return Chunks(cache, length, within_documents(cache, length) if next_sentence else None)

    mixture = Mixture(caches, chunks_of, weights, batch_size, seed)

    def make_batch(step: tf.Tensor, chunks: tf.Tensor) -> tuple[Any, Any, Any]:
        if next_sentence:
            inputs, labels, label_weights = sentence_pair_rows(chunks, tokenizer, key_of(seed, 1, step))
        else:
            inputs = packed_rows(chunks, tokenizer)
        ids, positions, targets, used = mask_tokens(
            inputs["token_ids"], tokenizer, key_of(seed, 2, step), mask_rate, whole_word
        )
        inputs |= {"token_ids": ids, "mask_positions": positions}
        if next_sentence:
            return (
                inputs,
                {"tokens": targets, "next_sentence": labels},
                {"tokens": used, "next_sentence": label_weights},
            )
        return inputs, targets, used

    def from_step(step: int) -> tf.data.Dataset:
        numbered = tf.data.Dataset.zip(tf.data.Dataset.range(step, FOREVER), mixture.batches_from(step))
        return finish(numbered.map(make_batch))

    def one_pass() -> Dataset:
        return masked_lm(
            caches, tokenizer, seq_len=seq_len, batch_size=batch_size, training=False, next_sentence=next_sentence
        )

    metadata = mixture.metadata("masked_lm", seq_len)
    if training:
        return mixture.training_set(metadata, from_step, one_pass)
    # Masks are drawn for fixed groups of sequences, so that runs compare whatever their batch size.
    masked = mixture.each_once().batch(64).enumerate().map(make_batch).unbatch()
    return Dataset(in_full_batches(masked, batch_size, mixture.steps_per_epoch), metadata)
