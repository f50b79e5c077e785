"""Sequence to sequence: translation, summaries, replies, captions."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import keras
import tensorflow as tf

from kzoo.data.dataset import Dataset, Metadata
from kzoo.data.seq2seq_inputs import last_tokens, needed_length, source_inputs, with_end, with_start
from kzoo.decoding import Options, search
from kzoo.decoding.constraints import certainly
from kzoo.errors import InputError, require_positive
from kzoo.layers.part import Tensor, register
from kzoo.mode import current_mode
from kzoo.models import EncoderDecoder, Transformer
from kzoo.tasks.columns import array_inputs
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
        source_prefix: goes before each source, as "translate English to German: " does for T5.
        turns: for a model of dialogue, how many turns it answers. A source is those, with line breaks between.
            `fit` takes it from a data set of dialogues.
    """

    kind = "seq2seq"
    backbone_kind = EncoderDecoder
    data_function = "translation"
    can_read = ("text", "images")
    continues_text = False
    _muon_settings: ClassVar[dict[str, float]] = {"momentum": 0.9, "adam_rate_ratio": 1.0, "weight_decay": 0.05}

    def __init__(
        self,
        backbone: EncoderDecoder,
        tokenizer: Tokenizer | None = None,
        *,
        seq_len: int | None = None,
        decoding: Mapping[str, Any] | None = None,
        source_prefix: str = "",
        turns: int | None = None,
        **kwargs: Any,
    ) -> None:
        defaults = backbone.config.training_defaults() if isinstance(backbone, EncoderDecoder) else {}
        super().__init__(
            backbone, tokenizer, seq_len, defaults.get("decoding") if decoding is None else decoding, **kwargs
        )
        self.source_prefix, self._is_bucketed = source_prefix, False
        self.turns = defaults.get("turns") if turns is None else turns
        require_positive(turns=1 if turns is None else turns)

    def loss_terms(self, targets: Any, logits: Any, weights: Any) -> tuple[Terms, Terms]:
        loss, accuracy, added = smoothed_class_terms(targets, logits, weights, self.backbone.config.label_smoothing)
        return {"loss": loss, "smoothing": added}, {"accuracy": accuracy}

    def _require_suitable(self, metadata: Metadata) -> None:
        if metadata.source_prefix != self.source_prefix:
            raise InputError(
                f"The data's source_prefix is {metadata.source_prefix!r}, and the model's is {self.source_prefix!r}. "
                "Give both the same."
            )

    def _learn(self, metadata: Metadata) -> None:
        self._is_bucketed = metadata.shapes is not None
        self.turns = metadata.turns or self.turns

    def _prefers_xla(self, one_shape: bool, training: bool) -> bool:
        return one_shape or (training and self._is_bucketed)

    @property
    def _follows_paper(self) -> bool:
        backbone = self.backbone
        return isinstance(backbone, Transformer) and backbone.config.recipe == "paper" and not backbone.pretrained

    def default_optimizer(self, name: str | None = None) -> keras.optimizers.Optimizer:
        if name not in (None, "adamw") or not self._follows_paper:
            return super().default_optimizer(name)
        peak = (self.backbone.config.width * _PAPERS_WARMUP) ** -0.5
        return AdamW(peak, weight_decay=0.0, beta_2=0.98, epsilon=1e-9)

    def default_schedule(self) -> Schedule:
        if self._follows_paper:
            return Schedule("inverse_sqrt", warmup=_PAPERS_WARMUP)
        return Schedule("warmup_flat_decay", warmup=0.03, decay=0.8)

    @property
    def keeps_end(self) -> bool:
        """The newest turn matters most, unless a prefix or the places of copies count from the start."""
        return (self.turns or 1) > 1 and not (self.source_prefix or self.backbone.copies)

    def _for_scoring(self, data: Any) -> Any:
        return super()._for_scoring(data.keeping_ends() if self.keeps_end and isinstance(data, Dataset) else data)

    def read(self, text: Tensor) -> tf.RaggedTensor:
        tokenizer: Any = self.tokenizer
        if self.backbone.config.reads == "images":
            return text
        return (
            tokenizer.for_copying(self._prefixed(text))[0] if self.backbone.copies else tokenizer(self._prefixed(text))
        )

    def spell(self, ids: Tensor, text: Tensor) -> Tensor:
        tokenizer: Any = self.tokenizer
        sources = self._prefixed(text) if self.backbone.copies else None
        return tokenizer.detokenize(tf.RaggedTensor.from_tensor(ids), sources=sources)

    def _prefixed(self, text: Tensor) -> Tensor:
        return self.source_prefix + text if self.source_prefix else text

    def _prefill_and_start(self, prefill: Callable, inputs: Any, max_length: Tensor) -> tuple[Tensor, Any, Any]:
        tokenizer: Any = self.tokenizer
        log_probs, context, state = prefill(inputs, max_length)
        return certainly(tokenizer.start_id, log_probs), context, state

    def default_limits(self, ids: tf.RaggedTensor) -> Tensor:
        if self.backbone.config.reads == "images":
            return tf.fill(tf.shape(ids)[:1], self.seq_len)
        lengths = tf.cast(ids.row_lengths(), tf.int32)
        return tf.minimum(lengths + tf.maximum(lengths, _EXTRA_TOKENS), self.seq_len)

    def _encoder_inputs(self, ids: tf.RaggedTensor) -> tuple[dict[str, Tensor], Tensor]:
        """With whether each row is cut."""
        tokenizer: Any = self.tokenizer
        if self.backbone.config.reads == "images":
            return array_inputs(self.backbone.config, ids, self.seq_len)
        is_cut = ids.row_lengths() + tokenizer.opens_texts >= self.seq_len
        ids = with_start(last_tokens(ids, tokenizer, self.seq_len) if self.keeps_end else ids, tokenizer)
        return source_inputs(*with_end(ids, tokenizer, needed_length(ids, self.seq_len)), tokenizer), is_cut

    def search(self, ids: tf.RaggedTensor, options: Options, **hooks: Any) -> dict[str, Tensor]:
        tokenizer: Any = self.tokenizer
        limits = self.default_limits(ids) if options.max_new_tokens is None else options.max_new_tokens
        inputs, is_cut = self._encoder_inputs(ids)
        inputs["decoder_token_ids"] = start = tf.fill([tf.size(is_cut), 1], tokenizer.decoder_start_id)
        limits = tf.minimum(tf.cast(limits, tf.int32), self.backbone.config.max_length)
        prompts, options = tf.RaggedTensor.from_tensor(start), dataclasses.replace(options, max_new_tokens=limits)
        prefill, step = self.backbone.decoding_functions()
        prefill = functools.partial(self._prefill_and_start, prefill) if options.force_start else prefill
        hooks |= {"shares_context": True, "fixed_shapes": current_mode().compiled}
        found = search(prefill, step, inputs, prompts, options, end_id=tokenizer.end_id, **hooks)
        if spare := self.backbone.copies * (self.backbone.config.vocab_size - tokenizer.vocab_size):
            written = found["token_ids"]  # copies count from the end of the backbone's vocabulary
            copied = tf.where(written < tokenizer.vocab_size + spare, tokenizer.pad_id, written - spare)
            found["token_ids"] = tf.where(written < tokenizer.vocab_size, written, copied)
        return found | {"is_cut": is_cut}
