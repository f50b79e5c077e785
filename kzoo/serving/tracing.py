"""Traces a model's functions on the export's own weights, in its precision."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from kzoo.serving.guards import guarded
from kzoo.serving.service import Signature
from kzoo.serving.weights import ServedWeights
from kzoo.tasks import Task
from kzoo.tasks.inference import for_inference
from kzoo.tasks.xla import compiled_backbones, rounded_up
from kzoo.training import Trainable
from kzoo.training.weights import kzoo_layers


class Tracer:
    def __init__(self, model: keras.Model, policy: str, int8: bool, xla: bool) -> None:
        self._model, self._policy, self._xla = model, policy, xla
        # A user's own layers keep their precision: some fix it in their sublayers as they are built.
        self.kzoo_layers = [*kzoo_layers(model, but=Trainable), *[model] * isinstance(model, Trainable)]
        self._module = tf.Module()
        self._module.weights = ServedWeights(model, policy != "float32", int8)

    def __call__(self, function: Callable) -> Any:
        def traced(*arguments: Any, **named: Any) -> Any:
            skip_padding = isinstance(self._model, Task) and not self._xla
            with contextlib.ExitStack() as stack:
                stack.enter_context(for_inference(self.kzoo_layers, self._policy, skip_padding))
                stack.enter_context(compiled_backbones(self.kzoo_layers if self._xla else []))
                stack.enter_context(self._module.weights.in_use())
                stack.enter_context(tf.device(None))  # the server chooses
                return function(*arguments, **named)

        return tf.function(traced, autograph=False)

    def signature(self, signature: Signature) -> Any:
        function = guarded(signature.function, rounded_up if self._xla else lambda rows: tf.maximum(rows, 1))
        specs = {name: tf.TensorSpec(x.shape, x.dtype, name) for name, x in signature.specs.items()}
        return self(function).get_concrete_function(**specs)

    def save(self, folder: Path, signatures: dict[str, Any]) -> None:
        if not isinstance(self._model, Task):  # such as the table of a `StringLookup`
            tracked = tf.train.TrackableView(self._model).descendants()
            self._module.resources = [
                x for x in tracked if isinstance(x, tf.saved_model.experimental.TrackableResource)
            ]
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(self._module, str(folder), signatures, options)
