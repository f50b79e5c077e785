"""From cells to labels and numbers."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from kzoo.errors import InputError
from kzoo.io.notes import listing
from kzoo.io.tables.table import as_number, as_text, fold, is_continuous

_FLAGS = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"[+-]?\d{1,3}([,.' \u00a0\u202f]\d{3})+([.,]\d+)?")


def split_labels(cell: Any, separator: str | None) -> tuple[str, ...]:
    """The labels in a list, or in a text with separators."""
    parts = cell if isinstance(cell, list) else as_text(cell).split(separator) if separator else [cell]
    return tuple(filter(None, map(as_text, parts)))


def flagged_labels(names: Sequence[str], cells: Sequence[Any], place: str) -> tuple[str, ...]:
    """The names of the columns that hold a 1."""
    flags = [fold(as_text(cell)) or "0" for cell in cells]
    for name, flag in zip(names, flags, strict=True):
        if flag not in _FLAGS:
            raise InputError(f"{place}: column {name!r} holds {flag!r}. Several --label_column must each be 0 or 1.")
    return tuple(name for name, flag in zip(names, flags, strict=True) if _FLAGS[flag])


def check_numbers(cells: Sequence[Any], places: Sequence[str]) -> None:
    """Refuses thousands separators, because 1,234 could be read a thousand times too small."""
    texts = [as_text(cell) for cell in cells]
    with_comma = (text for text in texts if "," in text and as_number(text) is not None)
    commas_are_decimal = any(not _THOUSANDS.fullmatch(text) for text in with_comma)
    for text, place in zip(texts, places, strict=True):
        grouped = as_number(text) is None and _GROUPED.fullmatch(text)
        if grouped or (not commas_are_decimal and _THOUSANDS.fullmatch(text)):
            raise InputError(
                f"{place}: the target {text!r} may have a thousands separator. Save the numbers without one, and "
                "with a decimal point."
            )


def settle_labels(
    rows: Sequence[tuple[str, ...]], places: Sequence[str], known: Sequence[str] | None
) -> tuple[list[tuple[str, ...]], list[str]]:
    """Gives each label one spelling: the known one, or else the commonest. Returns the rows and the labels."""
    spellings: dict[str, str] = {}
    counts = Counter(label for row in rows for label in row)
    for label in known if known is not None else (label for label, _ in counts.most_common()):
        spellings.setdefault(fold(label), label)
    if unseen := [label for label in counts if fold(label) not in spellings]:
        place = next(place for row, place in zip(rows, places, strict=True) if unseen[0] in row)
        raise InputError(
            f"{place}: training never saw the label {listing([repr(label) for label in unseen])}. "
            f"The known labels are {listing(known or (), 40)}. Correct those rows, or check --label_column."
        )
    settled = [tuple(dict.fromkeys(spellings[fold(label)] for label in row)) for row in rows]
    return settled, list(known) if known is not None else in_label_order(spellings.values())


def in_label_order(labels: Collection[str]) -> list[str]:
    """Sorted by value if they are all numbers, so that the label "2" is class 2, and otherwise as text."""
    are_numbers = None not in map(as_number, labels)
    return sorted(labels, key=lambda label: (are_numbers and as_number(label), label))


def check_classes(source: str, cells: list[str], labels: Sequence[str], single: bool) -> None:
    """Refuses labels that no classifier could learn from."""
    if len(labels) < 2:
        found = f"one class only, {labels[0]!r}" if labels else "no labels"
        raise InputError(f"{source} has {found}. A classifier needs at least two; check --label_column.")
    if single and is_continuous(cells):
        raise InputError(
            f"{source}: the labels are {len(labels):,} different numbers ({listing(labels, 5)}). Pass --task=regress "
            "to predict a number, or choose another --label_column."
        )
