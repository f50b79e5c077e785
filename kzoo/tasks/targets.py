"""Turns the targets that users give to `fit` into numbers, and refuses those that would train the wrong thing."""

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.data.batching import no_autograph
from kzoo.data.dataset import Dataset
from kzoo.errors import InputError
from kzoo.io.notes import listing
from kzoo.io.tables.examples import in_label_order
from kzoo.layers.part import Tensor
from kzoo.tasks.decisions import with_own_names

log = logging.getLogger("kzoo")

_MARK = "kzoo refuses: "


def renumbered(data: Any, labels: Sequence[str] | None) -> Any:
    """The data, with its classes in the order of a model's `labels` if only this differs.

    kzoo.data orders labels by value if they are all numbers. Models from release 0.1 have them in text order.
    """
    theirs = list(data.metadata.labels or ()) if isinstance(data, Dataset) and not data.has_other_targets else []
    ours = list(labels or ()) if theirs else []
    if ours == theirs or ours != sorted(theirs) or theirs != in_label_order(theirs):
        return data
    numbers, columns = [ours.index(x) for x in theirs], [theirs.index(x) for x in ours]

    def renumber(inputs: Any, targets: Tensor, *weights: Tensor) -> tuple[Any, ...]:
        if targets.dtype.is_floating:
            return inputs, tf.gather(targets, columns, axis=-1), *weights
        return inputs, tf.where(targets < 0, targets, tf.gather(numbers, tf.maximum(targets, 0))), *weights

    return data.map(no_autograph(renumber)).with_metadata(labels=tuple(ours), targets=None)


def as_targets(targets: Any, ragged: bool = False) -> Tensor:
    """A tensor from a list, an array or a Series. It is ragged if asked to be, or if the examples differ in length."""
    if tf.is_tensor(targets) or isinstance(targets, tf.RaggedTensor):
        return targets
    values = targets if isinstance(targets, list | tuple) else np.asarray(targets)
    if isinstance(values, np.ndarray) and values.dtype.kind not in "OT":
        return _as_tensor(values)
    if not all(isinstance(value, list | tuple | set | frozenset | np.ndarray) for value in values) or not len(values):
        return _as_tensor(_flat_array(list(values)))
    lengths, flat = [len(value) for value in values], _as_tensor(_flat_array([x for value in values for x in value]))
    if len(set(lengths)) == 1 and lengths[0] and not ragged:
        return tf.reshape(flat, [len(lengths), -1])
    return tf.RaggedTensor.from_row_lengths(flat, lengths)


def _flat_array(values: list[Any]) -> np.ndarray:
    are_names = any(isinstance(value, str | bytes) for value in values)
    for value in values:
        if not isinstance(value, str | bytes if are_names else int | float | np.number | np.bool_):
            raise InputError(
                f"The targets must be all strings or all numbers, with none missing, but one is {value!r}."
            )
    return np.array(values, object if are_names else None)


def _as_tensor(array: np.ndarray) -> Tensor:
    return tf.constant(array.astype(np.float32) if array.dtype.kind == "f" else array)


def class_numbers(names: Tensor, labels: Sequence[str]) -> Tensor:
    """The index of each name in `labels`. As in a file, letter case and outer spaces make no difference."""
    numbers = {label.strip().lower(): at for at, label in enumerate(labels)} | {x: at for at, x in enumerate(labels)}

    def look_up(flat: Tensor) -> Tensor:
        # A hash table would be a resource, which has to outlive the data set.
        found = tf.unique(tf.concat([list(numbers), flat], 0)).idx[len(numbers) :]
        return tf.gather([*numbers.values(), -1], tf.minimum(found, len(numbers)))

    def convert(names: Tensor) -> Tensor:
        flat = tf.reshape(names, [-1])
        exact = look_up(flat)
        found = tf.where(exact >= 0, exact, look_up(tf.strings.lower(tf.strings.strip(flat), encoding="utf-8")))
        known = listing(list(labels))
        found = checked(found, found >= 0, 'The target "', flat, f"\" is not one of the model's labels: {known}.")
        return tf.ensure_shape(tf.reshape(found, tf.shape(names)), names.shape)

    return tf.ragged.map_flat_values(convert, names)


def checked(values: Tensor, is_right: Tensor, *message: str | Tensor) -> Tensor:
    """`values`, unless an entry of `is_right` [N] is false. Then `input_errors` raises the `message`, whose pieces are
    plain text, or strings [N] of which that entry is shown."""
    wrong = tf.where(~is_right)[:1, 0]
    shown = (x if isinstance(x, str) else tf.strings.reduce_join(tf.gather(x, wrong)) for x in message)
    first = tf.strings.join([x if isinstance(x, str) else tf.strings.substr(x, 0, 120) for x in shown])
    with tf.control_dependencies([tf.Assert(tf.reduce_all(is_right), [_MARK + tf.io.encode_base64(first) + "."])]):
        return tf.nest.map_structure(tf.identity, values, expand_composites=True)


@contextlib.contextmanager
def input_errors() -> Iterator[None]:
    """Raises what `checked` found as an `InputError`. The message is in base64, since TensorFlow would escape it."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if not (found := re.search(rf"{_MARK}([\w-]+)\.", error.message)):
            raise
        raise InputError(tf.io.decode_base64(found[1]).numpy().decode(errors="replace")) from None


def weights_by_class(class_weight: Mapping[Any, float], labels: Sequence[str] | None) -> np.ndarray:
    """Keras's `class_weight`, whose keys are class numbers or label names, as an array. Other classes get 1."""
    if not labels:
        raise InputError("class_weight is for a task that has labels. To weigh examples, give sample_weight.")
    weights = np.ones(len(labels), np.float32)
    for key, weight in class_weight.items():
        number = int(class_numbers(tf.constant(key), labels)) if isinstance(key, str) else key
        if number not in range(len(labels)) or not 0 <= weight < np.inf:
            raise InputError(
                f"class_weight takes label names, or class numbers from 0 to {len(labels) - 1}, with weights of 0 or "
                f"more, not {key!r}: {weight!r}."
            )
        weights[int(number)] = weight
    return weights


def weights_of_positives(given: Any, labels: Sequence[str]) -> list[float]:
    """A weight for each label's positives, from one number or from numbers by label. Other labels get 1."""
    weights = with_own_names(given, labels) if isinstance(given, Mapping) else dict.fromkeys(labels, given)
    if not all(isinstance(weight, Real) and 0 < float(weight) < np.inf for weight in weights.values()):
        raise InputError(
            f'positive_weights takes "balanced", a number above 0, or such numbers by label, not {given!r:.100}.'
        )
    return [float(weights.get(label, 1.0)) for label in labels]


def balanced_positives(targets: np.ndarray, labels: Sequence[str]) -> list[float]:
    """Each label's negatives over its positives, in multi-hot `targets` [N, C]. One that lacks either gets 1."""
    counts = targets.sum(axis=0, dtype=np.float64).tolist()
    weights = [(len(targets) - count) / count if 0 < count < len(targets) else 1.0 for count in counts]
    log.info("Positive weights: %s", listing([f"{label} {x:.3g}" for label, x in zip(labels, weights, strict=True)]))
    return weights


def require_class_numbers(targets: np.ndarray, weights: Any, classes: int, labels: Sequence[str] | None = None) -> None:
    """Negative targets, and those of weight 0, are not scored."""
    is_wrong = ~(targets < classes) | (targets != np.round(targets))
    if is_wrong.any() and weights is not None and np.shape(weights) == targets.shape[: np.ndim(weights)]:
        is_wrong = (is_wrong.T & (np.asarray(weights).T != 0)).T
    if is_wrong.any():
        names = f" They stand for the labels {listing(list(labels))}, which may be given as strings." if labels else ""
        raise InputError(
            f"The targets must be whole numbers from 0 to {classes - 1}, but they run from {targets.min():g} to "
            f"{targets.max():g}, and one is {targets[is_wrong][0]:g}.{names}"
        )


def without_ignored(targets: np.ndarray, ignore_class: int | None) -> np.ndarray:
    """The targets of Keras's sparse cross-entropy, with class 0 in place of the one that it skips."""
    targets = np.where(targets == ignore_class, 0, targets)
    if (targets < 0).any():
        raise InputError(
            f"A target is {targets.min():g}, which Keras's loss cannot score. To skip those, compile with no loss, or "
            f"with SparseCategoricalCrossentropy(from_logits=True, ignore_class={targets.min():g})."
        )
    return targets


def warn_of_numbers_as_names(labels: Sequence[str]) -> None:
    """For targets that are numbers, if some could be read as the name of another class."""
    for at, label in enumerate(labels):
        name = {"false": "0", "true": "1"}.get(label.lower(), label.removesuffix(".0"))
        if re.fullmatch(r"-?\d+", name) and at != int(name) < len(labels):
            log.warning(
                f'The targets are read as class numbers, not as names: {at} stands for the label "{label}". '
                "If they are the labels' names, give them as strings."
            )
            return


def checked_labels(labels: Sequence[str] | None, least: int = 2) -> list[str]:
    if isinstance(labels, str | int | None) or len(set(map(str, labels))) != len(labels) or len(labels) < least:
        raise InputError(f"labels must be a list of two or more different names, not {labels!r}.")
    return [str(label) for label in labels]


def multi_hot(targets: Tensor, labels: Sequence[str]) -> Tensor:
    """Floats [B, C], from lists of names or of class numbers, or from a 0 or 1 for each label."""
    classes = len(labels)
    if isinstance(targets, tf.Tensor):
        if targets.dtype != tf.string and (targets.shape[1:] == [classes] or classes == 1):
            return tf.reshape(tf.cast(targets, tf.float32), [-1, classes])
        targets = tf.RaggedTensor.from_tensor(targets if targets.shape.rank == 2 else targets[:, None])
    if are_names := targets.dtype == tf.string:
        targets = class_numbers(tf.ragged.boolean_mask(targets, targets != ""), labels)
    numbers = tf.cast(targets.values, tf.int32)
    is_right = (numbers >= 0) & (numbers < classes) & (tf.cast(numbers, targets.dtype) == targets.values)
    message = f"The targets must be class numbers from 0 to {classes - 1}, or {classes} of 0 and 1 in each example."
    hot = tf.one_hot(checked(numbers, is_right, message), classes)
    counts = tf.math.unsorted_segment_sum(hot, targets.value_rowids(), targets.nrows())
    message = (
        "An example has one class number twice. If the targets are a 0 or 1 for each label, each needs the "
        f"length {classes}, which tf.ensure_shape tells a data set."
    )
    return tf.minimum(counts, 1.0) if are_names else checked(counts, tf.reduce_all(counts <= 1, axis=1), message)
