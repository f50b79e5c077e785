"""Compiles the numeric core of an answer. XLA compiles again for each shape, so sizes go up to powers of 2."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from kzoo.layers import MultiHeadAttention
from kzoo.layers.part import Tensor
from kzoo.models import Encoder
from kzoo.models.decoder import Generative
from kzoo.models.vision import Vision
from kzoo.tasks.inference import changed

_LEAST_LENGTH = 16


@contextlib.contextmanager
def compiled_backbones(layers: Iterable[keras.layers.Layer]) -> Iterator[None]:
    """An encoder's blocks, and a generative backbone's step. Strings and the search stay outside."""
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if isinstance(layer, Vision):  # its rows have one length
                stack.enter_context(changed(layer, encode=functools.partial(_compiled, layer.encode)))
            elif isinstance(layer, Encoder):
                stack.enter_context(changed(layer, encode=functools.partial(_encode, layer.encode)))
            elif isinstance(layer, Generative):
                prefill = functools.partial(_prefill, layer.prefill, layer.config.max_length)
                step = functools.partial(_compiled, layer.step)
                stack.enter_context(changed(layer, prefill=prefill, step=step, fixed_shapes=True))
            elif isinstance(layer, MultiHeadAttention):
                stack.enter_context(changed(layer, grows_cache=False))
        yield


def rounded_up(size: Tensor, least: int = 1) -> Tensor:
    powers = tf.constant([2**n for n in range(31) if 2**n >= least])
    return tf.reduce_min(tf.where(powers >= size, powers, powers[-1]))


def _compiled(function: Callable, *arguments: Any) -> Any:
    # A new function each time, since each trace has its own tensors for the weights.
    return tf.function(lambda *inputs: function(*inputs), jit_compile=True, autograph=False)(*arguments)


def _padded(x: Tensor, rows: Tensor, length: Tensor) -> Tensor:
    return tf.pad(x, [[0, rows - tf.shape(x)[0]], [0, length - tf.shape(x)[1]], *[[0, 0]] * (x.shape.rank - 2)])


def _encode(encode: Callable, x: Tensor, tokens: Any, at: Tensor | None, *others: Any) -> dict[str, Tensor]:
    rows, length = tf.shape(x)[0], tf.shape(x)[1]
    pad = functools.partial(_padded, rows=rounded_up(rows), length=rounded_up(length, _LEAST_LENGTH))
    tokens = {name: pad(value) for name, value in ({"padding_mask": tf.ones((rows, length), tf.bool)} | tokens).items()}
    if at is not None:
        length = tf.shape(at)[1]
        at = pad(at, length=rounded_up(length))
    output = _compiled(lambda *inputs: encode(*inputs, *others)["sequence_output"], pad(x), tokens, at)
    return {"sequence_output": output[:rows, :length]}


def _prefill(prefill: Callable, longest: int, inputs: dict[str, Tensor], max_length: Tensor) -> Any:
    def padded(x: Tensor) -> Tensor:
        return _padded(x, tf.shape(x)[0], tf.minimum(rounded_up(tf.shape(x)[1], _LEAST_LENGTH), longest))

    inputs = {name: padded(x) if name.startswith("encoder_") else x for name, x in inputs.items()}
    return prefill(inputs, rounded_up(max_length, _LEAST_LENGTH))
