"""Answering a question with a span of a given text."""

import logging
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.data.answering import ANSWERING_SEQ_LEN, answer_positions, answer_spans, answering
from kzoo.data.dataset import Dataset, Metadata
from kzoo.data.windows import DEFAULT_WINDOWS, Windows
from kzoo.errors import InputError
from kzoo.io import Questions, ReadOptions, Source, read_questions
from kzoo.io.options import DEFAULT_OPTIONS
from kzoo.layers.part import Tensor
from kzoo.models import Encoder
from kzoo.tasks import inference
from kzoo.tasks.columns import encoded_texts
from kzoo.tasks.explaining import Explained, log_odds
from kzoo.tasks.pointing import Pointing, by_row
from kzoo.tasks.registry import register
from kzoo.tasks.targets import checked, require_class_numbers
from kzoo.tasks.task import require_finite
from kzoo.tokenizers import Tokenizer
from kzoo.tokenizers.text_ops import as_valid_utf8, substrings
from kzoo.training.scores import answer_scores
from kzoo.training.step import Batch
from kzoo.training.terms import Terms, broadcast_weights, class_terms

log = logging.getLogger("kzoo")

_NEVER = -1e9


@register
class SpanAnswerer(Pointing):
    """Extractive question answering, as in SQuAD: the answer is a span of the given context.

    The call takes inputs `[B, T]` and returns logits `[B, T, 2]`, for each token to be the answer's first and its last.
    `infer(questions, contexts)` finds the span whose two logits have the highest sum in any window. For each question
    it returns the `answer`, its character offsets `start` and `end`, and its probability `score`.

    Args:
        backbone: An `Encoder`.
        tokenizer: Its tokenizer, which must be able to `locate` its tokens.
        seq_len: The most tokens in a window. By default 384, or the backbone's `max_length` if that is less.
        windows: The most overlapping windows that a long context is split into.
        max_answer_tokens: The length of the longest answer.
        can_abstain: Whether to answer "" when every window prefers its first token, as for SQuAD 2.0. `fit` turns this
            on if some training questions have no answer.
        dropout: The dropout rate before the head.

    Example:
        pretrained = kzoo.load("distilbert/distilbert-base-uncased")
        model = kzoo.tasks.SpanAnswerer(pretrained.backbone, pretrained.tokenizer)
        model.compile()
        model.fit(kzoo.data.answering("squad.json", model.tokenizer), epochs=2)
        model.infer(["Who flew?"], ["Anna flew to Oslo."])[0]["answer"]
    """

    kind = "span_answerer"
    data_function = "answering"
    paired = True

    def __init__(
        self,
        backbone: Encoder,
        tokenizer: Tokenizer | None = None,
        *,
        seq_len: int | None = None,
        windows: int = DEFAULT_WINDOWS,
        max_answer_tokens: int = 30,
        can_abstain: bool = False,
        dropout: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, tokenizer, 2, seq_len, windows, dropout, **kwargs)
        if max_answer_tokens < 1:
            raise InputError(f"max_answer_tokens must be 1 or more, not {max_answer_tokens}.")
        self.seq_len = seq_len or min(ANSWERING_SEQ_LEN, backbone.config.max_length)
        self.max_answer_tokens, self.can_abstain = max_answer_tokens, can_abstain

    def _logits_for(self, inputs: Any, targets: Any, training: bool) -> Any:
        return _without_padding(self(inputs, training=training), inputs)

    def loss_terms(self, targets: Any, logits: Any, weights: Any) -> tuple[Terms, Terms]:
        loss, accuracy = class_terms(targets, tf.transpose(logits, (0, 2, 1)), weights)
        return {"loss": loss}, {"accuracy": accuracy}

    def _learn(self, metadata: Metadata) -> None:
        super()._learn(metadata)
        self.can_abstain = metadata.can_abstain

    def metric_sums(self, batch: Batch, predictions: Any) -> Any:
        """Exact match and F1 by token, of the best span in each window."""
        _, targets, weights = batch
        if not (tf.is_tensor(targets) and tf.is_tensor(predictions)) or targets.shape[1:] != [2]:
            return None  # a subclass, or a loss of the user's, has other outputs or targets
        if predictions.shape.rank != 3 or predictions.shape[2] != 2:
            return None
        position = tf.range(tf.shape(predictions)[1])
        lengths, starts = position - position[:, None], position[:, None]
        is_allowed = (lengths >= 0) & (lengths < self.max_answer_tokens) & ((starts > 0) | (lengths == 0))
        sums = tf.where(is_allowed, predictions[:, :, :1] + predictions[:, None, :, 1], 4 * _NEVER)  # [B, T, T]
        best = tf.argmax(tf.reshape(sums, [tf.shape(sums)[0], -1]), 1, tf.int32)
        first, last = best // tf.size(position), best % tf.size(position)
        true_first, true_last = tf.unstack(tf.cast(targets, tf.int32), axis=1)
        shared = tf.maximum(tf.minimum(last, true_last) - tf.maximum(first, true_first) + 1, 0)
        f1 = tf.cast(2 * shared, tf.float32) / tf.cast(
            tf.maximum(last - first + true_last - true_first + 2, 1), tf.float32
        )
        weights = broadcast_weights(weights, targets)[:, 0] * tf.cast(true_first >= 0, tf.float32)
        return tf.reduce_sum(tf.stack([tf.ones_like(f1), tf.cast(f1 == 1, tf.float32), f1]) * weights, axis=1)

    def metrics_from_sums(self, sums: np.ndarray) -> dict[str, float]:
        return dict(zip(("exact_match", "f1"), (sums[1:] / (sums[0] or 1)).tolist(), strict=True))

    def text_inputs(self, text: Tensor, pair: Tensor | None = None, pad: bool = False) -> dict[str, Tensor]:
        return self._padded_first_window(_context(pair), text)

    def encode_targets(self, targets: Tensor, text: Tensor | None, pair: Tensor | None) -> Tensor:
        """An answer is a string, which is looked up in its context, or its start and end in characters [B, 2]."""
        context = as_valid_utf8(_context(pair))
        sizes = tf.strings.length(context, "UTF8_CHAR")
        if isinstance(targets, tf.Tensor) and targets.dtype == tf.string and targets.shape.rank == 1:
            start = _first_offsets(context, answers := tf.strings.strip(as_valid_utf8(targets)))
            spans = tf.stack([start, start + tf.strings.length(answers, "UTF8_CHAR")], axis=1)
            return checked(spans, spans[:, 1] <= sizes, 'The answer "', answers, '" is not in its context.')
        if targets.dtype == tf.string or targets.shape[1:] != [2]:
            raise InputError("A SpanAnswerer's target is the answer as one string, or its start and end in characters.")
        start, end = tf.unstack(spans := tf.cast(targets, tf.int32), axis=1)
        message = "An answer from ", tf.as_string(start), " to ", tf.as_string(end), " is outside its context of "
        return checked(
            spans, (start >= 0) & (start <= end) & (end <= sizes), *message, tf.as_string(sizes), " characters."
        )

    def text_batch(self, text: Tensor, pair: Tensor | None, targets: Any, weights: Tensor, key: Tensor) -> Batch:
        if targets is None:
            raise InputError("A SpanAnswerer needs targets: the answer to each question.")
        windows = self._slide(_context(pair), text)
        inputs = windows.inputs | {"is_cut": windows.is_cut}
        return inputs, answer_positions(windows, targets), tf.gather(weights, windows.rows)

    def _learn_from_strings(self, is_paired: bool, targets: Tensor | None) -> None:
        self.can_abstain |= targets is not None and bool(tf.reduce_any(targets[:, 0] == targets[:, 1]))

    def _require_in_range(self, targets: np.ndarray, weights: np.ndarray | None, inputs: Any, is_all: bool) -> None:
        if inputs is not None:
            ids = inputs["token_ids"] if isinstance(inputs, dict) else inputs
            require_class_numbers(targets, weights, ids.shape[-1])

    def read_data(self, source: Source, options: ReadOptions = DEFAULT_OPTIONS, reference: Source | None = None) -> Any:
        self._refuse_reference(reference)
        questions = read_questions(source, options)
        if not self.can_abstain and not all(row.answers for row in questions.rows):
            log.warning(
                "Some questions have no answer, and the model always gives one. For SQuAD 2.0, pass --can_abstain."
            )
        return questions

    def make_dataset(
        self, data: Any, *, batch_size: int | None = None, training: bool = True, seed: int = 0, cache_dir: Any = None
    ) -> Dataset:
        sizes: dict[str, Any] = {"seq_len": self.seq_len, "windows": self.windows, "batch_size": batch_size or 32}
        return answering(data, self._text_tokenizer, training=training, seed=seed, **sizes)

    def score_data(
        self, data: Any, *, batch_size: int = 32, precision: str = "float32", cache_dir: Any = None
    ) -> dict[str, Any]:
        answers, losses = self.infer_with_losses(data, batch_size=batch_size, precision=precision)
        require_finite(losses)
        scores = answer_scores(answers, [row.answers for row in data.rows])
        return {"loss": float(losses.mean()), **scores, "rows": len(data)}

    def serving_inputs(self) -> dict[str, tuple[str, ...]]:
        return {"serving_default": ("question", "context")}

    def explained(self, ids: np.ndarray, outputs: np.ndarray, label: str | None = None) -> Explained:
        self._refuse_label(label)
        tokenizer, positions = self._text_tokenizer, np.arange(len(ids))
        in_context = (positions > np.argmax(ids == tokenizer.end_id)) & (ids != tokenizer.end_id)
        lengths = positions - positions[:, None]
        allowed = in_context[:, None] & in_context & (lengths >= 0) & (lengths < self.max_answer_tokens)
        allowed[0, 0] = self.can_abstain
        first, last = np.divmod(np.where(allowed, outputs[:, :1] + outputs[:, 1], -np.inf).argmax(), len(ids))
        answer = f"the answer “{tokenizer.decode(ids[first : last + 1]).strip()}”" if first else "no answer"
        both = log_odds([0, 1], [first, last])
        return f"the log-odds of {answer}, summed for its two ends", lambda x: both(tf.transpose(x, (0, 2, 1)))

    def answer(self, text: Tensor, pair: Tensor | None = None) -> dict[str, Tensor]:
        """The `answer` to each question in `text`, its `start` and `end` in the context `pair`, and its `score`."""
        windows = self._slide(_context(pair), text)
        return self._best(as_valid_utf8(pair), windows, self(windows.inputs))

    def _best(self, context: Tensor, windows: Windows, logits: Tensor) -> dict[str, Tensor]:
        is_text, count, longest = windows.ends > windows.starts, tf.size(context), self.max_answer_tokens
        position = tf.range(tf.shape(is_text)[1])
        log_probs = tf.nn.log_softmax(tf.where((is_text | (position == 0))[..., None], logits, _NEVER), axis=1)

        first, last = tf.unstack(tf.where(is_text[..., None], logits, _NEVER), axis=2)  # [N, T] each
        last = tf.gather(
            tf.pad(last, [[0, 0], [0, longest]], constant_values=_NEVER), position[:, None] + tf.range(longest), axis=1
        )
        sums = tf.reshape(first[..., None] + last, [tf.shape(first)[0], tf.size(position) * longest])
        best = tf.argmax(sums, axis=1, output_type=tf.int32)
        start, end = best // longest, tf.minimum(best // longest + best % longest, position[-1])  # [N]

        def chosen(values: Tensor) -> tuple[Tensor, Tensor]:
            """For each question, the highest value of its windows, and that window."""
            by_window = by_row(tf.stack([values, tf.ones_like(values)], 1), windows.rows, count)  # [B, W, 2]
            values = tf.where(by_window[..., 1] > 0, by_window[..., 0], 4 * _NEVER)
            sizes = tf.cast(tf.reduce_sum(by_window[..., 1], axis=1), tf.int32)
            return tf.reduce_max(values, axis=1), tf.cumsum(sizes, exclusive=True) + tf.argmax(values, 1, tf.int32)

        total, window = chosen(tf.reduce_max(sums, axis=1))
        has_answer = total > _NEVER / 2
        if self.can_abstain:
            has_answer &= total > -chosen(-tf.reduce_sum(logits[:, 0], axis=1))[0]
        start, end = (tf.stack([window, tf.where(has_answer, tf.gather(x, window), 0)], axis=1) for x in (start, end))
        score = tf.exp(tf.gather_nd(log_probs, start)[:, 0] + tf.gather_nd(log_probs, end)[:, 1])
        start, end = tf.gather_nd(windows.starts, start), tf.gather_nd(windows.ends, end)
        found = substrings(context, tf.range(count), start, end)
        return {"answer": found, "start": start, "end": end, "score": score, "is_cut": windows.is_cut}

    def infer_with_losses(
        self, questions: Questions, *, batch_size: int = 32, precision: str = "float32"
    ) -> tuple[list[str], np.ndarray]:
        """The answers of `infer` and, from the same pass, each question's loss as a mean over its windows."""

        def scored(question: Tensor, context: Tensor, spans: Tensor) -> dict[str, Tensor]:
            windows = self._slide(context, question)
            logits = self(windows.inputs)
            by_position = tf.transpose(_without_padding(logits, windows.inputs), (0, 2, 1))
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(answer_positions(windows, spans), by_position)
            losses = tf.math.segment_mean(tf.reduce_mean(losses, axis=1), windows.rows)
            return self._best(as_valid_utf8(context), windows, logits) | {"loss": losses}

        specs = [*[tf.TensorSpec([None], tf.string)] * 2, tf.TensorSpec([None, 2], tf.int32)]
        columns = encoded_texts(questions.texts, questions.pairs)
        traced = inference.traced(self, "scored", scored, specs, precision)
        rows = inference.in_batches(self, traced, columns, batch_size, answer_spans(questions))
        return [row["answer"].decode() for row in rows], np.array([row["loss"] for row in rows])

    def result(self, answer: dict[str, Any]) -> dict[str, Any]:
        """The `answer`, the characters of the context that it has as `start` and `end`, and its probability `score`."""
        return {"answer": answer["answer"].decode()} | {name: answer[name].item() for name in ("start", "end", "score")}


def _context(pair: Tensor | None) -> Tensor:
    if pair is None:
        raise InputError("A SpanAnswerer takes a question and a context for each example, as (questions, contexts).")
    return pair


@tf.function(input_signature=[tf.TensorSpec([None], tf.string)] * 2, autograph=False)
def _first_offsets(contexts: Tensor, answers: Tensor) -> Tensor:
    """The characters before each answer's first occurrence: none for an empty one, and all if it does not occur."""

    def before(pair: tuple[Tensor, Tensor]) -> Tensor:
        return tf.strings.split([pair[0]], pair[1] + tf.where(pair[1] == "", " ", ""), maxsplit=1).values[0]

    prefixes = tf.map_fn(before, (contexts, answers), fn_output_signature=tf.string)
    return tf.where(answers == "", 0, tf.strings.length(prefixes, "UTF8_CHAR"))


def _without_padding(logits: Tensor, inputs: Any) -> Tensor:
    if not isinstance(inputs, dict) or "padding_mask" not in inputs:
        return logits
    return tf.where(tf.cast(inputs["padding_mask"], tf.bool)[..., None], logits, _NEVER)
