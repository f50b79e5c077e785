"""The signature of a user's own Keras model."""

import logging
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kzoo.data.windows import classifier_inputs, is_cut
from kzoo.errors import InputError
from kzoo.layers.part import Tensor
from kzoo.serving.guards import Limits, Outputs, cut_text
from kzoo.serving.service import DEFAULT, TEXT, Service, Signature, strings
from kzoo.tasks.task import DEFAULT_SEQ_LEN
from kzoo.tokenizers import Tokenizer

log = logging.getLogger("kzoo")

_FROM_TEXT = ("token_ids", "padding_mask", "segment_ids")


class _WithoutTokens(Limits):
    def by_name(self) -> dict[str, int]:
        return {"max_bytes": self.max_bytes}


def own_service(
    model: keras.Model,
    tokenizer: Tokenizer | None,
    inputs: Mapping[str, Any] | None,
    seq_len: int | None,
    columns: list[list[str]],
) -> Service:
    """The tokenizer fills the inputs that have KerasHub's names, from one column of texts or two. The others are
    passed on."""
    structure, declared = _inputs_of(model, inputs, tokenizer is not None)
    packed = [name for name in _FROM_TEXT if name in declared] if tokenizer else []
    if tokenizer and "token_ids" not in packed:
        raise InputError(f"The tokenizer fills the input named token_ids, and the model's are: {', '.join(declared)}.")
    fixed = declared["token_ids"].shape[1] if tokenizer else None
    if fixed and seq_len not in (None, fixed):
        raise InputError(f"The model takes sequences of {fixed} tokens, so seq_len cannot be {seq_len}.")
    limits = (Limits if tokenizer else _WithoutTokens)(fixed or seq_len or DEFAULT_SEQ_LEN)
    names = ["text", "text_pair"][: len(columns) * bool(tokenizer)]
    passed = {
        name: tf.TensorSpec([None, *x.shape[1:]], _sendable(x.dtype))
        for name, x in declared.items()
        if name not in packed
    }
    if clashes := sorted(passed.keys() & set(names)):
        raise InputError(f"The model's input {clashes[0]} has the name that the tokenizer's input gets. Rename it.")
    for name, spec in passed.items():
        if not name.isidentifier():
            raise InputError(f"A signature cannot have an input named {name!r}. Use letters, digits and _.")
        if not spec.shape[1:].is_fully_defined():
            raise InputError(
                f"The input {name} has a free size, which the server's batcher would pad with another example's "
                "values. Fix its shape, or give a tokenizer if it holds token ids."
            )
    example = {name: _example(spec, columns[0]) for name, spec in passed.items()} | dict(
        zip(names, map(strings, columns), strict=False)
    )

    def call(given: Outputs, pads_fully: bool) -> Outputs:
        extra = {}
        given = {k: cut_text(x, limits)[0] if k in passed and x.dtype == tf.string else x for k, x in given.items()}
        if tokenizer:
            kept, were_longer = zip(*(cut_text(given[name], limits) for name in names), strict=True)
            ids, pair_ids = (*map(tokenizer, kept), None)[:2]
            encoded = classifier_inputs(
                tokenizer, ids, pair_ids, limits.seq_len, multiple=limits.seq_len if pads_fully else 1
            )
            given = given | encoded
            extra["is_cut"] = tf.reduce_any([is_cut(tokenizer, ids, pair_ids, limits.seq_len, 1), *were_longer], 0)
        values = {
            name: tf.ensure_shape(tf.cast(given[name], x.dtype), [None, *x.shape[1:]]) for name, x in declared.items()
        }
        outputs = _named(model(keras.tree.map_structure(values.get, structure), training=False))
        floats = [x for x in outputs.values() if isinstance(x, tf.Tensor) and x.dtype.is_floating and x.shape.rank]
        finite = [tf.reduce_all(tf.math.is_finite(x), list(range(1, x.shape.rank))) for x in floats]
        return extra | ({"is_finite": tf.reduce_all(finite, 0)} if finite else {}) | outputs

    tensors = {name: tf.constant(array) for name, array in example.items()}
    expected = call(tensors, pads_fully=True)
    pads_fully = bool(tokenizer) and (
        bool(fixed) or "padding_mask" not in packed or not _agree(expected, call(tensors, False))
    )
    if pads_fully and not fixed:
        log.warning(
            "Padding changes this model's answers, so each input is padded to %d tokens, as pack() does. Give the "
            "backbone a padding_mask, or export with the seq_len that you trained with.",
            limits.seq_len,
        )
    signature = Signature(lambda **given: call(given, pads_fully), dict.fromkeys(names, TEXT) | passed, example)
    rows = range(len(columns[0]))
    return Service(
        limits,
        {DEFAULT: signature},
        DEFAULT,
        lambda: [{k: x.numpy()[row] for k, x in expected.items()} for row in rows],
    )


def _inputs_of(model: keras.Model, given: Mapping[str, Any] | None, has_tokenizer: bool) -> tuple[Any, dict[str, Any]]:
    """What the model is called on, with a name for each tensor; and each name's shape and type."""
    if given:
        return {name: name for name in given}, dict(given)
    try:
        structure = model.inputs if isinstance(model, keras.Sequential) else getattr(model, "network", model).input
    except (AttributeError, ValueError):
        raise InputError(
            'This model does not declare its inputs. Give them, as inputs={"token_ids": keras.Input(...)}.'
        ) from None
    if isinstance(structure, dict):
        return {name: name for name in structure}, dict(structure)
    tensors = keras.tree.flatten(structure)
    if len(tensors) == 1:
        name = "token_ids" if has_tokenizer else tensors[0].name
        return name, {name: tensors[0]}
    return keras.tree.map_structure(lambda x: x.name, structure), {x.name: x for x in tensors}


def _sendable(dtype: Any) -> tf.DType:
    return tf.float32 if tf.as_dtype(dtype).is_floating else tf.as_dtype(dtype)


def _example(spec: tf.TensorSpec, texts: list[str]) -> np.ndarray:
    shape = [len(texts), *spec.shape[1:]]
    if spec.dtype == tf.string:
        return np.resize(strings(texts), shape)
    return (np.random.default_rng(0).random(shape) if spec.dtype.is_floating else np.ones(shape)).astype(
        spec.dtype.as_numpy_dtype
    )


def _named(outputs: Any) -> dict[str, Tensor]:
    if isinstance(outputs, dict):
        return dict(outputs)
    return (
        {f"output_{at}": x for at, x in enumerate(outputs)}
        if isinstance(outputs, list | tuple)
        else {"output": outputs}
    )


def _agree(a: Outputs, b: Outputs) -> bool:
    def same(x: Tensor, y: Tensor) -> bool:
        return (
            np.allclose(tf.cast(x, tf.float32), tf.cast(y, tf.float32), atol=1e-5)
            if x.dtype.is_floating
            else np.array_equal(x, y)
        )

    return all(a[name].shape == b[name].shape and same(a[name], b[name]) for name in a)
