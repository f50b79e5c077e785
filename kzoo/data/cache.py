"""A corpus, tokenized once and kept on disk.

A cache is a folder of shards and an index. A shard is a flat array of ids in which each document stands between two
marks, `vocab_size` and `vocab_size + 1`. A text can contain `[CLS]` or `[SEP]`, but never tokenizes to a mark.
A causal language model's cache is one stream instead, with an end token between documents.
"""

import collections
import contextlib
import dataclasses
import hashlib
import heapq
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import filelock
import numpy as np
import tensorflow as tf

from kzoo.errors import InputError
from kzoo.io import Corpus
from kzoo.io.storage.writing import is_local, make_folder, read_file, staged_folder, write_files
from kzoo.io.text.corpus import Unfinished
from kzoo.tokenizers import Tokenizer

log = logging.getLogger("kzoo")


SHARD_TOKENS = 2**18
HELD_OUT_FRACTION, HELD_OUT_TOKENS = 0.05, 250_000  # whichever is less
_LAYOUT = 1  # part of the key: a change of layout rebuilds caches
_INDEX = "index.json"
# Raise this when the readers come to read some file differently. Caches are then rebuilt under the same key, so runs
# still resume.
_READERS = 2
_BATCH_CHARACTERS = 2**18


@dataclasses.dataclass(frozen=True)
class TokenCache:
    """Tokenized text, as `tokenize_corpus` returns it."""

    prefix: str  # shard n is the file at this path plus n
    shard_sizes: list[int]
    counts: list[int]  # how often each id occurs
    documents: int
    fingerprint: str
    text_bytes: float = 0  # known for a language model's stream

    @property
    def tokens(self) -> int:
        return sum(self.counts)

    @property
    def marks(self) -> tuple[int, int]:
        """The ids that open and close a document."""
        return len(self.counts), len(self.counts) + 1

    @property
    def dtype(self) -> np.dtype:
        return _dtype(len(self.counts))


def default_cache_dir() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kzoo")


def tokenize_corpus(
    corpus: Corpus, tokenizer: Tokenizer, cache_dir: str | os.PathLike | None = None, *, hold_out: bool = False
) -> tuple[TokenCache, TokenCache | None]:
    """The corpus's tokens and, with `hold_out`, those of some whole documents that are left out of the first.

    The work is done only if `cache_dir` has no whole cache for this text and this tokenizer.
    """
    description = f"{corpus.fingerprint()} {tokenizer.fingerprint()} {hold_out}"
    parts = cached(description, cache_dir, lambda folder: _build_documents(folder, corpus, tokenizer, hold_out))
    return parts[0], parts[1] if hold_out else None


def cached(
    description: str, cache_dir: str | os.PathLike | None, build: Callable[[str], dict[str, Any]]
) -> list[TokenCache]:
    """The parts of the cache with this description. If there is none, `build(folder)` writes them.

    `build` returns the index of the parts.
    """
    key = hashlib.sha256(f"{_LAYOUT} {description}".encode()).hexdigest()
    cache_dir = os.fspath(cache_dir or default_cache_dir())
    folder = os.path.join(os.path.abspath(cache_dir) if is_local(cache_dir) else cache_dir, f"tokens-{key[:24]}")
    if parts := _open(folder, key):
        log.info("Reusing the tokens in %s", folder)
        return parts
    make_folder(cache_dir)
    with filelock.FileLock(folder + ".lock") if is_local(folder) else contextlib.nullcontext():
        if not _open(folder, key):  # another run may have held the lock
            log.info("Tokenizing into %s", folder)
            with staged_folder(folder) as staging:
                write_files(staging, {_INDEX: json.dumps(build(staging) | {"readers": _READERS}).encode()})
    return _open(folder, key)


def require_tokenizer(cache: TokenCache, tokenizer: Tokenizer, further_ids: int = 0) -> TokenCache:
    if len(cache.counts) != tokenizer.vocab_size + further_ids:
        raise InputError("This cache was made with another tokenizer.")
    return cache


def _dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size + 2 <= 2**16 else "<i4")


def _open(folder: str, key: str) -> list[TokenCache]:
    """The parts of a cache; none if it is absent or not whole."""
    try:
        index = json.loads(read_file(os.path.join(folder, _INDEX)))
        if not isinstance(index, dict) or index.pop("readers", None) != _READERS:
            return []
        parts = [TokenCache(os.path.join(folder, f"{name}-"), **index[name], fingerprint=key + name) for name in index]
        shards = [(f"{p.prefix}{n}", size * p.dtype.itemsize) for p in parts for n, size in enumerate(p.shard_sizes)]
        with ThreadPoolExecutor(16) as pool:
            whole = all(pool.map(lambda shard: tf.io.gfile.stat(shard[0]).length == shard[1], shards))
    except (OSError, ValueError, TypeError, tf.errors.NotFoundError):
        return []
    return parts if whole else []


def _build_documents(folder: str, corpus: Corpus, tokenizer: Tokenizer, hold_out: bool) -> dict[str, Any]:
    train, held = (ShardWriter(folder, name, tokenizer.vocab_size) for name in ("train", "held"))
    documents = (ids for ids in tokenized(corpus, tokenizer) if ids.size)
    for ids in without_held_out(documents, held.add) if hold_out else documents:
        train.add(ids)
    if not train.documents and held.documents:
        advice = "pass --documents=lines" if corpus.joins_lines else "break the text into several lines or rows"
        raise InputError(f"The corpus is a single document, so none can be held out. Give --valid, or {advice}.")
    if not train.documents:
        raise InputError("The corpus is empty: the tokenizer finds no token in it.")
    return {"train": train.finish(), **({"held": held.finish()} if hold_out else {})}


def tokenized(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Each text's ids, in order."""
    return (ids for (ids,) in tokenized_examples(((text,) for text in texts), lambda batch: [tokenizer(batch)], 1))


def tokenized_examples(
    rows: Iterable[tuple[str, ...]], tokenize: Callable[..., list[tf.RaggedTensor]], columns: int
) -> Iterator[tuple[np.ndarray, ...]]:
    """The same for examples of several texts. TensorFlow releases the GIL, so threads use all the cores."""
    encode = tf.function(lambda *batches: tokenize(*batches), autograph=False)
    encode = encode.get_concrete_function(*[tf.TensorSpec([None], tf.string)] * columns)

    def work(batch: list[tuple[str, ...]]) -> Iterator[tuple[np.ndarray, ...]]:
        texts = ([text.encode(errors="surrogatepass") for text in column] for column in zip(*batch, strict=True))
        found = encode(*map(tf.constant, texts))
        return zip(*[np.split(ids.values.numpy(), ids.row_splits.numpy()[1:-1]) for ids in found], strict=True)

    threads = min(32, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:
        pending: collections.deque = collections.deque()
        for batch in _batched(rows):
            pending.append(pool.submit(work, batch))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _batched(rows: Iterable[tuple[str, ...]]) -> Iterator[list[tuple[str, ...]]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += sum(map(len, row))
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def without_held_out(documents: Iterable[np.ndarray], hold: Callable[[np.ndarray], None]) -> Iterator[np.ndarray]:
    """Holds out the documents with the highest hashes. That is a fair sample, and keeps duplicates on one side."""
    held: dict[bytes, list[np.ndarray]] = {}
    hashes: list[bytes] = []  # a heap of the keys of `held`
    floor, held_tokens, all_tokens = b"", 0, 0

    def release(limit: float) -> Iterator[np.ndarray]:
        nonlocal floor, held_tokens
        while held_tokens > limit and len(held) > 1:
            floor = heapq.heappop(hashes)
            held_tokens -= sum(ids.size for ids in held[floor])
            yield from held.pop(floor)

    for ids in documents:
        all_tokens += ids.size
        digest = hashlib.blake2b(ids.tobytes(), digest_size=8).digest()
        if digest <= floor:
            yield ids
            continue
        if digest not in held:
            heapq.heappush(hashes, digest)
        held.setdefault(digest, []).append(ids.copy())  # a view would keep its whole batch alive
        held_tokens += ids.size
        yield from release(HELD_OUT_TOKENS)
    yield from release(HELD_OUT_FRACTION * all_tokens)
    for copies in held.values():
        for ids in copies:
            hold(ids)


class ShardWriter:
    def __init__(self, folder: str, name: str, vocab_size: int) -> None:
        self._folder, self._name, self._vocab_size = folder, name, vocab_size
        self._buffer, self._filled = np.empty(SHARD_TOKENS, _dtype(vocab_size)), 0
        self._sizes: list[int] = []
        self._counts = np.zeros(vocab_size + 2, np.int64)
        self.documents = 0

    def add(self, ids: np.ndarray) -> None:
        """A document that crosses into the next shard is closed and opened again, so shards go in any order."""
        self.documents += 1
        while ids.size:
            self.make_room(3)
            start, size = self._filled + 1, min(ids.size, SHARD_TOKENS - self._filled - 2)
            self._buffer[start : start + size], ids = ids[:size], ids[size:]
            self._buffer[start - 1], self._buffer[start + size] = self._vocab_size, self._vocab_size + 1
            self._filled += size + 2

    def extend(self, ids: np.ndarray) -> None:
        """Adds to one long stream. A shard starts with the last id of the one before, so every id has its context."""
        if not self._filled:
            self._buffer[:2], self._filled = (self._vocab_size, self._vocab_size + 1), 2
        while ids.size:
            if self._filled == SHARD_TOKENS:
                last = self._buffer[-2]
                self._flush()
                self._buffer[1], self._filled = last, 3
                self._counts[last] -= 1
            start, size = self._filled - 1, min(ids.size, SHARD_TOKENS - self._filled)
            self._buffer[start : start + size], ids = ids[:size], ids[size:]
            self._buffer[start + size] = self._vocab_size + 1
            self._filled += size

    def make_room(self, size: int) -> None:
        """Ensures that the next `size` ids and marks share a shard."""
        if self._filled + size > SHARD_TOKENS:
            self._flush()

    def _flush(self) -> None:
        shard, self._filled = self._buffer[: self._filled], 0
        write_files(self._folder, {f"{self._name}-{len(self._sizes)}": shard.tobytes()})
        self._sizes.append(shard.size)
        self._counts += np.bincount(shard, minlength=self._counts.size)

    def finish(self) -> dict[str, Any]:
        self._flush()
        return {"shard_sizes": self._sizes, "counts": self._counts[:-2].tolist(), "documents": self.documents}


def tokenize_stream(
    corpus: Corpus, tokenizer: Tokenizer, cache_dir: str | os.PathLike | None = None, *, hold_out: bool = False
) -> tuple[TokenCache, TokenCache | None]:
    """Like `tokenize_corpus`, but makes one stream. From a few long files it holds out the end, not documents."""
    description = f"stream {corpus.fingerprint()} {tokenizer.fingerprint()} {hold_out}"
    parts = cached(description, cache_dir, lambda folder: _build_stream(folder, corpus, tokenizer, hold_out))
    return parts[0], parts[1] if hold_out else None


def _build_stream(folder: str, corpus: Corpus, tokenizer: Tokenizer, hold_out: bool) -> dict[str, Any]:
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
    byte_counts = {name: int(sizes @ part["counts"]) for name, part in index.items()}
    if not all(byte_counts.values()):
        raise InputError("There is too little text to train on and hold some out. Give more, or give --valid.")
    for name, part in index.items():
        part["counts"][tokenizer.end_id] -= 1
        part["documents"] = max(1, part["counts"][tokenizer.end_id])
        part["text_bytes"] = pieces.bytes_read * byte_counts[name] / sum(byte_counts.values())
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
        yield tail[:-HELD_OUT_TOKENS]
        tail = tail[-HELD_OUT_TOKENS:]
    kept = max(0, tail.size - max(1, round(HELD_OUT_FRACTION * total)))
    yield tail[:kept]
    hold(tail[kept:])
