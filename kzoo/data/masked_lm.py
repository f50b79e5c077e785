"""Batches for masked-LM pretraining, from raw text."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.data.cache import TokenCache, tokenize_corpus
from kzoo.data.chunks import Chunks, each_once, mixed_stream
from kzoo.data.masking import mask_tokens
from kzoo.data.rows import packed_rows, sentence_pair_rows
from kzoo.data.seeking import FOREVER, finish, key_of, no_autograph, require_positive, seekable
from kzoo.errors import InputError
from kzoo.io import Corpus, Source, split_sources
from kzoo.tokenizers import Tokenizer

TRAINING_MASK_RATE = 0.4
VALIDATION_MASK_RATE = 0.15

Text = Source | Corpus | TokenCache


@no_autograph
def masked_lm(
    text: Text | Sequence[Text],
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
) -> tf.data.Dataset:
    """Full rows of packed documents with fresh masks. The batch at step n depends on `seed` and n alone.

    Args:
        text: files, folders or globs, or a `kzoo.io.Corpus`; or several of them.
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
    if seq_len < 5:
        raise InputError(f"seq_len must be 5 or more, not {seq_len}.")
    if not 0 < mask_rate < 1:
        raise InputError(f"mask_rate must be between 0 and 1, not {mask_rate}.")
    if next_sentence and batch_size < 2:
        raise InputError("Next-sentence prediction needs a batch_size of 2 or more.")
    if weights is not None and not training:
        raise InputError("weights are for training: evaluation counts every row once.")

    caches = [_cached(source, tokenizer, cache_dir) for source in weighted_sources(text, weights)]
    sources = [Chunks(cache, seq_len - 2 - next_sentence, within_documents=next_sentence) for cache in caches]
    shares = list(weights or [source.per_epoch for source in sources])
    rows = sum(source.per_epoch for source in sources)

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

    @no_autograph
    def from_step(step: int) -> tf.data.Dataset:
        chunks = mixed_stream(sources, shares, seed, step * batch_size).batch(batch_size, drop_remainder=True)
        return finish(tf.data.Dataset.zip(tf.data.Dataset.range(step, FOREVER), chunks).map(make_batch))

    steps = math.ceil(rows / batch_size)
    if training:
        shape: dict[str, Any] = {"seq_len": seq_len, "batch_size": batch_size, "next_sentence": next_sentence}
        one_pass = functools.partial(masked_lm, caches, tokenizer, training=False, **shape)
        dataset = seekable(from_step(0).apply(tf.data.experimental.assert_cardinality(-1)), from_step, steps, one_pass)
    else:
        dataset = _one_pass(each_once(sources, seed), make_batch, batch_size, steps)
    counts = sum(share * np.array(c.counts) / c.tokens for share, c in zip(shares, caches, strict=True))
    total = sum(cache.tokens for cache in caches)
    dataset.facts = {
        "seq_len": seq_len,
        "tokens_per_step": batch_size * seq_len,
        "token_counts": counts * total / sum(shares),
    }
    return dataset


def _one_pass(chunks: tf.data.Dataset, make_batch: Any, batch_size: int, steps: int) -> tf.data.Dataset:
    """Masks are drawn for fixed groups of rows, so that runs compare whatever their batch size."""
    rows = chunks.batch(64).enumerate().map(make_batch).unbatch().batch(batch_size)

    def fill(*batch: Any) -> Any:
        # Rows of weight 0 keep the last batch's shape, which saves a compilation.
        def padded(x: tf.Tensor) -> tf.Tensor:
            x = tf.pad(x, [[0, batch_size - tf.shape(x)[0]]] + [[0, 0]] * (x.shape.rank - 1))
            return tf.ensure_shape(x, [batch_size, *x.shape[1:]])

        return tf.nest.map_structure(padded, batch)

    return finish(rows.map(fill).apply(tf.data.experimental.assert_cardinality(steps)))


def weighted_sources(text: Any, weights: Sequence[float] | None) -> list[Any]:
    """`text` as sources that are cached apart. With no `weights`, a list of paths is one."""
    if weights is None:
        are_open = isinstance(text, list | tuple) and any(isinstance(item, Corpus | TokenCache) for item in text)
        return list(text) if are_open else [text]
    sources = split_sources(text) if isinstance(text, str | os.PathLike) else list(text)
    if len(sources) != len(weights):
        raise InputError(f"There are {len(sources)} sources and {len(weights)} weights. Give one weight for each.")
    if not all(0 < weight < math.inf for weight in weights):
        raise InputError(f"Each source's weight must be above 0, but they are {list(weights)}.")
    return sources


def _cached(text: Any, tokenizer: Tokenizer, cache_dir: str | os.PathLike | None) -> TokenCache:
    if isinstance(text, TokenCache):
        if len(text.counts) != tokenizer.vocab_size:
            raise InputError("This cache was made with another tokenizer.")
        return text
    return tokenize_corpus(text if isinstance(text, Corpus) else Corpus(text), tokenizer, cache_dir)[0]
