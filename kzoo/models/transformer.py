"""The encoder-decoder of Vaswani et al. 2017, and a small one for small corpora."""

import dataclasses
from typing import Any, Literal

import tensorflow as tf

from kzoo import layers
from kzoo.layers.dropout import Dropout
from kzoo.layers.part import Tensor, register
from kzoo.layers.tokens import Tokens
from kzoo.models.backbone import Activation, BackboneConfig, as_inputs
from kzoo.models.decoder import Generative


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig(BackboneConfig):
    """The defaults are the paper's base model. `layers` counts those of the encoder, and again of the decoder."""

    vocab_size: int = 37_000
    layers: int = 6
    width: int = 512
    heads: int = 8
    inner_width: int = 2048
    max_length: int = 1024
    activation: Activation = "relu"
    attention_dropout: float = 0.0
    norm_epsilon: float = 1e-6
    norm_first: bool = False
    # How it is trained.
    recipe: Literal["paper", "muon"] = "paper"
    label_smoothing: float = 0.1
    averaged_checkpoints: int = 5

    def parameter_count(self) -> int:
        d, f = self.width, self.inner_width
        pair_of_blocks = 12 * d * d + 2 * (2 * d * f + f + d) + 10 * d
        return self.vocab_size * d + self.layers * pair_of_blocks + 4 * d * self.norm_first


PRESETS = {
    "transformer-tiny": TransformerConfig(
        vocab_size=4096,
        layers=4,
        width=128,
        heads=4,
        inner_width=384,
        norm_first=True,
        dropout=0.15,
        init_std=0.04,
        recipe="muon",
    ),
    "transformer-base": TransformerConfig(),
    "transformer-big": TransformerConfig(width=1024, heads=16, inner_width=4096, dropout=0.3, averaged_checkpoints=20),
}


@register
class Transformer(Generative):
    """Sinusoidal positions, and one table for the source, the target and the output layer.

    The call takes `encoder_token_ids` [B, S] and `decoder_token_ids` [B, T], and a `padding_mask` for either under
    the same prefix. It returns `sequence_output` [B, T, D] and `encoder_sequence_output` [B, S, D]. With
    `intermediates` it adds each stack's `hidden_states.N` and `attention_weights.N`, the encoder's with its prefix,
    and `cross_attention_weights.N` [B, H, T, S].
    """

    architecture = "transformer"
    config_class = TransformerConfig

    def __init__(self, config: TransformerConfig, **kwargs: Any) -> None:
        super().__init__(config, **kwargs)
        self.token_embedding = layers.Embedding(config.vocab_size, config.width, config.width**-0.5)
        self.position_embedding = layers.SinusoidalPositions()
        self.encoder_dropout, self.decoder_dropout = (Dropout(config.dropout) for _ in range(2))
        wiring: dict[str, Any] = {"norm_first": config.norm_first, "dropout": config.dropout}
        self.encoder_blocks = [layers.EncoderBlock(*self._block_parts(), **wiring) for _ in range(config.layers)]
        self.decoder_blocks = [
            layers.DecoderBlock(
                *self._block_parts(causal=True),
                cross_attention=self._attention(),
                cross_attention_norm=self._norm(),
                **wiring,
            )
            for _ in range(config.layers)
        ]
        self.encoder_norm, self.final_norm = (self._norm() if config.norm_first else None for _ in range(2))
        self.build()

    def _norm(self) -> layers.LayerNorm:
        return layers.LayerNorm(self.config.norm_epsilon)

    def _attention(self, causal: bool = False) -> layers.MultiHeadAttention:
        config = self.config
        return layers.MultiHeadAttention(
            config.heads, causal=causal, use_bias=False, dropout=config.attention_dropout, init_std=config.init_std
        )

    def _block_parts(self, causal: bool = False) -> tuple[Any, Any, Any, Any]:
        config = self.config
        feed_forward = layers.FeedForward(config.inner_width, config.activation, init_std=config.init_std)
        return self._attention(causal), feed_forward, self._norm(), self._norm()

    def embed(self, inputs: dict[str, Tensor], tokens: Tokens) -> Tensor:
        """The input of either stack before dropout, [B, T, D]."""
        x = self.token_embedding(inputs["token_ids"]) * self.config.width**0.5
        return self.position_embedding(x, tokens.get("positions"))

    def encode(
        self, x: Tensor, tokens: Tokens, intermediates: bool = False, training: bool = False
    ) -> dict[str, Tensor]:
        """Runs the encoder on embeddings [B, S, D]."""
        x = self.encoder_dropout(x, training=training)
        return self._run(self.encoder_blocks, self.encoder_norm, x, {"tokens": tokens}, intermediates, training)

    def _side(self, inputs: Any, prefix: str) -> tuple[Tensor, Tokens]:
        inputs = as_inputs(inputs, [f"{prefix}token_ids"])
        own = {name.removeprefix(prefix): value for name, value in inputs.items() if name.startswith(prefix)}
        tokens = layers.describe_tokens(own)
        return self.embed(own, tokens), tokens

    def call(self, inputs: Any, intermediates: bool = False, training: bool = False) -> dict[str, Tensor]:
        (source, source_tokens), (x, tokens) = self._side(inputs, "encoder_"), self._side(inputs, "decoder_")
        encoded = self.encode(source, source_tokens, intermediates, training)
        x, arguments = self.decoder_dropout(x, training=training), {"tokens": tokens, "source_tokens": source_tokens}
        outputs = self._run(
            self.decoder_blocks, self.final_norm, x, arguments, intermediates, training, encoded["sequence_output"]
        )
        return outputs | {f"encoder_{name}": value for name, value in encoded.items()}

    def prefill(self, inputs: Any, max_length: Tensor) -> tuple[Tensor, Any, Any]:
        """`decoder_token_ids` [B, 1] holds the start token. The context is the source's keys and values."""
        source, tokens = self._side(inputs, "encoder_")
        source = self.encode(source, tokens)["sequence_output"]
        memories = [block.cross_attention.remember(source, tokens) for block in self.decoder_blocks]
        start = tf.cast(inputs["decoder_token_ids"], tf.int32)[:, 0]
        state = [block.attention.empty_state(tf.shape(start)[0], max_length) for block in self.decoder_blocks]
        context = {"memories": memories, "tokens": tokens}
        log_probs, state = self.step(start, tf.zeros_like(start), state, context)
        return log_probs, context, state

    def step(self, ids: Tensor, index: Tensor, state: Any, context: Any) -> tuple[Tensor, Any]:
        positions, state = tf.cast(index, tf.int32)[:, None], list(state)
        x = self.embed({"token_ids": ids[:, None]}, {"positions": positions})  # [B, 1, D]
        for at, (block, memory) in enumerate(zip(self.decoder_blocks, context["memories"], strict=True)):
            x, state[at] = block.decode(x, positions, state[at], memory, context["tokens"])
        return self._log_probs(x), state

    def pretraining_rate(self) -> float:
        return 4e-3 * min(1.0, 256 / self.config.width)
