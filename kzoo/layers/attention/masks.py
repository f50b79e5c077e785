"""Boolean attention masks, true where a query may see a key. They broadcast to [B, T, S] and combine with `&`."""

import tensorflow as tf
from keras import ops

from kzoo.errors import InputError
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
    """Hides tokens more than `radius` positions away: [B, T] and [B, S] -> [B, T, S]"""
    return ops.abs(_distances(positions, key_positions)) <= radius


def document_mask(document_ids: Tensor, key_document_ids: Tensor | None = None) -> Tensor:
    """Hides other documents: [B, T] and [B, S] -> [B, T, S]"""
    return ops.equal(_distances(document_ids, key_document_ids), 0)


def softmax_over(scores: Tensor, visible: Tensor) -> Tensor:
    """Float32 weights over the last axis, which are zero where a key is hidden, even if all are."""
    return tf.nn.softmax(ops.where(visible, ops.cast(scores, "float32"), HIDDEN)) * ops.cast(visible, "float32")


def graph_mask(adjacency: Tensor, hops: int = 1, directed: bool = False) -> Tensor:
    """An `attention_mask` in which each node sees itself and those within `hops` edges: [B, T, T] -> [B, T, T]

    Any entry but 0 is an edge, from its row to its column if `directed`.
    """
    edges = tf.cast(adjacency, tf.float32) != 0
    if edges.shape.rank != 3 or not edges.shape[1:2].is_compatible_with(edges.shape[2:]) or hops < 1:
        raise InputError(
            f"A graph's mask needs an adjacency [B, T, T] and 1 or more hops, not {edges.shape} and {hops}."
        )
    edges = edges if directed else edges | tf.linalg.matrix_transpose(edges)
    reached = edges = edges | tf.eye(ops.shape(edges)[1], dtype=tf.bool)
    for _ in range(hops - 1):
        reached = tf.matmul(tf.cast(reached, tf.float32), tf.cast(edges, tf.float32)) > 0
    return reached


def tree_mask(parents: Tensor, hops: int = 1) -> Tensor:
    """`graph_mask` for a dependency tree, from each token's parent [B, T], which is -1 for the root and padding."""
    parents = tf.cast(parents, tf.int32)
    return graph_mask(tf.one_hot(parents, ops.shape(parents)[-1]), hops)
