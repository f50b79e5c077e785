"""Boolean attention masks, true where a query may see a key. They broadcast to [B, T, S] and combine with `&`."""

import tensorflow as tf
from keras import ops

from kzoo.layers.part import Tensor

HIDDEN = -1e30  # a score; finite, so that a query that sees nothing gives no NaN


def padding_mask(is_token: Tensor) -> Tensor:
    """Hides padding: [B, S] -> [B, 1, S]"""
    return ops.expand_dims(ops.cast(is_token, "bool"), 1)


def _distances(queries: Tensor, keys: Tensor | None) -> Tensor:
    return ops.expand_dims(queries, -1) - ops.expand_dims(queries if keys is None else keys, -2)


def causal_mask(positions: Tensor, key_positions: Tensor | None = None) -> Tensor:
    """Hides later tokens: [B, T] and [B, S] -> [B, T, S]"""
    return _distances(positions, key_positions) >= 0


def window_mask(positions: Tensor, key_positions: Tensor | None = None, *, radius: int) -> Tensor:
    """Hides tokens more than `radius` places away: [B, T] and [B, S] -> [B, T, S]"""
    return ops.abs(_distances(positions, key_positions)) <= radius


def document_mask(document_ids: Tensor, key_document_ids: Tensor | None = None) -> Tensor:
    """Hides other documents: [B, T] and [B, S] -> [B, T, S]"""
    return ops.equal(_distances(document_ids, key_document_ids), 0)


def softmax_over(scores: Tensor, visible: Tensor) -> Tensor:
    """Float32 weights over the last axis, which are zero where a key is hidden, even if all are."""
    return tf.nn.softmax(ops.where(visible, ops.cast(scores, "float32"), HIDDEN)) * ops.cast(visible, "float32")
