"""What the readers tell the user about the choices they made."""

import contextlib
import logging
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

log = logging.getLogger("kzoo")

SHOWN = 5


def listing(items: Collection[object], limit: int = 12) -> str:
    """The first few items, for a message."""
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(str(item) for item in islice(items, limit)) + more


def _shown(cell: object) -> str:
    if isinstance(cell, tuple | list):  # a row's labels, or a question's answers
        return f"[{listing([_shown(item) for item in cell], SHOWN)}]"
    return repr(str(cell)[:80]) + "..." * (len(str(cell)) > 80)


def show_start(name: str, rows: Sequence[Sequence[object]], count: int | None = None) -> None:
    """Logs the first rows as they were read, so that a wrong reading shows before any training."""
    lines = [" | ".join(map(_shown, row)) for row in rows[:2]]
    size = "" if count is None else f"{count:,} row{'s' * (count != 1)}; "
    log.info("%s: %sit starts:\n  %s", name, size, "\n  ".join(lines))


@contextlib.contextmanager
def messages_held() -> Iterator[list[logging.LogRecord]]:
    """Holds back messages that would mislead, such as those of a reading of a file that is then given up."""
    records: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        records.append(record)
        return False

    log.addFilter(hold)
    try:
        yield records
    finally:
        log.removeFilter(hold)


class Notes:
    """Says each thing once, however many files and passes it holds for."""

    def __init__(self, is_silent: bool = False) -> None:
        self._said: set[str] = set()
        self._is_silent = is_silent  # for a first look at what is read again

    def say(self, path: str, message: str) -> None:
        if message not in self._said and not self._is_silent:
            self._said.add(message)
            log.info("%s: %s", path, message)


class Skipped:
    """Counts the rows that were left out, and remembers where the first few are."""

    def __init__(self, count: int = 0, first: Sequence[str] = ()) -> None:
        self.count, self.first = count, list(first)

    def extend(self, later: "Skipped") -> None:
        self.count, self.first = self.count + later.count, (self.first + later.first)[:SHOWN]

    def add(self, place: str, cause: str) -> None:
        self.count += 1
        if self.count <= SHOWN:
            self.first.append(f"{place} ({cause})")

    def __str__(self) -> str:
        if not self.count:
            return ""
        rows = "1 row" if self.count == 1 else f"{self.count:,} rows"
        return f"Skipped {rows}: {'; '.join(self.first)}{'; ...' if self.count > SHOWN else '.'}"

    def report(self) -> None:
        if self.count:
            log.warning("%s", self)
