"""Scaled dot-product attention."""

from typing import Any

import tensorflow as tf
from keras import ops

from kzoo.layers.dropout import Dropout
from kzoo.layers.masks import HIDDEN
from kzoo.layers.part import Part, Tensor, register


@register
class DotProductAttention(Part):
    """`softmax(query · key / sqrt(E)) · value` for each head (Vaswani et al. 2017).

    Takes a query [B, T, H, E], a key and a value [B, S, H, E], and an `attention_mask` that broadcasts to
    [B, T, S]. Returns [B, T, H, E] and, with `return_weights`, the float32 weights [B, H, T, S] before dropout.
    A query that sees no key gets zeros. With fewer key heads, each serves a group of neighbouring query heads.
    `scale` takes the place of 1 / sqrt(E).
    """

    def __init__(self, dropout: float = 0.0, scale: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dropout, self.scale = dropout, scale
        self.drop = Dropout(dropout, dtype=self.dtype_policy)

    def build(self, query_shape: Any = None) -> None:
        """There are no weights."""

    def call(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        return_weights: bool = False,
        training: bool = False,
    ) -> Tensor:
        mixed, weights = self.mix(query, heads_first(key), heads_first(value), attention_mask, training)
        return (mixed, weights) if return_weights else mixed

    def mix(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        training: bool = False,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The call, for a key and a value [B, H, S, E], as a cache holds them. `bias` is added to the scores."""
        query = heads_first(query * (query.shape[-1] ** -0.5 if self.scale is None else self.scale))
        scores = ops.cast(_grouped_product(query, key, transpose_b=True), "float32")  # [B, H, T, S]
        scores = scores if bias is None else scores + bias
        sees_any = 1.0
        if attention_mask is not None:
            visible = ops.expand_dims(ops.cast(attention_mask, "bool"), -3)
            scores += ops.where(visible, 0.0, HIDDEN)
            sees_any = ops.cast(ops.any(visible, axis=-1, keepdims=True), "float32")
        weights = tf.nn.softmax(scores)
        mixed = _grouped_product(self.drop(ops.cast(weights, value.dtype), training=training), value)  # [B, H, T, E]
        return heads_first(mixed * ops.cast(sees_any, mixed.dtype)), weights * sees_any


def heads_first(x: Tensor) -> Tensor:
    """[B, T, H, E] -> [B, H, T, E], and back."""
    return ops.transpose(x, (0, 2, 1, 3))


def _grouped_product(a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
    """A product for each head of `a`. Those that share a head of `b` are stacked, so `b` is not copied."""
    if a.shape[1] == b.shape[1]:
        return tf.matmul(a, b, transpose_b=transpose_b)
    rows, heads, length, width = ops.shape(a)
    stacked = ops.reshape(a, (rows, b.shape[1], heads // b.shape[1] * length, width))
    product = tf.matmul(stacked, b, transpose_b=transpose_b)
    return ops.reshape(product, (rows, heads, length, ops.shape(product)[3]))
