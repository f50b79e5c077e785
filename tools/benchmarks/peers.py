"""What several cases do alike for a peer."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np


def autocast(precision: str) -> contextlib.AbstractContextManager:
    import torch

    return torch.autocast("cpu", torch.bfloat16, enabled=precision != "float32")


def in_keras_hub(name: str | Path, precision: str) -> Any:
    """A kzoo model as KerasHub's, with the same weights, and with the flags that kzoo gives XLA."""
    import kzoo

    kzoo.tune_process(precision)
    theirs = kzoo.formats.to_keras_hub(kzoo.load(name))
    if precision != "float32":
        for layer in theirs.backbone._flatten_layers():
            layer.dtype_policy = precision
    return theirs


def keras_steps(model: Any, batches: Iterable[Any]) -> Callable[[], float]:
    """What `fit` calls for each batch. It returns the loss."""
    iterator = iter(batches)
    model.make_train_function()

    def step() -> float:
        model.reset_metrics()
        return float(model.train_function(iterator)["loss"])

    return step


def to_multiple(x: Any, multiple: int = 16) -> np.ndarray:
    """Pads sequences, so that XLA meets few shapes."""
    return np.pad(x, [(0, 0), (0, -x.shape[1] % multiple)])
