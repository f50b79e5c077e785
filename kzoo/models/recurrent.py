"""What all recurrent backbones share: their settings, their embeddings and their dropout."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import keras
import tensorflow as tf

from kzoo.layers import Embedding, MultiHeadAttention
from kzoo.layers.dropout import Dropout
from kzoo.layers.part import Tensor
from kzoo.layers.tokens import Tokens
from kzoo.models.backbone import Backbone, BackboneConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecurrentConfig(BackboneConfig):
    """`width` is that of a layer's output, with both directions together if it has two."""

    vocab_size: int = 8192
    layers: int = 1
    width: int = 256
    embedding_width: int = 128
    max_length: int = 8192  # no weight depends on it
    cell: Literal["lstm", "gru"] = "lstm"
    word_dropout: float = 0.0  # the share of tokens whose whole vector is dropped
    embedding_init_std: float = 0.2

    def row_bytes(self, seq_len: int, recompute: bool) -> int:
        return 4 * seq_len * 8 * self.width * self.layers

    def _cell_count(self, inputs: int, units: int) -> int:
        return 4 * units * (inputs + units + 1) if self.cell == "lstm" else 3 * units * (inputs + units + 2)

    def _stack_count(self, inputs: int, directions: int = 1, layers: int | None = None) -> int:
        widths = [inputs, *[self.width] * ((layers or self.layers) - 1)]
        return directions * sum(self._cell_count(width, self.width // directions) for width in widths)


class Recurrent(Backbone):
    """It has no heads, and `recompute` changes nothing in it."""

    def __init__(self, config: Any, **kwargs: Any) -> None:
        super().__init__(config, **kwargs)
        self.token_embedding = Embedding(config.vocab_size, config.embedding_width, config.embedding_init_std)
        self.word_drop, self.drop = Dropout(config.word_dropout), Dropout(config.dropout)

    def _stack(self, make: Callable[[int, str], keras.layers.Layer], inputs: int) -> list[Any]:
        """`config.layers` built layers, of which the first reads `inputs` features."""
        layers = [make(self.config.width, self.config.cell) for _ in range(self.config.layers)]
        for layer in layers:
            layer.build((None, None, inputs if layer is layers[0] else self.config.width))
        return layers

    def _dropped(self, embeddings: Tensor, training: bool) -> Tensor:
        kept = self.word_drop(tf.ones_like(embeddings[..., :1]), training=training)
        return self.drop(tf.cast(embeddings, kept.dtype) * kept, training=training)

    def _read(self, blocks: list[Any], x: Tensor, tokens: Tokens, training: bool) -> Tensor:
        """Runs bidirectional layers, each followed by dropout."""
        for block in blocks:
            x = self.drop(block(x, tokens), training=training)
        return x

    def attentions(self) -> dict[str, list[MultiHeadAttention]]:
        return {}

    def pretraining_rate(self) -> float:
        return 6e-3 * min(1.0, 512 / self.config.width)
