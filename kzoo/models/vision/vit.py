"""The Vision Transformer (Dosovitskiy et al. 2021), and a small one for small images."""

import dataclasses
from typing import Any

import tensorflow as tf
from keras import ops

from kzoo import layers
from kzoo.layers.part import Tensor
from kzoo.layers.tokens import Tokens
from kzoo.models.presets import register
from kzoo.models.vision.backbone import Vision, VisionConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class VitConfig(VisionConfig):
    """An image of `image_height` by `image_width` pixels is cut into squares of `patch_size`, one token each."""

    @property
    def tokens(self) -> int:
        return self.patches + 1

    def parameter_count(self) -> int:
        return super().parameter_count() + (self.tokens + 1) * self.width


PRESETS = {
    "vit-tiny": VitConfig(),
    "vit-base": VitConfig(
        layers=12, width=768, heads=12, inner_width=3072, image_height=224, image_width=224, patch_size=16
    ),
}


@register(PRESETS)
class Vit(Vision):
    """A learned first token goes before the patches, and is what is pooled."""

    architecture = "vit"
    config_class = VitConfig
    pools_first_token = True

    def __init__(self, config: VitConfig, **kwargs: Any) -> None:
        super().__init__(config, **kwargs)
        self.class_embedding = layers.Embedding(1, config.width, config.init_std)
        self.position_embedding = layers.LearnedPositions(config.tokens, init_std=0.2)
        self.build()

    def embed(self, inputs: dict[str, Tensor], tokens: Tokens, training: bool = False) -> Tensor:
        x = self._embedded_patches(inputs)  # [B, T - 1, D]
        x = tf.concat([self.class_embedding(ops.zeros((ops.shape(x)[0], 1), "int32")), x], axis=1)
        return self.embedding_dropout(self.position_embedding(x), training=training)

    def pool(self, sequence: Tensor, tokens: Tokens) -> Tensor:
        return sequence[:, 0]
