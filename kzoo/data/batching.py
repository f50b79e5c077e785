"""Batches of labelled rows that are held in memory."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.data.dataset import Dataset, Metadata
from kzoo.data.seeking import FOREVER, filled_to, finish, key_of, no_autograph, permutation

_POOL = 50  # batches whose rows are sorted by length together


@no_autograph
def by_length(
    take: Callable[[tf.Tensor], tuple[Any, Any]],
    weights: np.ndarray,
    lengths: np.ndarray,
    metadata: Metadata,
    *,
    batch_size: int,
    training: bool,
    fixed_shapes: bool,
    seed: int,
) -> Dataset:
    """One pass over the rows. `take` gives the inputs and the targets for some of their numbers.

    Training shuffles on each pass, and batches rows of like length. `fixed_shapes` fills the last batch with rows
    of weight 0.
    """
    rows, steps = len(lengths), math.ceil(len(lengths) / batch_size)

    def make_batch(index: tf.Tensor) -> tuple[Any, Any, Any]:
        weight = tf.gather(weights, index)
        if fixed_shapes:
            index, weight = filled_to(index, batch_size), filled_to(weight, batch_size)
        return *take(index), weight

    def shuffled(epoch: tf.Tensor) -> tf.data.Dataset:
        order = permutation(rows, key_of(seed, epoch, 0))
        pool = tf.range(rows, dtype=tf.int64) // (_POOL * batch_size)
        order = tf.gather(order, tf.argsort(pool * 2**32 + tf.cast(tf.gather(lengths, order), tf.int64), stable=True))
        starts = tf.data.Dataset.from_tensor_slices(permutation(steps, key_of(seed, epoch, 1)) * batch_size)
        return starts.map(lambda start: order[start : start + batch_size])

    @no_autograph
    def from_step(step: int) -> tf.data.Dataset:
        indices = tf.data.Dataset.range(step // steps, FOREVER).flat_map(shuffled).skip(step % steps)
        return finish(indices.map(make_batch))

    @no_autograph
    def in_order() -> tf.data.Dataset:
        return finish(tf.data.Dataset.range(rows, output_type=tf.int32).batch(batch_size).map(make_batch))

    metadata = dataclasses.replace(metadata, tokens_per_step=float(np.sum(lengths, dtype=np.int64)) / steps)
    if not training:
        return Dataset(in_order(), metadata)
    # For a plain Keras model: another order on each pass.
    epochs = tf.data.Dataset.random(seed + 1, rerandomize_each_iteration=True).take(1)
    batches = finish(epochs.flat_map(shuffled).apply(tf.data.experimental.assert_cardinality(steps)).map(make_batch))
    return Dataset(batches, metadata, from_step=from_step, steps_per_epoch=steps, one_pass=in_order)
