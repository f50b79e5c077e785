"""Attention from a learned query, which turns a sequence into a vector."""

from typing import Any

import tensorflow as tf
from keras import ops

from kzoo.layers.linear import built_linear
from kzoo.layers.masks import softmax_over
from kzoo.layers.part import Part, Tensor, register
from kzoo.layers.starting_weights import normal
from kzoo.layers.tokens import Tokens, are_tokens, with_padding


@register
class AttentionPooling(Part):
    """The mean of `x` [B, T, D] under the softmax of `query · tanh(W x + b)` (Yang et al. 2016): [B, D]

    Given `groups` [B, G, T], true for the tokens of each, it pools them apart: [B, G, D]. An empty one gets zeros.
    With `return_weights`, the call also returns the float32 weights, [B, T] or [B, G, T].
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def build(self, x_shape: tuple[Any, ...]) -> None:
        width = x_shape[-1]
        self.key = built_linear(width, width, dtype=self.dtype_policy)
        self.query = self.add_weight(name="query", shape=(width,), initializer=normal(width**-0.5))

    def compute_mask(self, x: Tensor, previous_mask: Tensor | None) -> None:
        return None

    def call(
        self,
        x: Tensor,
        tokens: Tokens | None = None,
        groups: Tensor | None = None,
        return_weights: bool = False,
        mask: Tensor | None = None,
    ) -> Tensor:
        visible = are_tokens(x, with_padding(tokens, mask))[:, None]
        scores = tf.reduce_sum(tf.tanh(self.key(x)) * ops.cast(self.query, x.dtype), axis=-1)[:, None]
        weights = softmax_over(scores, visible if groups is None else visible & groups)
        pooled = tf.matmul(tf.cast(weights, x.dtype), x)
        if groups is None:
            pooled, weights = pooled[:, 0], weights[:, 0]
        return (pooled, weights) if return_weights else pooled
