"""Several sources of text, each with its share of the training."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.data.cache import TokenCache, require_tokenizer, tokenize_corpus
from kzoo.data.chunks import Chunks, each_once, mixed_stream
from kzoo.data.dataset import Dataset, Metadata
from kzoo.data.seeking import endless, no_autograph
from kzoo.data.streams import tokenize_stream
from kzoo.errors import InputError
from kzoo.io import Corpus, ParallelText, Source
from kzoo.io.sources import split_sources
from kzoo.tokenizers import Tokenizer

Text = Source | Corpus | TokenCache


def weighted_sources(text: Any, weights: Sequence[float] | None, training: bool = True) -> list[Any]:
    """`text` as sources that are cached apart. With no `weights`, a list of paths is one."""
    if weights is None:
        are_open = isinstance(text, list | tuple) and any(
            isinstance(x, Corpus | ParallelText | TokenCache) for x in text
        )
        return list(text) if are_open else [text]
    if not training:
        raise InputError("weights are for training: evaluation counts every row once.")
    sources = split_sources(text) if isinstance(text, str | os.PathLike) else list(text)
    if len(sources) != len(weights):
        raise InputError(f"There are {len(sources)} sources and {len(weights)} weights. Give one weight for each.")
    if not all(0 < weight < math.inf for weight in weights):
        raise InputError(f"Each source's weight must be above 0, but they are {list(weights)}.")
    return sources


def caches_of(
    sources: Sequence[Text], tokenizer: Tokenizer, cache_dir: str | os.PathLike | None, as_stream: bool = False
) -> list[TokenCache]:
    """Tokenizes those that are not caches yet: as documents, or as a language model reads them."""

    def cached(text: Text) -> TokenCache:
        if isinstance(text, TokenCache):
            return require_tokenizer(text, tokenizer)
        corpus = text if isinstance(text, Corpus) else Corpus(text, verbatim=as_stream)
        return (tokenize_stream if as_stream else tokenize_corpus)(corpus, tokenizer, cache_dir)[0]

    return list(map(cached, sources))


class Mixture:
    """What the masked and the causal language model's data share: caches that are cut into chunks and mixed."""

    def __init__(
        self,
        caches: Sequence[TokenCache],
        chunks_of: Callable[[TokenCache], Chunks],
        weights: Sequence[float] | None,
        batch_size: int,
        seed: int,
    ) -> None:
        self._caches, self._batch_size, self._seed = caches, batch_size, seed
        self._sources = [chunks_of(cache) for cache in caches]
        self.weights = list(weights or [source.per_epoch for source in self._sources])
        self.steps_per_epoch = math.ceil(sum(source.per_epoch for source in self._sources) / batch_size)

    def batches_from(self, step: int) -> tf.data.Dataset:
        """Endless batches of chunks, drawn from the sources by their weights."""
        chunks = mixed_stream(self._sources, self.weights, self._seed, step * self._batch_size)
        return chunks.batch(self._batch_size, drop_remainder=True)

    def each_once(self) -> tf.data.Dataset:
        """Every chunk once, not in batches."""
        return each_once(self._sources, self._seed)

    def training_set(
        self, metadata: Metadata, from_step: Callable[[int], tf.data.Dataset], one_pass: Callable[[], Dataset]
    ) -> Dataset:
        return endless(no_autograph(from_step), metadata, steps_per_epoch=self.steps_per_epoch, one_pass=one_pass)

    def metadata(self, task: str, seq_len: int, **fields: Any) -> Metadata:
        """Its token counts are those of as many tokens as the caches hold, drawn by the weights."""
        weighted = zip(self.weights, self._caches, strict=True)
        frequencies = np.asarray(sum(weight * np.array(cache.counts) / cache.tokens for weight, cache in weighted))
        counts = frequencies * sum(cache.tokens for cache in self._caches) / sum(self.weights)
        return Metadata(
            task, seq_len=seq_len, tokens_per_step=self._batch_size * seq_len, token_counts=counts, **fields
        )
