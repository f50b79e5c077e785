"""Reads a token cache as a shuffled stream of chunks, from any place in it, with TensorFlow ops alone.

Each epoch deals the shards at random into windows. One window at a time is read, cut into chunks and shuffled,
so memory stays flat, and seeking reads nothing that lies before the window it lands in.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from kzoo.data.cache import TokenCache
from kzoo.data.seeking import FOREVER, key_of, permutation

WINDOW_SHARDS = 64
NOTHING = -1  # fills a short chunk
_MIX_PERIOD = 10_000


class Chunks:
    """Chunks of `length` ids. They run on across documents, marks included, unless `within_documents`."""

    def __init__(self, cache: TokenCache, length: int, within_documents: bool = False) -> None:
        self._cache, self._length, self._within_documents = cache, length, within_documents
        self._sizes = np.array(cache.shard_sizes, np.int64)
        if within_documents:
            shards = tf.data.Dataset.range(len(self._sizes))
            counts = shards.map(lambda shard: tf.size(self._document_spans(self._read(shard[None]))[0]))
            self._counts = np.array(list(counts.as_numpy_iterator()), np.int64)
        else:
            self._counts = -(-self._sizes // length)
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

    def _read(self, shards: tf.Tensor) -> tf.Tensor:
        paths = self._cache.prefix + tf.strings.as_string(shards)
        contents = tf.map_fn(tf.io.read_file, paths, parallel_iterations=8)
        return tf.io.decode_raw(tf.strings.reduce_join(contents), tf.as_dtype(self._cache.dtype))

    def _window(self, shards: tf.Tensor, key: tf.Tensor, skip: tf.Tensor) -> tf.data.Dataset:
        ids, sizes = self._read(shards), tf.gather(self._sizes, shards)
        if self._within_documents:
            base, size = self._document_spans(ids)
            offset = turn = tf.zeros_like(base)
        else:
            # A shard is read as a ring from a random place, so that each epoch cuts documents elsewhere.
            offsets = tf.ragged.range(tf.zeros_like(sizes), sizes, self._length)
            turns = tf.random.stateless_uniform(tf.shape(sizes), key_of(key, 0), 0, FOREVER, tf.int64) % sizes
            per_shard = tf.cumsum(sizes, exclusive=True), sizes, turns
            base, size, turn = (tf.gather(x, offsets.value_rowids()) for x in per_shard)
            offset = offsets.values
        spans = tf.stack([base, size, offset, turn], axis=1)
        spans = tf.gather(spans, permutation(tf.shape(spans)[0], key_of(key, 1))[skip:])

        def cut(spans: tf.Tensor) -> tf.Tensor:
            base, size, offset, turn = tf.split(spans, 4, axis=1)
            places = offset + tf.range(self._length, dtype=tf.int64)
            return tf.where(places < size, tf.cast(tf.gather(ids, base + (places + turn) % size), tf.int32), NOTHING)

        return tf.data.Dataset.from_tensors(spans).rebatch(256).map(cut).unbatch()

    def _document_spans(self, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The starts and sizes of the chunks, when each document is cut up by itself."""
        opens, closes = (tf.where(ids == tf.constant(mark, ids.dtype))[:, 0] for mark in self._cache.marks)
        starts = tf.ragged.range(opens + 1, closes, self._length)
        return starts.values, tf.minimum(tf.gather(closes, starts.value_rowids()) - starts.values, self._length)


def mixed_stream(sources: Sequence[Chunks], shares: Sequence[float], seed: int, start: int) -> tf.data.Dataset:
    """The sources' streams, taking turns in a fixed, even pattern that gives each its share of the chunks."""
    if len(sources) == 1:
        return sources[0].stream(key_of(seed, 0, 0), start)
    turns = np.maximum(1, np.round(np.array(shares) / sum(shares) * _MIX_PERIOD)).astype(int)
    pattern = _even_pattern(turns)
    rounds, place = divmod(start, len(pattern))
    taken = rounds * turns + np.bincount(pattern[:place], minlength=len(sources))
    streams = [source.stream(key_of(seed, 0, index), int(taken[index])) for index, source in enumerate(sources)]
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
