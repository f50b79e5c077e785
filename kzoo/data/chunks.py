"""Reads a token cache as a shuffled stream of chunks, from any place in it, with TensorFlow ops alone.

Each epoch deals the shards at random into windows. One window at a time is read, cut into chunks and shuffled,
so memory stays flat, and seeking reads nothing that lies before the window it lands in.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from kzoo.data.cache import TokenCache
from kzoo.data.seeking import FOREVER, key_of, permutation

WINDOW_SHARDS = 64
NOTHING = -1  # fills a short chunk
_MIX_PERIOD = 10_000

Spans = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]  # some shards' ids -> the chunks' starts and sizes


class Chunks:
    """Chunks of `length` ids: where `spans` says, or else across documents, each sharing `overlap` with the next."""

    def __init__(self, cache: TokenCache, length: int, spans: Spans | None = None, overlap: int = 0) -> None:
        self._cache, self._length, self._spans, self._overlap = cache, length, spans, overlap
        self._sizes = np.array(cache.shard_sizes, np.int64)
        if spans:
            self._counts = np.array([len(spans(ids)[0]) for ids in each_shard(cache)], np.int64)
        else:
            self._counts = -(-self._sizes // (length - overlap))
        self.per_epoch = int(self._counts.sum())

    def stream(self, key: tf.Tensor, start: int = 0) -> tf.data.Dataset:
        """Every chunk from the `start`-th on, epoch after epoch. Each epoch holds each token once."""
        windows = -(-len(self._sizes) // WINDOW_SHARDS)

        def epoch_chunks(epoch: tf.Tensor) -> tf.data.Dataset:
            order = permutation(len(self._sizes), key_of(key, epoch))
            window_of = tf.range(len(self._sizes)) % windows
            sizes = tf.math.unsorted_segment_sum(tf.gather(self._counts, order), window_of, windows)
            skips = start - epoch * self.per_epoch - tf.cumsum(sizes, exclusive=True)
            ahead = tf.data.Dataset.from_tensor_slices(tf.cast(tf.where(skips < sizes)[:, 0], tf.int32))
            return ahead.flat_map(
                lambda w: self._window(order[w::windows], key_of(key, epoch, w), tf.maximum(skips[w], 0))
            )

        return tf.data.Dataset.range(start // self.per_epoch, FOREVER).flat_map(epoch_chunks)

    def _window(self, shards: tf.Tensor, key: tf.Tensor, skip: tf.Tensor) -> tf.data.Dataset:
        ids, sizes = read_shards(self._cache, shards), tf.gather(self._sizes, shards)
        if self._spans:
            base, size = self._spans(ids)
            offset = turn = tf.zeros_like(base)
        else:
            # A shard is read as a ring from a random place, so that each epoch cuts documents elsewhere.
            offsets = tf.ragged.range(tf.zeros_like(sizes), sizes, self._length - self._overlap)
            turns = tf.random.stateless_uniform(tf.shape(sizes), key_of(key, 0), 0, FOREVER, tf.int64) % sizes
            per_shard = tf.cumsum(sizes, exclusive=True), sizes, turns
            base, size, turn = (tf.gather(x, offsets.value_rowids()) for x in per_shard)
            offset = offsets.values
        spans = tf.stack([base, size, offset, turn], axis=1)
        spans = tf.gather(spans, permutation(tf.shape(spans)[0], key_of(key, 1))[skip:])

        def cut(spans: tf.Tensor) -> tf.Tensor:
            base, size, offset, turn = tf.split(spans, 4, axis=1)
            places = offset + tf.range(self._length, dtype=tf.int64)
            chunks = tf.cast(tf.gather(ids, base + (places + turn) % size), tf.int32)
            return tf.where(places < size + self._overlap, chunks, NOTHING)

        return tf.data.Dataset.from_tensors(spans).rebatch(256).map(cut).unbatch()


def read_shards(cache: TokenCache, shards: tf.Tensor) -> tf.Tensor:
    contents = tf.map_fn(tf.io.read_file, cache.prefix + tf.strings.as_string(shards), parallel_iterations=8)
    return tf.io.decode_raw(tf.strings.reduce_join(contents), tf.as_dtype(cache.dtype))


def each_shard(cache: TokenCache) -> Iterator[tf.Tensor]:
    for shard in range(len(cache.shard_sizes)):
        yield tf.io.decode_raw(tf.io.read_file(f"{cache.prefix}{shard}"), tf.as_dtype(cache.dtype))


def find_marks(cache: TokenCache, ids: tf.Tensor) -> list[tf.Tensor]:
    """Where the documents open, and where they close."""
    return [tf.where(ids == tf.constant(mark, ids.dtype))[:, 0] for mark in cache.marks]


def within_documents(cache: TokenCache, length: int) -> Spans:
    """Cuts up each document by itself."""

    def spans(ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        opens, closes = find_marks(cache, ids)
        starts = tf.ragged.range(opens + 1, closes, length)
        return starts.values, tf.minimum(tf.gather(closes, starts.value_rowids()) - starts.values, length)

    return spans


def mixed_stream(sources: Sequence[Chunks], shares: Sequence[float], seed: int, start: int) -> tf.data.Dataset:
    """The sources' streams, taking turns in a fixed, even pattern that gives each its share of the chunks."""
    return taking_turns(lambda index, taken: sources[index].stream(key_of(seed, 0, index), taken), shares, start)


def taking_turns(stream: Callable[[int, int], tf.data.Dataset], shares: Sequence[float], start: int) -> tf.data.Dataset:
    """Elements from the `start`-th on. `stream(n, taken)` is source n, less the elements already taken from it."""
    if len(shares) == 1:
        return stream(0, start)
    turns = np.maximum(1, np.round(np.array(shares) / sum(shares) * _MIX_PERIOD)).astype(int)
    pattern = _even_pattern(turns)
    rounds, place = divmod(start, len(pattern))
    taken = rounds * turns + np.bincount(pattern[:place], minlength=len(shares))
    streams = [stream(index, int(count)) for index, count in enumerate(taken)]
    choices = tf.data.Dataset.from_tensor_slices(np.roll(pattern, -place)).repeat()
    return tf.data.Dataset.choose_from_datasets(streams, choices)


def each_once(sources: Sequence[Chunks], seed: int) -> tf.data.Dataset:
    """One epoch of every source, mixed so that any stretch of it is a fair sample."""
    streams = [source.stream(key_of(seed, 0, index)).take(source.per_epoch) for index, source in enumerate(sources)]
    if len(streams) == 1:
        return streams[0]
    choices = tf.data.Dataset.from_tensor_slices(_even_pattern([source.per_epoch for source in sources]))
    return tf.data.Dataset.choose_from_datasets(streams, choices)


def _even_pattern(turns: Sequence[int]) -> np.ndarray:
    """Source n, `turns[n]` times, spread as evenly as can be."""
    times = np.concatenate([(np.arange(count) + 0.5) / count for count in turns])
    return np.repeat(np.arange(len(turns), dtype=np.int64), turns)[np.argsort(times, kind="stable")]
