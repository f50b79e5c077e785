"""Turns the strings that users give to `fit`, `evaluate` and `predict` into batches. Tokenizing runs in `tf.data`."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from kzoo.data.batching import FOREVER, key_of, no_autograph, permutation
from kzoo.data.classification import report_cut
from kzoo.data.packing import Limits, Packed, packed_examples, padded_lengths_of, repays_compiling
from kzoo.data.windows import cut_text
from kzoo.errors import InputError
from kzoo.layers.part import Tensor
from kzoo.tasks.columns import encoded_texts
from kzoo.tasks.targets import as_targets, weights_by_class
from kzoo.training.feeding import KERAS_BATCH_SIZE, Arguments, array_batches, prefetched
from kzoo.training.seekable import SeekableDataset, as_plain, is_endless

_COUNTED_AT_ONCE = 512


class Texts(NamedTuple):
    """All the examples, or a batch of them."""

    columns: tuple[Tensor, ...]  # the texts [N], and perhaps their pairs
    targets: Tensor | None = None
    weights: Tensor | None = None

    def take(self, which: Any) -> "Texts":
        return keras.tree.map_structure(lambda x: x if x is None else tf.gather(x, which), self)

    @property
    def size(self) -> int:
        return self.columns[0].shape[0]

    @property
    def text_and_pair(self) -> tuple[Tensor, Tensor | None]:
        return self.columns[0], self.columns[1] if len(self.columns) > 1 else None


def holds_strings(x: Any) -> bool:
    """Whether these inputs or targets, in any of the forms that Keras takes, have strings in them."""
    if isinstance(x, tf.data.Dataset):
        return holds_strings(x.element_spec[0] if isinstance(x.element_spec, tuple) else x.element_spec)
    if tf.is_tensor(x) or isinstance(x, tf.RaggedTensor | tf.TensorSpec | tf.RaggedTensorSpec):
        return x.dtype == tf.string
    if isinstance(x, Mapping) and any(str(name).endswith("token_ids") for name in x):
        return False  # any strings beside those are not for the model
    if isinstance(x, Mapping | list | tuple | set | frozenset):
        return any(map(holds_strings, list(x.values() if isinstance(x, Mapping) else x)[:64]))
    if isinstance(x, str | bytes) or not hasattr(x, "__array__"):
        return isinstance(x, str | bytes)
    array = np.asarray(x)
    return array.dtype.kind in "STU" or (array.dtype.kind == "O" and holds_strings(array.ravel()[:64].tolist()))


def holds_text(task: Any, x: Any) -> bool:
    if task.backbone.config.reads != "text" or not holds_strings(x) or _call_takes_strings(task, x):
        return False
    task._require_tokenizer()
    return True


def _call_takes_strings(task: Any, x: Any) -> bool:
    """A subclass may tokenize in its own `call`."""
    if task._inherits("call"):
        return False
    for example in (lambda: tf.constant(["a"]), lambda: _example_like(x)):
        with contextlib.suppress(Exception):  # whatever a call on ids makes of strings
            task(example())
            return True
    return False


def _example_like(x: Any) -> Any:
    """A batch of one example, in the structure of these inputs."""
    if not isinstance(x, tf.data.Dataset):
        return keras.tree.map_structure(lambda column: tf.constant(np.asarray(column)[:1]), x)
    specs = x.element_spec[0] if isinstance(x.element_spec, tuple) else x.element_spec
    return tf.nest.map_structure(lambda spec: tf.zeros([1, *(size or 1 for size in spec.shape[1:])], spec.dtype), specs)


def training_count(examples: int, validation_split: float) -> int:
    """How many examples are trained on. As in Keras, the last ones are held out."""
    if not 0 < (count := int(examples * (1 - validation_split))) < examples:
        raise InputError(f"validation_split={validation_split} of {examples} examples leaves none on one side.")
    return count


def for_fit(task: Any, arguments: Arguments) -> Arguments:
    """Keras's arguments, with batches of token ids wherever they had strings."""
    x, valid, size = arguments["x"], arguments["validation_data"], arguments["batch_size"]
    split, valid_size = valid is None and arguments["validation_split"], arguments["validation_batch_size"] or size
    if holds_text(task, x):
        weights = weights_by_class(arguments["class_weight"], task.labels) if arguments["class_weight"] else None
        data = _opened(task, x, arguments["y"], arguments["sample_weight"], size, in_memory=bool(split))
        if split:
            kept = training_count(data.size, split)
            data, valid = data.take(tf.range(kept)), data.take(tf.range(kept, data.size))
        texts = data if isinstance(data, Texts) else data.element_spec
        task._learn_from_strings(len(texts.columns) > 1, data.targets if isinstance(data, Texts) else None)
        task._last_inputs.strings = _specs(len(texts.columns) > 1 or task.scores_generated_text)
        batches = _batches(task, data, size, task.seed, bool(arguments["shuffle"]), weights)
        used = {"y": None, "sample_weight": None, "class_weight": None, "validation_split": 0.0, "shuffle": False}
        arguments = arguments | used | {"x": batches, "batch_size": None, "validation_batch_size": valid_size}
    if isinstance(valid, list | tuple) and valid and not isinstance(valid, Texts):
        is_texts_alone = isinstance(valid[0], str | bytes) or len(valid) > 3
        x, y, weights = (valid, None, None) if is_texts_alone else keras.utils.unpack_x_y_sample_weight(tuple(valid))
        if not holds_text(task, x):
            valid = keras.utils.pack_x_y_sample_weight(x, task._checked_arrays(y, weights), weights)
            return arguments | {"validation_data": valid}
        valid = _opened(task, x, y, weights, valid_size)
    elif not isinstance(valid, Texts):
        if not holds_text(task, valid):
            return arguments
        valid = _opened(task, valid, None, None, valid_size)
    return arguments | {"validation_data": _batches(task, valid, valid_size)}


def _specs(is_paired: bool) -> Any:
    return tuple(tf.TensorSpec([None], tf.string) for _ in range(2)) if is_paired else tf.TensorSpec([None], tf.string)


def named_targets(task: Any, y: Any) -> Any:
    """Label names beside inputs that are not text."""
    return task.encode_targets(as_targets(y), None, None) if holds_strings(y) and task.labels else y


def text_dataset(task: Any, x: Any, y: Any, weights: Any, batch_size: int | None, seed: int | None = None) -> Any:
    """Batches for `evaluate` or, with a `seed`, shuffled ones for `fit`."""
    return _batches(task, _opened(task, x, y, weights, batch_size), batch_size, seed, seed is not None)


def for_predict(task: Any, x: Any, batch_size: int | None) -> tf.data.Dataset:
    if isinstance(x, tf.data.Dataset):
        data = _as_batches(task, x, batch_size).map(no_autograph(lambda texts: texts.columns))
    else:
        texts = Texts(_columns(task, x))
        cut = _count_cut(task, texts, lambda part: inputs_to_predict(task, part.columns, keep_is_cut=True))
        if cut and task.returns_offsets:  # outputs by token cover the first window alone
            report_cut(cut, texts.size, task.seq_len, 1)
        elif cut:
            task._report_cut(cut, texts.size)
        data = tf.data.Dataset.from_tensor_slices(texts.columns).batch(batch_size or KERAS_BATCH_SIZE)
    return prefetched(data.map(no_autograph(lambda *columns: inputs_to_predict(task, columns))))


def inputs_to_predict(task: Any, columns: tuple[Tensor, ...], keep_is_cut: bool = False) -> dict[str, Tensor]:
    texts = _within_max_bytes(task, Texts(columns))
    inputs = task.text_inputs(*texts.text_and_pair, pad=True)
    return {name: x for name, x in inputs.items() if keep_is_cut or name != "is_cut"}


def read_all(task: Any, x: Any) -> Texts:
    """The examples in memory, with their targets as they are."""
    if not isinstance(x, tf.data.Dataset):
        return Texts(_columns(task, x))
    if is_endless(x):
        raise InputError("This data set never ends, so it cannot be read into memory. Use .take() first.")
    for texts in _as_batches(task, x, None).unbatch().ragged_batch(2**31 - 1):
        return texts
    raise InputError("The data set is empty.")


def _opened(task: Any, x: Any, y: Any, weights: Any, batch_size: int | None, in_memory: bool = False) -> Any:
    """`Texts` with encoded targets, or a data set of batches of those."""

    def encoded(texts: Texts) -> Texts:
        if texts.targets is None:
            return texts
        return texts._replace(targets=task.encode_targets(texts.targets, *texts.text_and_pair))

    if not isinstance(x, tf.data.Dataset):
        targets = None if y is None else as_targets(y, ragged=task._takes_words)
        texts = Texts(_columns(task, x), targets, None if weights is None else as_targets(weights))
        sizes = {part.shape[0] if part.shape.rank else 1 for part in keras.tree.flatten(texts) if part is not None}
        if len(sizes) > 1:
            raise InputError(f"The texts, targets and weights must be as many as each other, not {sorted(sizes)}.")
    elif y is not None or weights is not None:
        raise InputError("A data set holds its own targets and weights, as (texts, targets, weights).")
    elif in_memory:
        texts = read_all(task, x)
    else:
        return _as_batches(task, x, batch_size).map(no_autograph(encoded))
    texts = encoded(texts)
    task._check_targets(texts.targets, texts.weights, is_all=True)
    return texts


def _columns(task: Any, x: Any) -> tuple[Tensor, ...]:
    if isinstance(x, Mapping) or set(getattr(x, "columns", ())) in map(set, _input_names(task)):
        return tuple(_columns(task, column)[0] for column in _named_columns(task, x))
    x = x.to_list() if isinstance(x, tf.RaggedTensor) else x.numpy() if tf.is_tensor(x) else x
    x = [x] if isinstance(x, str | bytes) else x if isinstance(x, list | tuple) else np.asarray(x, object).tolist()
    x = [x] if isinstance(x, str | bytes) else x  # from a scalar array
    are_nested = all(not isinstance(part, str | bytes) and np.iterable(part) for part in x)
    if are_nested and task._takes_words:
        x = [b" ".join(encoded_texts(words, None)[0]) for words in x]
    elif are_nested and len(x) == 2 and (isinstance(x, tuple) or len(x[0]) > 2 or not isinstance(x[0], list | tuple)):
        return tuple(tf.constant(column, tf.string) for column in encoded_texts(*x))  # (texts, pairs)
    elif are_nested and all(len(part) == 1 for part in x):
        x = [part[0] for part in x]
    return tuple(tf.constant(column, tf.string) for column in encoded_texts(x, None))


def _input_names(task: Any) -> list[tuple[str, ...]]:
    return [*task.serving_inputs().values(), ("text",), ("text", "text_pair")]


def _named_columns(task: Any, x: Mapping[str, Any]) -> list[Any]:
    options = _input_names(task)
    for names in options:
        if set(names) == set(x):
            return [x[name] for name in names]
    raise InputError(f"A dictionary of strings must have the keys {' and '.join(options[0])}, not {', '.join(x)}.")


def _as_batches(task: Any, data: tf.data.Dataset, batch_size: int | None) -> tf.data.Dataset:
    """A data set of `Texts`, from one of examples or of batches."""

    def unpacked(*element: Any) -> Texts:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(element)
        return Texts(tuple(_named_columns(task, x) if isinstance(x, Mapping) else tf.nest.flatten(x)), y, weights)

    def as_columns(texts: Texts) -> Texts:
        columns = texts.columns
        if task._takes_words and columns[0].shape.rank == 2:
            columns = (tf.strings.reduce_join(columns[0], axis=1, separator=" "),)
        elif len(columns) == 1 and columns[0].shape.rank == 2 and columns[0].shape[1] in (1, 2):
            columns = tuple(tf.unstack(columns[0], axis=1))
        if len(columns) > 2 or any(x.dtype != tf.string or x.shape.rank != 1 for x in columns):
            raise InputError("A data set's inputs must be one string for each example, or a pair of strings.")
        return texts._replace(columns=columns)

    first = tf.nest.flatten(data.element_spec)[0]
    data = as_plain(data).map(no_autograph(unpacked))
    (text, *pair), targets, _ = data.element_spec
    has_one_target = isinstance(targets, tf.TensorSpec) and not targets.shape.rank
    is_one_pair = text.shape == [2] and not pair and (has_one_target or bool(task.paired))
    is_a_row = isinstance(first, tf.RaggedTensorSpec) or (
        isinstance(targets, tf.TensorSpec) and targets.shape.rank == 1
    )
    is_one_sentence = task._takes_words and text.shape.rank == 1 and is_a_row
    if not text.shape.rank or is_one_pair or is_one_sentence:
        data = data.ragged_batch(batch_size or KERAS_BATCH_SIZE)
    return data.map(no_autograph(as_columns))


def _batches(
    task: Any, data: Any, batch_size: int | None, seed: int | None = None, shuffle: bool = False, by_class: Any = None
) -> tf.data.Dataset:
    """`seed` is None for scoring, where any randomness, such as a masked LM's masks, is the same on each pass."""

    def prepared(number: Tensor, texts: Texts) -> tuple[dict[str, Tensor], Any, Any]:
        texts, key = _within_max_bytes(task, texts), tf.stack([tf.constant(seed or 0, tf.int64), number])
        weights = tf.ones(tf.shape(texts.columns[0])) if texts.weights is None else tf.cast(texts.weights, tf.float32)
        if weights.shape[1:] not in ([], [1]):
            raise InputError(f"With strings, sample_weight has one number for each example, not {weights.shape}.")
        inputs, targets, weights = task.text_batch(*texts.text_and_pair, texts.targets, tf.reshape(weights, [-1]), key)
        return inputs, targets, weights if by_class is None else task._weigh_classes(targets, weights, by_class)

    def batch(number: Tensor, texts: Texts) -> tuple[dict[str, Tensor], Any, Any]:
        inputs, targets, weights = prepared(number, texts)
        return {name: x for name, x in inputs.items() if name != "is_cut"}, targets, weights

    def tokenized(numbers: tf.data.Dataset, texts: tf.data.Dataset) -> tf.data.Dataset:
        return prefetched(tf.data.Dataset.zip(numbers, texts).map(no_autograph(batch)))

    if not isinstance(data, Texts):
        return tokenized(tf.data.Dataset.random((seed or 0) + 1, rerandomize_each_iteration=seed is not None), data)
    if cut := _count_cut(task, data, lambda part: prepared(tf.constant(0, tf.int64), part)[0]):
        task._report_cut(cut, data.size)
    indices = array_batches(tf.range(data.size), batch_size or KERAS_BATCH_SIZE, shuffle, seed or 0)
    steps = indices.steps_per_epoch

    @functools.lru_cache(1)
    def from_step(step: int) -> tf.data.Dataset:
        return tokenized(tf.data.Dataset.range(step, FOREVER), indices.from_step(step).map(no_autograph(data.take)))

    first = from_step(0).take(steps).apply(tf.data.experimental.assert_cardinality(steps))
    if seed is None:
        return first
    result = SeekableDataset(first, from_step=from_step, steps_per_epoch=steps)
    if shuffle and task._packs_strings and task.windows == 1:
        unpacked = functools.partial(batch, tf.constant(0, tf.int64))
        result._packer = functools.partial(_packed, unpacked, data, batch_size or KERAS_BATCH_SIZE, seed)
    return result


def _packed(
    batch_of: Callable[[Texts], Any], texts: Texts, batch_size: int, seed: int, limits: Limits
) -> Packed | None:
    if not repays_compiling(int(_most_tokens(texts.columns).sum()), limits):
        return None
    parts = (texts.take(index) for index in np.array_split(np.arange(texts.size), -(-texts.size // _COUNTED_AT_ONCE)))
    lengths = np.concatenate([np.sum(batch_of(part)[0]["padding_mask"], axis=1) for part in parts])
    padded = padded_lengths_of(lengths[permutation(texts.size, key_of(0)).numpy()], batch_size)
    steps = -(-texts.size // batch_size)
    return packed_examples(lambda index: batch_of(texts.take(index)), lengths, padded, steps, seed, limits)


def _most_tokens(strings: Sequence[Tensor]) -> np.ndarray:
    """A token takes a byte or more, and an example has up to four special ones."""
    return np.array([tf.strings.length(x).numpy() for x in strings], np.int64).sum(axis=0) + 4


def _within_max_bytes(task: Any, texts: Texts) -> Texts:
    return texts._replace(columns=tuple(cut_text(x, task.max_bytes, task.keeps_end)[0] for x in texts.columns))


def _count_cut(task: Any, texts: Texts, inputs_of: Callable[[Texts], dict[str, Tensor]]) -> int:
    """Only the long texts are tokenized to count them."""
    strings = [x for x in (*texts.columns, texts.targets) if isinstance(x, tf.Tensor) and x.dtype == tf.string]
    long = np.flatnonzero(_most_tokens(strings) > task.seq_len)
    parts = (texts.take(long[start : start + _COUNTED_AT_ONCE]) for start in range(0, len(long), _COUNTED_AT_ONCE))
    return sum(int(np.sum(inputs_of(part).get("is_cut", 0))) for part in parts)
