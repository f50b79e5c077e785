"""How well a query suits a key.

A score's `keys` does what does not depend on the query, once for a source [B, S, D]. Its call takes queries [B, T, Q]
and those keys, and returns [B, T, S].
"""

from typing import Any

import tensorflow as tf
from keras import ops

from kzoo.errors import InputError
from kzoo.layers.linear import built_linear
from kzoo.layers.part import Part, Tensor, register
from kzoo.layers.starting_weights import normal


@register
class DotScore(Part):
    """`query · key`, over the root of their width if `scaled`."""

    def __init__(self, scaled: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scaled = scaled

    def build(self, query_shape: tuple[Any, ...], keys_shape: tuple[Any, ...]) -> None:
        if query_shape[-1] != keys_shape[-1]:
            raise InputError(f"A dot score needs queries as wide as keys, not {query_shape[-1]} and {keys_shape[-1]}.")

    def keys(self, source: Tensor) -> Tensor:
        return source

    def call(self, query: Tensor, keys: Tensor) -> Tensor:
        return tf.matmul(query * query.shape[-1] ** -0.5 if self.scaled else query, keys, transpose_b=True)


@register
class BilinearScore(DotScore):
    """`query · W key`: the "general" score of Luong et al. 2015."""

    def build(self, query_shape: tuple[Any, ...], keys_shape: tuple[Any, ...]) -> None:
        self.key = built_linear(keys_shape[-1], query_shape[-1], use_bias=False, dtype=self.dtype_policy)

    def keys(self, source: Tensor) -> Tensor:
        return self.key(source)


@register
class AdditiveScore(Part):
    """`v · tanh(W query + U key + b)` (Bahdanau et al. 2015), through `width` features: by default, the keys'.

    With `uses_coverage`, the call takes the attention that each key has had so far, `coverage` [B, T, S], and adds
    a learned vector times that inside the tanh (See et al. 2017).
    """

    def __init__(self, width: int | None = None, uses_coverage: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width, self.uses_coverage = width, uses_coverage

    def build(self, query_shape: tuple[Any, ...], keys_shape: tuple[Any, ...]) -> None:
        width = self.width or keys_shape[-1]
        self.query = built_linear(query_shape[-1], width, use_bias=False, dtype=self.dtype_policy)
        self.key = built_linear(keys_shape[-1], width, dtype=self.dtype_policy)
        self.vector = self.add_weight(name="vector", shape=(width,), initializer=normal(width**-0.5))
        if self.uses_coverage:
            self.coverage = self.add_weight(name="coverage", shape=(width,), initializer="zeros")

    def keys(self, source: Tensor) -> Tensor:
        return self.key(source)

    def call(self, query: Tensor, keys: Tensor, coverage: Tensor | None = None) -> Tensor:
        x = self.query(query)[:, :, None] + keys[:, None]  # [B, T, S, width]
        if coverage is not None:
            x += coverage[..., None] * ops.cast(self.coverage, x.dtype)
        return tf.reduce_sum(tf.tanh(x) * ops.cast(self.vector, x.dtype), axis=-1)


def score_named(name: str, **kwargs: Any) -> Part:
    makers = {
        "dot": lambda: DotScore(**kwargs),
        "scaled_dot": lambda: DotScore(scaled=True, **kwargs),
        "bilinear": lambda: BilinearScore(**kwargs),
        "additive": lambda: AdditiveScore(**kwargs),
    }
    if name not in makers:
        raise InputError(f"There is no score {name!r}. Choose from {', '.join(makers)}.")
    return makers[name]()
