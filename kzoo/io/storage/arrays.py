"""Stored arrays that are read one at a time, so that a model's file is never in memory whole."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes  # noqa: F401  (it gives NumPy bfloat16)
import numpy as np
import safetensors

from kzoo.errors import InputError


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """`np.asarray` reads it."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    @classmethod
    def zeros(cls, *shape: int) -> "StoredArray":
        return cls(shape, lambda: np.zeros(shape, np.float32))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)

    def changed(self, change: Callable[[np.ndarray], np.ndarray]) -> "StoredArray":
        """`change` must return a view, since it is first tried on an array that takes no memory."""
        return StoredArray(change(np.broadcast_to(0, self.shape)).shape, lambda: change(self.read()))


def open_safetensors(path: str) -> dict[str, StoredArray]:
    """`path` must be local."""
    try:
        file = safetensors.safe_open(path, "numpy", backend="pread")  # mapped pages would count as memory in use
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged or missing: {error}. Copy or download it again.") from None
    return {
        name: StoredArray(tuple(file.get_slice(name).get_shape()), functools.partial(file.get_tensor, name))
        for name in file.keys()  # noqa: SIM118
    }
