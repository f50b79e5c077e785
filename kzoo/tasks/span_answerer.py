"""Answering a question with a stretch of a given text."""

from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.data.answering import ANSWERING_SEQ_LEN, answer_positions, answer_spans
from kzoo.data.dataset import Metadata
from kzoo.data.windows import DEFAULT_WINDOWS, Windows
from kzoo.errors import InputError
from kzoo.io import Questions
from kzoo.layers.part import Tensor, register
from kzoo.models import Encoder
from kzoo.tasks.columns import encoded_texts
from kzoo.tasks.pointing import Pointing, by_row
from kzoo.tokenizers import Tokenizer
from kzoo.tokenizers.text_ops import as_valid_utf8, substrings
from kzoo.training.terms import Terms, class_terms

_NEVER = -1e9


@register
class SpanAnswerer(Pointing):
    """The call returns logits [B, T, 2], for a token to be an answer's first and its last.

    `infer(questions, contexts)` gives the span whose two logits have the highest sum, in any window.

    Args:
        max_answer_tokens: the longest answer.
        can_abstain: answers "" if every window prefers its first token, as for SQuAD 2.0. `fit` turns this on for
            data in which some questions have no answer.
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

    def answer(self, text: Tensor, pair: Tensor | None = None) -> dict[str, Tensor]:
        """The `answer` to each question in `text`, its `start` and `end` in the context `pair`, and its `score`."""
        if pair is None:
            raise InputError("A SpanAnswerer takes a question and a context for each row: infer(questions, contexts).")
        windows = self._slide(pair, text)
        return self._best(as_valid_utf8(pair), windows, self(windows.inputs))

    def _best(self, context: Tensor, windows: Windows, logits: Tensor) -> dict[str, Tensor]:
        is_text, count, longest = windows.ends > windows.starts, tf.size(context), self.max_answer_tokens
        place = tf.range(tf.shape(is_text)[1])
        log_probs = tf.nn.log_softmax(tf.where((is_text | (place == 0))[..., None], logits, _NEVER), axis=1)

        first, last = tf.unstack(tf.where(is_text[..., None], logits, _NEVER), axis=2)  # [N, T] each
        last = tf.gather(
            tf.pad(last, [[0, 0], [0, longest]], constant_values=_NEVER), place[:, None] + tf.range(longest), axis=1
        )
        sums = tf.reshape(first[..., None] + last, [tf.shape(first)[0], tf.size(place) * longest])
        best = tf.argmax(sums, axis=1, output_type=tf.int32)
        start, end = best // longest, tf.minimum(best // longest + best % longest, place[-1])  # [N]

        def chosen(values: Tensor) -> tuple[Tensor, Tensor]:
            """For each row, the highest value of its windows, and that window."""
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
            by_place = tf.transpose(_without_padding(logits, windows.inputs), (0, 2, 1))
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(answer_positions(windows, spans), by_place)
            losses = tf.math.segment_mean(tf.reduce_mean(losses, axis=1), windows.rows)
            return self._best(as_valid_utf8(context), windows, logits) | {"loss": losses}

        specs = [*[tf.TensorSpec([None], tf.string)] * 2, tf.TensorSpec([None, 2], tf.int32)]
        columns, traced = (
            encoded_texts(questions.texts, questions.pairs),
            self._traced("scored", scored, specs, precision),
        )
        rows = self._in_batches(traced, columns, batch_size, answer_spans(questions))
        return [row["answer"].decode() for row in rows], np.array([row["loss"] for row in rows])

    def result(self, answer: dict[str, Any]) -> dict[str, Any]:
        """The `answer`, the characters of the context that it has as `start` and `end`, and its probability `score`."""
        return {"answer": answer["answer"].decode()} | {name: answer[name].item() for name in ("start", "end", "score")}


def _without_padding(logits: Tensor, inputs: Any) -> Tensor:
    if not isinstance(inputs, dict) or "padding_mask" not in inputs:
        return logits
    return tf.where(tf.cast(inputs["padding_mask"], tf.bool)[..., None], logits, _NEVER)
