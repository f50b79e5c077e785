"""The copy mechanism and the coverage loss of See et al. 2017."""

from typing import Any

import tensorflow as tf
from keras import ops

from kzoo.layers.linear import built_linear
from kzoo.layers.part import Part, Tensor, register

_LEAST_PROBABILITY = 1e-20  # keeps the logarithm and its gradient finite


@register
class CopyMechanism(Part):
    """Mixes generating a token of the vocabulary with copying one that attention points at.

    The call takes `features` [B, T, F] for the gate, the vocabulary's `logits` [B, T, V], attention `weights`
    [B, T, S], and `source_ids` [B, S], in which a word outside the vocabulary is V plus its first position.
    It returns float32 log-probabilities [B, T, V + S], and how likely each step is to copy, [B, T].
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.autocast = False

    def build(self, features_shape: tuple[Any, ...]) -> None:
        self.logits = built_linear(features_shape[-1], 1, name="logits", dtype=self.dtype_policy)

    def call(self, features: Tensor, logits: Tensor, weights: Tensor, source_ids: Tensor) -> tuple[Tensor, Tensor]:
        generates = tf.sigmoid(ops.cast(self.logits(features), "float32"))  # [B, T, 1]
        rows, steps, length = ops.shape(weights)
        size = logits.shape[-1] + length
        generated = tf.pad(generates * tf.nn.softmax(ops.cast(logits, "float32")), [[0, 0], [0, 0], [0, length]])
        starts = tf.reshape(tf.range(rows * steps) * size, [rows, steps, 1])
        indices = starts + tf.cast(source_ids, tf.int32)[:, None]
        copied = tf.math.unsorted_segment_sum((1 - generates) * weights, indices, rows * steps * size)
        return tf.math.log(generated + tf.reshape(copied, [rows, steps, size]) + _LEAST_PROBABILITY), 1 - generates[
            ..., 0
        ]


def coverage_loss(weights: Tensor) -> Tensor:
    """How much of each step's attention [B, T, S] goes where earlier steps' went, from 0 to 1: [B, T]"""
    return tf.reduce_sum(tf.minimum(weights, tf.cumsum(weights, axis=1, exclusive=True)), axis=-1)
