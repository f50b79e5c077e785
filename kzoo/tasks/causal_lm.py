"""Language modelling: predicting each token from those before it."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from kzoo.data.dataset import Metadata
from kzoo.decoding import Options, search
from kzoo.decoding.window import with_window
from kzoo.layers.part import Tensor, register
from kzoo.mode import current_mode
from kzoo.models import Decoder
from kzoo.tasks.generator import Generator
from kzoo.tokenizers import Tokenizer
from kzoo.training.terms import Terms, class_terms

log = logging.getLogger("kzoo")

DEFAULT_NEW_TOKENS = 100


@register
class CausalLM(Generator):
    """The call returns logits [B, T, V] for the token after each position. `generate` writes on from prompts.

    Args:
        seq_len: the most tokens that it reads at once: the backbone's `max_length`, until `fit` takes the data's.
            A longer prompt is cut to its end.
        decoding: defaults for `generate`.
    """

    kind = data_function = "causal_lm"
    backbone_kind = Decoder
    continues_text = True

    def __init__(
        self,
        backbone: Decoder,
        tokenizer: Tokenizer | None = None,
        *,
        seq_len: int | None = None,
        decoding: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, tokenizer, seq_len, decoding, **kwargs)
        self.seq_len = seq_len or backbone.config.max_length

    def loss_terms(self, targets: Any, logits: Any, weights: Any) -> tuple[Terms, Terms]:
        loss, accuracy = class_terms(targets, logits, weights)
        return {"loss": loss}, {"accuracy": accuracy}

    def _require_suitable(self, metadata: Metadata) -> None:
        if self.carried_size and not metadata.in_order:
            log.warning("Each row starts from an empty state. To carry it on, use kzoo.data.causal_lm(in_order=True).")

    def default_limits(self, ids: tf.RaggedTensor) -> Tensor:
        return tf.fill([ids.nrows()], DEFAULT_NEW_TOKENS)

    def search(self, ids: tf.RaggedTensor, options: Options, **hooks: Any) -> dict[str, Tensor]:
        tokenizer: Any = self.tokenizer
        lengths = ids.row_lengths()
        # An empty prompt starts a document, as the end of the one before does in training.
        starts = tf.cast(lengths == 0, tf.int64)
        starts = tf.RaggedTensor.from_row_lengths(
            tf.fill([tf.reduce_sum(starts)], tokenizer.end_id), starts, validate=False
        )
        prompts = tf.concat([starts, ids[:, -self.seq_len :]], axis=1)
        inputs = {"token_ids": prompts.to_tensor(), "padding_mask": tf.sequence_mask(prompts.row_lengths())}
        if options.max_new_tokens is None:
            options = dataclasses.replace(options, max_new_tokens=self.default_limits(ids))
        prefill, step = self.backbone.decoding_functions()
        if not self.carried_size:  # a state that was carried in training has no length to outgrow
            prefill, step = with_window(prefill, step, self.seq_len)
        hooks["fixed_shapes"] = current_mode().compiled
        found = search(prefill, step, inputs, prompts, options, end_id=tokenizer.end_id, **hooks)
        return found | {"is_cut": lengths > self.seq_len}
