"""What a table's cell holds: text, a number, or nothing."""

import json
import math
import re
import unicodedata
from typing import Any

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_SURROGATE = re.compile("[\ud800-\udfff]")


class SpelledFloat(float):
    """A JSON number that remembers how it was written, because as a label 1.50 must stay 1.50."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


def as_text(cell: Any) -> str:
    """The cell as typed, less outer spaces. A list, of sentences say, is joined."""
    if isinstance(cell, str):
        # JSON can spell half a surrogate pair, which no tokenizer can encode.
        text = cell if cell.isascii() else _SURROGATE.sub("\ufffd", cell)
        return text.strip().replace("\r\n", "\n").replace("\r", "\n")
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, list):
        return " ".join(filter(None, map(as_text, cell)))
    return json.dumps(as_json(cell), ensure_ascii=False) if isinstance(cell, bool | dict) else str(cell)


def as_number(cell: Any) -> float | None:
    """The cell as a finite number, with a decimal point or comma, or None."""
    text = unicodedata.normalize("NFKC", as_text(cell)).replace("\u2212", "-")
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
    return number if math.isfinite(number) else None


def as_json(cell: Any) -> Any:
    """The cell as a value that JSON can hold."""
    if isinstance(cell, float):
        return float(cell) if math.isfinite(cell) else None
    if isinstance(cell, list | tuple):
        return [as_json(item) for item in cell]
    if isinstance(cell, dict):
        return {str(key): as_json(item) for key, item in cell.items()}
    return cell if cell is None or isinstance(cell, str | int) else str(cell)


def fold(name: str) -> str:
    """The form in which labels are compared: letter case and outer spaces do not count."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def is_continuous(cells: list[str]) -> bool:
    """Whether these are plainly measurements, and not the names of classes."""
    distinct = {as_number(cell) for cell in set(cells) if fold(cell) not in ("", "nan", "na")}
    if None in distinct:
        return False
    if all(number is not None and number.is_integer() for number in distinct):
        return len(distinct) > max(20, len(cells) / 2)
    return len(distinct) > min(11, max(3, len(cells) / 2))  # Half stars from 0 to 5 are 11 classes.
