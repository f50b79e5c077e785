"""Sequence to sequence: translation, summaries, replies."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import keras
import tensorflow as tf

from kzoo.data.translation import needed_width, with_end
from kzoo.decoding import Options, search
from kzoo.layers.part import Tensor, register
from kzoo.models import Transformer
from kzoo.tasks.generator import Generator
from kzoo.tokenizers import Tokenizer
from kzoo.training import AdamW, Schedule
from kzoo.training.terms import Terms, smoothed_class_terms

_PAPERS_WARMUP = 4000
_EXTRA_TOKENS = 50  # how much longer than its source a text may be, as in the paper


@register
class Seq2Seq(Generator):
    """The call returns logits [B, T, V] for the token after each of `decoder_token_ids`. `generate` writes targets.

    Its `loss` is always the plain cross-entropy. What label smoothing adds in training is a term of its own.

    Args:
        seq_len: a longer source is cut. Unless `max_new_tokens` says otherwise, no target is longer either.
        decoding: defaults for `generate`.
    """

    kind = "seq2seq"
    backbone_kind = Transformer
    data_function = "translation"
    _continues_text = False
    _muon_settings: ClassVar[dict[str, float]] = {"momentum": 0.9, "adam_rate_ratio": 1.0, "weight_decay": 0.05}

    def __init__(
        self,
        backbone: Transformer,
        tokenizer: Tokenizer | None = None,
        *,
        seq_len: int | None = None,
        decoding: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, tokenizer, seq_len, decoding, **kwargs)
        self._is_bucketed = False

    def loss_terms(self, targets: Any, logits: Any, weights: Any) -> tuple[Terms, Terms]:
        loss, accuracy, added = smoothed_class_terms(targets, logits, weights, self.backbone.config.label_smoothing)
        return {"loss": loss, "smoothing": added}, {"accuracy": accuracy}

    def _learn(self, facts: dict[str, Any]) -> None:
        self._is_bucketed = "shapes" in facts

    def _prefers_xla(self, one_shape: bool, training: bool) -> bool:
        return one_shape or (training and self._is_bucketed)

    @property
    def _follows_paper(self) -> bool:
        return self.backbone.config.recipe == "paper" and not self.backbone.pretrained

    def default_optimizer(self, name: str | None = None) -> keras.optimizers.Optimizer:
        if name not in (None, "adamw") or not self._follows_paper:
            return super().default_optimizer(name)
        peak = (self.backbone.config.width * _PAPERS_WARMUP) ** -0.5
        return AdamW(peak, weight_decay=0.0, beta_2=0.98, epsilon=1e-9)

    def default_schedule(self) -> Schedule:
        if self._follows_paper:
            return Schedule("inverse_sqrt", warmup=_PAPERS_WARMUP)
        return Schedule("warmup_flat_decay", warmup=0.03, decay=0.8)

    def _search(self, ids: tf.RaggedTensor, options: Options, **hooks: Any) -> dict[str, Tensor]:
        tokenizer: Any = self.tokenizer
        source, mask = with_end(ids, tokenizer, needed_width(ids, self.seq_len))
        start = tf.fill([tf.shape(source)[0], 1], tokenizer.start_id)
        inputs = {"encoder_token_ids": source, "encoder_padding_mask": mask, "decoder_token_ids": start}
        lengths = tf.cast(ids.row_lengths(), tf.int32)
        limits = options.max_new_tokens
        if limits is None:
            limits = tf.minimum(lengths + tf.maximum(lengths, _EXTRA_TOKENS), self.seq_len)
        limits = tf.minimum(tf.cast(limits, tf.int32), self.backbone.config.max_length)
        prompts, options = tf.RaggedTensor.from_tensor(start), dataclasses.replace(options, max_new_tokens=limits)
        found = search(
            self.backbone.prefill, self.backbone.step, inputs, prompts, options, end_id=tokenizer.end_id, **hooks
        )
        return found | {"is_cut": lengths >= self.seq_len}
