"""Where a model stands in its training, and how a call of `fit` is set up from that."""

import dataclasses
import inspect
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kzoo.training.schedules import Schedule
from kzoo.training.terms import Terms


@dataclasses.dataclass(eq=False)
class Run:
    """`model.run`. Steps count from `compile`; the current call of `fit` covers those from `start` to `end`."""

    step: int = 0
    start: int = 0
    end: int | None = None  # a callback may move it, and the schedule follows
    steps_per_epoch: int | None = None
    latest: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # the last train step's [sum, count]s
    totals: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # the same, since metrics were reset

    def rate_factor(self, schedule: Schedule) -> float:
        return schedule(self.step - self.start, None if self.end is None else self.end - self.start)

    def steps_to_run(self, most: int) -> int:
        """As many as `most`, but not past the end of the epoch."""
        if self.steps_per_epoch is None:
            return most
        return min(most, self.steps_per_epoch - (self.step - self.start) % self.steps_per_epoch)

    def record(self, terms: Terms, training: bool) -> None:
        values = {name: np.array([float(total), float(count)]) for name, (total, count) in terms.items()}
        for name, value in values.items():
            self.totals[name] = self.totals.get(name, 0.0) + value
        if training:
            self.latest = values
            self.step += 1

    def means(self) -> dict[str, float]:
        return {name: float(total / count) if count else 0.0 for name, (total, count) in self.totals.items()}


def fit_arguments(model: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Sets `model.run` for a call of `fit`, and returns the arguments for Keras's."""
    bound = inspect.signature(keras.Model.fit).bind(model, *args, **kwargs)
    bound.apply_defaults()
    arguments = {name: value for name, value in bound.arguments.items() if name != "self"}
    run, data = model.run, arguments["x"]
    run.steps_per_epoch = arguments["steps_per_epoch"] or _steps_in(arguments)
    done = arguments["initial_epoch"] * (run.steps_per_epoch or 0)
    run.step = max(run.step, done)
    run.start = run.step - done
    run.end = run.steps_per_epoch and run.start + arguments["epochs"] * run.steps_per_epoch
    if hasattr(data, "from_step"):
        arguments.update(x=data.from_step(run.step), steps_per_epoch=run.steps_per_epoch, shuffle=False)
    return arguments


def _steps_in(arguments: dict[str, Any]) -> int | None:
    data = arguments["x"]
    if isinstance(data, tf.data.Dataset):
        return getattr(data, "steps_per_epoch", None) or (max(0, int(data.cardinality())) or None)
    if isinstance(data, keras.utils.PyDataset):
        return data.num_batches
    first = keras.tree.flatten(data)[0]
    if not hasattr(first, "shape"):
        return None
    return -(-int(first.shape[0] * (1 - (arguments["validation_split"] or 0))) // (arguments["batch_size"] or 32))
