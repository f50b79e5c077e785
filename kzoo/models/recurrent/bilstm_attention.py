"""A sentence encoder: a bidirectional LSTM with attention pooling (Zhou et al. 2016)."""

import dataclasses
from typing import Any

from kzoo.layers import AttentionPooling
from kzoo.layers.part import Tensor
from kzoo.layers.tokens import Tokens
from kzoo.models.presets import register
from kzoo.models.recurrent.backbone import RecurrentConfig, RecurrentEncoder, Shown


@dataclasses.dataclass(frozen=True, kw_only=True)
class BilstmAttentionConfig(RecurrentConfig):
    """`width` is that of both directions together. The defaults drop much, to suit a small labelled data set."""

    vocab_size: int = 8000
    width: int = 64
    dropout: float = 0.5
    word_dropout: float = 0.5
    embedding_init_std: float = 0.02

    def parameter_count(self) -> int:
        e = self.embedding_width
        return self.vocab_size * e + self._stack_count(e, 2) + self.width * (self.width + 2)

    def training_defaults(self) -> dict[str, Any]:
        return {"batch_size": 64, "epochs": 7}


PRESETS = {"bilstm-attention": BilstmAttentionConfig()}


@register(PRESETS)
class BilstmAttention(RecurrentEncoder):
    """With `intermediates` the call adds the pooling's `word_weights` [B, T]."""

    architecture = "bilstm_attention"
    config_class = BilstmAttentionConfig
    learning_rate = 3e-3

    def __init__(self, config: BilstmAttentionConfig, **kwargs: Any) -> None:
        super().__init__(config, **kwargs)
        self.pooling = AttentionPooling()
        self.build()

    def _pool(self, sequence: Tensor, tokens: Tokens) -> tuple[Tensor, Shown]:
        pooled, weights = self.pooling(sequence, tokens, return_weights=True)
        return pooled, {"word_weights": weights}
