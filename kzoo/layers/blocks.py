"""Transformer blocks. They are given their parts and only wire the residuals."""

from typing import Any

from keras import Layer

from kzoo.errors import InputError
from kzoo.layers.dropout import Dropout
from kzoo.layers.part import Part, Shape, Tensor, build_all, register
from kzoo.layers.tokens import Tokens, given_tokens, pick, pick_tokens, with_padding


class Block(Part):
    """What all blocks share."""

    def __init__(
        self,
        attention: Layer,
        feed_forward: Layer,
        attention_norm: Layer | None,
        feed_forward_norm: Layer | None,
        *,
        norm_first: bool = True,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.attention, self.attention_norm = attention, attention_norm
        self.feed_forward, self.feed_forward_norm = feed_forward, feed_forward_norm
        self.norm_first, self.dropout = norm_first, dropout
        self.drop = Dropout(dropout, dtype=self.dtype_policy)
        self.supports_masking = True

    def build(self, x_shape: Shape) -> None:
        build_all(x_shape, self.attention, self.attention_norm, self.feed_forward, self.feed_forward_norm)

    def values(self, x: Tensor, source: Tensor | None = None) -> dict[str, Tensor]:
        """What each head mixes when the block is called on `x`, [B, H, S, E], under "self" and "cross"."""
        own = {"self": self.attention.values(self._enter(self.attention_norm, x, {}))}
        return own if source is None else own | {"cross": self.cross_attention.values(source)}

    def _enter(self, norm: Layer | None, x: Tensor, tokens: Tokens) -> Tensor:
        return given_tokens(norm, x, tokens) if self.norm_first and norm is not None else x

    def _leave(self, norm: Layer | None, x: Tensor, update: Tensor, tokens: Tokens, training: bool) -> Tensor:
        x = x + self.drop(update, training=training)
        return given_tokens(norm, x, tokens) if not self.norm_first and norm is not None else x

    def _feed_forward(self, x: Tensor, tokens: Tokens, training: bool) -> Tensor:
        update = given_tokens(self.feed_forward, self._enter(self.feed_forward_norm, x, tokens), tokens)
        return self._leave(self.feed_forward_norm, x, update, tokens, training)


def attended(attention: Layer, return_weights: bool, *inputs: Any, **named: Any) -> tuple[Tensor, Tensor | None]:
    """The output, and the weights only if they are wanted: an efficient attention has none to hand."""
    found = attention(*inputs, return_weights=return_weights, **named)
    return found if return_weights else (found, None)


@register
class EncoderBlock(Block):
    """Self-attention, then a feed-forward layer, each with a residual and a norm (which may be None).

    With `norm_first` a norm comes before its sublayer; otherwise it comes after the residual, as in BERT.
    Given `at` [B, P], the call computes those positions alone and returns [B, P, D].
    """

    def call(
        self,
        x: Tensor,
        tokens: Tokens | None = None,
        at: Tensor | None = None,
        return_weights: bool = False,
        training: bool = False,
        mask: Tensor | None = None,
        x_mask: Tensor | None = None,
    ) -> Tensor:
        tokens = with_padding(tokens, mask, x_mask)
        normed = self._enter(self.attention_norm, x, tokens)
        if at is None:
            update, weights = attended(self.attention, return_weights, normed, tokens=tokens)
        else:
            x, keys, tokens = pick(x, at), tokens, pick_tokens(tokens, at)
            update, weights = attended(self.attention, return_weights, pick(normed, at), normed, tokens, keys)
        x = self._feed_forward(self._leave(self.attention_norm, x, update, tokens, training), tokens, training)
        return (x, weights) if return_weights else x


@register
class DecoderBlock(Block):
    """Causal self-attention, then attention to a `source` if the block has that part, then a feed-forward layer.

    With `return_weights` the call also returns a dictionary of weights, under "self" and "cross".
    """

    def __init__(
        self,
        attention: Layer,
        feed_forward: Layer,
        attention_norm: Layer | None,
        feed_forward_norm: Layer | None,
        *,
        cross_attention: Layer | None = None,
        cross_attention_norm: Layer | None = None,
        norm_first: bool = True,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        if not attention.causal:
            raise InputError("A decoder block must not see later tokens: give its attention causal=True.")
        super().__init__(
            attention, feed_forward, attention_norm, feed_forward_norm, norm_first=norm_first, dropout=dropout, **kwargs
        )
        self.cross_attention: Any = cross_attention
        self.cross_attention_norm = cross_attention_norm

    def build(self, x_shape: Shape, source_shape: Shape | None = None) -> None:
        super().build(x_shape)
        build_all(x_shape, self.cross_attention_norm)
        if self.cross_attention is not None and not self.cross_attention.built:
            self.cross_attention.build(x_shape, source_shape)

    def call(
        self,
        x: Tensor,
        source: Tensor | None = None,
        tokens: Tokens | None = None,
        source_tokens: Tokens | None = None,
        return_weights: bool = False,
        training: bool = False,
        mask: Tensor | None = None,
        x_mask: Tensor | None = None,
        source_mask: Tensor | None = None,
    ) -> Tensor:
        if (source is None) != (self.cross_attention is None):
            raise InputError("A decoder block takes a source if, and only if, it has cross_attention.")
        tokens, weights = with_padding(tokens, mask, x_mask), {}
        normed = self._enter(self.attention_norm, x, tokens)
        update, weights["self"] = attended(self.attention, return_weights, normed, tokens=tokens)
        x = self._leave(self.attention_norm, x, update, tokens, training)
        if self.cross_attention is not None:
            normed = self._enter(self.cross_attention_norm, x, tokens)
            queries = {name: value for name, value in tokens.items() if name != "attention_mask"}  # that one is [T, T]
            keys = with_padding(source_tokens, source_mask)
            update, weights["cross"] = attended(self.cross_attention, return_weights, normed, source, queries, keys)
            x = self._leave(self.cross_attention_norm, x, update, tokens, training)
        x = self._feed_forward(x, tokens, training)
        return (x, weights) if return_weights else x

    def decode(
        self, x: Tensor, positions: Tensor, state: Any, memory: Any = None, source_tokens: Tokens | None = None
    ) -> tuple[Tensor, Any]:
        """The call for new tokens alone. `state` is its attention's, and `memory` its cross-attention's."""
        update, state = self.attention.decode(self._enter(self.attention_norm, x, {}), positions, state)
        x = self._leave(self.attention_norm, x, update, {}, training=False)
        if self.cross_attention is not None:
            update = self.cross_attention.consult(
                self._enter(self.cross_attention_norm, x, {}), positions, memory, source_tokens
            )
            x = self._leave(self.cross_attention_norm, x, update, {}, training=False)
        return self._feed_forward(x, {}, training=False), state
