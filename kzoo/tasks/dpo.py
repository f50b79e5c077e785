"""Direct preference optimization (Rafailov et al. 2023)."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kzoo.data.batching import by_length, no_autograph
from kzoo.data.conversations import BATCH_SIZE, SEQ_LEN, Example, Padded, as_rows, tokenized
from kzoo.data.dataset import Dataset, Metadata
from kzoo.errors import InputError
from kzoo.io import ConversationRow
from kzoo.layers.part import Tensor
from kzoo.models import Decoder
from kzoo.tasks import inference
from kzoo.tasks.causal_lm import CausalLM
from kzoo.tasks.registry import register
from kzoo.tokenizers import Tokenizer
from kzoo.training.step import Batch
from kzoo.training.terms import Terms, weighted_term
from kzoo.training.vocabulary_loss import OutputLayer, token_log_probs, vocabulary_terms

_LEARNING_RATE_FACTOR = 0.1  # the loss is of a sum over a reply's tokens, and a small change of each moves it far
_SCORED_AT_ONCE = 4  # pairs


@register
class DPO(CausalLM):
    """Direct preference optimization (Rafailov et al. 2023): a `CausalLM` that learns to prefer the `chosen` replies.

    The loss is `-log sigmoid(beta * (chosen - rejected))`, where each term is a reply's log-probability minus its
    log-probability under the reference model. The reference is the model as it is when `make_dataset` is called. That
    scores each reply once, so training holds only one model. Dropout is off. The metric `accuracy` is how often the
    margin is above 0.

    Args:
        backbone: A `Decoder`, usually one that is fine-tuned on conversations already.
        tokenizer: Its tokenizer.
        beta: The higher it is, the closer the model stays to the reference.
        seq_len: The most tokens that the model reads at once. By default, the backbone's `max_length`.
        decoding: Default options for `generate` and `chat`.

    Example:
        model = kzoo.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        tuned = kzoo.tasks.DPO(model.backbone, model.tokenizer, beta=0.1)
        data = tuned.make_dataset("preferences.jsonl")  # with prompt, chosen and rejected
        tuned.compile()
        tuned.fit(data)
    """

    kind = "dpo"

    def __init__(
        self,
        backbone: Decoder,
        tokenizer: Tokenizer | None = None,
        *,
        beta: float = 0.1,
        seq_len: int | None = None,
        decoding: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not 0 < beta < float("inf"):
            raise InputError(f"beta must be a number above 0, not {beta!r}.")
        super().__init__(backbone, tokenizer, seq_len=seq_len, decoding=decoding, **kwargs)
        self.beta = beta

    def score(self, batch: Batch, training: bool) -> tuple[Any, Terms, Terms]:
        inputs, targets, weights = batch  # the inputs are [B, 2, T], with the chosen reply first
        if not isinstance(targets, dict):  # text or conversations
            return super().score(batch, training)
        has_dropout = any(x for name, x in dataclasses.asdict(self.backbone.config).items() if name.endswith("dropout"))
        hidden, layer = self._hidden(inputs, training and not has_dropout), OutputLayer(self._output_layer)
        log_probs = tf.reduce_sum(token_log_probs(targets["token_ids"], hidden, layer), axis=-1)  # [B, 2]
        rewards = self.beta * (log_probs - targets["reference"])
        margins = rewards[:, 0] - rewards[:, 1]
        loss, count = weighted_term(-tf.math.log_sigmoid(margins), weights)
        if training:
            # The gradient is that of a cross-entropy with these weights, which never holds all the logits at once.
            slopes = (self.beta * tf.sigmoid(-margins) * (1.0 if weights is None else weights))[:, None] * [1.0, -1.0]
            layer = OutputLayer(self._output_layer, self.trainable_weights)
            (weighted, _), *_ = vocabulary_terms(targets["token_ids"], hidden, layer, slopes, 0.0)
            loss += weighted - tf.stop_gradient(weighted)
        metrics = {"accuracy": weighted_term(margins > 0, weights), "margin": weighted_term(margins, weights)}
        return margins, {"loss": (loss, count)}, metrics | {"chosen_reward": weighted_term(rewards[:, 0], weights)}

    def _hidden(self, inputs: Mapping[str, Tensor], training: bool = False) -> Tensor:
        """[B, 2, T] -> [B, 2, T, D]"""
        shape = keras.ops.shape(inputs["token_ids"])
        flat = {name: tf.reshape(x, [-1, shape[2]]) for name, x in inputs.items()}
        hidden = self(flat, training=training, hidden_states=True)
        return tf.reshape(hidden, [*shape, hidden.shape[-1]])

    def make_dataset(
        self,
        data: Any,
        *,
        batch_size: int | None = None,
        training: bool = True,
        seed: int = 0,
        cache_dir: Any = None,
        seq_len: int | None = None,
        fixed_shapes: bool = False,
    ) -> Dataset:
        """Makes batches of preference pairs, with the model's present log-probabilities as the reference.

        The inputs are `token_ids` and `padding_mask` `[B, 2, T]`, with the chosen reply first.

        Args:
            data: Rows of `prompt`, `chosen` and `rejected`, in any form that `kzoo.data.conversations` takes. Plain
                conversations or raw text give a `CausalLM`'s batches.
            batch_size: The number B of pairs in a step. By default, 8.
            training: Whether to shuffle the pairs in each epoch.
            seed: Fixes their order.
            cache_dir: Where the tokens of raw text are kept.
            seq_len: The most tokens in a prompt with its reply. By default the model's, up to 2,048.
            fixed_shapes: Whether to pad every batch to one shape, as a TPU needs.
        """
        if not (rows := self._preferences(data)):
            return super().make_dataset(data, batch_size=batch_size, training=training, seed=seed, cache_dir=cache_dir)
        padded = Padded(self.examples(rows, seq_len), self._text_tokenizer.pad_id, fixed_shapes)
        reference = self._reply_log_probs(padded, self.precision if self.compiled else "float32")

        @no_autograph
        def take(index: Tensor) -> tuple[Any, Any]:
            inputs, targets = padded(2 * index[:, None] + [0, 1])
            return inputs, {"token_ids": targets, "reference": tf.gather(reference, index)}

        metadata = Metadata(self.kind, extra={"longest_conversation": int(padded.lengths.max())})
        lengths, size = padded.lengths.reshape(-1, 2).sum(axis=1), batch_size or BATCH_SIZE
        settings: dict[str, Any] = {"training": training, "fixed_shapes": fixed_shapes, "seed": seed}
        return by_length(take, np.ones(len(lengths), np.float32), lengths, metadata, batch_size=size, **settings)

    def score_data(
        self, data: Any, *, batch_size: int = 32, precision: str = "float32", cache_dir: Any = None
    ) -> dict[str, Any]:
        """Scores preference pairs without a reference, which a saved model no longer has.

        Returns:
            The `loss` on the chosen replies, and `preferred`: the fraction of pairs whose chosen reply is the likelier.
        """
        scores = super().score_data(data, batch_size=batch_size, precision=precision, cache_dir=cache_dir)
        if rows := self._preferences(data):
            padded = Padded(self.examples(rows), self._text_tokenizer.pad_id, fixed_shapes=False)
            chosen, rejected = self._reply_log_probs(padded, precision).T
            scores["preferred"] = float(np.mean(chosen > rejected))
        return scores

    def _preferences(self, data: Any) -> list[ConversationRow] | None:
        rows = None if self._is_text(data) else as_rows(data)
        if rows and 0 < sum(row.rejected is None for row in rows) < len(rows):
            raise InputError(
                "Some of the rows are preferences, and others plain conversations. Train on one kind at a time."
            )
        return rows if rows and rows[0].rejected else None

    def examples(self, rows: Sequence[ConversationRow], seq_len: int | None = None) -> list[Example]:
        """The chosen and the rejected example of each row by turns. Only the last reply of each counts."""
        both = [
            row._replace(messages=[*(message | {"weight": 0} for message in messages[:-1]), messages[-1]])
            for row in rows
            for messages in (row.messages, row.rejected or [])
        ]
        found = tokenized(both, self._text_tokenizer, seq_len or min(self.seq_len, SEQ_LEN))
        pairs = [[*chosen, *rejected] for chosen, rejected in zip(found[::2], found[1::2], strict=True)]
        if not (examples := [example for pair in pairs if len(pair) == 2 for example in pair]):
            raise InputError("No row has both a chosen and a rejected reply that the model can read.")
        return examples

    def _reply_log_probs(self, padded: Padded, precision: str) -> np.ndarray:
        """[N, 2]"""

        def summed(ids: Tensor, is_token: Tensor, targets: Tensor) -> Tensor:
            hidden = self._hidden({"token_ids": ids, "padding_mask": is_token})
            return tf.reduce_sum(token_log_probs(targets, hidden, OutputLayer(self._output_layer)), axis=-1)

        specs = [tf.TensorSpec([None, 2, None], dtype) for dtype in (tf.int32, tf.bool, tf.int32)]
        traced = inference.traced(self, "replies", summed, specs, precision)
        pairs = np.arange(len(padded.lengths)).reshape(-1, 2)
        order, found = np.argsort(padded.lengths[pairs].max(axis=1), kind="stable"), np.zeros(pairs.shape, np.float32)
        for rows in np.split(order, range(_SCORED_AT_ONCE, len(order), _SCORED_AT_ONCE)):
            inputs, targets = padded(pairs[rows])
            found[rows] = traced(inputs["token_ids"], inputs["padding_mask"], targets)
        return found

    def default_optimizer(self, name: str | None = None) -> keras.optimizers.Optimizer:
        optimizer = super().default_optimizer(name)
        optimizer.learning_rate = _LEARNING_RATE_FACTOR * optimizer.learning_rate
        return optimizer

    def lite_settings(self) -> dict[str, Any]:
        return super().lite_settings() | {"kind": CausalLM.kind}
