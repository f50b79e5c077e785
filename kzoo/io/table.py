"""The one shape that every kind of table is read into."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kzoo.errors import InputError
from kzoo.io.cells import as_text, fold
from kzoo.io.lines import look_ahead
from kzoo.io.names import plain
from kzoo.io.notes import listing


class Row(NamedTuple):
    number: int  # The line on which it starts, or its place in a file that has no lines.
    cells: list[Any]
    fault: str | None = None  # Why it is malformed.

    @property
    def is_blank(self) -> bool:
        return not self.fault and not any(map(as_text, self.cells))

    def size(self) -> int:
        return sum(len(str(cell)) for cell in self.cells)


@dataclass
class Table:
    """Named columns, and a stream of rows with one cell for each. Blank and malformed rows are in it too."""

    path: str
    columns: list[str]  # A column with no name is called by its number.
    rows: Iterator[Row]
    unit: str = "line"
    aliases: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        start, self.rows = look_ahead(self.rows, Row.size)
        self._sample = [row for row in start if not row.fault and not row.is_blank]

    def sample(self, column: int) -> list[str]:
        """The column's first cells, less the empty ones."""
        return [text for row in self._sample if (text := as_text(row.cells[column]))]

    def holds_objects(self, column: int) -> bool:
        cells = (row.cells[column] for row in self._sample)
        return any(isinstance(cell[0] if cell and isinstance(cell, list) else cell, dict) for cell in cells)

    def holds_lists(self, column: int) -> bool:
        return any(isinstance(row.cells[column], list) for row in self._sample)

    def place(self, row: Row) -> str:
        return f"{self.path}, {self.unit} {row.number}"

    def find(self, name: str, flag: str) -> int:
        """The index of the column that the user named with `flag`."""
        for form in (str.strip, fold, plain):
            matches = [index for index, column in enumerate(self.columns) if form(column) == form(name)]
            if len(matches) == 1:
                return matches[0]
            if matches:
                numbers = listing([index + 1 for index in matches])
                raise InputError(f"{self.path}: columns {numbers} are all called {name!r}. Give {flag} a number.")
        if name in self.aliases:
            return self.aliases[name]
        if name.strip().isdecimal() and 1 <= int(name) <= len(self.columns):
            return int(name) - 1
        raise InputError(f"{self.path} has no column {name!r}. Set {flag} to one of: {listing(self.columns, 40)}.")
