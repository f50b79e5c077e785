"""An encoder whose parts are chosen by name, and the published variants that it makes."""

import dataclasses
from typing import ClassVar, Literal

import keras

from kzoo import layers
from kzoo.layers.part import Tensor
from kzoo.layers.tokens import Tokens, pick
from kzoo.models.backbone import BackboneConfig
from kzoo.models.composed.backbone import Composed
from kzoo.models.composed.parts import PartsConfig
from kzoo.models.encoders.encoder import Encoder
from kzoo.models.presets import register


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComposedEncoderConfig(PartsConfig):
    """docs/variants.md describes the parts. `pooling` says how the tokens' vectors become one for the text."""

    causal = False

    vocab_size: int = 8192
    width: int = 256
    inner_width: int = 512
    max_length: int = 8192
    pooling: Literal["mean", "max", "sum", "first"] = "mean"


PRESETS = {
    "plain-mini": ComposedEncoderConfig(),
    "longformer-mini": ComposedEncoderConfig(attention="window"),
    "reformer-mini": ComposedEncoderConfig(attention="lsh", wiring="reversible"),
    # These two cannot single out a neighbour, so with rotary positions they stay near the unigram loss.
    "linear-mini": ComposedEncoderConfig(attention="linear", positions="convolved"),
    "linformer-mini": ComposedEncoderConfig(attention="low_rank", positions="convolved"),
    "universal-mini": ComposedEncoderConfig(wiring="universal"),
}


@register(PRESETS)
class ComposedEncoder(Composed, Encoder):
    """It ignores `segment_ids`. With `wiring=universal`, its intermediates include each token's `steps` [B, T]."""

    architecture = "composed_encoder"
    config_class: ClassVar[type[BackboneConfig]] = ComposedEncoderConfig
    finetuning_factor = 3.0

    def _make_ends(self) -> None:
        super()._make_ends()
        self.pooling = None if self.pools_first_token else layers.SetPooling(self.config.pooling)

    def encode(
        self, x: Tensor, tokens: Tokens, at: Tensor | None = None, intermediates: bool = False, training: bool = False
    ) -> dict[str, Tensor]:
        outputs = self._stack(x, tokens, intermediates, training)  # most parts work on whole sequences only
        return outputs if at is None else {"sequence_output": pick(outputs["sequence_output"], at)}

    @property
    def pools_first_token(self) -> bool:
        return self.config.pooling == "first"

    def pool(self, sequence: Tensor, tokens: Tokens) -> Tensor:
        return sequence[:, 0] if self.pooling is None else self.pooling(sequence, tokens)

    def masked_lm_transform(self) -> layers.HeadTransform:
        return self._transform(self.config.token_width)

    def classifier_transform(self) -> keras.layers.Layer:
        return self._transform(self.config.width)

    def _transform(self, width: int) -> layers.HeadTransform:
        dense = layers.Linear(width, False, self.config.init_std)
        return layers.HeadTransform(dense, self.config.activation, layers.LayerNorm(self.config.norm_epsilon, False))

    def pretraining_rate(self) -> float:
        return min(8e-3, 6e-3 * 256 / self.config.width)
