"""Several sources of text, each with its share of the training."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from kzoo.data.cache import TokenCache, require_tokenizer, tokenize_corpus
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


def mixed_counts(caches: Sequence[TokenCache], shares: Sequence[float]) -> np.ndarray:
    """How often each id occurs in as many tokens as the caches hold, drawn by these shares."""
    counts = sum(share * np.array(cache.counts) / cache.tokens for share, cache in zip(shares, caches, strict=True))
    return np.asarray(counts) * sum(cache.tokens for cache in caches) / sum(shares)
