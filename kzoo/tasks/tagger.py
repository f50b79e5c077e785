"""Tagging words, as with the entities that they name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.data.dataset import Metadata
from kzoo.data.tagging import word_starts
from kzoo.data.windows import DEFAULT_WINDOWS
from kzoo.errors import InputError
from kzoo.io.text.tags import OUTSIDE, meanings
from kzoo.layers.part import Tensor, register
from kzoo.models import Encoder
from kzoo.tasks.columns import encoded_texts
from kzoo.tasks.fine_tuned import checked_labels
from kzoo.tasks.pointing import Pointing, by_row
from kzoo.tokenizers import Tokenizer
from kzoo.tokenizers.text_ops import as_valid_utf8, substrings
from kzoo.training.terms import Terms, class_terms

# In these scripts an entity may end where no space does.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"


@register
class Tagger(Pointing):
    """The call returns logits [B, T, C]. `infer` gives each text's `spans`, and `tag` a tag for each given word.

    Args:
        labels: the tags: `O`, `B-PER`, `I-PER` and so on, also with `E-` and `S-`; or plain names.
    """

    kind = "tagger"
    data_function = "tagging"

    def __init__(
        self,
        backbone: Encoder,
        tokenizer: Tokenizer | None = None,
        labels: Sequence[str] | None = None,
        *,
        seq_len: int | None = None,
        windows: int = DEFAULT_WINDOWS,
        dropout: float = 0.1,
        **kwargs: Any,
    ) -> None:
        labels = checked_labels(labels)
        super().__init__(backbone, tokenizer, len(labels), seq_len, windows, dropout, **kwargs)
        self.labels = labels

    def loss_terms(self, targets: Any, logits: Any, weights: Any) -> tuple[Terms, Terms]:
        loss, accuracy = class_terms(targets, logits, weights)
        return {"loss": loss}, {"accuracy": accuracy}

    def _require_suitable(self, metadata: Metadata) -> None:
        if (labels := list(metadata.labels or ())) != self.labels:
            raise InputError(
                f"The data's tags are {labels}, and the tagger's are {self.labels}. Read it with "
                "kzoo.data.tagging(..., labels=tagger.labels)."
            )

    def _tokens(self, text: Tensor) -> tuple[Tensor, ...]:
        """The row, start, end and probabilities [N, C] of each token that stands for some text, and `is_cut` [B]."""
        windows = self._slide(text)
        at = tf.where(windows.owns & (windows.ends > windows.starts))
        starts, ends, logits = (tf.gather_nd(x, at) for x in (windows.starts, windows.ends, self(windows.inputs)))
        return tf.gather(windows.rows, at[:, 0]), starts, ends, tf.nn.softmax(logits), windows.is_cut

    def answer(self, text: Tensor, pair: Tensor | None = None) -> dict[str, Tensor]:
        """The spans' `count`, and their `labels`, `starts`, `ends`, `texts` and `scores`, each [B, most spans]."""
        if pair is not None:
            raise InputError("A Tagger takes one text a row.")
        text = as_valid_utf8(text)
        rows, starts, ends, probabilities, is_cut = self._tokens(text)

        # A word takes the tag of its first token.
        edge = substrings(text, rows, starts - 1, starts + 1)
        in_word = tf.strings.regex_full_match(edge, r"[\pL\pM\pN]{2}") & ~tf.strings.regex_full_match(
            edge, f".?{_UNSPACED}.?"
        )
        first, ends = _runs(~_as_before(rows) | ~(in_word | _as_before(starts)), ends, tf.math.segment_max)
        rows, starts, probabilities = (tf.gather(x, first) for x in (rows, starts, probabilities))

        tags = list(meanings(self.labels).values())
        best, kinds = tf.argmax(probabilities, axis=1), [tag.kind or "" for tag in tags]
        kind, begins, closes = (tf.gather(x, best) for x in (kinds, [x.begins for x in tags], [x.closes for x in tags]))
        is_new = begins | tf.roll(closes, 1, 0) | ~_as_before(kind) | ~_as_before(rows)
        first, ends = _runs(is_new, ends, tf.math.segment_max)
        scores = _runs(is_new, tf.reduce_max(probabilities, axis=1), tf.math.segment_mean)[1]
        spans = [tf.gather(x, first) for x in (rows, kind, starts)] + [ends, scores]
        rows, kind, starts, ends, scores = (tf.gather_nd(x, tf.where(spans[1] != "")) for x in spans)

        found = {"labels": kind, "starts": starts, "ends": ends, "scores": scores}
        found["texts"] = substrings(text, rows, starts, ends)
        count = tf.math.unsorted_segment_sum(tf.ones_like(starts), rows, tf.size(text))
        return {name: by_row(x, rows, tf.size(text)) for name, x in found.items()} | {"count": count, "is_cut": is_cut}

    def result(self, answer: dict[str, Any]) -> dict[str, Any]:
        """`spans`, each with its `label`, `text` and `score`, and the characters that it has as `start` and `end`."""
        columns = (answer[name][: answer["count"]].tolist() for name in ("labels", "texts", "starts", "ends", "scores"))
        return {
            "spans": [
                {"label": label.decode(), "text": text.decode(), "start": start, "end": end, "score": score}
                for label, text, start, end, score in zip(*columns, strict=True)
            ]
        }

    def tag(self, sentences: Sequence[Sequence[str]], **options: Any) -> list[list[str]]:
        """A tag for each word of sentences that are already split. `options` are those of `infer`."""
        return [[self.labels[at] for at in x.argmax(axis=1)] for x in self.word_probabilities(sentences, **options)]

    def word_probabilities(
        self, sentences: Sequence[Sequence[str]], *, batch_size: int = 32, precision: str = "float32"
    ) -> list[np.ndarray]:
        """[words, C] for each sentence. A word that has no token, or is cut off, is outside any span."""
        if any(isinstance(words, str) for words in sentences):
            raise InputError("tag takes each sentence as a list of words. For raw text, use infer.")

        def tokens(text: Tensor) -> dict[str, Tensor]:
            rows, _, ends, probabilities, is_cut = self._tokens(text)
            found = {"ends": ends, "probabilities": probabilities}
            return {name: by_row(x, rows, tf.size(text)) for name, x in found.items()} | {"is_cut": is_cut}

        traced = self._traced("tokens", tokens, [tf.TensorSpec([None], tf.string)], precision)
        answers = self._in_batches(traced, encoded_texts([" ".join(words) for words in sentences], None), batch_size)
        outside = np.array(self.labels) == OUTSIDE if OUTSIDE in self.labels else np.ones(len(self.labels))
        found = []
        for words, answer in zip(sentences, answers, strict=True):
            edges, is_token = word_starts(words), answer["ends"] > 0
            token = np.searchsorted(answer["ends"][is_token], edges[:-1], "right")
            token[np.append(answer["ends"][is_token], edges[-1])[token] >= edges[1:]] = -1
            found.append(np.vstack([answer["probabilities"], outside / outside.sum()])[token])
        return found


def _as_before(x: Tensor) -> Tensor:
    """Whether each entry equals the one before it."""
    return (x == tf.roll(x, 1, 0)) & (tf.range(tf.size(x)) > 0)


def _runs(is_first: Tensor, values: Tensor, reduce: Any) -> tuple[Tensor, Tensor]:
    """The index of each run's first entry, and its `values` reduced."""
    return tf.where(is_first)[:, 0], reduce(values, tf.cumsum(tf.cast(is_first, tf.int32)) - 1)
