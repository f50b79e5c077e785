"""The progress bar of a training run."""

import collections
import datetime
import statistics
import time
from collections.abc import Callable
from typing import Any

import keras

_SETTLED_STEPS = 12  # before that, most steps may be compiling new shapes of batch


class Progress(keras.callbacks.Callback):
    def __init__(self, show: Callable[[float, str], None], tokens_per_step: float, unit: str = "tokens") -> None:
        super().__init__()
        self._show, self._tokens_per_step, self._unit = show, tokens_per_step, unit
        self._recent: collections.deque[tuple[float, ...]] = collections.deque(maxlen=30)
        self._is_compiled = False
        self._seconds: collections.deque[float] = collections.deque(maxlen=10_000)

    @property
    def seconds_per_step(self) -> float | None:
        """The median, so without compiling, validation and checkpoints."""
        return statistics.median(self._seconds) if self._seconds else None

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._is_compiled:
            self._show(self.model.run.step / self.model.run.end, "compiling the step")
        self._started = time.monotonic()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._is_compiled:
            self._is_compiled = True
            return
        run = self.model.run
        self._seconds.append(time.monotonic() - self._started)
        self._recent.append((self._seconds[-1], *run.latest["loss"]))
        seconds, totals, counts = zip(*self._recent, strict=True)
        pace, loss = statistics.median(seconds), sum(totals) / (sum(counts) or 1)
        left = f"  {datetime.timedelta(seconds=round(pace * (run.end - run.step)))} left"
        speed = f"{self._tokens_per_step / pace:,.0f} {self._unit}/s"
        speed += left * (len(seconds) >= _SETTLED_STEPS)
        self._show(run.step / run.end, f"step {run.step:,}/{run.end:,}  loss {loss:.3f}  {speed}")
