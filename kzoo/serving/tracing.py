"""Traces a model's functions on the export's own weights, in its precision."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from kzoo.mode import Mode
from kzoo.models.xla import rounded_up
from kzoo.serving.guards import guarded
from kzoo.serving.service import Signature
from kzoo.serving.weights import ServedWeights
from kzoo.tasks import Task


class Tracer:
    def __init__(self, model: keras.Model, mode: Mode, int8: bool) -> None:
        self._model, self._mode = model, mode
        self._module = tf.Module()
        self._module.weights = ServedWeights(model, mode.precision != "float32", int8)

    def __call__(self, function: Callable) -> Any:
        def traced(*arguments: Any, **named: Any) -> Any:
            with self._mode.applied(), self._module.weights.in_use(), tf.device(None):  # the server chooses a device
                return function(*arguments, **named)

        return tf.function(traced, autograph=False)

    def signature(self, signature: Signature) -> Any:
        function = guarded(signature.function, rounded_up if self._mode.compiled else lambda rows: tf.maximum(rows, 1))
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
