"""Attention between two sequences, both ways at once."""

from typing import Any

import tensorflow as tf

from kzoo.layers.attention.masks import document_mask, softmax_over
from kzoo.layers.part import Part, Tensor, register
from kzoo.layers.tokens import Tokens, are_tokens, with_padding


@register
class SoftAlignment(Part):
    """Restates each token of `first` [B, T, D] as a mean of `second` [B, S, D], and the other way round.

    One matrix of dot products serves both (Parikh et al. 2016; Chen et al. 2017). The call returns the two, and with
    `return_weights` their float32 weights too, as a second pair: [B, T, S] and [B, S, T].
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def build(self, first_shape: Any = None) -> None:
        """There are no weights."""

    def compute_mask(self, first: Tensor, previous_mask: Tensor | None) -> None:
        return None

    def call(
        self,
        first: Tensor,
        second: Tensor,
        first_tokens: Tokens | None = None,
        second_tokens: Tokens | None = None,
        return_weights: bool = False,
        first_mask: Tensor | None = None,
        second_mask: Tensor | None = None,
    ) -> Any:
        ours, theirs = with_padding(first_tokens, first_mask), with_padding(second_tokens, second_mask)
        visible = are_tokens(first, ours)[..., None] & are_tokens(second, theirs)[:, None]
        if "document_ids" in ours and "document_ids" in theirs:
            visible &= document_mask(ours["document_ids"], theirs["document_ids"])
        scores = tf.matmul(first, second, transpose_b=True)
        weights = softmax_over(scores, visible), softmax_over(*map(tf.linalg.matrix_transpose, (scores, visible)))
        aligned = tuple(tf.matmul(tf.cast(w, x.dtype), x) for w, x in zip(weights, (second, first), strict=True))
        return (aligned, weights) if return_weights else aligned
