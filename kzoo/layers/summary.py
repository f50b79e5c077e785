"""Output shapes for `summary()`. Keras knows them only for a functional model, so kzoo traces a call to find them."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from kzoo.mode import current_mode


class RecordsShapes:
    """A base class for layers, which notes each call's shapes if the mode asks for them."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().__call__(*args, **kwargs)  # type: ignore[misc]
        if (shapes := current_mode().output_shapes) is not None:
            found = (
                outputs["sequence_output"] if isinstance(outputs, dict) and "sequence_output" in outputs else outputs
            )
            shapes.setdefault(id(self), tuple(tf.nest.flatten(found)[0].shape))
        return outputs


def print_summary(model: keras.Model, specs: Any, known: dict[int, tuple], *args: Any, **kwargs: Any) -> None:
    """Keras's summary, with the shapes of a call on `specs`, and those `known` by the `id` of a layer."""
    shapes = dict(known)
    # A subclass's call may take other inputs, and fail on these in any way. Its shapes then stay unknown.
    with current_mode().replace(output_shapes=shapes).applied(), contextlib.suppress(Exception):
        tf.function(lambda inputs: model(inputs), autograph=False).get_concrete_function(specs)
    summary: Callable[..., None] = keras.Model.summary
    summary(_Row(model, shapes), *args, **kwargs)


class _Row:
    """A layer as Keras's table reads it. The layer itself is left unchanged."""

    def __init__(self, layer: keras.layers.Layer, shapes: dict[int, tuple]) -> None:
        self._layer, self._shapes = layer, shapes
        if id(layer) in shapes:
            self._inbound_nodes, self._build_shapes_dict, self.output_shape = (), True, shapes[id(layer)]

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._layer, name)
        return [_Row(layer, self._shapes) for layer in value] if name == "layers" else value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._layer)
