"""Reads a language model's stream so that each row of a batch goes on where that row of the last one ended.

The shards are dealt into fixed windows. A window is read as a ring from a random place, and cut into one stretch for
each row. So the rows of a batch come from all over the text, and memory stays flat.
"""

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from kzoo.data.cache import TokenCache
from kzoo.data.chunks import NOTHING, WINDOW_SHARDS, read_shards
from kzoo.data.seeking import FOREVER, key_of, permutation
from kzoo.errors import InputError


class Stretches:
    """Each element is `chunks` [rows, length + 1], of which the last id is the next one's first, and whether each
    row `is_new` there."""

    def __init__(self, cache: TokenCache, rows: int, length: int) -> None:
        self._cache, self._rows, self._length = cache, rows, length
        self._windows = -(-len(cache.shard_sizes) // WINDOW_SHARDS)
        sizes = np.array([sum(cache.shard_sizes[window :: self._windows]) for window in range(self._windows)])
        self._steps = -(-sizes // (rows * length))
        self.per_epoch = int(self._steps.sum())

    def stream(self, key: tf.Tensor, start: int = 0) -> tf.data.Dataset:
        """Every element from the `start`-th on, epoch after epoch. Each epoch predicts each token once."""

        def one_epoch(epoch: tf.Tensor) -> tf.data.Dataset:
            order = permutation(self._windows, key_of(key, epoch))
            steps = tf.gather(self._steps, order)
            skips = start - epoch * self.per_epoch - tf.cumsum(steps, exclusive=True)
            ahead = tf.data.Dataset.from_tensor_slices((order[skips < steps], tf.maximum(skips, 0)[skips < steps]))
            return ahead.flat_map(lambda window, skip: self._window(window, key_of(key, epoch, window), skip))

        return tf.data.Dataset.range(start // self.per_epoch, FOREVER).flat_map(one_epoch)

    def _window(self, window: tf.Tensor, key: tf.Tensor, skip: tf.Tensor) -> tf.data.Dataset:
        ids = read_shards(self._cache, tf.range(window, len(self._cache.shard_sizes), self._windows))
        size, steps = tf.size(ids, tf.int64), tf.gather(self._steps, window)
        turn = tf.random.stateless_uniform([], key, 0, FOREVER, tf.int64) % size
        starts = tf.range(self._rows, dtype=tf.int64)[:, None] * steps * self._length

        def cut(step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            places = starts + step * self._length + tf.range(self._length + 1, dtype=tf.int64)
            chunks = tf.cast(tf.gather(ids, (places + turn) % size), tf.int32)
            return tf.where(places <= size, chunks, NOTHING), tf.fill([self._rows], step == 0)

        return tf.data.Dataset.range(skip, steps).map(cut)


def side_by_side(
    caches: Sequence[TokenCache], shares: Sequence[float], rows: int, length: int, seed: int, start: int
) -> tf.data.Dataset:
    """The caches' streams, each in its share of the rows, but at least one."""
    if rows < len(caches):
        raise InputError(f"Each row reads on in one source, so {len(caches)} sources need as large a batch_size.")
    counts = np.ones(len(caches), int)
    for _ in range(rows - len(caches)):
        counts[np.argmax(np.array(shares) / (counts + 0.5))] += 1
    streams = [
        Stretches(cache, int(count), length).stream(key_of(seed, 0, index), start)
        for index, (cache, count) in enumerate(zip(caches, counts, strict=True))
    ]
    return tf.data.Dataset.zip(tuple(streams)).map(
        lambda *parts: tuple(tf.concat(x, 0) for x in zip(*parts, strict=True))
    )


def one_after_another(caches: Sequence[TokenCache], rows: int, length: int, seed: int) -> tf.data.Dataset:
    """One epoch of each cache."""
    sources = [Stretches(cache, rows, length) for cache in caches]
    streams = [source.stream(key_of(seed, 0, index)).take(source.per_epoch) for index, source in enumerate(sources)]
    steps = sum(source.per_epoch for source in sources)
    return functools.reduce(tf.data.Dataset.concatenate, streams).apply(tf.data.experimental.assert_cardinality(steps))
