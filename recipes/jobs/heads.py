"""What differs between the jobs that put a head on an encoder: the files, the batches, the task and the scores."""

import dataclasses
from typing import Any, ClassVar

import kzoo
from kzoo import InputError
from kzoo.data.answering import ANSWERING_SEQ_LEN
from kzoo.data.windows import DEFAULT_WINDOWS
from kzoo.io import Examples, read_examples, read_labelled_pictures, read_questions, read_tagged
from kzoo.tasks import Classifier, SpanAnswerer, Tagger, Task
from kzoo.tasks.task import DEFAULT_SEQ_LEN
from kzoo.training.scores import METRICS, PROBABILITY_METRICS
from recipes.options.common import ReadingOptions
from recipes.options.training import HeadOptions
from recipes.runs.checks import numbers_by_label, read_options


@dataclasses.dataclass(frozen=True)
class Head:
    options: HeadOptions
    reading: ReadingOptions
    size: tuple[int, ...] | None = None  # of the images, for a model that reads those
    task: ClassVar[type[Task]]
    seq_len: ClassVar[int] = DEFAULT_SEQ_LEN
    windows: ClassVar[int] = DEFAULT_WINDOWS

    def read(self, source: Any, like: Any = None, validates: bool = False) -> Any:
        """`like` is the training set, whose labels the examples must keep to."""
        raise NotImplementedError

    def for_splitting(self, examples: Any) -> Examples:
        """Examples with the same text here stay on one side of a split."""
        return Examples(examples.texts, None, [0.0] * len(examples), "number", [])

    def metrics(self, train: Any) -> tuple[str, ...]:
        raise NotImplementedError

    def settings(self, train: Any, saved: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """The task's arguments, and whether the saved head suits them.

        `saved` holds the settings of `--model` if that is this task or a subclass of it, and is otherwise empty.
        """
        return {}, bool(saved)

    def batches(self, train: Any, tokenizer: Any, settings: dict[str, Any], **shared: Any) -> Any:
        raise NotImplementedError

    def _refuse_classifier_flags(self) -> None:
        for name, value in (("class_weights", self.options.class_weights), ("pooling", self.options.pooling)):
            if value:
                raise InputError(f"--{name} is for --task=classify, not {self.options.task}.")


class _Classifying(Head):
    task, windows = Classifier, 1

    def read(self, source: Any, like: Any = None, validates: bool = False) -> Examples:
        known: dict[str, Any] = {"target": "number" if self.options.task == "regress" else "auto"}
        if like is not None:
            known = {"target": like.target, "labels": like.labels or None}
        reading = read_options(self.reading)
        if self.size:
            return read_labelled_pictures(source, self.size, reading, part="valid" if validates else "train", **known)
        return read_examples(source, reading, paired=None if like is None else like.pairs is not None, **known)

    def for_splitting(self, examples: Any) -> Examples:
        return examples

    def metrics(self, train: Any) -> tuple[str, ...]:
        return METRICS[train.target] + (() if train.target == "number" else PROBABILITY_METRICS)

    def settings(self, train: Any, saved: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        own = {"labels": train.labels or None, "multi_label": train.target == "labels"}
        own["pooling"] = self.options.pooling or saved.get("pooling") or "backbone"
        is_alike = bool(saved) and saved["multi_label"] == own["multi_label"]
        is_alike = is_alike and saved.get("pooling", "backbone") == own["pooling"]
        if is_alike and set(saved["labels"] or []) == set(train.labels):
            return own | {name: saved.get(name) for name in ("labels", "target_mean", "target_std")}, True
        return own, False

    def batches(self, train: Any, tokenizer: Any, settings: dict[str, Any], **shared: Any) -> Any:
        shared |= {"labels": settings["labels"], "class_weights": _parse_class_weights(self.options.class_weights)}
        if self.size:
            del shared["seq_len"], shared["windows"]
            return kzoo.data.picture_classification(train, self.size, **shared)
        return kzoo.data.classification(train, tokenizer, **shared)


class _Tagging(Head):
    task = Tagger

    def read(self, source: Any, like: Any = None, validates: bool = False) -> Any:
        return read_tagged(source, read_options(self.reading), labels=like and like.labels)

    def settings(self, train: Any, saved: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        is_kept = bool(saved) and set(train.labels) <= set(saved["labels"])
        return {"labels": saved["labels"] if is_kept else train.labels}, is_kept

    def metrics(self, train: Any) -> tuple[str, ...]:
        return METRICS["tagger"]

    def batches(self, train: Any, tokenizer: Any, settings: dict[str, Any], **shared: Any) -> Any:
        self._refuse_classifier_flags()
        return kzoo.data.tagging(train, tokenizer, labels=settings["labels"], **shared)


class _Answering(Head):
    task, seq_len = SpanAnswerer, ANSWERING_SEQ_LEN

    def read(self, source: Any, like: Any = None, validates: bool = False) -> Any:
        return read_questions(source, read_options(self.reading))

    def for_splitting(self, examples: Any) -> Examples:
        return dataclasses.replace(super().for_splitting(examples), texts=examples.pairs)

    def metrics(self, train: Any) -> tuple[str, ...]:
        return METRICS["span_answerer"]

    def batches(self, train: Any, tokenizer: Any, settings: dict[str, Any], **shared: Any) -> Any:
        self._refuse_classifier_flags()
        return kzoo.data.answering(train, tokenizer, **shared)


def head_class(task: str) -> type[Head]:
    """The head for a value of `--task`."""
    return {"tag": _Tagging, "answer": _Answering}.get(task, _Classifying)


def _parse_class_weights(text: str | None) -> Any:
    if text in (None, "balanced"):
        return text
    forms = "balanced, or a list such as spam=5,ham=1"
    if not isinstance(weights := numbers_by_label("class_weights", str(text), forms), dict):
        raise InputError(f"--class_weights takes {forms}, not {text!r}.")
    return weights
