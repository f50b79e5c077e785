"""What keeps any row from failing a batch, and any reply from spoiling JSON."""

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
    """Fixed at export. Between them they bound a row's time and memory."""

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
    """Each row up to its `length`, which is brought into range, with `stand_in` for an id that is not."""
    ids = tf.where((ids >= 0) & (ids < vocab_size), ids, stand_in)
    return tf.ragged.boolean_mask(ids, tf.range(tf.shape(ids)[1]) < length[:, None])


def with_classes(model: Any, outputs: Outputs, rows: Tensor) -> Outputs:
    """Beside numbers for each class, their names."""
    is_by_class = model.labels and outputs.keys() & {"probabilities", "logits"}
    return outputs | ({"classes": tf.tile([list(model.labels)], [rows, 1])} if is_by_class else {})


def guarded(function: Callable[..., Outputs], rows_for: Callable[[Tensor], Tensor]) -> Callable[..., Outputs]:
    """`function` on as many rows as `rows_for` says, since many ops fail on none, with outputs that REST can send."""

    def call(**inputs: Tensor) -> Outputs:
        rows = tf.shape(next(iter(inputs.values())))[0]
        # Copies of the first row fill up, since a blank prompt might write for longer than any real one.
        places = tf.pad(tf.range(rows), [[0, rows_for(rows) - rows]])

        def filled(x: Tensor) -> Tensor:
            blank = tf.zeros(tf.concat([[1], tf.shape(x)[1:]], 0), x.dtype)
            return tf.ensure_shape(tf.gather(tf.concat([x, blank], 0), places), x.shape)

        outputs = function(**{name: filled(x) for name, x in inputs.items()})
        return {name: _for_json(name, x)[:rows] for name, x in outputs.items()}

    return call


def _for_json(name: str, x: Tensor) -> Tensor:
    if not isinstance(x, tf.Tensor) or x.shape.rank == 0 or name.endswith("_bytes"):
        raise InputError(
            f"The server cannot send the output {name}. It must be dense, have rows, and not end in _bytes."
        )
    if x.dtype.is_floating:
        x = tf.cast(x, tf.float32)
        return tf.where(tf.math.is_finite(x), x, 0.0)
    return as_valid_utf8(x) if x.dtype == tf.string else tf.cast(x, tf.int32) if x.dtype == tf.bool else x
