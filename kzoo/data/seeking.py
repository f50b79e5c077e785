"""What makes the batch at step n a pure function of the seed and n."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kzoo.data.dataset import Dataset, Metadata

FOREVER = 2**62

# No Python branch in a pipeline depends on a tensor, so AutoGraph would only add seconds to the start.
no_autograph = tf.autograph.experimental.do_not_convert


def key_of(seed: Any, *path: Any) -> tf.Tensor:
    """A seed for stateless random ops, different for each path of whole numbers."""
    key = tf.stack([tf.cast(seed, tf.int64), 0]) if tf.convert_to_tensor(seed).shape.rank == 0 else seed
    for number in path:
        key = tf.random.fold_in(key, tf.cast(number, tf.int64), alg="philox")
    return key


def permutation(size: Any, key: tf.Tensor) -> tf.Tensor:
    return tf.argsort(tf.random.stateless_uniform([size], key, dtype=tf.float64), stable=True)


def finish(dataset: tf.data.Dataset) -> tf.data.Dataset:
    options = tf.data.Options()
    options.deterministic = True
    # Nothing here is left to tune, and the tuner's thread can hold up the end of an iterator for a minute.
    options.autotune.enabled = False
    # Each worker makes the whole batch and keeps its rows, so the number of workers changes nothing.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return dataset.prefetch(2).with_options(options)


def filled_to(x: tf.Tensor, rows: int) -> tf.Tensor:
    """With rows of zeros after its own."""
    x = tf.pad(x, [[0, rows - tf.shape(x)[0]]] + [[0, 0]] * (x.shape.rank - 1))
    return tf.ensure_shape(x, [rows, *x.shape[1:]])


def in_full_batches(rows: tf.data.Dataset, batch_size: int, steps: int) -> tf.data.Dataset:
    """Rows of weight 0 keep the last batch's shape, which saves a compilation."""
    batches = rows.batch(batch_size).map(
        lambda *batch: tf.nest.map_structure(lambda x: filled_to(x, batch_size), batch)
    )
    return finish(batches.apply(tf.data.experimental.assert_cardinality(steps)))


def endless(from_step: Callable[[int], tf.data.Dataset], metadata: Metadata, **abilities: Any) -> Dataset:
    """A training set that has no end for a plain Keras model either. `abilities` are arguments of `Dataset`."""
    batches = from_step(0).apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
    return Dataset(batches, metadata, from_step=from_step, **abilities)
