"""What the objectives for all kinds of model share."""

import dataclasses
import logging
import os
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf

from kzoo.data.dataset import Dataset
from kzoo.errors import InputError
from kzoo.io import ReadOptions, Source
from kzoo.io.notes import messages_held
from kzoo.io.options import DEFAULT_OPTIONS
from kzoo.io.sources import describe
from kzoo.layers.part import Tensor
from kzoo.tasks.distillation.transfer_set import (
    TransferSet,
    read_texts,
    read_with_any_labels,
    unlabelled,
)
from kzoo.tasks.task import Task
from kzoo.tokenizers import Tokenizer
from kzoo.training.step import Batch
from kzoo.training.terms import Terms, broadcast_weights, weighted_term

log = logging.getLogger("kzoo")

KIND = "distiller"

_LEAST_LOGIT = -1e9  # A forbidden token's logit is minus infinity, which would make the divergence NaN.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batching:
    """The arguments of `Distiller.make_dataset`, and the precision in which the teacher computes."""

    batch_size: int
    training: bool
    seed: int
    fixed_shapes: bool
    cache_dir: Any
    precision: str

    @property
    def order(self) -> dict[str, Any]:
        """The arguments of `kzoo.data.batching.by_length`."""
        return {name: getattr(self, name) for name in ("batch_size", "training", "seed", "fixed_shapes")}


@dataclasses.dataclass(frozen=True)
class Objective:
    """How one kind of student learns from its teacher: its data, its batches and its loss.

    The defaults are for a model that learns from a `TransferSet`.
    """

    student: Any
    teacher: Any
    temperature: float
    label_weight: float
    augment: float

    task: ClassVar[type[Task]]
    shares_tokenizer: ClassVar[bool] = False  # whether the two models' outputs are compared token by token
    takes_students_batches: ClassVar[bool] = False  # whether it trains on the batches that the student alone would
    caches: ClassVar[bool] = True  # whether the teacher runs before training, where its outputs are few enough
    validates_on_texts: ClassVar[bool] = True  # whether the data that the models are scored on can be distilled on
    batch_size: ClassVar[int] = 32  # the default, for each replica
    default_augment: ClassVar[float] = 0.0
    agreement: ClassVar[str]  # what that metric measures

    def __post_init__(self) -> None:
        self.require_tokenizer(self.student._text_tokenizer, self.teacher)
        self.require_length(self.student.seq_len)

    @classmethod
    def for_reading(cls, teacher: Any, label_weight: float) -> Self:
        """Reading needs only the teacher. A new student cannot exist yet if it learns its vocabulary from the texts."""
        return cls(teacher, teacher, 1.0, label_weight, 0.0)

    @classmethod
    def require_tokenizer(cls, tokenizer: Tokenizer | None, teacher: Any) -> None:
        """`tokenizer` is the student's, or None if that is yet to be learned."""
        if cls.shares_tokenizer and (tokenizer and tokenizer.tokens) != teacher.tokenizer.tokens:
            raise InputError(
                f"A {cls.task.__name__} is taught token by token, so the student needs the teacher's vocabulary. "
                "Choose a model that has it, a --preset with no --tokenizer, or the teacher's layers (--keep_layers)."
            )

    @classmethod
    def settings_in_use(cls, teacher: Any) -> tuple[str, ...]:
        return "temperature", "label_weight", "augment"

    def require_length(self, seq_len: int) -> None:
        if self.shares_tokenizer and seq_len > (most := self.teacher.backbone.config.max_length):
            raise InputError(f"The student reads {seq_len} tokens, and the teacher only {most}. Give --seq_len={most}.")

    @classmethod
    def student_settings(cls, teacher: Any, saved: dict[str, Any], config: Any) -> tuple[dict[str, Any], bool]:
        """The arguments of a student's task on a backbone of this `config`, and whether it keeps its head.

        `saved` has the settings of the model that the student starts from, if that is a task of the teacher's kind.
        """
        return {}, bool(saved)

    def prepare_student(self) -> None:
        """Changes the student's settings before it is trained."""

    # Data

    def read(self, source: Source, options: ReadOptions, reference: Source | None = None) -> Any:
        def labelled(part: Source) -> TransferSet | None:
            try:
                with messages_held() as messages:
                    found = self._read_labelled(part, options, reference)
            except InputError as error:
                if reference is not None or options.label_column or options.target_column:
                    raise
                with messages_held():
                    texts = self._with_other_labels(part, options)
                if texts is None:
                    return None
                if self.label_weight:
                    raise InputError(f"{error} To use the texts without their labels, pass --label_weight=0.") from None
                log.warning("%s: ignoring its labels, which are not the teacher's.", describe(part))
                return texts
            for message in messages:
                log.handle(message)
            return found

        return read_with_any_labels(source, labelled, lambda part: self._read_texts(part, options))

    def _read_labelled(self, source: Source, options: ReadOptions, reference: Source | None) -> TransferSet:
        raise NotImplementedError

    def _with_other_labels(self, source: Source, options: ReadOptions) -> TransferSet | None:
        """The texts of a source that does have labels, though not the teacher's."""
        return None

    def _read_texts(self, source: Source, options: ReadOptions) -> TransferSet:
        paired = bool(options.pair_column) if self.teacher.paired is None else self.teacher.paired
        return read_texts(source, options, paired, self.teacher.turns)

    def opened(self, data: Any) -> Any:
        """What `read` returns, from that, from a list of texts, or from a path or a table in memory."""
        if isinstance(data, list | tuple) and all(isinstance(text, str) for text in data):
            return unlabelled(list(data))
        is_source = isinstance(data, str | os.PathLike | dict) or hasattr(data, "columns")
        return self.read(data, DEFAULT_OPTIONS) if is_source and not isinstance(data, TransferSet) else data

    def split(self, data: Any, cache_dir: Any) -> tuple[Any, Any]:
        """The data to train on, and a part that is held out."""
        return data.split()

    def for_scoring(self, data: Any) -> Any:
        """The part of the data that has labels, as the two models' own `score_data` takes it; or None."""
        return self._as_labelled(data.take(rows)) if (rows := data.labelled_rows) else None

    def _as_labelled(self, data: TransferSet) -> Any:
        raise NotImplementedError

    def batches(self, data: Any, batching: Batching) -> Dataset:
        raise NotImplementedError

    def text_batch(self, text: Tensor, pair: Tensor | None, targets: Any, weights: Tensor, key: Tensor) -> Batch:
        """A batch for strings that come as a stream, on which the teacher runs in the step."""
        raise NotImplementedError

    # The loss

    def score(self, batch: Batch, training: bool) -> tuple[Any, Terms, Terms]:
        raise NotImplementedError

    def metric_sums(self, batch: Batch, predictions: Any) -> Any:
        return None

    def metrics_from_sums(self, sums: np.ndarray) -> dict[str, float]:
        return {}

    def _mixed_losses(self, losses: Tensor, logits: Tensor, labels: Tensor, has_label: Tensor, weights: Any) -> Terms:
        """Where there is a label, the student's own loss takes the fraction `label_weight` from the teacher's."""
        weights = broadcast_weights(weights, losses)
        fractions = self.label_weight * tf.cast(has_label, tf.float32)
        total, count = weighted_term(losses * (1 - fractions), weights)
        label_total = self.student.loss_terms(labels, logits, weights * fractions)[0]["loss"][0]
        return {"loss": (total + label_total, count)}


def divergence(teacher_logits: Tensor, student_logits: Tensor, temperature: float) -> Tensor:
    """The Kullback-Leibler divergence [...] between the softened distributions of logits [..., C].

    It is multiplied by the squared temperature, so that the size of its gradient does not depend on that.
    """
    theirs, ours = (
        tf.nn.log_softmax(tf.maximum(logits, _LEAST_LOGIT) / temperature)
        for logits in (tf.stop_gradient(teacher_logits), student_logits)
    )
    return temperature**2 * tf.reduce_sum(tf.exp(theirs) * (theirs - ours), axis=-1)


def have_same_best(teacher_logits: Tensor, student_logits: Tensor) -> Tensor:
    return tf.argmax(teacher_logits, -1, tf.int32) == tf.argmax(student_logits, -1, tf.int32)


def require_same(name: str, students: Any, teachers: Any) -> None:
    if students != teachers:
        raise InputError(f"The student needs the teacher's {name}, {teachers!r:.200}, but has {students!r:.200}.")
