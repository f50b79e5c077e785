"""The base class of tasks: the contract that recipes, exports and analyses rely on, with its defaults."""

import dataclasses
import inspect
import json
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from kzoo.choices import OPTIMIZER_CHOICES
from kzoo.data.classification import report_cut
from kzoo.data.dataset import Dataset, Metadata
from kzoo.data.windows import classifier_inputs, is_cut, max_bytes
from kzoo.errors import InputError, require_seq_len
from kzoo.io import ReadOptions, Source, read_examples
from kzoo.io.notes import listing
from kzoo.io.options import DEFAULT_OPTIONS
from kzoo.io.sources import split_sources
from kzoo.io.storage.arrays import require_finite_store
from kzoo.layers.part import Tensor
from kzoo.layers.summary import print_summary
from kzoo.mode import Mode, current_mode, follow_mode
from kzoo.models import Backbone, preset_names
from kzoo.models.lora import adapters_of
from kzoo.tasks import inference, quantization, strings
from kzoo.tasks.columns import array_inputs, columns_for
from kzoo.tasks.default_batch import with_default_batch
from kzoo.tasks.explaining import Explained
from kzoo.tasks.keras_export import LastInputs, free_specs, write_saved_model
from kzoo.tasks.packing import packed_where_faster
from kzoo.tasks.registry import is_built_in, setting_names
from kzoo.tasks.targets import class_numbers, input_errors, renumbered, without_ignored
from kzoo.tokenizers import Tokenizer
from kzoo.training import Trainable
from kzoo.training.feeding import bound_arguments, set_attributes
from kzoo.training.keras_losses import compiled_loss_term, taking_logits, warn_of_probabilities
from kzoo.training.optimizers import make_optimizer
from kzoo.training.precision import is_pinned
from kzoo.training.step import Batch, Step
from kzoo.training.terms import Terms, broadcast_weights, with_added_losses
from kzoo.training.weights import named_layers, named_weights

log = logging.getLogger("kzoo")

DEFAULT_SEQ_LEN = 128
_LORA_LEARNING_RATE = 1e-3


class computed_default:
    """A read-only property, but that an instance may set an attribute of the same name in its place."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, task: Any, owner: type | None = None) -> Any:
        return self if task is None else self._compute(task)


class Task(Trainable):
    """The base class of tasks. A task is a `keras.Model` with a backbone, a head, a loss and a tokenizer.

    It trains on strings or on the batches of `kzoo.data`, and `infer` answers in plain Python. It also says how its
    data is read and batched, how it is scored, what it serves and what is explained, so the recipes, the exports and
    the analyses work with any task.

    A subclass defines `call` and `loss_terms`, and keeps each argument of its constructor in an attribute of the same
    name. The other methods have defaults for a table of texts and targets. `EncoderTask` is the usual place to start.

    Args:
        backbone: A backbone of the class `backbone_kind`, from `kzoo.models` or from another task.
        tokenizer: The backbone's tokenizer. Anything that takes text needs it.
        seq_len: The most tokens that the model reads at once. By default 128, or the backbone's `max_length` if that is
            less.

    Example:
        model = kzoo.load("models/sentiment")  # a Classifier, which is a Task
        print(model.backbone.config, model.tokenizer.vocab_size, model.seq_len)
    """

    kind: ClassVar[str] = "task"  # its name in a model folder
    backbone_kind: ClassVar[type[Backbone]] = Backbone
    can_read: ClassVar[tuple[str, ...]] = ("text",)
    data_function: ClassVar[str] = ""  # the one in `kzoo.data` that makes its batches
    returns_logits: ClassVar[bool] = False
    generates: ClassVar[bool] = False  # whether it has `generate`, and `infer` takes that method's options
    scores_generated_text: ClassVar[bool] = False  # whether `score_data` takes them too
    returns_offsets: ClassVar[bool] = False  # whether results point into a text, whose spaces must then be kept
    pruned_without_labels: ClassVar[bool] = False  # whether pruning aims to keep its outputs as they are
    _takes_words: ClassVar[bool] = False  # whether a list of strings is the words of one text
    _packs_strings: ClassVar[bool] = False  # whether it takes the batches of `packed_examples`
    _is_packing = _step_is_packed = False  # whether a `fit` on packed batches is running; whether the step is for one

    labels: list[str] | None = None
    paired: bool | None = False  # whether an example is two texts; None if it may be either
    windows = 1  # how many sequences a long text may be spread over
    turns: int | None = None  # how many turns of a dialogue make an input
    source_prefix = ""  # goes before each text

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        task = super().__new__(cls, *args, **kwargs)
        vars(task)["_keywords"] = frozenset(kwargs)
        return task

    def __init__(
        self, backbone: Any, tokenizer: Tokenizer | None = None, seq_len: int | None = None, **kwargs: Any
    ) -> None:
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
        self._traces, self._last_inputs = inference.Traces(), LastInputs()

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

    @computed_default
    def max_bytes(self) -> int:
        """How much of a text is tokenized. A longer one is cut first, to bound the memory."""
        return max_bytes(self.seq_len, self.windows)

    @computed_default
    def keeps_end(self) -> bool:
        """Whether a text that is too long loses its start, and not its end."""
        return False

    @property
    def _text_tokenizer(self) -> Tokenizer:
        return self._require_tokenizer()

    def _require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError("This model has no tokenizer, so it cannot take text.")
        return self.tokenizer

    def _inherits(self, *methods: str) -> bool:
        """Whether these methods are kzoo's own, so that what they take and return is known."""
        return all(is_built_in(getattr(self, name)) for name in methods)

    # From strings to batches

    def text_inputs(self, text: Tensor, pair: Tensor | None = None, pad: bool = False) -> dict[str, Tensor]:
        """Tokenizes strings into the inputs of the call, in a TensorFlow graph.

        Args:
            text: Strings `[B]`.
            pair: The second text of each pair, `[B]`.
            pad: Whether a task with outputs for each token pads the sequences to `seq_len`.

        Returns:
            The call's inputs, and `is_cut` `[B]`, which says whether each example was truncated.
        """
        if self.paired is not None and self.paired != (pair is not None):
            raise InputError(
                f"This {type(self).__name__} takes {'pairs of texts' if self.paired else 'one text in each example'}."
            )
        tokenizer = self._text_tokenizer
        texts = tokenizer, tokenizer(text), None if pair is None else tokenizer(pair), self.seq_len, self.windows
        return classifier_inputs(*texts) | {"is_cut": is_cut(*texts)}

    def encode_targets(self, targets: Tensor, text: Tensor | None, pair: Tensor | None) -> Tensor:
        """Turns the targets that a user gives with strings into numbers. By default, label names become class indices.

        Args:
            targets: The user's targets for a batch.
            text: The batch's strings `[B]`, or None if the inputs are not strings.
            pair: Their second texts, if there are any.
        """
        if targets.dtype != tf.string:
            return targets
        if not self.labels:
            raise InputError(f"This {type(self).__name__} has no labels, so its targets must be numbers.")
        return class_numbers(targets, self.labels)

    def text_batch(self, text: Tensor, pair: Tensor | None, targets: Any, weights: Tensor, key: Tensor) -> Batch:
        """Makes an `(inputs, targets, weights)` batch from strings, in a TensorFlow graph.

        Args:
            text: Strings `[B]`.
            pair: Their second texts, if there are any.
            targets: What `encode_targets` returned, or None.
            weights: A weight for each example, `[B]`.
            key: The seed of any stateless random op, such as masking.
        """
        return self.text_inputs(text, pair), _required(targets), weights

    def _learn_from_strings(self, is_paired: bool, targets: Tensor | None) -> None:
        """Takes what the task needs to know from the training data. `targets` are None unless they are in memory."""

    def _weigh_classes(self, targets: Tensor, weights: Tensor, by_class: np.ndarray) -> Tensor:
        factors = tf.gather(by_class, tf.clip_by_value(tf.cast(targets, tf.int32), 0, len(by_class) - 1))
        return broadcast_weights(weights, factors) * factors

    # From files to scores

    @computed_default
    def target(self) -> Any:
        """What an example's target is, in the words of `kzoo.io.read_examples`."""
        return "label" if self.labels else "number"

    @computed_default
    def main_metric(self) -> str:
        """The entry of `score_data` that sums a model up."""
        return "loss"

    def read_data(self, source: Source, options: ReadOptions = DEFAULT_OPTIONS, reference: Source | None = None) -> Any:
        """Reads files into the form that `make_dataset` and `score_data` take. By default, that is `kzoo.io.Examples`.

        Args:
            source: Files, folders or globs, or a table in memory.
            options: How to read them.
            reference: A file with a target on each line, if `source` holds only the texts.
        """
        source, options = with_reference(source, options, reference)
        return read_examples(source, options, target=self.target, labels=self.labels, paired=self.paired)

    def make_dataset(
        self, data: Any, *, batch_size: int | None = None, training: bool = True, seed: int = 0, cache_dir: Any = None
    ) -> Dataset:
        """Makes the batches that suit this task.

        Args:
            data: What `read_data` returned.
            batch_size: The number of examples in a step, over all devices. The default depends on the task.
            training: If true, the batches are shuffled, for `fit`. If false, they are for `evaluate`.
            seed: Fixes the order.
            cache_dir: Where tokens are kept, by a task that caches them.

        Example:
            batches = model.make_dataset(model.read_data("train.tsv"), batch_size=16)
        """
        x = data.texts if data.pairs is None else (data.texts, data.pairs)
        batches = strings.text_dataset(self, x, data.targets, None, batch_size, seed if training else None)
        abilities = {"from_step": batches.from_step, "steps_per_epoch": batches.steps_per_epoch} if training else {}
        return Dataset(batches, Metadata(self.kind, seq_len=self.seq_len), **abilities)

    def score_data(
        self, data: Any, *, batch_size: int = 32, precision: str = "float32", cache_dir: Any = None
    ) -> dict[str, Any]:
        """Returns the scores that `python -m recipes.evaluate` prints. By default they are those of `evaluate`.

        Args:
            data: What `read_data` returned.
            batch_size: The number of examples to compute at once.
            precision: The precision to compute in, as for `compile`.
            cache_dir: Where tokens are kept, by a task that caches them.

        Example:
            scores = model.score_data(model.read_data("test.tsv"))
            scores[model.main_metric]
        """
        batches = self.make_dataset(data, batch_size=batch_size, training=False, cache_dir=cache_dir)
        return self._evaluated(batches, precision) | {"rows": len(data)}

    def _evaluated(self, batches: tf.data.Dataset, precision: str) -> dict[str, Any]:
        """A model that is compiled already keeps its precision."""
        if not self.compiled:
            self.compile(precision=precision)
        return self.evaluate(batches, verbose=0, return_dict=True)

    # Training

    def loss_terms(self, targets: Any, logits: Any, weights: Any) -> tuple[Terms, Terms]:
        """Computes a batch's losses and metrics. A subclass must define this.

        Args:
            targets: The batch's targets.
            logits: The outputs of the call.
            weights: The batch's weights, or None.

        Returns:
            A dictionary of losses, one of which is named "loss", and a dictionary of metrics. Each value is a `(sum,
            count)` pair, as `kzoo.training.weighted_term` returns.
        """
        raise NotImplementedError

    def score(self, batch: Batch, training: bool) -> tuple[Any, Terms, Terms]:
        inputs, targets, _ = batch
        return self._terms_for(self._logits_for(inputs, _required(targets), training), batch, training)

    def _compiled_mode(self) -> Mode:
        return super()._compiled_mode().replace(max_length=self.seq_len)

    def _terms_for(self, logits: Any, batch: Batch, training: bool) -> tuple[Any, Terms, Terms]:
        _, targets, weights = batch
        if self.loss is not None:
            return logits, {"loss": compiled_loss_term(self, batch, logits, training)}, {}
        losses, metrics = self.loss_terms(targets, logits, weights)
        return logits, self._with_added_losses(losses), metrics

    def _with_added_losses(self, losses: Terms) -> Terms:
        return with_added_losses(losses, self.losses)

    def _logits_for(self, inputs: Any, targets: Any, training: bool) -> Any:
        return self(inputs, training=training)

    def compile(self, optimizer: Any = None, loss: Any = None, *args: Any, **kwargs: Any) -> None:
        """Prepares the task for training. With no arguments, it takes the task's own loss and a tuned optimizer.

        Args:
            optimizer: Any Keras optimizer, or the name of one of kzoo's.
            loss: A Keras loss to use in place of the task's own. A cross-entropy gets `from_logits=True`.
            **kwargs: The other arguments of `kzoo.training.Trainable.compile`, such as `learning_rate`.

        Example:
            model.compile(learning_rate=5e-5, precision="float32")
        """
        if self.returns_logits and self._inherits("call"):
            loss = taking_logits(loss)
            warn_of_probabilities(loss, [args[1:3], kwargs.get("metrics"), kwargs.get("weighted_metrics")])
        super().compile(optimizer, loss, *args, **kwargs)
        self._compiled_lora_changes = self.backbone.lora_changes

    def default_optimizer(self, name: str | None = None) -> keras.optimizers.Optimizer:
        if not self.backbone.lora_enabled:
            return super().default_optimizer(name)
        name = name or "adamw"
        learning_rate = _LORA_LEARNING_RATE * min(1.0, 768 / self.backbone.config.width) ** 0.5
        return make_optimizer(name, learning_rate * OPTIMIZER_CHOICES[name].finetuning_factor)

    def _require_compiled(self) -> None:
        super()._require_compiled()
        if self._compiled_lora_changes != self.backbone.lora_changes and self.optimizer.built:
            raise InputError("LoRA has changed which weights are trained. Call compile() again before fit().")

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Trains the task. This is Keras's `fit`, which here also takes strings.

        The task adopts the `seq_len` of a data set from `kzoo.data`, so that `infer` truncates texts as training did.

        Args:
            x: Strings in a list, an array, a Series or a `tf.data.Dataset`; a tuple of two such columns, for pairs; a
                data set from `kzoo.data`; or token ids.
            y: The targets, unless `x` is a data set. Labels may be given by name.
            **kwargs: The other arguments of Keras's `fit`. For strings, `batch_size` is 32 for each replica by default.

        Example:
            model.compile()
            model.fit(["A good film.", "A bad plot."], ["pos", "neg"], epochs=3)
        """
        quantization.prepare_to_train(self)
        arguments = bound_arguments(keras.Model.fit, x, y, *args, **kwargs)
        with input_errors():
            for name in ("x", "validation_data"):
                arguments[name] = renumbered(_described(arguments[name]), self.labels)
            self._check(arguments["validation_data"])
            metadata = self._check(arguments["x"])
            self._require_compiled()
            if metadata:
                self._learn(metadata)
                before, self.seq_len = self.seq_len, metadata.seq_len or self.seq_len
                if before not in (self.seq_len, DEFAULT_SEQ_LEN, self.backbone.config.max_length):
                    log.warning("The model's seq_len was %d, and is now the data's: %d.", before, self.seq_len)
            self._last_inputs.strings = None
            arguments = strings.for_fit(self, with_default_batch(self, arguments))
            arguments["y"] = self._checked_arrays(arguments["y"], arguments["sample_weight"])
            data = packed_where_faster(self, arguments["x"])
            self._is_packing = data is not arguments["x"]
            try:
                return super().fit(**arguments | {"x": data})
            finally:
                self._is_packing = False

    def make_train_function(self, force: bool = False) -> None:
        # The step for packed batches is compiled, and XLA would compile it again for each shape of other batches.
        super().make_train_function(force or self._step_is_packed != self._is_packing)
        self._step_is_packed = self._is_packing

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Scores the task. This is Keras's `evaluate`, which here takes strings as `fit` does.

        Metrics that are not means, such as `f1`, are returned only with `return_dict=True`.

        Example:
            model.compile()
            model.evaluate(["A good film.", "A bad plot."], ["pos", "neg"], return_dict=True)
        """
        self._check(x := renumbered(_described(x), self.labels))
        arguments = bound_arguments(keras.Model.evaluate, x, *args, **kwargs)
        with input_errors():
            if strings.holds_text(self, x):
                given = [arguments.pop(name) for name in ("y", "sample_weight", "batch_size")]
                return super().evaluate(**arguments | {"x": strings.text_dataset(self, x, *given)})
            return super().evaluate(**arguments | {"y": strings.named_targets(self, arguments["y"])})

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns the call's raw outputs, such as logits. This is Keras's `predict`, which here also takes strings.

        Outputs for each token are then padded to `seq_len`. For labels and scores, use `infer`.

        Example:
            model.predict(["A good film.", "A bad plot."]).shape  # (2, 2)
        """
        arguments = bound_arguments(keras.Model.predict, x, *args, **kwargs)
        if strings.holds_text(self, x):
            arguments |= {"x": strings.for_predict(self, x, arguments["batch_size"]), "batch_size": None}
        return super().predict(**arguments)

    def train_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._refuse_strings(x, "train_on_batch", "fit")
        return super().train_on_batch(x, strings.named_targets(self, y), *args, **kwargs)

    def test_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._refuse_strings(x, "test_on_batch", "evaluate")
        return super().test_on_batch(x, strings.named_targets(self, y), *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        self._refuse_strings(x, "predict_on_batch", "predict")
        return super().predict_on_batch(x)

    def _refuse_strings(self, x: Any, method: str, instead: str) -> None:
        if self._inherits("call") and strings.holds_strings(x):  # a subclass may tokenize in its own call
            raise InputError(
                f"{method} takes token ids, not strings. Give the strings to {instead}, or tokenize them first with "
                "model.tokenizer.pack(texts, seq_len=model.seq_len)."
            )

    def _checked_arrays(self, y: Any, weights: Any) -> Any:
        """Targets that are in memory are all checked before the first step."""
        y = strings.named_targets(self, y)
        self._check_targets(y, weights, is_all=True)
        return y

    def _check_batch(self, batch: Batch) -> None:
        self._check_targets(batch[1], batch[2], inputs=batch[0])

    def _check_targets(self, targets: Any, weights: Any, inputs: Any = None, is_all: bool = False) -> None:
        """Refuses targets that the task's own loss, or Keras's sparse cross-entropy, cannot score."""
        is_sparse = isinstance(self.loss, keras.losses.SparseCategoricalCrossentropy)
        if not self._inherits("call", "loss_terms", "score") or (self.loss is not None and not is_sparse):
            return
        if isinstance(targets, tf.RaggedTensor):
            targets, weights = targets.flat_values, None
        if (
            targets is not None
            and not isinstance(targets, dict)
            and (array := np.asarray(targets)).dtype.kind in "biuf"
        ):
            if is_sparse:
                array = without_ignored(array, self.loss.get_config().get("ignore_class"))
            self._require_in_range(array, None if weights is None else np.asarray(weights), inputs, is_all)

    def _require_in_range(self, targets: np.ndarray, weights: np.ndarray | None, inputs: Any, is_all: bool) -> None:
        """`is_all` says that these are all the user's targets. Otherwise they are a batch, with `inputs`."""

    def _make_step(self, batch: Batch, spec: Any, training: bool) -> Step:
        if training:
            quantization.prepare_to_train(self)  # `train_on_batch` does not come through `fit`
            inputs = self.distribute_strategy.experimental_local_results(batch)[0][0]
            self._last_inputs.tensors = None if self._is_packing else free_specs(inputs)
        return super()._make_step(batch, spec, training)

    def _check(self, data: Any) -> Metadata | None:
        """The metadata of a `kzoo.data.Dataset`, after checking that it suits the task."""
        if not isinstance(data, Dataset) or data.has_other_targets:
            return None
        metadata = data.metadata
        if not self._is_kind(metadata.task):
            source = f"kzoo.data.{self.data_function}" if self.data_function else "its make_dataset"
            raise InputError(f"A {type(self).__name__} trains on the batches of {source}.")
        if metadata.reads != self.backbone.config.reads:
            raise InputError(f"The batches hold {metadata.reads}, and the model reads {self.backbone.config.reads}.")
        self._require_suitable(metadata)
        return metadata

    def _is_kind(self, kind: str) -> bool:
        return any(vars(cls).get("kind") == kind for cls in type(self).__mro__)

    def _require_suitable(self, metadata: Metadata) -> None:
        """Refuses data that was made for this kind of task, but not for this one."""

    def _learn(self, metadata: Metadata) -> None:
        """Takes from the training data what the task needs to know of it."""

    def _prefers_xla(self, one_shape: bool, training: bool) -> bool:
        """XLA compiles again for each new shape, which batches of free length do not repay on a CPU."""
        return one_shape

    # Inference

    def answer(self, text: Tensor, pair: Tensor | None = None) -> dict[str, Tensor]:
        """Answers a batch of strings, wholly in a TensorFlow graph. Both `infer` and the exports call this.

        Args:
            text: Strings `[B]`.
            pair: The second text of each pair, `[B]`.

        Returns:
            A dictionary of dense, batch-first tensors. One is `is_cut` `[B]`, which says whether each was truncated.
        """
        inputs = self.text_inputs(text, pair)
        were_cut = inputs.pop("is_cut")
        return self.answer_ids(inputs) | {"is_cut": were_cut}

    def answer_ids(self, inputs: Any) -> dict[str, Tensor]:
        """Does what `answer` does, from the call's inputs. By default it returns the call's outputs as `output`."""
        return {"output": self(inputs)}

    def answer_arrays(self, batch: Tensor) -> dict[str, Tensor]:
        """Does what `answer` does, from pixels or from ragged vectors."""
        inputs, is_cut = array_inputs(self.backbone.config, batch, self.seq_len)
        return self.answer_ids(inputs) | {"is_cut": is_cut}

    def result(self, answer: dict[str, Any]) -> dict[str, Any]:
        """Turns one example's part of `answer`, as NumPy arrays, into the plain dictionary that `infer` returns."""
        return {name: _plain(np.asarray(value).tolist()) for name, value in answer.items() if name != "is_cut"}

    def serving_inputs(self) -> dict[str, tuple[str, ...]]:
        """Returns each signature of an export, with the names of the strings that it gives to `answer`."""
        one, two = ("text",), ("text", "text_pair")
        return {"serving_default": two if self.paired else one} | ({"pair": two} if self.paired is None else {})

    def serving_answer(self, signature: str) -> Callable[..., dict[str, Tensor]]:
        """Returns the function behind one of the signatures of `serving_inputs`. By default it is `answer`."""
        return self.answer

    def example_text(self, text: str) -> str:
        """Turns a sample sentence into an input for this task. An export checks itself on such inputs."""
        return text

    def require_servable(self) -> None:
        """Refuses to be exported if something that serving needs is missing."""

    def lite_inputs(self) -> dict[str, tf.TensorSpec]:
        """The inputs of the call in a LiteRT or ONNX export."""
        return self.backbone.input_specs()

    def lite_outputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The outputs of that export's graph. `output` is the call's."""
        return {"output": self(inputs)}

    def lite_settings(self) -> dict[str, Any]:
        """What `kzoo_lite` needs to know of the task, as JSON."""
        names = "kind", "seq_len", "windows", "paired", "max_bytes", "keeps_end", "source_prefix", "returns_offsets"
        config = self.backbone.config
        image_size = config.size if config.reads == "images" else None
        return self.settings() | {name: getattr(self, name) for name in names} | {"image_size": image_size}

    def explained(self, ids: np.ndarray, outputs: np.ndarray, label: str | None = None) -> Explained:
        """Says which number `kzoo.analysis` explains for one text.

        Args:
            ids: The token ids `[T]` that the model read or, for an encoder-decoder, those of the target.
            outputs: The call's outputs for that text, without the batch axis.
            label: The class to explain, if the user has named one.

        Returns:
            A description of the number, and a function that computes it `[B]` from the call's outputs.
        """
        self._refuse_label(label)
        at = int(outputs.argmax())
        return "its highest output", lambda x: tf.reshape(x, [tf.shape(x)[0], -1])[:, at]

    def has_prediction(self, ids: np.ndarray) -> bool:
        """Says whether `kzoo.analysis` has anything to explain for a text with these token ids `[T]`."""
        return True

    def attention_views(self, sequence: np.ndarray) -> dict[str, np.ndarray]:
        """Returns any weights `[T]` with which the task's head attends to the backbone's output `[T, D]`, by name."""
        return {}

    def _refuse_label(self, label: str | None, known: Sequence[str] = ()) -> None:
        if label is not None and label not in known:
            raise InputError(
                f"The model has no class {label!r} to explain." + f" It has: {listing(known)}." * bool(known)
            )

    def infer(
        self,
        texts: Iterable[Any],
        pairs: Iterable[str] | None = None,
        *,
        batch_size: int = 32,
        precision: str = "float32",
    ) -> list[dict[str, Any]]:
        """Answers each input with a plain dictionary, such as a label and its score.

        Args:
            texts: The texts, of which a longer one than `seq_len` is truncated. A model of images takes paths, files'
                bytes or arrays, and a model of clips takes folders, arrays or lists of images. An unreadable image gets
                only an `error`.
            pairs: The second text of each pair. `texts` may instead be a list of `(text, pair)`.
            batch_size: The number of inputs to compute at once. Those of similar length share a batch.
            precision: The precision to compute in, as for `compile`.

        Returns:
            A dictionary for each input, in their order. Its keys depend on the task.

        Example:
            for result in model.infer(["A good film.", "A bad plot."]):
                print(result["label"], result["score"])
        """
        columns, errors = columns_for(self.backbone.config, texts, pairs)
        answer = inference.traced_answer(self, columns, precision)
        return self._results(inference.in_batches(self, answer, columns, batch_size), errors)

    def quantize(self, mode: str | None = "int8", config: Any = None) -> None:
        """Quantizes the large matrices to int8, in place. The model then infers, saves and exports in int8.

        A matrix that would lose too much accuracy stays in float. Afterwards only LoRA adapters can be trained, and
        they stay in float.

        Args:
            mode: Only "int8" is supported.
            config: One of Keras's quantization configs, in place of `mode`. Only its own `mode` is read.

        Example:
            model.quantize("int8")
            kzoo.save(model, "models/sentiment-int8")
        """
        if (mode := config.mode if config else mode) != "int8":
            raise InputError(f"A task is quantized to 'int8', not to {mode!r}.")
        with self._traces.lock:
            quantization.quantize(self)
            self._forget_traces()

    def _forget_traces(self) -> None:
        self._traces.functions.clear()
        self.test_function = self.predict_function = None

    def _forget_stale_traces(self) -> None:
        """A backbone gains or loses its adapters without its tasks' knowing."""
        if self._traces.lora_changes != self.backbone.lora_changes:
            self._traces.lora_changes = self.backbone.lora_changes
            self._forget_traces()

    def make_test_function(self, force: bool = False) -> None:
        self._forget_stale_traces()
        super().make_test_function(force)

    def make_predict_function(self, force: bool = False) -> Any:
        self._forget_stale_traces()
        return super().make_predict_function(force)

    def _results(self, answers: list[dict[str, Any]], errors: dict[int, str]) -> list[dict[str, Any]]:
        return [{"error": errors[at]} if at in errors else self.result(x) for at, x in enumerate(answers)]

    def _report_cut(self, cut: int, rows: int) -> None:
        report_cut(cut, rows, self.seq_len, self.windows)

    # Saving

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, but for the backbone and the tokenizer.

        If a subclass leaves out some of its base class's, their values are under "attributes".
        """
        arguments, others = setting_names(type(self), self._keywords)
        try:
            values = {name: getattr(self, name) for name in arguments}
        except AttributeError as error:
            raise InputError(
                f"{type(self).__name__} must keep each argument of its constructor in an attribute of the same name, "
                f"but has no {error.name}."
            ) from None
        # A subclass may have put a layer or a variable of its own under such a name, as with `dropout`.
        attributes = {name: value for name in others if not _holds_weights(value := getattr(self, name))}
        values |= {"attributes": attributes} if attributes else {}
        return json.loads(json.dumps(values, default=lambda number: number.item()))  # NumPy's, too

    @classmethod
    def from_settings(cls, backbone: Backbone, tokenizer: Tokenizer | None, **settings: Any) -> Self:
        """Rebuilds a task from its `settings()`."""
        attributes = settings.pop("attributes", {})
        if {"backbone", "tokenizer"} <= inspect.signature(cls.__init__).parameters.keys():  # in any order
            task = cls(backbone=backbone, tokenizer=tokenizer, **settings)
        else:
            task = cls(backbone, tokenizer, **settings)
        for name, value in attributes.items():
            setattr(task, name, value)
        task.seq_len = min(task.seq_len, backbone.config.max_length)
        return task

    def describe(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        """The config and the assets of this task's model folder."""
        config: dict[str, Any] = {
            "task": {"kind": self.kind, **self.settings()},
            "backbone": {"architecture": self.backbone.architecture, **dataclasses.asdict(self.backbone.config)},
            "tokenizer": self.tokenizer and self.tokenizer.settings(),
        }
        config |= {"int8_layers": list(layers)} if (layers := quantization.int8_layers(self)) else {}
        config |= {"bfloat16_layers": list(layers)} if (layers := quantization.bfloat16_layers(self)) else {}
        if self.backbone.lora_enabled:
            config["lora"] = {"adapters": adapters_of(self.backbone), "base": self.backbone.pretrained_name}
        return config, self.tokenizer.assets() if self.tokenizer else {}

    def frozen_weights(self) -> list[str]:
        # A vector that is not trained may still change, as batch statistics do.
        weights = named_weights(self).items() if self.backbone.lora_enabled else ()
        return [name for name, weight in weights if not weight.trainable and weight.ndim > 1]

    def load_own_variables(self, store: Any) -> None:
        require_finite_store(store, self)
        self._forget_traces()  # the file may quantize it
        super().load_own_variables(store)

    def get_config(self) -> dict[str, Any]:
        parts = {name: keras.saving.serialize_keras_object(getattr(self, name)) for name in ("backbone", "tokenizer")}
        return {"name": self.name, **parts, **self.settings()}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        settings = keras.saving.deserialize_keras_object(config, custom_objects)
        is_own = not {"backbone", "tokenizer"} <= settings.keys()  # from a subclass's `get_config`
        return cls(**settings) if is_own else cls.from_settings(**settings)

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """Prints Keras's summary, with each layer's output shape for sequences of `seq_len` tokens."""
        print_summary(
            self, self.backbone.input_specs(self.seq_len), {id(self.tokenizer): (None, None)}, *args, **kwargs
        )

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Writes a SavedModel whose `serve` returns what `predict` does. This is Keras's `export`, with its arguments.

        `serve` takes the kind of inputs that `fit` last took, strings included, and also the tokenizer's packed ids.
        For a SavedModel that answers as `infer` does, within limits that suit a server, use `kzoo.export`.
        """
        tensors = [self._last_inputs.tensors, self.backbone.input_specs()]
        specs = [spec for spec in (self._last_inputs.strings, *tensors) if spec is not None]
        if format == "tf_saved_model" and input_signature is None and not kwargs:
            write_saved_model(self, filepath, specs, verbose is not False)
        else:
            super().export(filepath, format, verbose, input_signature or [tensors[0] or tensors[1]], **kwargs)


def _described(data: Any) -> Any:
    """A plain data set on which a program has set `facts` becomes a `kzoo.data.Dataset`."""
    if not (facts := set_attributes(data, ("facts",)).get("facts")):
        return data
    described = Dataset(data, Metadata(facts["task"]), **set_attributes(data))
    described.facts = facts
    return described


def with_reference(source: Source, options: ReadOptions, reference: Any) -> tuple[Source, ReadOptions]:
    """A file of targets is read as one more column."""
    if reference is None:
        return source, options
    return [*split_sources(source), reference], dataclasses.replace(options, label_column=os.fspath(reference))


def require_finite(outputs: np.ndarray) -> None:
    if not np.isfinite(outputs).all():
        raise FloatingPointError("The model's answers are NaN: it has diverged. Try a lower --learning_rate.")


def _holds_weights(value: Any) -> bool:
    return any(callable(x) or isinstance(x, keras.Variable | tf.Variable) for x in keras.tree.flatten(value))


def _required(targets: Any) -> Any:
    if targets is None:
        raise InputError("A batch needs targets: it is (inputs, targets) or (inputs, targets, weights).")
    return targets


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(part) for part in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
