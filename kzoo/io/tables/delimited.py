"""Tables kept as lines of text: CSV, TSV and `label text`."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from kzoo.io.lines import MAX_LINE, look_ahead
from kzoo.io.tables.columns import KNOWN, commonest, named_header
from kzoo.io.tables.table import Row, Table, as_number, fold, plain

MAX_UNASKED_LABELS = 20
_NO_SEPARATOR = "\uffff"  # Not a character. In a single column, commas are text even with no quotes around them.
_FASTTEXT_LABELS = re.compile(r"\s*((?:__label__\S+(?:\s+|$))+)(.*)", re.DOTALL)
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"((?:[^"]|"")*+)(?:"(?![^\t\n])|\Z)')  # A sample may end inside one.


class Dialect(NamedTuple):
    separator: str
    quoted: bool  # If not, quote marks are text unless the file shows that a program quoted it.


# The earlier wins a tie: where every row has both a semicolon and a comma, the comma is decimal.
_DIALECTS = [Dialect("\t", False), Dialect(";", True), Dialect(",", True)]


def delimited_rows(
    path: str, form: str, lines: Iterator[str], named: Collection[str], label_first: bool | None
) -> Iterator[Row] | Table:
    """The lines' cells, or a table if there can be no header. `label_first` is whether lines start with a label."""
    start, lines = look_ahead(lines)
    if start and (declared := re.fullmatch(r'(?i)"?sep=(.)"?[,;\s]*', start[0])):
        next(lines)
        return _split(lines, Dialect(declared[1], declared[1] != "\t" or form == "csv"), first_line=2)
    if found := _find_dialect(start, form, named):
        return _split(lines, found)
    if (form == "text" or label_first) and any(map(str.strip, start)) and not _opens_with_a_name(start, named):
        if _are_label_lines(start) if label_first is None else label_first:
            return Table(path, ["label", "text"], _label_text_rows(lines))
        return Table(path, ["1"], (Row(number, [line]) for number, line in enumerate(lines, 1)))
    return _split(lines, Dialect(_NO_SEPARATOR, form == "csv"))


def _opens_with_a_name(start: list[str], named: Collection[str]) -> bool:
    """Whether the whole first line is one column's name."""
    first = plain(next((line for line in start if line.strip()), ""))
    return first in KNOWN or first in {plain(name) for name in named if not name.isdecimal()}


def _find_dialect(start: list[str], form: str, named: Collection[str]) -> Dialect | None:
    """The dialect that gives a header with usual names or, failing that, rows of one width. None for one column."""
    scores = {}
    for dialect in [Dialect("\t", True)] * (form == "csv") + _DIALECTS:
        rows = [row for row in _split(start, dialect) if not row.is_blank]
        grid = [[cell.strip() for cell in row.cells] for row in rows if not row.error]
        if not grid:
            continue
        at = named_header(grid, named)
        width = len(grid[at]) if at is not None else commonest(map(len, grid))
        full = [row for row in grid if len(row) == width]
        fraction, columns = len(full) / len(rows), list(zip(*full, strict=True))
        has_bare_column = any(" " not in "".join(cells) for cells in columns)  # Single words, as labels and ids are.
        if at is not None:
            believable = fraction > 0.5 or form != "text" or sum(plain(cell) in KNOWN for cell in grid[at]) > 1
        elif dialect.separator == "\t":
            believable = fraction > 0.5
        elif _is_punctuation(dialect.separator, start, columns):
            believable = False
        elif form == "csv":
            believable = fraction >= (0.5 if has_bare_column else 0.95)
        else:
            believable = fraction >= 0.95 and has_bare_column and not _are_label_lines(start)
        if width > 1 and believable and (at is not None or not _opens_with_a_name(start, named)):
            scores[dialect] = (at is not None, fraction, has_bare_column)
    return max(scores, key=scores.__getitem__, default=None)


def _is_punctuation(separator: str, start: list[str], columns: list[tuple[str, ...]]) -> bool:
    """Whether a space always follows, as in prose, and it sets apart no column of numbers or repeated labels."""
    if any(re.search(rf"{separator}\S", line) for line in start):
        return False
    return not any(len(set(cells)) <= len(cells) / 2 or None not in map(as_number, cells) for cells in columns)


def _split(lines: Iterable[str], dialect: Dialect, first_line: int = 1) -> Iterator[Row]:
    return (_split_quoted if dialect.quoted else _split_bare)(enumerate(lines, first_line), dialect.separator)


def _split_bare(lines: Iterator[tuple[int, str]], separator: str) -> Iterator[Row]:
    """The lines around the first quote mark, however late it comes, show whether a program quoted the cells."""
    before: deque[str] = deque(maxlen=100)
    for number, line in lines:
        if '"' in line:
            ahead, lines = look_ahead(chain([(number, line)], lines), lambda item: len(item[1]))
            text = "\n".join([*before, *(line for _, line in ahead)])
            for escape in ('""', '\\"'):  # R writes the second.
                if _is_quoted(text.replace(escape, '""')):
                    yield from _split_quoted(((at, line.replace(escape, '""')) for at, line in lines), separator)
            break
        before.append(line)
        yield Row(number, line.split(separator))
    yield from (Row(number, line.split(separator)) for number, line in lines)


def _is_quoted(text: str) -> bool:
    """Whether quote marks enclose whole cells, and those are cells that pandas, Excel or R would quote."""
    cells = [match[1] for match in _QUOTED_CELL.finditer(text) if match[0] != '"' + match[1]]
    rest, lines = _QUOTED_CELL.sub("x", text), list(filter(None, text.split("\n")))
    are_whole_rows = "\t" in lines[0] and len({line.count("\t") for line in lines}) == 1
    if re.search(r'(?<![^\t\n])"', rest) or (are_whole_rows and re.search("[\t\n]", "".join(cells))):
        return False
    by_excel = "," not in rest and any("," in cell for cell in cells)
    by_r = len(cells) >= len(lines) > 1
    return any(re.search(r'[\t\n"]|^$', cell) for cell in cells) or ('"' not in rest and (by_excel or by_r))


def _split_quoted(lines: Iterator[tuple[int, str]], separator: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    taken: list[tuple[int, str]] = []
    again: deque[tuple[int, str]] = deque()

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, None):
            taken.append(line)
            yield line[1] + "\n"

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True):
                yield Row(taken[0][0], cells)
                taken.clear()
            return
        except csv.Error:
            number, first = taken[0]
            if len(taken) == 1 and first.count('"') % 2 == 0:  # Text or a space follows a closing quote.
                yield Row(number, next(csv.reader([first], delimiter=separator, skipinitialspace=True)))
            else:  # A stray quote costs its own line, and not the rows that it swallowed.
                yield Row(number, [], "a quote mark that does not enclose its cell")
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def _are_label_lines(start: list[str]) -> bool:
    """Whether the lines open with a number, or with one of a few words."""
    words = [fold(line.split(None, 1)[0]) for line in start if line.strip()]
    if sum(as_number(word) is not None or word.startswith("__label__") for word in words) > 0.9 * len(words):
        return True
    few = len(words) > 1 and len(set(words)) <= min(MAX_UNASKED_LABELS, max(2, len(words) / 2))
    return few and not any(re.search(r"[,;]", word) for word in words)


def _label_text_rows(lines: Iterator[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if marked := _FASTTEXT_LABELS.fullmatch(line):
            labels = marked[1].split()
            yield Row(number, [labels if len(labels) > 1 else labels[0], marked[2]])
        else:
            yield Row(number, [*line.split(None, 1), "", ""][:2])
