"""Finds the header, if there is one, in the rows of a CSV, a TSV or a worksheet."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice

from kzoo.errors import InputError
from kzoo.io.lines import look_ahead
from kzoo.io.notes import Notes
from kzoo.io.tables.names import KNOWN, plain
from kzoo.io.tables.table import Row, Table, as_number, as_text, fold

MAX_TITLE_ROWS = 12


def table_from_grid(
    path: str, rows: Iterator[Row], named: Collection[str], notes: Notes, is_sheet: bool = False
) -> Table:
    """Makes a table of raw rows, which may start with a title and a header. `named` are the columns asked for."""
    unit = "row" if is_sheet else "line"
    start, rows = look_ahead(rows, Row.size)
    filled = [row for row in start if not row.fault and not row.is_blank]
    if not filled:
        return Table(path, [], rows, unit)
    grid = [[as_text(cell) for cell in row.cells] for row in filled]
    at = familiar_header(grid, named)
    if at is None:
        at = _unfamiliar_header(path, grid, named)
    if at is None:
        notes.say(path, "found no header, so the columns go by their numbers.")
        header = [""] * Counter(map(len, grid)).most_common(1)[0][0]
    else:
        if at:
            notes.say(path, f"the header is {unit} {filled[at].number}; what is above it is taken as a title.")
        header, rows = grid[at], islice(rows, start.index(filled[at]) + 1, None)
    if is_sheet:  # A sheet's cells cannot slip sideways, so one beside the table is a remark and not a fault.
        rows = (row._replace(cells=row.cells[: len(header)]) for row in rows)
    return Table(path, [name or str(index + 1) for index, name in enumerate(header)], _fitted(rows, header), unit)


def familiar_header(grid: list[list[str]], named: Collection[str]) -> int | None:
    """The index of a header that has usual column names, or those that the user gave."""
    asked = {plain(name) for name in named if not name.strip().isdecimal()} - {""}
    width = _usual_width(grid)
    best, best_hits = None, 0
    for index, row in enumerate(grid[:MAX_TITLE_ROWS]):
        known = [column for column, cell in enumerate(row) if plain(cell) in KNOWN | asked]
        if len(known) == 1 and _recurs(grid, index, known[0]):
            continue
        hits = len(known) + any(plain(cell) in asked for cell in row)
        # One usual name may be a label that happens to be "question", so it takes more to believe it.
        only_titles_above = all(_filled(above) < max(width, 2) for above in grid[:index])
        if hits > best_hits and (hits > 1 or (only_titles_above and _could_be_header(row))):
            best, best_hits = index, hits
    return best


def _unfamiliar_header(path: str, grid: list[list[str]], named: Collection[str]) -> int | None:
    """The first full row is a header if it stands out from a column of numbers or of labels."""
    full = min(2, _usual_width(grid))
    at = next((index for index, row in enumerate(grid[:MAX_TITLE_ROWS]) if _filled(row) >= full), 0)
    first, stands_out = grid[at], False
    if not _could_be_header(first) or len(grid) == at + 1:
        return None
    for column, name in enumerate(first):
        below = [fold(row[column]) for row in grid[at + 1 :] if column < len(row) and row[column] and row != first]
        if fold(name) in below:
            return None
        numbers = sum(as_number(cell) is not None for cell in below)
        singles = sum(count == 1 for count in Counter(below).values())
        stands_out |= numbers > len(below) / 2 or singles < len(below) / 4
    if stands_out:
        return at
    if named or any(len(name.split()) > 1 for name in first):
        return None
    raise InputError(
        f"{path}: cannot tell whether the row {', '.join(first)!r} is a header. Pass --text_column with the "
        "column's name if it is, or with the column's number if it is not."
    )


def _could_be_header(row: list[str]) -> bool:
    return all(
        len(cell.split()) <= 4 and as_number(cell) is None and not re.search(r"\w{4}[.!]$", cell) for cell in row
    )


def _recurs(grid: list[list[str]], index: int, column: int) -> bool:
    """Whether a cell is found again in its column, other than in a copy of its whole row."""
    return any(row[column : column + 1] == [grid[index][column]] and row != grid[index] for row in grid)


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _usual_width(grid: list[list[str]]) -> int:
    counts = Counter(map(_filled, grid))
    return max(counts, key=lambda width: (counts[width], width))


def _fitted(rows: Iterator[Row], header: list[str]) -> Iterator[Row]:
    """Gives each row the header's width. Exports often drop or add empty cells at the end."""
    width = len(header)
    for row in rows:
        if len(row.cells) != width:
            extra = any(map(as_text, row.cells[width:]))
            fault = f"{len(row.cells)} cells where {width} are expected" if extra else row.fault
            row = Row(row.number, (row.cells + [""] * width)[:width], fault)
        if row.cells != header or _filled(header) < 2:  # Concatenated files repeat their header.
            yield row
