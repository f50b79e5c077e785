"""Guards that keep an example from failing its batch, and a reply from being invalid JSON."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kzoo.data import windows
from kzoo.errors import InputError
from kzoo.layers.part import Tensor
from kzoo.tokenizers.text_ops import as_valid_utf8

Outputs = dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Limits:
    """These are fixed at export. Together they bound the time and memory that an example takes."""

    seq_len: int
    windows: int = 1
    max_new_tokens: int | None = None

    @property
    def max_bytes(self) -> int:
        return windows.max_bytes(self.seq_len, self.windows)

    def by_name(self) -> dict[str, int]:
        return {name: x for name, x in dataclasses.asdict(self).items() if x} | {"max_bytes": self.max_bytes}


def cut_text(text: Tensor, limits: Limits, keep_end: bool = False) -> tuple[Tensor, Tensor]:
    """The texts within `max_bytes`, and whether each was longer."""
    return windows.cut_text(text, limits.max_bytes, keep_end)


def safe_ids(ids: Tensor, length: Tensor, vocab_size: int, stand_in: int) -> tf.RaggedTensor:
    """Cuts each sequence to its `length`, and replaces any id outside the vocabulary with `stand_in`."""
    ids = tf.where((ids >= 0) & (ids < vocab_size), ids, stand_in)
    return tf.ragged.boolean_mask(ids, tf.range(tf.shape(ids)[1]) < length[:, None])


def with_classes(model: Any, outputs: Outputs, batch_size: Tensor) -> Outputs:
    """Adds the names of the classes to outputs that have a number for each."""
    is_by_class = model.labels and outputs.keys() & {"probabilities", "logits"}
    return outputs | ({"classes": tf.tile([list(model.labels)], [batch_size, 1])} if is_by_class else {})


def guarded(function: Callable[..., Outputs], padded_size: Callable[[Tensor], Tensor]) -> Callable[..., Outputs]:
    """Pads the batch to `padded_size`, since many ops fail on an empty one, and gives outputs that REST can send."""

    def call(**inputs: Tensor) -> Outputs:
        batch_size = tf.shape(next(iter(inputs.values())))[0]
        # The padding copies the first example, since a blank prompt might generate for longer than any real one.
        indices = tf.pad(tf.range(batch_size), [[0, padded_size(batch_size) - batch_size]])

        def filled(x: Tensor) -> Tensor:
            blank = tf.zeros(tf.concat([[1], tf.shape(x)[1:]], 0), x.dtype)
            return tf.ensure_shape(tf.gather(tf.concat([x, blank], 0), indices), x.shape)

        outputs = function(**{name: filled(x) for name, x in inputs.items()})
        return {name: _for_json(name, x)[:batch_size] for name, x in outputs.items()}

    return call


def _for_json(name: str, x: Tensor) -> Tensor:
    if not isinstance(x, tf.Tensor) or x.shape.rank == 0 or name.endswith("_bytes"):
        raise InputError(
            f"The server cannot send the output {name}. It must be dense, have a batch axis, and not end in _bytes."
        )
    if x.dtype.is_floating:
        x = tf.cast(x, tf.float32)
        return tf.where(tf.math.is_finite(x), x, 0.0)
    return as_valid_utf8(x) if x.dtype == tf.string else tf.cast(x, tf.int32) if x.dtype == tf.bool else x
