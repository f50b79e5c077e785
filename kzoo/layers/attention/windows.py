"""The local attention of Luong et al. 2015, which sees `radius` places each way from a centre.

A window's call takes queries [B, T, Q], their `positions` [B, T] and which keys `are_tokens` [B, S], with any padding
last. It returns a mask [B, T, S], and a factor on the weights after the softmax.
"""

from typing import Any

import tensorflow as tf
from keras import ops

from kzoo.errors import InputError
from kzoo.layers.linear import built_linear
from kzoo.layers.part import Part, Tensor, register
from kzoo.layers.tokens import counting_positions


@register
class MonotonicWindow(Part):
    """The centre is the query's own position, or the last key once it is past that."""

    def __init__(self, radius: int = 10, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if radius < 1:
            raise InputError(f"A window's radius must be 1 or more, not {radius}.")
        self.radius = radius

    def build(self, query_shape: tuple[Any, ...]) -> None:
        """There are no weights."""

    def call(self, query: Tensor, positions: Tensor, are_tokens: Tensor) -> tuple[Tensor, Tensor]:
        centres = tf.minimum(tf.cast(positions, tf.float32), _lengths(are_tokens) - 1)
        return tf.abs(_distances(centres, are_tokens)) <= self.radius, tf.ones(())


@register
class PredictedWindow(MonotonicWindow):
    """The centre is `S sigmoid(v · tanh(W query))`. It learns through a Gaussian factor of deviation `radius / 2`, so
    the weights sum to less than 1."""

    def build(self, query_shape: tuple[Any, ...]) -> None:
        self.hidden = built_linear(query_shape[-1], query_shape[-1], use_bias=False, dtype=self.dtype_policy)
        self.logits = built_linear(query_shape[-1], 1, use_bias=False, name="logits", dtype=self.dtype_policy)

    def call(self, query: Tensor, positions: Tensor, are_tokens: Tensor) -> tuple[Tensor, Tensor]:
        share = tf.sigmoid(ops.cast(self.logits(tf.tanh(self.hidden(query))), "float32"))[..., 0]
        distances = _distances(share * _lengths(are_tokens), are_tokens)
        return tf.abs(distances) <= self.radius, tf.exp(-2 * tf.square(distances / self.radius))


def _lengths(are_tokens: Tensor) -> Tensor:
    return tf.reduce_sum(tf.cast(are_tokens, tf.float32), axis=1, keepdims=True)


def _distances(centres: Tensor, are_tokens: Tensor) -> Tensor:
    return tf.cast(counting_positions(are_tokens), tf.float32)[:, None] - centres[..., None]
