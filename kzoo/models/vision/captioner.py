"""The Transformer of `transformer.py`, with an image's patches as its source."""

import dataclasses
from typing import Any

from kzoo import layers
from kzoo.layers.part import Tensor
from kzoo.layers.tokens import Tokens
from kzoo.models.backbone import as_inputs
from kzoo.models.presets import register
from kzoo.models.seq2seq import transformer
from kzoo.models.vision.backbone import PixelsConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class CaptionerConfig(transformer.TransformerConfig, PixelsConfig):
    """A `TransformerConfig`, with the size of an image and of its patches. Each patch is one source token."""

    def row_bytes(self, seq_len: int, recompute: bool) -> int:
        return super().row_bytes(self.patches, recompute)

    def training_defaults(self) -> dict[str, Any]:
        return {"batch_size": 64}

    def parameter_count(self) -> int:
        return super().parameter_count() + (self.patch_width + 1 + self.patches) * self.width


_TINY = dataclasses.asdict(transformer.PRESETS["transformer-tiny"])
PRESETS = {"captioner-tiny": CaptionerConfig(**_TINY).replace(layers=3, inner_width=256, dropout=0.1)}


@register(PRESETS)
class Captioner(transformer.Transformer):
    """The call takes `images` [B, height, width, 3] in place of `encoder_token_ids`."""

    architecture = "captioner"
    config_class = CaptionerConfig

    def _make_stacks(self, decoder_layers: int, norm_first: bool) -> None:
        super()._make_stacks(decoder_layers, norm_first)
        config = self.config
        self.patches = layers.Patches(config.patch_size)
        self.patch_embedding = layers.Linear(config.width, init_std=config.patch_width**-0.5)
        self.patch_embedding.build((None, config.patch_width))
        self.patch_position_embedding = layers.LearnedPositions(config.patches, init_std=0.3)

    def _side(self, inputs: Any, stack: str) -> tuple[Tensor, Tokens]:
        if stack == "decoder":
            return super()._side(inputs, stack)
        pixels = self.config.normalised(as_inputs(inputs, ["images"])["images"], self.compute_dtype)
        return self.patch_position_embedding(self.patch_embedding(self.patches(pixels))), {}

    def tables_of_positions(self) -> list[str]:
        return []
