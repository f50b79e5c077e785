"""Scaled dot-product attention."""

from typing import Any

import keras
import tensorflow as tf
from keras import ops

from kzoo.layers.part import Part, Tensor, register

_HIDDEN = -1e30  # finite, so that a query that sees nothing gives no NaN


@register
class DotProductAttention(Part):
    """`softmax(query · key / sqrt(E)) · value` for each head (Vaswani et al. 2017).

    Takes a query [B, T, H, E], a key and a value [B, S, H, E], and an `attention_mask` that broadcasts to
    [B, T, S]. Returns [B, T, H, E] and, with `return_weights`, the float32 weights [B, H, T, S] before dropout.
    A query that sees no key gets zeros.
    """

    def __init__(self, dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dropout = dropout
        self.drop = keras.layers.Dropout(dropout, dtype=self.dtype_policy)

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
        query, key, value = (ops.transpose(x, (0, 2, 1, 3)) for x in (query * query.shape[-1] ** -0.5, key, value))
        scores = ops.cast(ops.matmul(query, ops.swapaxes(key, 2, 3)), "float32")  # [B, H, T, S]
        sees_any = 1.0
        if attention_mask is not None:
            visible = ops.expand_dims(ops.cast(attention_mask, "bool"), -3)
            scores += ops.where(visible, 0.0, _HIDDEN)
            sees_any = ops.cast(ops.any(visible, axis=-1, keepdims=True), "float32")
        weights = tf.nn.softmax(scores)
        mixed = ops.matmul(self.drop(ops.cast(weights, value.dtype), training=training), value)  # [B, H, T, E]
        mixed = ops.transpose(mixed * ops.cast(sees_any, mixed.dtype), (0, 2, 1, 3))
        return (mixed, weights * sees_any) if return_weights else mixed
