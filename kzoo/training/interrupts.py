"""Holding back Ctrl-C and SIGTERM until a step has ended and been saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Interrupts:
    """`received` is the number of the signal that came while `deferred`, or 0."""

    received = 0

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        self.received = 0
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: Any) -> None:
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt  # the user insists
        self.received = number


def stop_for(number: int) -> BaseException:
    """What the signal would have done, as an exception."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
