"""What backbones that write text share, and the decoder-only kind."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from keras import ops

from kzoo.layers import MultiHeadAttention, describe_tokens
from kzoo.layers.part import Tensor
from kzoo.layers.tokens import Tokens, counting_positions, pick
from kzoo.mode import current_mode
from kzoo.models import xla
from kzoo.models.backbone import Backbone, as_inputs


class Generative(Backbone):
    """A backbone that `kzoo.decoding` can search with. Every tensor of its context and its state has rows first."""

    copies = False  # whether it has an output for each place of the source too, after those of the vocabulary
    carried_size = 0  # the width of a `carried_state`, with which a row reads on where the last batch's ended
    has_side_outputs = False  # whether training needs that state of it, or `losses.NAME` [B, T] to add to the loss

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., D] -> float32 [..., V]"""
        return ops.cast(self.token_embedding.logits(hidden), "float32")

    def logits_of(self, outputs: dict[str, Tensor]) -> Tensor:
        """The same from all that the call returned."""
        return self.logits(outputs["sequence_output"])

    def prefill(self, inputs: Any, max_length: Tensor) -> tuple[Tensor, Any, Any]:
        """The first new token's log-probabilities [B, V], a fixed context, and a state for `max_length` tokens."""
        raise NotImplementedError

    def step(self, ids: Tensor, index: Tensor, state: Any, context: Any) -> tuple[Tensor, Any]:
        """Takes in a token [B] at its place [B] in each row. Returns the next's log-probabilities, and the state."""
        raise NotImplementedError

    def decoding_functions(self) -> tuple[Callable, Callable]:
        """`prefill` and `step` as the mode runs them. The search between the steps is never compiled."""
        if not current_mode().compiled:
            return self.prefill, self.step
        prefill = functools.partial(xla.padded_prefill, self.prefill, self.config.max_length)
        return prefill, functools.partial(xla.compiled, self.step)

    def _log_probs(self, hidden: Tensor) -> Tensor:
        """From the last block's output at one position, [B, 1, D]."""
        return tf.nn.log_softmax(self.logits((hidden if self.final_norm is None else self.final_norm(hidden))[:, 0]))


class Decoder(Generative):
    """A causal backbone. Its inputs and outputs are an `Encoder`'s, but that nothing is pooled.

    A subclass creates `token_embedding`, `blocks` and `final_norm`, and defines `embed`.
    """

    blocks: list[Any]

    def embed(self, inputs: dict[str, Tensor], tokens: Tokens, training: bool = False) -> Tensor:
        """The input of the first block, [B, T, D]."""
        raise NotImplementedError

    def encode(
        self, x: Tensor, tokens: Tokens, intermediates: bool = False, training: bool = False
    ) -> dict[str, Tensor]:
        """Runs the blocks on embeddings [B, T, D]."""
        return self._run(self.blocks, self.final_norm, x, {"tokens": tokens}, intermediates, training)

    def call(self, inputs: Any, intermediates: bool = False, training: bool = False) -> dict[str, Tensor]:
        inputs = as_inputs(inputs)
        tokens = describe_tokens(inputs)
        x = inputs["input_embeddings"] if "input_embeddings" in inputs else self.embed(inputs, tokens, training)
        return self.encode(x, tokens, intermediates, training)

    def attentions(self) -> dict[str, list[MultiHeadAttention]]:
        return {"decoder": [block.attention for block in self.blocks]}

    def prefill(self, inputs: Any, max_length: Tensor) -> tuple[Tensor, Any, Any]:
        """Any padding must come after the prompts."""
        inputs = as_inputs(inputs)
        ids = tf.convert_to_tensor(inputs["token_ids"])
        lengths = tf.reduce_sum(tf.cast(inputs.get("padding_mask", tf.ones_like(ids)), tf.int32), axis=1)
        state = [attention.state_for_prompts(lengths, max_length) for attention in self.attentions()["decoder"]]
        x, state = self._decode(ids, counting_positions(ids), state)
        return self._log_probs(pick(x, lengths[:, None] - 1)), {}, state

    def step(self, ids: Tensor, index: Tensor, state: Any, context: Any) -> tuple[Tensor, Any]:
        x, state = self._decode(ids[:, None], tf.cast(index, tf.int32)[:, None], state)
        return self._log_probs(x), state

    def _decode(self, ids: Tensor, positions: Tensor, state: list[Any]) -> tuple[Tensor, list[Any]]:
        x, state = self.embed({"token_ids": ids}, {"positions": positions}), list(state)
        for index, block in enumerate(self.blocks):
            x, state[index] = block.decode(x, positions, state[index])
        return x, state
