"""Attention to a few learned mixtures of the tokens."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.errors import InputError
from kzoo.layers.attention.chunks import summed_products
from kzoo.layers.attention.efficient import EfficientAttention
from kzoo.layers.linear import look_up
from kzoo.layers.part import Tensor, register
from kzoo.layers.tokens import Tokens, document_runs


@register
class LowRankAttention(EfficientAttention):
    """Projects a document's keys and values along its length, to `rank` of each (Wang et al. 2020).

    One matrix, with a row for each position below `max_length`, serves both and all heads. It starts by dealing the
    positions out in turn, so a text of up to `rank` tokens loses nothing. The weights that the call returns are those
    of the tokens, through that matrix: they need not be positive, or sum to 1.
    """

    def __init__(
        self, heads: int, head_width: int | None = None, *, max_length: int = 512, rank: int = 64, **options: Any
    ) -> None:
        super().__init__(heads, head_width, **options)
        if self.causal or self.radius is not None:
            raise InputError("LowRankAttention mixes all of a text's positions, so cannot be causal or have a radius.")
        self.max_length, self.rank = max_length, rank

    def build(self, x_shape: tuple[Any, ...], source_shape: tuple[Any, ...] | None = None) -> None:
        super().build(x_shape, source_shape)
        self.embeddings = self.add_weight(
            name="embeddings",
            shape=(self.max_length, self.rank),
            initializer=lambda shape, dtype: tf.constant(np.resize(np.eye(self.rank), shape), dtype),
            autocast=False,
        )

    def _mix_rows(self, query: Tensor, key: Tensor, value: Tensor, tokens: Tokens, training: bool) -> Tensor:
        if (query.shape[2] or 0) > self.max_length:  # XLA would clamp a lookup past the table without a word
            raise InputError(f"Sequences of {query.shape[2]} tokens are longer than the max_length, {self.max_length}.")
        projection = tf.where(tokens["padding_mask"][..., None], look_up(self.embeddings, tokens["positions"]), 0.0)
        in_document = functools.partial(summed_products, runs=document_runs(tokens), causal=False)
        weights = tf.nn.softmax(in_document(self._scaled(query), key, projection[:, None]))  # [B, H, T, rank]
        return in_document(self.attend.drop(weights, training=training), projection[:, None], value)
