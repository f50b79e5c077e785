"""Tagging words, as with the entities that they name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.data.dataset import Dataset, Metadata
from kzoo.data.tagging import WORD_START, tagging, token_tags, word_starts
from kzoo.data.windows import DEFAULT_WINDOWS
from kzoo.errors import InputError
from kzoo.io import ReadOptions, Source, read_tagged
from kzoo.io.options import DEFAULT_OPTIONS
from kzoo.io.text.tags import OUTSIDE, meanings
from kzoo.layers.part import Tensor
from kzoo.models import Encoder
from kzoo.tasks import inference, metrics
from kzoo.tasks.columns import encoded_texts
from kzoo.tasks.explaining import Explained, log_odds
from kzoo.tasks.pointing import Pointing, by_row
from kzoo.tasks.registry import register
from kzoo.tasks.targets import checked, checked_labels, require_class_numbers
from kzoo.tasks.task import require_finite
from kzoo.tokenizers import Tokenizer
from kzoo.tokenizers.text_ops import as_valid_utf8, python_pattern, substrings
from kzoo.training.scores import tag_scores
from kzoo.training.step import Batch
from kzoo.training.terms import Terms, broadcast_weights, class_terms

# In these scripts an entity may end where no space does.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"


@register
class Tagger(Pointing):
    """Gives each word a tag, as in named-entity recognition or part-of-speech tagging (token classification).

    The call takes `token_ids` [B, T], and returns logits [B, T, C] over the C tags. `infer` gives the `spans` of each
    raw text, and `tag` gives a tag for each word of a sentence that is split already.

    Args:
        backbone: an encoder.
        tokenizer: needed for anything that takes text.
        labels: the tags: `O`, `B-PER`, `I-PER` and so on, also with `E-` and `S-`; or plain names.
        seq_len: the most tokens in a window; 128 by default.
        windows: the most overlapping windows that a long text is read in. The rest of it is cut off.
        dropout: the probability of dropout before the logits.

    Example:
        encoder = kzoo.load("models/encoder")
        model = kzoo.tasks.Tagger(encoder.backbone, encoder.tokenizer, labels=["O", "B-LOC", "I-LOC"])
        model.compile()
        model.fit(["in New York", "at home"], [["O", "B-LOC", "I-LOC"], ["O", "O"]])
        model.infer(["We met in New York."])
    """

    kind = "tagger"
    data_function = "tagging"
    labels: list[str]
    _takes_words = True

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

    def metric_sums(self, batch: Batch, predictions: Any) -> Any:
        inputs, targets, weights = batch
        if not (tf.is_tensor(targets) and tf.is_tensor(predictions)) or targets.shape.rank != 2:
            return None  # a subclass, or a loss of the user's, has other outputs or targets
        if predictions.shape.rank != 3 or predictions.shape[2] != len(self.labels):
            return None
        targets, weights = tf.cast(targets, tf.int32), broadcast_weights(weights, targets)
        is_word = (targets >= 0) & (targets < len(self.labels)) & (weights != 0)
        for name in (name for name in (WORD_START, "padding_mask") if isinstance(inputs, dict) and name in inputs):
            is_word &= tf.cast(inputs[name], tf.bool)
        return metrics.span_sums(targets, tf.argmax(predictions, 2, tf.int32), is_word, weights, self.labels)

    def metrics_from_sums(self, sums: np.ndarray) -> dict[str, float]:
        right, true, predicted = sums.tolist()
        f1 = metrics.f1_score(*sums)
        return {"precision": right / (predicted or 1), "recall": right / (true or 1), "f1": f1}

    def text_inputs(self, text: Tensor, pair: Tensor | None = None, pad: bool = False) -> dict[str, Tensor]:
        _refuse_pair(pair)
        return self._padded_first_window(text)

    def encode_targets(self, targets: Tensor, text: Tensor | None, pair: Tensor | None) -> Tensor:
        """With strings, each word between spaces has a tag. A dense batch of tags may be padded."""
        if targets.shape.rank != 2:
            raise InputError("A Tagger's targets are a list of tags for each text, with one tag for each word.")
        if text is not None:
            words = _word_starts(text).row_lengths()
            if isinstance(targets, tf.Tensor):
                targets = tf.RaggedTensor.from_tensor(targets, words)
            counts = tf.as_string(words), " words and ", tf.as_string(targets.row_lengths())
            targets = checked(targets, targets.row_lengths() == words, 'The text "', text, '" has ', *counts, " tags.")
        return super().encode_targets(targets, text, pair)

    def text_batch(self, text: Tensor, pair: Tensor | None, targets: Any, weights: Tensor, key: Tensor) -> Batch:
        _refuse_pair(pair)
        if targets is None:
            raise InputError("A Tagger needs targets: a list of tags for each text.")
        windows, starts = self._slide(text), _word_starts(text)
        targets = tf.ragged.boolean_mask(
            targets, tf.ragged.range(targets.row_lengths()) < starts.row_lengths()[:, None]
        )
        tags, is_word_start = token_tags(windows, starts, targets, self.labels)
        inputs = windows.inputs | {WORD_START: is_word_start, "is_cut": windows.is_cut}
        return inputs, tags, tf.gather(weights, windows.rows)

    def _require_in_range(self, targets: np.ndarray, weights: np.ndarray | None, inputs: Any, is_all: bool) -> None:
        require_class_numbers(targets, weights, len(self.labels), self.labels)

    def read_data(self, source: Source, options: ReadOptions = DEFAULT_OPTIONS, reference: Source | None = None) -> Any:
        self._refuse_reference(reference)
        return read_tagged(source, options, labels=self.labels)

    def make_dataset(
        self, data: Any, *, batch_size: int | None = None, training: bool = True, seed: int = 0, cache_dir: Any = None
    ) -> Dataset:
        sizes: dict[str, Any] = {"seq_len": self.seq_len, "windows": self.windows, "batch_size": batch_size or 32}
        return tagging(data, self._text_tokenizer, labels=self.labels, training=training, seed=seed, **sizes)

    def score_data(
        self, data: Any, *, batch_size: int = 32, precision: str = "float32", cache_dir: Any = None
    ) -> dict[str, Any]:
        probabilities = self.word_probabilities(data.words, batch_size=batch_size, precision=precision)
        require_finite(np.concatenate(probabilities))
        return tag_scores(data.tags, probabilities, self.labels) | {"rows": len(data)}

    def explained(self, ids: np.ndarray, outputs: np.ndarray, label: str | None = None) -> Explained:
        self._refuse_label(label)
        tokenizer, best = self._text_tokenizer, outputs.argmax(axis=1)
        is_word = ~np.isin(ids, [tokenizer.start_id, tokenizer.end_id])
        in_span = is_word & (np.array(self.labels)[best] != OUTSIDE)
        positions = np.flatnonzero(in_span if in_span.any() else is_word)
        tags = ", ".join(dict.fromkeys(self.labels[at] for at in best[positions]))
        return f"the log-odds of the tags that it gives ({tags}), summed", log_odds(positions, best[positions])

    def _tokens(self, text: Tensor) -> tuple[Tensor, ...]:
        """The text, start, end and probabilities [N, C] of each token that stands for some text, and `is_cut` [B]."""
        windows = self._slide(text)
        at = tf.where(windows.owns & (windows.ends > windows.starts))
        starts, ends, logits = (tf.gather_nd(x, at) for x in (windows.starts, windows.ends, self(windows.inputs)))
        return tf.gather(windows.rows, at[:, 0]), starts, ends, tf.nn.softmax(logits), windows.is_cut

    def lite_settings(self) -> dict[str, Any]:
        inside_word = python_pattern(rf"(?!.?{_UNSPACED})[\pL\pM\pN]{{2}}")
        return super().lite_settings() | {"tags": list(meanings(self.labels).values()), "inside_word": inside_word}

    def answer(self, text: Tensor, pair: Tensor | None = None) -> dict[str, Tensor]:
        """The spans' `count`, and their `labels`, `starts`, `ends`, `texts` and `scores`, each [B, most spans]."""
        _refuse_pair(pair)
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
        """Returns a tag for each word of sentences that are already split.

        Args:
            sentences: a list of words for each sentence.
            options: `batch_size` and `precision`, as for `infer`.

        Example:
            encoder = kzoo.load("models/encoder")
            model = kzoo.tasks.Tagger(encoder.backbone, encoder.tokenizer, labels=["O", "B-LOC", "I-LOC"])
            model.tag([["in", "New", "York"]])  # a list of three tags, in a list
        """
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

        traced = inference.traced(self, "tokens", tokens, [tf.TensorSpec([None], tf.string)], precision)
        columns = encoded_texts([" ".join(words) for words in sentences], None)
        answers = inference.in_batches(self, traced, columns, batch_size)
        outside = np.array(self.labels) == OUTSIDE if OUTSIDE in self.labels else np.ones(len(self.labels))
        found = []
        for words, answer in zip(sentences, answers, strict=True):
            edges, is_token = word_starts(words), answer["ends"] > 0
            token = np.searchsorted(answer["ends"][is_token], edges[:-1], "right")
            token[np.append(answer["ends"][is_token], edges[-1])[token] >= edges[1:]] = -1
            found.append(np.vstack([answer["probabilities"], outside / outside.sum()])[token])
        return found


def _refuse_pair(pair: Tensor | None) -> None:
    if pair is not None:
        raise InputError("A Tagger takes one text in each example.")


def _word_starts(text: Tensor) -> tf.RaggedTensor:
    """The first character of each word between spaces."""
    characters = tf.strings.unicode_decode(as_valid_utf8(text), "UTF-8")
    is_space = tf.reduce_any(characters.values[:, None] == [ord(space) for space in " \t\n\r"], axis=1)
    positions = tf.ragged.range(characters.row_lengths())
    is_start = ~is_space & (tf.roll(is_space, 1, 0) | (positions.values == 0))
    return tf.ragged.boolean_mask(positions, positions.with_values(is_start))


def _as_before(x: Tensor) -> Tensor:
    """Whether each entry equals the one before it."""
    return (x == tf.roll(x, 1, 0)) & (tf.range(tf.size(x)) > 0)


def _runs(is_first: Tensor, values: Tensor, reduce: Any) -> tuple[Tensor, Tensor]:
    """The index of each run's first entry, and its `values` reduced."""
    return tf.where(is_first)[:, 0], reduce(values, tf.cumsum(tf.cast(is_first, tf.int32)) - 1)
