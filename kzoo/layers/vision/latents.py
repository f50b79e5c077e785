"""A few learned vectors that read a long input."""

from typing import Any

import tensorflow as tf
from keras import Layer, ops

from kzoo.layers.initializers import normal
from kzoo.layers.part import Part, Shape, Tensor, build_all, register
from kzoo.layers.tokens import Tokens, with_padding


@register
class LatentBottleneck(Part):
    """`count` learned vectors attend to `x`, and go through a feed-forward layer (Jaegle et al. 2021).

    [B, T, D'] -> [B, count, width], at a cost that grows in step with T. Each norm comes before its sublayer.
    """

    def __init__(
        self,
        count: int,
        width: int,
        attention: Layer,
        feed_forward: Layer,
        *,
        latent_norm: Layer,
        source_norm: Layer,
        feed_forward_norm: Layer,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.count, self.width, self.attention, self.feed_forward = count, width, attention, feed_forward
        self.latent_norm, self.source_norm, self.feed_forward_norm = latent_norm, source_norm, feed_forward_norm

    def build(self, x_shape: Shape) -> None:
        shape = None, self.count, self.width
        self.embeddings = self.add_weight(name="embeddings", shape=shape[1:], initializer=normal(0.02))
        self.attention.build(shape, x_shape)
        build_all(shape, self.latent_norm, self.feed_forward_norm, self.feed_forward)
        build_all(x_shape, self.source_norm)

    def compute_mask(self, x: Tensor, previous_mask: Tensor | None) -> None:
        return None

    def call(self, x: Tensor, tokens: Tokens | None = None, mask: Tensor | None = None) -> Tensor:
        latents = tf.tile(ops.cast(self.embeddings, x.dtype)[None], [ops.shape(x)[0], 1, 1])
        keys = with_padding(tokens, mask)
        latents += self.attention(self.latent_norm(latents), self.source_norm(x), source_tokens=keys)
        return latents + self.feed_forward(self.feed_forward_norm(latents))
