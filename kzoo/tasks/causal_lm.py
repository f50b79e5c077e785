"""Language modelling: predicting each token from those before it."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kzoo.data.causal_lm import causal_lm
from kzoo.data.conversations import BATCH_SIZE, SEQ_LEN, as_rows, conversations
from kzoo.data.dataset import Dataset, Metadata
from kzoo.data.seq2seq_inputs import needed_length, with_end
from kzoo.data.windows import padded_inputs
from kzoo.decoding import Options, search
from kzoo.decoding.options import settle
from kzoo.decoding.window import with_window
from kzoo.errors import InputError
from kzoo.io import ConversationRow, ReadOptions, Source, read_conversations
from kzoo.io.options import DEFAULT_OPTIONS
from kzoo.io.text.conversations import holds_conversations
from kzoo.layers.part import Tensor
from kzoo.mode import Mode, current_mode
from kzoo.models import Decoder
from kzoo.placement import has_remote_hosts
from kzoo.tasks import inference
from kzoo.tasks.chat_cache import ChatCache, as_ragged, cache_specs, sample_of
from kzoo.tasks.explaining import Explained, best_tokens
from kzoo.tasks.generator import Generator, Prompts
from kzoo.tasks.registry import is_built_in, register
from kzoo.tokenizers import Tokenizer
from kzoo.training.precision import choose_precision
from kzoo.training.step import Batch, Step
from kzoo.training.terms import Terms
from kzoo.training.vocabulary_loss import OutputLayer, compiled_terms
from kzoo_lite import task as lite
from kzoo_lite.chat import are_conversations, chat_with, prompts_for, with_turn_end
from kzoo_lite.streaming import stop_strings

log = logging.getLogger("kzoo")

DEFAULT_NEW_TOKENS = 100
_LAYERS_TO_SPARE = 6


@register
class CausalLM(Generator):
    """A causal language model, which predicts each token from those before it, as GPT does.

    The call takes `token_ids` [B, T], and returns logits [B, T, V] for the token after each position. `generate`
    continues prompts, and `chat` replies in a conversation.

    Args:
        backbone: a decoder.
        tokenizer: needed for anything that takes text.
        seq_len: the most tokens that the model reads at once: the backbone's `max_length`, until `fit` takes the
            data's. A longer prompt loses its start.
        decoding: the defaults for `generate`, as a dictionary of the fields of `kzoo.decoding.Options`.

    Example:
        model = kzoo.load("distilbert/distilgpt2")
        model.generate("The river", max_new_tokens=20)
    """

    kind = data_function = "causal_lm"
    backbone_kind = Decoder
    continues_text = _reads_stream = True
    _compiles_parts = False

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
        self._chat_cache = ChatCache()

    def read(self, text: Tensor) -> tf.RaggedTensor:
        ids, tokenizer = super().read(text), self._text_tokenizer
        if not tokenizer.conventions.starts_prompts:
            return ids
        # A text that a client has put through the chat template has the token already.
        is_missing = tf.reduce_max(ids[:, :1], axis=1) != tokenizer.start_id
        return _starting_with(tokenizer.start_id, is_missing, ids)

    def text_inputs(self, text: Tensor, pair: Tensor | None = None, pad: bool = False) -> dict[str, Tensor]:
        inputs = self._shifted(text, pair)[0]
        return padded_inputs(inputs, self.seq_len, self._text_tokenizer.pad_id) if pad else inputs

    def text_batch(self, text: Tensor, pair: Tensor | None, targets: Any, weights: Tensor, key: Tensor) -> Batch:
        inputs, targets = self._shifted(text, pair)
        return inputs, targets, tf.cast(inputs["padding_mask"], tf.float32) * weights[:, None]

    def _shifted(self, text: Tensor, pair: Tensor | None) -> tuple[dict[str, Tensor], Tensor]:
        """Each text's tokens as `generate` reads them, and the token after each. The end token follows the last."""
        if pair is not None:
            raise InputError("A CausalLM takes one text in each example.")
        ids, tokenizer = self.read(text), self._text_tokenizer
        was_cut = ids.row_lengths() > self.seq_len
        ids = ids[:, -self.seq_len :]
        targets, is_token = with_end(ids, tokenizer, tf.maximum(needed_length(ids, self.seq_len + 1), 2))
        return {"token_ids": targets[:, :-1], "padding_mask": is_token[:, 1:], "is_cut": was_cut}, targets[:, 1:]

    def make_dataset(
        self, data: Any, *, batch_size: int | None = None, training: bool = True, seed: int = 0, cache_dir: Any = None
    ) -> Dataset:
        if not self._is_text(data):
            size = batch_size or BATCH_SIZE
            return conversations(
                data,
                self._text_tokenizer,
                seq_len=min(self.seq_len, SEQ_LEN),
                batch_size=size,
                training=training,
                seed=seed,
            )
        return causal_lm(
            data,
            self._text_tokenizer,
            seq_len=self.seq_len,
            batch_size=batch_size or 32,
            training=training,
            in_order=bool(self.carried_size),
            seed=seed,
            cache_dir=cache_dir,
        )

    def read_data(self, source: Source, options: ReadOptions = DEFAULT_OPTIONS, reference: Source | None = None) -> Any:
        if reference is None and holds_conversations(source, options):
            return read_conversations(source, options)
        return super().read_data(source, options, reference)

    def _is_text(self, data: Any) -> bool:
        """Whether `make_dataset` has been given raw text, and not conversations."""
        if isinstance(data, list | tuple) and data and not isinstance(data[0], str | os.PathLike):
            return not (isinstance(data[0], ConversationRow) or are_conversations(data))
        is_source = isinstance(data, str | os.PathLike | list | tuple | Mapping) or hasattr(data, "columns")
        return not (is_source and holds_conversations(data, DEFAULT_OPTIONS))

    def score_data(
        self, data: Any, *, batch_size: int = 32, precision: str = "float32", cache_dir: Any = None
    ) -> dict[str, Any]:
        if self._is_text(data):
            return super().score_data(data, batch_size=batch_size, precision=precision, cache_dir=cache_dir)
        rows, size = as_rows(data), min(batch_size, BATCH_SIZE)
        batches = conversations(rows, self._text_tokenizer, seq_len=self.seq_len, batch_size=size, training=False)
        return self.score_batches(batches, precision) | {"rows": len(rows)}

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """`Task.fit`, which also takes a list of conversations, as `kzoo.data.conversations` does."""
        size = kwargs.get("batch_size") or BATCH_SIZE * self.distribute_strategy.num_replicas_in_sync
        if _are_rows(valid := kwargs.get("validation_data")):
            kwargs["validation_data"] = self.make_dataset(valid, batch_size=size, training=False)
        if _are_rows(x):
            if y is not None or kwargs.get("validation_split"):
                raise InputError("Conversations hold their own targets. To validate, give others as validation_data.")
            x, kwargs["batch_size"] = self.make_dataset(x, batch_size=size, seed=getattr(self, "seed", 0)), None
        return super().fit(x, y, *args, **kwargs)

    def _make_step(self, batch: Batch, spec: Any, training: bool) -> Step:
        """XLA takes a minute and a gigabyte to compile a deep model whole, which LoRA on a CPU does not repay."""
        if training:
            is_on_one_cpu = self.distribute_strategy.num_replicas_in_sync == 1 and not tf.config.get_visible_devices(
                "GPU"
            )
            is_wanted = (
                self._is_packing
                and self._xla == "auto"
                and super()._prefers_xla(True, True)
                and is_on_one_cpu
                and not has_remote_hosts()
            )
            is_possible = self.backbone.lora_enabled and not self.recompute and self.backbone._is_shareable(True)
            self._compiles_parts = is_wanted and is_possible
        return super()._make_step(batch, spec, training)

    def _prefers_xla(self, one_shape: bool, training: bool) -> bool:
        return not (training and self._compiles_parts) and super()._prefers_xla(one_shape, training)

    def _compiled_mode(self) -> Mode:
        return super()._compiled_mode().replace(compiles_parts=self._compiles_parts)

    def _token_terms(
        self, targets: Tensor, hidden: Tensor, output_layer: OutputLayer | None, weights: Any
    ) -> tuple[Terms, Terms]:
        if not (output_layer and output_layer.trained and current_mode().compiles_parts):
            return super()._token_terms(targets, hidden, output_layer, weights)
        loss, accuracy = compiled_terms(targets, hidden, output_layer, weights)
        return {"loss": loss}, {"accuracy": accuracy}

    def explained(self, ids: np.ndarray, outputs: np.ndarray, label: str | None = None) -> Explained:
        self._refuse_label(label)
        return best_tokens(self.tokenizer, outputs, np.array([len(ids) - 1]), "as the next token")

    def _require_suitable(self, metadata: Metadata) -> None:
        if (longest := metadata.extra.get("longest_conversation")) is not None:
            if longest > (most := self.backbone.config.max_length):
                raise InputError(
                    f"A conversation has {longest:,} tokens, and the model reads {most:,}. Give seq_len={most}."
                )
        elif self.carried_size and not metadata.in_order:
            log.warning(
                "Each sequence starts from an empty state. To carry it on, use kzoo.data.causal_lm(in_order=True)."
            )

    def _learn(self, metadata: Metadata) -> None:
        if (longest := metadata.extra.get("longest_conversation", 0)) >= self.seq_len:
            self.seq_len = min(longest + 1, self.backbone.config.max_length)

    def chat(self, messages: Any, max_new_tokens: int | None = None, **options: Any) -> Any:
        """The assistant's next reply, by the tokenizer's chat template. A list of conversations gives a list.

        The reply ends with the assistant's turn. If the context is full, the oldest turns are left out, and the system
        prompt stays. The keys and values of the last conversation are kept, so its next turn reads only what is new.

        Args:
            messages: dictionaries with a `role` and a `content`; or a string, which is the user's message.
            max_new_tokens: by default 512, or as many as the context has room for.
            options: those of `generate`, such as `temperature`, `stop` and `on_text`. `tools` and a dictionary of
                `template_arguments` go to the template.

        Example:
            model = kzoo.load("HuggingFaceTB/SmolLM2-135M-Instruct")
            model.chat([{"role": "user", "content": "Name a river."}], max_new_tokens=16)
        """
        return chat_with(self.infer, messages, options | {"max_new_tokens": max_new_tokens})

    def infer(
        self,
        texts: Iterable[Any],
        pairs: Iterable[str] | None = None,
        *,
        batch_size: int = 32,
        precision: str = "float32",
        on_text: Callable[[str], Any] | None = None,
        stop: str | Sequence[str] | None = None,
        **decoding: Any,
    ) -> list[dict[str, Any]]:
        """A result for each text, or for each conversation, in order. It takes the arguments of `generate`."""
        rows = lite.as_rows(texts)
        if pairs is not None or not are_conversations(rows):
            return super().infer(
                rows, pairs, batch_size=batch_size, precision=precision, on_text=on_text, stop=stop, **decoding
            )
        tokenizer = self._text_tokenizer
        template, options = tokenizer.require_chat_template(), settle(self.decoding, decoding)
        options, stop = with_turn_end(template, tokenizer.token_to_id, tokenizer.end_id, options, stop_strings(stop))
        found = prompts_for(
            rows, template, tokenizer.encode_guarded, self.seq_len - self._margin, options.get("max_new_tokens")
        )
        prompts = Prompts(
            rows=[prompt.ids for prompt in found],
            limits=[prompt.max_new_tokens for prompt in found],
            answer=self._reply,
            specs=[tf.RaggedTensorSpec([None, None], tf.int32, ragged_rank=1)],
            to_tensor=as_ragged,
            key="chat",
            continuing=False,
        )
        prompts = self._with_cache(prompts, precision) if len(rows) == 1 else prompts
        return self._generated(prompts, options, batch_size, precision, on_text, stop, {})

    def _with_cache(self, prompts: Prompts, precision: str) -> Prompts:
        backbone, policy = self.backbone, choose_precision(precision)[0]
        is_plain = backbone._has_plain_blocks and is_built_in(type(backbone)) and self._inherits("search")
        if not is_plain or has_remote_hosts():
            return prompts
        weights = inference.traced(self, "weights", lambda: sample_of(self.weights), [], "float32")().numpy().tobytes()
        return dataclasses.replace(
            prompts,
            key="chat with a cache",
            specs=[*prompts.specs, cache_specs(backbone, policy.removeprefix("mixed_"))],
            around=lambda traced: self._chat_cache.around(traced, prompts.rows[0], (weights, policy)),
        )

    def _reply(self, ids: tf.RaggedTensor, cache: Any = None, *, options: Options, **hooks: Any) -> dict[str, Tensor]:
        """`answer` for the ids of conversations, which leave room for their replies."""
        hooks |= {"slides": False} if self._inherits("search") else {}
        found = self.search(ids, options, **hooks, **({} if cache is None else {"cache": cache}))
        new = tf.RaggedTensor.from_tensor(tf.reshape(found.pop("token_ids"), [ids.nrows() * options.n_best, -1]))
        return found | {"texts": tf.reshape(self._text_tokenizer.detokenize(new), [-1, options.n_best])}

    def lite_settings(self) -> dict[str, Any]:
        return super().lite_settings() | {"margin": self._margin, "default_new_tokens": DEFAULT_NEW_TOKENS}

    def default_limits(self, ids: tf.RaggedTensor) -> Tensor:
        return tf.fill([ids.nrows()], DEFAULT_NEW_TOKENS)

    def _search_hooks(self, texts: list[Any], max_new_tokens: int | None) -> dict[str, Any]:
        """Sliding the window is a third of the graph. A small model keeps it, so as to be traced only once."""
        if self.backbone.config.layers < _LAYERS_TO_SPARE or not self._inherits("search", "answer", "read"):
            return {}
        longest = max(map(len, self._text_tokenizer.encode([text[-self.max_bytes :] for text in texts])), default=0)
        longest += self._text_tokenizer.conventions.starts_prompts
        return {"slides": False} if max(longest, 1) + (max_new_tokens or DEFAULT_NEW_TOKENS) <= self.seq_len else {}

    def search(self, ids: tf.RaggedTensor, options: Options, **hooks: Any) -> dict[str, Tensor]:
        tokenizer: Any = self.tokenizer
        lengths = ids.row_lengths()
        if options.max_new_tokens is None:
            options = dataclasses.replace(options, max_new_tokens=self.default_limits(ids))
        # Only a text that would outgrow the model gives up the margin, so any other is generated as in Transformers.
        outgrows = lengths + tf.cast(options.max_new_tokens, tf.int64) > self.seq_len
        windows = self.seq_len - self._margin * tf.cast(outgrows, tf.int64)
        kept = tf.ragged.boolean_mask(ids, tf.ragged.range(lengths) >= (lengths - windows)[:, None])
        # An empty prompt starts a document, as the end of the one before does in training.
        prompts = _starting_with(tokenizer.end_id, lengths == 0, kept)
        inputs = {"token_ids": prompts.to_tensor(), "padding_mask": tf.sequence_mask(prompts.row_lengths())}
        prefill, step = self._decoding_functions(options)
        cached = {}
        if "cache" in hooks:
            inputs["cache"], uncached = hooks.pop("cache"), prefill

            def prefill(*arguments: Any) -> Any:
                log_probs, context, cached["cache"] = uncached(*arguments)
                return log_probs, context, cached["cache"]

        if hooks.pop("slides", True) and not self.carried_size:  # a carried state has no length to outgrow
            prefill, step = with_window(prefill, step, self.seq_len, self._margin, tf.cast(windows, tf.int32))
        hooks["fixed_shapes"] = current_mode().compiled
        found = search(prefill, step, inputs, prompts, options, end_id=tokenizer.end_id, **hooks)
        return found | {"is_cut": lengths > windows} | cached

    @property
    def _margin(self) -> int:
        """How many of its last positions a long text avoids. A model that was pretrained elsewhere may have learned
        that texts end there: DistilGPT-2 predicts the end token at its last few, whatever comes before."""
        config = self.backbone.config
        return max(0, self.seq_len - config.max_length + config.max_length // 32) if config.published else 0


def _are_rows(data: Any) -> bool:
    """Whether this is a list of conversations, and not Keras's own inputs."""
    first = data[0] if isinstance(data, list) and data else None
    is_row = isinstance(first, ConversationRow) or (
        isinstance(first, Mapping) and bool({"messages", "chosen"} & {*first})
    )
    return is_row or (isinstance(first, list) and are_conversations(data))


def _starting_with(id: int, is_given: Tensor, ids: tf.RaggedTensor) -> tf.RaggedTensor:
    counts = tf.cast(is_given, tf.int64)
    starts = tf.RaggedTensor.from_row_lengths(tf.fill([tf.reduce_sum(counts)], id), counts, validate=False)
    return tf.concat([starts, ids], axis=1)
