"""The only uses of Keras that its public interface has no way for. `test_keras_internals.py` watches each."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras


class NoSymbolicBuild:
    """Under a strategy, Keras averages the replicas' first batches to learn their shapes. That fails across
    workers, and for integer or boolean inputs (keras#20585). `Trainable` builds itself instead."""

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        pass


@contextlib.contextmanager
def gradients_already_reduced(optimizer: keras.optimizers.Optimizer) -> Iterator[None]:
    """Stops `optimizer.apply` from summing over the replicas, which it does after it has clipped."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    vars(inner)["_all_reduce_sum_gradients"] = list
    try:
        yield
    finally:
        del vars(inner)["_all_reduce_sum_gradients"]


def keras_mask(x: Any) -> Any:
    """The mask that Keras carries along with a tensor, or None."""
    return getattr(x, "_keras_mask", None)
