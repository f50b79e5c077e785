"""Trades time for memory: a layer's activations are dropped, and computed again for the backward pass."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from kzoo.layers.part import Tensor
from kzoo.mode import current_mode


class Replay:
    """Runs a layer any number of times on a snapshot of its variables and of the mode. Its dropout seeds are among
    those variables, so each run draws the same masks."""

    def __init__(self, layer: keras.layers.Layer) -> None:
        self._weights, self._mode = layer.trainable_weights, current_mode()
        trainable = {id(weight) for weight in self._weights}
        self._state = [(v, tf.convert_to_tensor(v.value)) for v in layer.variables if id(v) not in trainable]
        self._first: keras.StatelessScope | None = None
        self.values = [tf.cast(weight.value, weight.dtype) for weight in self._weights]

    @contextlib.contextmanager
    def scope(self, values: Sequence[Tensor]) -> Iterator[keras.StatelessScope]:
        """For one run, with these `values` for the trainable weights."""
        scope = keras.StatelessScope([*self._state, *zip(self._weights, values, strict=True)], collect_losses=True)
        self._first = self._first or scope
        with self._mode.applied(), scope:
            yield scope

    def keep_updates(self) -> None:
        """Takes on what the first run changed, such as seeds and running averages."""
        for variable, before in self._state:
            if self._first and (after := self._first.get_current_value(variable)) is not before:
                variable.assign(after)


def call_recomputed(layer: keras.layers.Layer, *inputs: Tensor, **kwargs: Any) -> Tensor:
    """`layer(*inputs, **kwargs)`, with the same gradients, added losses and changes of state."""
    replay = Replay(layer)

    @tf.recompute_grad
    def forward(*tensors: Tensor) -> list[Tensor]:
        with replay.scope(tensors[len(inputs) :]) as scope:
            return [layer(*tensors[: len(inputs)], **kwargs), *scope.losses]

    output, *losses = forward(*inputs, *replay.values)
    replay.keep_updates()
    for loss in losses:
        layer.add_loss(loss)
    return output
