"""Attention with one head and any score, as recurrent models have it."""

from typing import Any

import keras
import tensorflow as tf

from kzoo.layers.attention.scores import score_named
from kzoo.layers.masks import softmax_over
from kzoo.layers.part import Part, Shape, Tensor, build_all, register
from kzoo.layers.tokens import Tokens, are_tokens, counting_positions, with_padding

Memory = dict[str, Tensor]  # "keys", "values" [B, S, D] and "are_tokens" [B, S]


@register
class ScoredAttention(Part):
    """For each of `query` [B, T, Q], the mean of `source` [B, S, D] under the softmax of a score: [B, T, D]

    `source_tokens` may have a `padding_mask`. With `return_weights`, the call also returns the weights [B, T, S].

    Args:
        score: "dot", "scaled_dot", "bilinear" or "additive", or a layer such as `AdditiveScore`.
        window: a `MonotonicWindow` or a `PredictedWindow`.
    """

    def __init__(
        self, score: str | keras.layers.Layer = "additive", window: keras.layers.Layer | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.score: Any = score_named(score, dtype=self.dtype_policy) if isinstance(score, str) else score
        self.window = window
        self.supports_masking = True

    def build(self, query_shape: Shape, source_shape: Shape) -> None:
        if not self.score.built:
            self.score.build(query_shape, source_shape)
        build_all(query_shape, self.window)

    def call(
        self,
        query: Tensor,
        source: Tensor,
        source_tokens: Tokens | None = None,
        return_weights: bool = False,
        source_mask: Tensor | None = None,
    ) -> Tensor:
        memory = self.remember(tf.identity(source), with_padding(source_tokens, source_mask))
        mixed, weights = self.recall(tf.identity(query), memory)  # the copies have no Keras mask
        return (mixed, weights) if return_weights else mixed

    def remember(self, source: Tensor, source_tokens: Tokens) -> Memory:
        """All that does not depend on the queries."""
        return {"keys": self.score.keys(source), "values": source, "are_tokens": are_tokens(source, source_tokens)}

    def recall(
        self, query: Tensor, memory: Memory, positions: Tensor | None = None, **for_score: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The output and the float32 weights. A window follows the queries' `positions` [B, T]."""
        visible, factor, values = memory["are_tokens"][:, None], 1.0, memory["values"]
        if self.window is not None:
            positions = counting_positions(query) if positions is None else positions
            inside, factor = self.window(query, positions, memory["are_tokens"])
            visible &= inside
        weights = softmax_over(self.score(query, memory["keys"], **for_score), visible) * factor
        return tf.matmul(tf.cast(weights, values.dtype), values), weights
