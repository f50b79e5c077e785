"""For inputs that are not a line of words: masks from a graph, and pooling that ignores order."""

from typing import Any

import tensorflow as tf
from keras import ops

from kzoo.errors import InputError
from kzoo.layers.part import Part, Tensor, register
from kzoo.layers.tokens import Tokens, are_tokens, with_padding

_POOLINGS = ("mean", "max", "sum")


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
    """The same for a dependency tree, from the index of each token's parent [B, T]: -1 for the root and for padding."""
    parents = tf.cast(parents, tf.int32)
    return graph_mask(tf.one_hot(parents, ops.shape(parents)[-1]), hops)


@register
class SetPooling(Part):
    """The "mean", "max" or "sum" of a row's tokens, in any order and with any padding: [B, T, D] -> [B, D]"""

    def __init__(self, kind: str = "mean", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if kind not in _POOLINGS:
            raise InputError(f"There is no pooling {kind!r}. Choose from {', '.join(_POOLINGS)}.")
        self.kind = kind

    def compute_mask(self, x: Tensor, previous_mask: Tensor | None) -> None:
        return None

    def call(self, x: Tensor, tokens: Tokens | None = None, mask: Tensor | None = None) -> Tensor:
        is_token = are_tokens(x, with_padding(tokens, mask))[..., None]
        if self.kind == "max":
            return tf.where(tf.reduce_any(is_token, 1), tf.reduce_max(tf.where(is_token, x, x.dtype.min), 1), 0)
        total = tf.reduce_sum(tf.where(is_token, tf.cast(x, tf.float32), 0.0), axis=1)
        count = tf.maximum(tf.reduce_sum(tf.cast(is_token, tf.float32), axis=1), 1.0)
        return tf.cast(total / count if self.kind == "mean" else total, x.dtype)
