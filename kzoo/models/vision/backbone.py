"""The configs and the base class of the backbones that read images or video clips."""

import dataclasses
from typing import Any, ClassVar

import tensorflow as tf

from kzoo import layers
from kzoo.errors import InputError
from kzoo.io.images.pixels import as_fractions
from kzoo.layers.dropout import Dropout
from kzoo.layers.part import Tensor
from kzoo.models import xla
from kzoo.models.backbone import BlocksConfig
from kzoo.models.encoders.encoder import Encoder


@dataclasses.dataclass(frozen=True, kw_only=True)
class PixelsConfig(BlocksConfig):
    """The settings of every Transformer that reads images, besides those of `BlocksConfig`.

    Args:
        image_height: The height of the model's input in pixels. `infer` and `kzoo.data` resize images to it.
        image_width: The width of the model's input in pixels.
        patch_size: The side of a square patch, which becomes one token. It must divide the height and the width.
        pixel_mean: Each RGB value, from 0 to 1, is normalized as `(value - pixel_mean) / pixel_std`.
        pixel_std: The divisor in that normalization.

    Example:
        config = kzoo.models.preset_config("vit-tiny", image_height=32, image_width=32, patch_size=4)
    """

    reads = "images"

    image_height: int = 28
    image_width: int = 28
    patch_size: int = 7
    pixel_mean: float = 0.5
    pixel_std: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_height % self.patch_size or self.image_width % self.patch_size or not self.pixel_std:
            raise InputError(
                f"patch_size, {self.patch_size}, must divide image_height and image_width, {self.image_height} and "
                f"{self.image_width}, and pixel_std must be above 0."
            )

    @property
    def size(self) -> tuple[int, ...]:
        """The shape of an input, without its channels."""
        return self.image_height, self.image_width

    @property
    def patches(self) -> int:
        """The number of patches in an image, or in a frame."""
        return self.image_height * self.image_width // self.patch_size**2

    @property
    def patch_frames(self) -> int:
        """How many frames a patch spans."""
        return 1

    @property
    def patch_width(self) -> int:
        return 3 * self.patch_frames * self.patch_size**2

    def input_specs(self, length: int | None = None) -> dict[str, tf.TensorSpec]:
        return {self.reads: tf.TensorSpec([None, *self.size, 3], tf.uint8)}

    def normalised(self, pixels: Tensor, dtype: str) -> Tensor:
        """From grey or RGB, with whole numbers from 0 to 255, or floats from 0 to 1 or to 255."""
        if tuple(pixels.shape[1:]) not in [(*self.size, *channels) for channels in ((), (1,), (3,))]:
            raise InputError(
                f"The model reads {self.reads} of {list(self.size)}, grey or with 3 channels last, not "
                f"{list(pixels.shape[1:])}. Its infer() and kzoo.data resize them."
            )
        values = (as_fractions(tf.convert_to_tensor(pixels)) - self.pixel_mean) / self.pixel_std
        values = values if values.shape.rank > 1 + len(self.size) else values[..., None]
        return tf.cast(values + tf.zeros(3), dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionConfig(PixelsConfig):
    """The settings of an encoder of images or clips, which has no vocabulary."""

    vocab_size: ClassVar[int] = 0  # type: ignore[misc]
    max_length: ClassVar[int] = 128  # type: ignore[misc]  # only as a task's default `seq_len`, which goes unused

    layers: int = 4
    width: int = 128
    heads: int = 4
    inner_width: int = 256
    dropout: float = 0.0
    attention_dropout: float = 0.0
    norm_epsilon: float = 1e-6

    @property
    def tokens(self) -> int:
        """The number of tokens that the blocks work on."""
        raise NotImplementedError

    def row_bytes(self, seq_len: int, recompute: bool) -> int:
        return super().row_bytes(self.tokens, recompute)

    def training_defaults(self) -> dict[str, Any]:
        return {} if self.published else {"batch_size": 128, "epochs": 8}

    def _block_count(self) -> int:
        d, f = self.width, self.inner_width
        return 4 * (d * d + d) + (2 * d * f + f + d) + 4 * d

    def parameter_count(self) -> int:
        """Counts the patches' projection, the blocks and the last norm."""
        return (self.patch_width + 3) * self.width + self.layers * self._block_count()


class Vision(Encoder):
    """The base class of encoders of `images` [B, height, width, 3] or `clips` [B, frames, height, width, 3].

    A subclass makes its own layers, calls `build`, and defines `embed` and `pool`.
    """

    def __init__(self, config: VisionConfig, **kwargs: Any) -> None:
        super().__init__(config, **kwargs)
        self.patches = layers.Patches(config.patch_size, config.patch_frames)
        self.patch_embedding = layers.Linear(config.width, init_std=config.init_std)
        self.patch_embedding.build((None, config.patch_width))
        self.embedding_dropout = Dropout(config.dropout)
        self.blocks = [
            layers.EncoderBlock(
                self._attention(), self._feed_forward(), self._norm(), self._norm(), dropout=config.dropout
            )
            for _ in range(config.layers)
        ]
        self.final_norm = self._norm()

    def _attention(self, kind: Any = layers.MultiHeadAttention, **own: Any) -> layers.MultiHeadAttention:
        return kind(self.config.heads, dropout=self.config.attention_dropout, init_std=self.config.init_std, **own)

    def _feed_forward(self) -> layers.FeedForward:
        return layers.FeedForward(self.config.inner_width, self.config.activation, init_std=self.config.init_std)

    def _norm(self) -> layers.LayerNorm:
        return layers.LayerNorm(self.config.norm_epsilon)

    def _embedded_patches(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.patch_embedding(self.patches(self.config.normalised(inputs[self.config.reads], self.compute_dtype)))

    def _encode_compiled(self, *arguments: Any) -> dict[str, Tensor]:
        return xla.compiled(self.encode, *arguments)  # its sequences have one length, so it needs no padding

    def tables_of_positions(self) -> list[str]:
        return []

    def finetuning_optimizer(self) -> str:
        return "adamw" if self.pretrained else "muon"

    def finetuning_rate(self) -> float:
        return super().finetuning_rate() if self.pretrained else 1e-3 * min(1.0, 256 / self.config.width)
