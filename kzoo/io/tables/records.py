"""Tables whose rows name their own cells: JSON Lines and JSON arrays."""

import json
import re
from collections.abc import Iterator
from itertools import starmap
from typing import Any, NamedTuple

from kzoo.errors import InputError
from kzoo.io.lines import MAX_LINE, look_ahead, too_long
from kzoo.io.tables.table import Row, SpelledFloat, Table, fold

_DECODER = json.JSONDecoder(parse_float=SpelledFloat, strict=False)
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_BLOCK = 1 << 16


class Record(NamedTuple):
    number: int
    fields: dict[str, Any]
    fault: str | None = None


def json_table(path: str, lines: Iterator[str]) -> Table:
    """The content decides between an array and JSON Lines, since both get called .json."""
    start, lines = look_ahead(lines)
    first = next((line.strip() for line in start if line.strip()), "")
    spans_lines = first.startswith("[") or first == "{"
    return table_from_records(path, starmap(_record, json_values(path, lines)) if spans_lines else _json_lines(lines))


def table_from_records(path: str, records: Iterator[Record], unit: str = "line") -> Table:
    """The columns are the keys that the first records have."""
    start, records = look_ahead(records, lambda record: len(str(record.fields)))
    names: dict[str, str] = {}
    for record in start:
        for key in record.fields:
            names.setdefault(fold(key), key.strip())
    if not names and (bad := next((record for record in start if record.fault), None)):
        raise InputError(f"{path}, {unit} {bad.number}: {bad.fault}. Each row should be a JSON object.")

    def rows() -> Iterator[Row]:
        for number, fields, fault in records:
            folded = {fold(key): cell for key, cell in fields.items()}
            yield Row(number, [folded.get(name) for name in names], fault)

    return Table(path, list(names.values()), rows(), unit)


def _record(number: int, value: Any) -> Record:
    if isinstance(value, dict):
        return Record(number, value)
    return Record(number, {"text": value}) if isinstance(value, str) else Record(number, {}, "not a JSON object")


def _json_lines(lines: Iterator[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        try:
            yield _record(number, _DECODER.decode(line.strip().removesuffix(",") or "{}"))
        except (ValueError, RecursionError):
            yield Record(number, {}, "not valid JSON")


def json_values(path: str, lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Streams the items of an array, or objects that follow one another, each with its line's number."""
    text, at, number = "", 0, 1
    in_array = closed = False
    while True:
        start = _BETWEEN_VALUES.match(text, at).end()  # type: ignore[union-attr]
        number += text.count("\n", at, start)
        at = start
        if closed and at < len(text):
            raise InputError(f"{path}, line {number}: more follows the JSON array. Use one array, or an object a line.")
        if text.startswith("]" if in_array else "[", at):
            in_array, closed, at = not in_array, in_array, at + 1
            continue
        try:
            value, end = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            stop = getattr(error, "pos", at)
            unfinished = stop >= len(text) or "Unterminated string" in str(error)
            if unfinished and (more := _take(lines, max(_BLOCK, len(text) - at))):
                if len(text) - at > MAX_LINE:
                    raise too_long(f"{path}: the JSON value at line {number}") from None
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and not in_array:
                return
            cause = "the JSON is cut off" if unfinished else f"not valid JSON ({getattr(error, 'msg', 'too large')})"
            line = number + text.count("\n", at, min(stop, len(text) - 1))
            raise InputError(f"{path}, line {line}: {cause}. Mend it or export it again.") from None
        yield number, value
        number += text.count("\n", at, end)
        at = end


def _take(lines: Iterator[str], characters: int) -> str:
    block = []
    for line in lines:
        block.append(line + "\n")
        characters -= len(line) + 1
        if characters <= 0:
            break
    return "".join(block)
