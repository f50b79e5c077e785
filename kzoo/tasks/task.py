"""What all tasks share: one path from strings to results, and a description to be saved from."""

import dataclasses
import inspect
import json
import logging
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from kzoo.data.classification import report_cut
from kzoo.data.dataset import Dataset, Metadata
from kzoo.errors import InputError, require_seq_len
from kzoo.io.storage.arrays import require_finite_store
from kzoo.layers.part import Tensor
from kzoo.mode import Mode, current_mode, follow_mode
from kzoo.models import Backbone, preset_names
from kzoo.tasks.columns import array_inputs, as_batch, columns_for, spec_for
from kzoo.tokenizers import Tokenizer
from kzoo.training import Trainable
from kzoo.training.keras_losses import compiled_loss_term
from kzoo.training.precision import choose_precision, is_pinned
from kzoo.training.step import Batch
from kzoo.training.terms import Terms
from kzoo.training.weights import named_layers

log = logging.getLogger("kzoo")

DEFAULT_SEQ_LEN = 128


class Task(Trainable):
    """The base of the tasks: a `keras.Model` with a `backbone`, a `tokenizer` and `infer`."""

    # A subclass keeps each argument of its constructor in an attribute of the same name, and defines `call`,
    # `loss_terms`, `answer` and `result`.
    kind: ClassVar[str]
    backbone_kind: ClassVar[type[Backbone]]
    can_read: ClassVar[tuple[str, ...]] = ("text",)
    data_function: ClassVar[str]  # the one in `kzoo.data` that makes its batches

    def __init__(self, backbone: Any, tokenizer: Tokenizer | None, seq_len: int | None, **kwargs: Any) -> None:
        if not isinstance(backbone, Backbone):
            raise InputError(f"A task needs a backbone, such as another task's .backbone, not {type(backbone)}.")
        if not isinstance(backbone, self.backbone_kind) or backbone.config.reads not in self.can_read:
            raise InputError(
                f"A {type(self).__name__} cannot use a {type(backbone).__name__} backbone. "
                f"Its presets are: {', '.join(preset_names(self.backbone_kind, self.can_read))}."
            )
        config = backbone.config
        if tokenizer is not None and not config.vocab_size:
            raise InputError(f"The backbone reads {config.reads}, so the task takes no tokenizer.")
        if tokenizer is not None and tokenizer.vocab_size > config.vocab_size:
            raise InputError(
                f"The tokenizer has {tokenizer.vocab_size} tokens, and the backbone only {config.vocab_size}. "
                "Make the backbone with vocab_size=tokenizer.vocab_size."
            )
        require_seq_len(seq_len, config.max_length)
        if tokenizer is not None:
            backbone.suit(tokenizer)
        super().__init__(**kwargs)
        self.backbone, self.tokenizer = backbone, tokenizer
        self.seq_len = seq_len or min(DEFAULT_SEQ_LEN, config.max_length)
        self._answerers = _Answerers()

    def build(self, input_shape: Any = None) -> None:
        for layer in self.layers:
            if not layer.built:
                layer.build((None, self.backbone.config.width))
        follow_mode(layer for layer in named_layers(self).values() if not is_pinned(layer))

    @property
    def seq_len(self) -> int:
        """The most tokens that the model reads at once."""
        return current_mode().seq_len or self._seq_len

    @seq_len.setter
    def seq_len(self, value: int) -> None:
        self._seq_len = value

    # Training

    def loss_terms(self, targets: Any, logits: Any, weights: Any) -> tuple[Terms, Terms]:
        """The task's own losses and metrics."""
        raise NotImplementedError

    def score(self, batch: Batch, training: bool) -> tuple[Any, Terms, Terms]:
        inputs, targets, _ = batch
        if targets is None:
            raise InputError("A batch needs targets: it is (inputs, targets) or (inputs, targets, weights).")
        return self._terms_for(self._logits_for(inputs, targets, training), batch, training)

    def _terms_for(self, logits: Any, batch: Batch, training: bool) -> tuple[Any, Terms, Terms]:
        _, targets, weights = batch
        if self.loss is not None:
            return logits, {"loss": compiled_loss_term(self, batch, logits, training)}, {}
        losses, metrics = self.loss_terms(targets, logits, weights)
        if self.losses:  # such as a regularizer that the user has added
            count = losses["loss"][1]
            losses["added_loss"] = tf.add_n([tf.cast(tf.reduce_sum(x), "float32") for x in self.losses]) * count, count
        return logits, losses, metrics

    def _logits_for(self, inputs: Any, targets: Any, training: bool) -> Any:
        return self(inputs, training=training)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Keras's `fit`. The task takes on the `seq_len` of kzoo's data sets, so that `infer` cuts texts alike."""
        self._check(kwargs.get("validation_data"))
        if metadata := self._check(x):
            self._learn(metadata)
            before, self.seq_len = self.seq_len, metadata.seq_len or self.seq_len
            if before not in (self.seq_len, DEFAULT_SEQ_LEN, self.backbone.config.max_length):
                log.warning("The model's seq_len was %d, and is now the data's: %d.", before, self.seq_len)
        return super().fit(x, y, *args, **kwargs)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._check(x)
        return super().evaluate(x, *args, **kwargs)

    def _check(self, data: Any) -> Metadata | None:
        """The metadata of a `kzoo.data.Dataset`, after checking that it suits the task."""
        if not isinstance(data, Dataset) or data.has_other_targets:
            return None
        metadata = data.metadata
        if metadata.task != self.kind:
            raise InputError(f"A {type(self).__name__} trains on the batches of kzoo.data.{self.data_function}.")
        if metadata.reads != self.backbone.config.reads:
            raise InputError(f"The batches hold {metadata.reads}, and the model reads {self.backbone.config.reads}.")
        self._require_suitable(metadata)
        return metadata

    def _require_suitable(self, metadata: Metadata) -> None:
        """Refuses data that was made for this kind of task, but not for this one."""

    def _learn(self, metadata: Metadata) -> None:
        """Takes from the training data what the task needs to know of it."""

    def _prefers_xla(self, one_shape: bool, training: bool) -> bool:
        """XLA compiles again for each new shape, which batches of free length do not repay on a CPU."""
        return one_shape

    # Inference

    def answer(self, text: Tensor, pair: Tensor | None = None) -> dict[str, Tensor]:
        """From strings [B] to dense results, rows first, all in the graph. One of them is `is_cut` [B]."""
        raise NotImplementedError

    def answer_ids(self, inputs: Any) -> dict[str, Tensor]:
        """The same from token ids."""
        raise NotImplementedError

    def answer_arrays(self, batch: Tensor) -> dict[str, Tensor]:
        """The same from pixels, or from ragged vectors."""
        inputs, is_cut = array_inputs(self.backbone.config, batch, self.seq_len)
        return self.answer_ids(inputs) | {"is_cut": is_cut}

    def result(self, answer: dict[str, Any]) -> dict[str, Any]:
        """One row of `answer`, in plain Python."""
        raise NotImplementedError

    def infer(
        self,
        texts: Iterable[Any],
        pairs: Iterable[str] | None = None,
        *,
        batch_size: int = 32,
        precision: str = "float32",
    ) -> list[dict[str, Any]]:
        """A result for each text, in order. Pairs come as a second list, or as a list of `(text, pair)`.

        A text past the model's `seq_len` is cut there. A model of images takes paths, files' bytes or arrays; one of
        clips takes folders, arrays or lists of images. An unreadable one gets only an `error`.
        """
        config = self.backbone.config
        columns, faults = columns_for(config, texts, pairs)
        function = self.answer if config.reads == "text" else self.answer_arrays
        answer = self._traced(len(columns), function, [spec_for(config)] * len(columns), precision)
        return self._results(self._in_batches(answer, columns, batch_size), faults)

    def _results(self, answers: list[dict[str, Any]], faults: dict[int, str]) -> list[dict[str, Any]]:
        return [{"error": faults[row]} if row in faults else self.result(x) for row, x in enumerate(answers)]

    def _report_cut(self, cut: int, rows: int) -> None:
        report_cut(cut, rows, self.seq_len, getattr(self, "windows", 1))

    def _in_batches(
        self, answer: Callable[..., dict[str, Tensor]], columns: list[list[Any]], batch_size: int, *extras: np.ndarray
    ) -> list[dict[str, Any]]:
        """Each row of the answers, in order, though texts of like length share a batch. `extras` go by row too."""
        if batch_size < 1:
            raise InputError(f"batch_size must be 1 or more, not {batch_size}.")
        order = np.argsort([sum(map(len, row)) for row in zip(*columns, strict=True)], kind="stable")
        results: list[Any] = [None] * len(order)
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            batches = [as_batch(self.backbone.config, [column[row] for row in rows]) for column in columns]
            answers = answer(*batches, *(tf.constant(extra[rows]) for extra in extras))
            arrays = {name: value.numpy() for name, value in answers.items()}
            for index, row in enumerate(rows):
                results[row] = {name: array[index] for name, array in arrays.items()}
        # Validation asks about the same texts again and again.
        counts = sum(int(row["is_cut"]) for row in results), len(results)
        if counts[0] and (counts != self._answerers.reported or counts[1] == 1):
            self._report_cut(*counts)
            self._answerers.reported = counts
        return results

    def _traced(self, key: Hashable, function: Callable, specs: list[Any], precision: str) -> Callable:
        if self.tokenizer is None and self.backbone.config.vocab_size:
            raise InputError("This model has no tokenizer, so it cannot take text.")
        functions, policy = self._answerers.functions, choose_precision(precision)[0]
        key = key, json.dumps(self.settings() | {"decoding": None})  # the user may have changed one since
        mode = Mode(precision=policy, skips_padding=True, seq_len=current_mode().seq_len)
        with self._answerers.lock, mode.applied():
            if (key, policy) not in functions:
                functions[key, policy] = tf.function(function, autograph=False).get_concrete_function(*specs)
        return functions[key, policy]

    # Saving

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, but for the backbone and the tokenizer."""
        names = inspect.signature(type(self).__init__).parameters
        values = {
            name: getattr(self, name) for name in names if name not in ("self", "backbone", "tokenizer", "kwargs")
        }
        return json.loads(json.dumps(values, default=lambda number: number.item()))  # NumPy's, too

    def describe(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        """The config and the assets of this task's model folder."""
        config = {
            "task": {"kind": self.kind, **self.settings()},
            "backbone": {"architecture": self.backbone.architecture, **dataclasses.asdict(self.backbone.config)},
            "tokenizer": self.tokenizer and self.tokenizer.settings(),
        }
        return config, self.tokenizer.assets() if self.tokenizer else {}

    def load_own_variables(self, store: Any) -> None:
        require_finite_store(store, self)
        super().load_own_variables(store)

    def get_config(self) -> dict[str, Any]:
        parts = {name: keras.saving.serialize_keras_object(getattr(self, name)) for name in ("backbone", "tokenizer")}
        return {"name": self.name, **parts, **self.settings()}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config, custom_objects))


class _Answerers:
    """Traced functions, kept where Keras does not track and save them."""

    def __init__(self) -> None:
        self.functions: dict[tuple[Hashable, str], Callable] = {}
        self.lock = threading.RLock()  # so that threads which start together trace once
        self.reported = (0, 0)  # how many texts were last said to be cut, of how many
