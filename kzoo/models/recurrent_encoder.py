"""What recurrent encoders share."""

from typing import Any

from kzoo.layers import BiRecurrence, HeadTransform, Linear, describe_tokens
from kzoo.layers.part import Tensor
from kzoo.layers.tokens import Tokens, pick
from kzoo.models.backbone import as_inputs
from kzoo.models.encoder import Encoder
from kzoo.models.recurrent import Recurrent

Shown = dict[str, Tensor]  # intermediates, by name


class RecurrentEncoder(Recurrent, Encoder):
    """Bidirectional layers over the embeddings. A subclass defines `_pool`, and perhaps `_describe` and `_encode`."""

    learning_rate = 2e-3  # AdamW's, for a head and the backbone from scratch

    def __init__(self, config: Any, **kwargs: Any) -> None:
        super().__init__(config, **kwargs)
        self.blocks = self._stack(BiRecurrence, config.embedding_width)

    def _describe(self, inputs: dict[str, Tensor]) -> Tokens:
        return describe_tokens(inputs)

    def _encode(self, x: Tensor, tokens: Tokens, training: bool) -> tuple[Tensor, Shown]:
        return self._read(self.blocks, x, tokens, training), {}

    def _pool(self, sequence: Tensor, tokens: Tokens) -> tuple[Tensor, Shown]:
        raise NotImplementedError

    def embed(self, inputs: dict[str, Tensor], tokens: Tokens, training: bool = False) -> Tensor:
        return self._dropped(self.token_embedding(inputs["token_ids"]), training)

    def encode(
        self, x: Tensor, tokens: Tokens, at: Tensor | None = None, intermediates: bool = False, training: bool = False
    ) -> dict[str, Tensor]:
        sequence, shown = self._encode(x, tokens, training)
        outputs = {"sequence_output": sequence if at is None else pick(sequence, at)}
        return outputs | ({"hidden_states.0": x, **shown} if intermediates else {})

    def pool(self, sequence: Tensor, tokens: Tokens) -> Tensor:
        return self._pool(sequence, tokens)[0]

    def call(
        self, inputs: Any, at: Tensor | None = None, intermediates: bool = False, training: bool = False
    ) -> dict[str, Tensor]:
        inputs = as_inputs(inputs)
        tokens = self._describe(inputs)
        x = inputs["input_embeddings"] if "input_embeddings" in inputs else self.embed(inputs, tokens, training)
        outputs = self._encode_in_mode(x, tokens, at, intermediates, training)
        if at is None:
            outputs["pooled_output"], shown = self._pool(outputs["sequence_output"], tokens)
            outputs |= shown if intermediates else {}
        return outputs

    def finetuning_rate(self) -> float:
        return self.learning_rate * (0.25 if self.pretrained else 1)

    def masked_lm_transform(self) -> HeadTransform:
        return HeadTransform(Linear(self.config.embedding_width, init_std=self.config.width**-0.5), "tanh", None)
