"""A language model's corpus, cached as one stream of ids with an end token between documents."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from kzoo.data import cache
from kzoo.data.cache import ShardWriter, TokenCache, cached, tokenized, without_held_out
from kzoo.errors import InputError
from kzoo.io import Corpus
from kzoo.io.text.corpus import Unfinished
from kzoo.tokenizers import Tokenizer


def tokenize_stream(
    corpus: Corpus, tokenizer: Tokenizer, cache_dir: str | os.PathLike | None = None, *, hold_out: bool = False
) -> tuple[TokenCache, TokenCache | None]:
    """As `tokenize_corpus`. What is held out of a few long files is their end, and not whole documents."""
    description = f"stream {corpus.fingerprint()} {tokenizer.fingerprint()} {hold_out}"
    parts = cached(description, cache_dir, lambda folder: _build(folder, corpus, tokenizer, hold_out))
    return parts[0], parts[1] if hold_out else None


def _build(folder: str, corpus: Corpus, tokenizer: Tokenizer, hold_out: bool) -> dict[str, Any]:
    writers = {name: ShardWriter(folder, name, tokenizer.vocab_size) for name in ["train", "held"][: 1 + hold_out]}
    for writer in writers.values():
        writer.extend(np.array([tokenizer.end_id]))  # what the first token is predicted from
    pieces = _Pieces(corpus, tokenizer)
    hold = _without_the_end if corpus.is_stream else without_held_out
    for ids in hold(pieces, writers["held"].extend) if hold_out else pieces:
        writers["train"].extend(ids)

    index = {name: writer.finish() for name, writer in writers.items()}
    sizes = np.array([len(spelling) for spelling in tokenizer.spellings()])
    if tokenizer.unknown_id is not None:
        sizes[tokenizer.unknown_id] = 1
    spelled = {name: int(sizes @ part["counts"]) for name, part in index.items()}
    if not all(spelled.values()):
        raise InputError("There is too little text to train on and hold some out. Give more, or give --valid.")
    for name, part in index.items():
        part["counts"][tokenizer.end_id] -= 1
        part["documents"] = max(1, part["counts"][tokenizer.end_id])
        part["text_bytes"] = pieces.bytes_read * spelled[name] / sum(spelled.values())
    return index


class _Pieces:
    """The ids of each of the corpus's strings, and an end token after each document but a stream's last."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer) -> None:
        self._corpus, self._tokenizer = corpus, tokenizer
        self._ends: collections.deque[bool] = collections.deque()
        self.bytes_read = 0

    def _texts(self) -> Iterator[str]:
        for text in self._corpus:
            self.bytes_read += len(text.encode(errors="surrogatepass"))
            self._ends.append(not isinstance(text, Unfinished))
            yield text

    def __iter__(self) -> Iterator[np.ndarray]:
        previous = None
        for ids in tokenized(self._texts(), self._tokenizer):
            if previous is not None:
                yield previous
            previous = np.append(ids, np.int32(self._tokenizer.end_id)) if self._ends.popleft() else ids
        if previous is not None:
            yield previous[:-1] if self._corpus.is_stream else previous


def _without_the_end(pieces: Iterable[np.ndarray], hold: Callable[[np.ndarray], None]) -> Iterator[np.ndarray]:
    tail, total = np.zeros(0, np.int32), 0
    for ids in pieces:
        tail, total = np.concatenate([tail, ids]), total + ids.size
        yield tail[: -cache.HELD_OUT_TOKENS]
        tail = tail[-cache.HELD_OUT_TOKENS :]
    kept = max(0, tail.size - max(1, round(cache.HELD_OUT_SHARE * total)))
    yield tail[:kept]
    hold(tail[kept:])
