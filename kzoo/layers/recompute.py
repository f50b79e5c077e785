"""Trades time for memory: a layer's activations are dropped, and computed again for the backward pass."""

from typing import Any

import keras
import tensorflow as tf

from kzoo.layers.part import Tensor


def call_recomputed(layer: keras.layers.Layer, *inputs: Tensor, **kwargs: Any) -> Tensor:
    """`layer(*inputs, **kwargs)`, with the same gradients.

    Both passes run on a snapshot of the layer's variables. Its dropout seeds are among them, so both draw
    the same masks. The seeds do not advance: `Trainable` derives them afresh for each step.
    """
    weights = layer.trainable_weights
    trainable = {id(weight) for weight in weights}
    state = [(v, tf.convert_to_tensor(v.value)) for v in layer.variables if id(v) not in trainable]

    @tf.recompute_grad
    def forward(*tensors: Tensor) -> Tensor:
        with keras.StatelessScope([*state, *zip(weights, tensors[len(inputs) :], strict=True)]):
            return layer(*tensors[: len(inputs)], **kwargs)

    return forward(*inputs, *(tf.cast(weight.value, weight.dtype) for weight in weights))
