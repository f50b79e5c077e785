"""Knowledge distillation (Hinton et al. 2015): the task that trains a student on a teacher's outputs."""

import logging
import math
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from kzoo.data.dataset import Dataset, Metadata
from kzoo.errors import InputError, require_positive
from kzoo.io import ReadOptions, Source
from kzoo.io.options import DEFAULT_OPTIONS
from kzoo.layers.part import Tensor
from kzoo.tasks import strings
from kzoo.tasks.distillation.by_text import Classifying, Embedding
from kzoo.tasks.distillation.language_models import CausalLanguageModelling, MaskedLanguageModelling
from kzoo.tasks.distillation.objective import KIND, Batching, Objective
from kzoo.tasks.distillation.tagging import Tagging
from kzoo.tasks.distillation.transfer_set import TransferSet, unlabelled
from kzoo.tasks.distillation.translating import Translating
from kzoo.tasks.registry import register
from kzoo.tasks.task import Task
from kzoo.training import Schedule
from kzoo.training.feeding import bound_arguments
from kzoo.training.step import Batch
from kzoo.training.terms import Terms
from kzoo.training.weights import named_weights

log = logging.getLogger("kzoo")

TEMPERATURE, LABEL_WEIGHT = 2.0, 0.5

_OBJECTIVES = Classifying, Embedding, Tagging, MaskedLanguageModelling, CausalLanguageModelling, Translating
# What `fit` needs to know of the student to read strings and labels for it.
_FOR_READING = "labels", "paired", "windows", "max_bytes", "keeps_end", "returns_offsets", "_takes_words"


def objective_for(teacher: Any) -> type[Objective]:
    """Refuses a teacher that cannot be distilled."""
    objective = next((objective for objective in _OBJECTIVES if isinstance(teacher, objective.task)), None)
    if objective is None:
        kinds = ", ".join(objective.task.__name__ for objective in _OBJECTIVES)
        raise InputError(f"A {type(teacher).__name__} cannot be distilled. A teacher is one of: {kinds}.")
    if teacher.backbone.config.reads != "text" or teacher.tokenizer is None:
        raise InputError("Distillation is for models of text, so the teacher needs a tokenizer.")
    return objective


@register
class Distiller(Task):
    """Trains a student, in place, to give its teacher's outputs. The texts need no labels.

    Classifiers, taggers and language models minimize the Kullback-Leibler divergence from the teacher's softened
    probabilities. Regressions and embedders match its numbers, and translators train on its translations. The metric
    `agreement` says how closely the student follows.

    Its call and its weights are the student's. So its checkpoints, and the folder that `kzoo.save` writes, open as the
    plain student. Enable LoRA on the student before you compile this task, and export the student afterwards.

    Args:
        student: a `Classifier`, `Tagger`, `Embedder`, `MaskedLM`, `CausalLM` or `Seq2Seq`. A tagger or a language model
            needs the teacher's tokenizer.
        teacher: a task of the same kind, with the same labels or vector size. It never changes.
        temperature: divides both models' logits. A higher one gives more weight to the unlikely classes.
        label_weight: for an example that has a label, the fraction of the loss that is the student's own loss on that
            label. A language model's labels are the text's own tokens.
        augment: `make_dataset` adds this many new training texts for each given one, by joining the start of one text
            to the end of another. By default, 0.5 for a classifier and otherwise 0. A language model ignores it.

    Example:
        teacher = kzoo.load("models/sentiment")
        student = kzoo.tasks.keep_layers(teacher, [0])
        distiller = kzoo.tasks.Distiller(student, teacher)
        distiller.compile()
        distiller.fit(["A fine film.", "A dull plot.", "It was good.", "Very bad."], validation_split=0.25)
        kzoo.save(student, "runs/student")
    """

    kind = KIND
    _objective: Objective

    def __init__(
        self,
        student: Task,
        teacher: Task,
        *,
        temperature: float = TEMPERATURE,
        label_weight: float = LABEL_WEIGHT,
        augment: float | None = None,
        **kwargs: Any,
    ) -> None:
        objective = objective_for(teacher)
        if not isinstance(student, objective.task):
            raise InputError(f"A {objective.task.__name__} teaches a task of its kind, not a {type(student).__name__}.")
        if student.backbone is teacher.backbone:
            raise InputError(
                "The student needs a backbone of its own. Make it with kzoo.tasks.keep_layers, or load it."
            )
        if not 0 < temperature < math.inf:
            raise InputError(f"The temperature must be a number above 0, not {temperature!r}.")
        if not 0 <= label_weight <= 1:
            raise InputError(f"label_weight must be from 0 to 1, not {label_weight!r}.")
        if not 0 <= (augment := objective.default_augment if augment is None else augment) < math.inf:
            raise InputError(f"augment must be a number of 0 or more, not {augment!r}.")
        # Keras does not look inside the objective, so the teacher's weights are not trained, counted or saved.
        self.__dict__["_objective"] = objective(
            student, teacher, float(temperature), float(label_weight), float(augment)
        )
        self._objective.prepare_student()
        super().__init__(student.backbone, student.tokenizer, student.seq_len, **kwargs)
        self.__dict__.update({name: getattr(student, name) for name in _FOR_READING})
        self._adopt_head()
        self.build()

    def _adopt_head(self) -> None:
        """Holds the student's own layers and weights under the same names, which are their names in a checkpoint."""
        for name, value in vars(self.student).items():
            parts = value if isinstance(value, list | tuple) else [value]
            if not name.startswith("_") and any(isinstance(x, keras.Layer | keras.Variable) for x in parts):
                setattr(self, name, list(value) if isinstance(value, list | tuple) else value)
        if missing := named_weights(self.student).keys() - named_weights(self).keys():
            raise InputError(f"The student must keep each layer and weight in a public attribute, as {min(missing)}.")

    @property
    def student(self) -> Any:
        """The task that is trained."""
        return self._objective.student

    @property
    def teacher(self) -> Any:
        """The task whose outputs are the targets."""
        return self._objective.teacher

    @property
    def seq_len(self) -> int:
        """The student's."""
        return self.student.seq_len

    @seq_len.setter
    def seq_len(self, value: int) -> None:
        self._objective.require_length(value)
        self.student.seq_len = value

    # Data

    def read_data(self, source: Source, options: ReadOptions = DEFAULT_OPTIONS, reference: Source | None = None) -> Any:
        """Reads what the teacher is scored on, or texts as `recipes.predict` reads them, or some files of each."""
        return self._objective.read(source, options, reference)

    def make_dataset(
        self,
        data: Any,
        *,
        batch_size: int | None = None,
        training: bool = True,
        seed: int = 0,
        cache_dir: Any = None,
        fixed_shapes: bool = False,
    ) -> Dataset:
        """Batches with the teacher's outputs, which are computed once and kept in `cache_dir` if they take under 1 GiB.

        The teacher computes in the precision that this task was compiled with, or in float32 before that.

        Args:
            data: what `read_data` returned, or a path. Except for a language model, it may also be a list of texts or
                a table in memory.
            fixed_shapes: pads every batch to the full size, as a TPU needs.
        """
        require_positive(batch_size=(batch_size := self._objective.batch_size if batch_size is None else batch_size))
        precision = self.precision if self.compiled else "float32"
        order: dict[str, Any] = {"batch_size": batch_size, "training": training, "seed": seed}
        batching = Batching(**order, fixed_shapes=fixed_shapes, cache_dir=cache_dir, precision=precision)
        if isinstance(data, list | tuple) and not data:
            raise InputError("There are no texts to distil on.")
        data = self._objective.opened(data)
        if training and isinstance(data, TransferSet) and (count := round(self._objective.augment * len(data))):
            log.info("Adding %s texts that each join parts of two others (--augment)", f"{count:,}")
            data = data.with_spliced(count)
        return self._objective.batches(data, batching)

    def score_data(
        self, data: Any, *, batch_size: int = 32, precision: str = "float32", cache_dir: Any = None
    ) -> dict[str, Any]:
        """The distillation `loss`, and the `agreement` with the teacher."""
        if not self.compiled:
            self.compile(precision=precision)
        batches = self.make_dataset(data, batch_size=batch_size, training=False, cache_dir=cache_dir)
        return self._evaluated(batches, precision)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """`Task.fit`, in which labels are optional.

        For texts in memory with no labels or weights, the teacher's outputs are cached, as `make_dataset` does it. For
        other strings, the teacher runs in each step.
        """
        self._require_compiled()
        arguments = bound_arguments(keras.Model.fit, x, y, *args, **kwargs)
        is_plain = all(arguments[name] is None for name in ("y", "sample_weight", "class_weight"))
        if is_plain and self._objective.caches and not isinstance(x, tf.data.Dataset) and strings.holds_text(self, x):
            arguments |= self._with_cached_outputs(arguments)
        history = super().fit(**arguments)
        self.backbone.pretrained = True
        return history

    def _with_cached_outputs(self, arguments: dict[str, Any]) -> dict[str, Any]:
        size = arguments["batch_size"] or self._objective.batch_size * self.distribute_strategy.num_replicas_in_sync
        columns = strings.read_all(self, arguments["x"]).columns
        data = unlabelled(*([text.decode(errors="replace") for text in column.numpy()] for column in columns))
        valid, split = arguments["validation_data"], arguments["validation_split"]
        if valid is None and split:
            kept = strings.training_count(len(data), split)
            valid = self.make_dataset(data.take(range(kept, len(data))), batch_size=size, training=False)
            data = data.take(range(kept))
        batches = self.make_dataset(data, batch_size=size, seed=self.seed)
        return {"x": batches, "validation_data": valid, "validation_split": 0.0, "batch_size": None}

    def text_inputs(self, text: Tensor, pair: Tensor | None = None, pad: bool = False) -> dict[str, Tensor]:
        return self.student.text_inputs(text, pair, pad)

    def encode_targets(self, targets: Tensor, text: Tensor | None, pair: Tensor | None) -> Tensor:
        return self.student.encode_targets(targets, text, pair)

    def text_batch(self, text: Tensor, pair: Tensor | None, targets: Any, weights: Tensor, key: Tensor) -> Batch:
        return self._objective.text_batch(text, pair, targets, weights, key)

    def _learn_from_strings(self, is_paired: bool, targets: Tensor | None) -> None:
        self.student._learn_from_strings(is_paired, targets)

    def _weigh_classes(self, targets: Tensor, weights: Tensor, by_class: np.ndarray) -> Tensor:
        raise InputError("A Distiller takes no class_weight, since its targets are the teacher's probabilities.")

    def _check(self, data: Any) -> Metadata | None:
        return self.student._check(data) if self._objective.takes_students_batches else super()._check(data)

    def _learn(self, metadata: Metadata) -> None:
        if self._objective.takes_students_batches:
            self.student._learn(metadata)

    def _require_in_range(self, targets: np.ndarray, weights: np.ndarray | None, inputs: Any, is_all: bool) -> None:
        self.student._require_in_range(targets, weights, inputs, is_all)

    # Training

    def call(self, inputs: Any, training: bool = False) -> Tensor:
        return self.student(inputs, training=training)

    def score(self, batch: Batch, training: bool) -> tuple[Any, Terms, Terms]:
        if not (self._objective.takes_students_batches or isinstance(batch[1], dict)):
            raise InputError("A Distiller trains on strings, or on the batches of its make_dataset.")
        outputs, losses, metrics = self._objective.score(batch, training)
        return outputs, self._with_added_losses(losses), metrics

    def metric_sums(self, batch: Batch, predictions: Any) -> Any:
        return self._objective.metric_sums(batch, predictions)

    def metrics_from_sums(self, sums: np.ndarray) -> dict[str, float]:
        return self._objective.metrics_from_sums(sums)

    @property
    def carried_size(self) -> int:
        return self.student.carried_size

    def compile(self, optimizer: Any = None, loss: Any = None, *args: Any, **kwargs: Any) -> None:
        """`Task.compile`, with the student's default optimizer and schedule. It takes no `loss` or `metrics`."""
        if loss is not None or kwargs.get("metrics") or kwargs.get("weighted_metrics"):
            raise InputError("A Distiller has its own loss and metrics. To use others, evaluate its student.")
        super().compile(optimizer, None, *args, **kwargs)

    def default_optimizer(self, name: str | None = None) -> keras.optimizers.Optimizer:
        return self.student.default_optimizer(name)

    def default_schedule(self) -> Schedule:
        return self.student.default_schedule()

    def _mixed_layers(self) -> list[keras.Layer]:
        self.student.precision_is_auto = self.precision_is_auto
        return [self, *self.student._mixed_layers()]

    def _prefers_xla(self, one_shape: bool, training: bool) -> bool:
        return self.student._prefers_xla(one_shape, training)

    # Inference and saving

    def infer(self, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        """The student's results."""
        return self.student.infer(*args, **kwargs)

    def require_servable(self) -> None:
        raise InputError("A Distiller only trains. Export its student, which has the trained weights.")

    def describe(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        return self.student.describe()

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self._objective, name) for name in ("temperature", "label_weight", "augment")}

    def get_config(self) -> dict[str, Any]:
        models = {name: keras.saving.serialize_keras_object(getattr(self, name)) for name in ("student", "teacher")}
        return {"name": self.name, **models, **self.settings()}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config, custom_objects))
