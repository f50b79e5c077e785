"""Labelled texts, for classification and regression."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal, NamedTuple

from kzoo.errors import InputError
from kzoo.io.files import File
from kzoo.io.lines import read_lines
from kzoo.io.notes import Notes, Skipped
from kzoo.io.options import DEFAULT_OPTIONS, ReadOptions
from kzoo.io.sources import Source, describe, list_files
from kzoo.io.tables.class_folders import class_of, files_in_classes
from kzoo.io.tables.columns import label_column, named_label_columns, note_columns, text_columns
from kzoo.io.tables.names import LABELS, plain
from kzoo.io.tables.opening import aligned_table, column_names, format_of, looks_like_table, names_a_file, open_table
from kzoo.io.tables.table import Table, as_number, as_text
from kzoo.io.tables.targets import check_classes, check_numbers, flagged_labels, settle_labels, split_labels

MAX_ALIGNED_FILES = 12


@dataclass
class Examples:
    """Texts, pairs of texts, or `Picture`s, and their targets."""

    texts: list[Any]
    pairs: list[str] | None
    targets: list[str] | list[tuple[str, ...]] | list[float]
    target: Literal["label", "labels", "number"]
    labels: list[str]

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, indices: Iterable[int]) -> "Examples":
        """The given rows, with the same list of labels."""
        rows = list(indices)

        def pick(column: list[Any]) -> list[Any]:
            return [column[row] for row in rows]

        pairs = None if self.pairs is None else pick(self.pairs)
        return replace(self, texts=pick(self.texts), pairs=pairs, targets=pick(self.targets))


class RawExample(NamedTuple):
    place: str
    texts: list[Any]
    cell: Any
    fault: str | None = None


def read_examples(
    source: Source,
    options: ReadOptions = DEFAULT_OPTIONS,
    *,
    target: Literal["auto", "label", "labels", "number"] = "auto",
    labels: Sequence[str] | None = None,
    paired: bool | None = None,
) -> Examples:
    """Reads labelled texts into memory.

    Args:
        source: tables, `label text` lines, a folder per class, or a line-aligned file per column.
        options: how to read them.
        target: one label a row, several, or a number. "auto" chooses between the first two.
        labels: the labels of the training set or the model, which the targets must be among.
        paired: whether rows must have a second text, or must not. None infers it.
    """
    notes = Notes()
    rows = _raw_rows(list_files(source, notes), options, target == "number", labels, paired, notes)
    return settled_examples(rows, source, options, target, labels)


def settled_examples(
    rows: list[RawExample], source: Source, options: ReadOptions, target: Any, labels: Sequence[str] | None
) -> Examples:
    """The usable rows, with their targets checked and each label in one spelling."""
    if target not in ("auto", "label", "labels", "number"):
        raise InputError(f"target must be auto, label, labels or number, not {target!r}.")
    skipped = Skipped()
    if target == "auto":
        target = "labels" if options.label_separator or any(isinstance(row.cell, list) for row in rows) else "label"
    if target == "number":
        check_numbers([row.cell for row in rows], [row.place for row in rows])

    kept: list[RawExample] = []
    for row in rows:
        value = as_number(row.cell) if target == "number" else split_labels(row.cell, options.label_separator)
        if not all(row.texts):
            skipped.add(row.place, row.fault or "no text")
        elif value is None:
            skipped.add(row.place, f"the target {as_text(row.cell)[:40]!r} is not a number")
        elif target == "label" and not value:
            skipped.add(row.place, "no label")
        elif isinstance(value, tuple) and len(value) > 2 and set(value) <= {"0", "1"}:
            raise InputError(f"{row.place}: the labels are a list of 0s and 1s. List the names of the labels instead.")
        elif target == "label" and isinstance(value, tuple) and len(value) > 1:
            raise InputError(f"{row.place} has several labels, but the model takes one a row. Check --label_column.")
        else:
            kept.append(row._replace(cell=value))
    if not kept:
        raise InputError(f"{describe(source)} has no usable rows. {skipped}".strip())
    skipped.report()

    targets: list[Any] = [row.cell for row in kept]
    names: list[str] = []
    if target != "number":
        settled, names = settle_labels(targets, [row.place for row in kept], labels)
        targets = [row[0] if target == "label" else row for row in settled]
        if labels is None:
            check_classes(describe(source), targets, names, single=target == "label")
    pairs = [row.texts[1] for row in kept] if len(kept[0].texts) == 2 else None
    return Examples([row.texts[0] for row in kept], pairs, targets, target, names)


def _raw_rows(
    files: list[File],
    options: ReadOptions,
    numeric: bool,
    labels: Sequence[str] | None,
    paired: bool | None,
    notes: Notes,
) -> list[RawExample]:
    if not _has_named_columns(files, options) and (in_classes := files_in_classes(files, labels, notes)):
        if paired:
            raise InputError(f"{in_classes[0].found_under} has one text a file, but pairs are needed. Give a table.")
        return [
            RawExample(file.path, [as_text("\n".join(read_lines(file, options)))], class_of(file))
            for file in in_classes
        ]
    rows: list[RawExample] = []
    for table in _tables(files, options, notes):
        if table.columns:
            rows += _table_rows(table, options, numeric, paired, notes)
            paired = len(rows[0].texts) == 2 if rows else paired
    return rows


def _has_named_columns(files: list[File], options: ReadOptions) -> bool:
    """Whether the column flags are about these files. They may be meant for another source of the same run."""
    if not options.named_columns:
        return False
    if format_of(files[0]) != "text" or (len(files) <= MAX_ALIGNED_FILES and names_a_file(files, options)):
        return True
    return looks_like_table(list(islice(read_lines(files[0], options), 100)), options.named_columns)


def _tables(files: list[File], options: ReadOptions, notes: Notes) -> Iterator[Table]:
    could_align = 1 < len(files) <= MAX_ALIGNED_FILES and all(format_of(file) == "text" for file in files)
    if could_align and (names_a_file(files, options) or _has_label_file(files, options)):
        notes.say(files[0].path, "read with the other files as one table, each file a column.")
        yield aligned_table(files, options)
    else:
        yield from (open_table(file, options, notes) for file in files)


def _has_label_file(files: list[File], options: ReadOptions) -> bool:
    """Whether one file holds labels alone, going by its name or by its having one word a line."""
    if any(plain(name) in LABELS for name in column_names(files)):
        return True
    starts = ([line.strip() for line in islice(read_lines(file, options), 100)] for file in files)
    return any(any(start) and all(re.fullmatch(r"[^\s,;]*|-?\d+,\d+", line) for line in start) for start in starts)


def _table_rows(
    table: Table, options: ReadOptions, numeric: bool, paired: bool | None, notes: Notes
) -> Iterator[RawExample]:
    targets = named_label_columns(table, options)
    texts = text_columns(table, options, paired, taken=targets)
    targets = targets or [label_column(table, texts, numeric)]
    if set(texts) & set(targets):
        raise InputError(f"{table.path}: --label_column names a column of text. Name another.")
    if numeric and len(targets) > 1:
        raise InputError("--task=regress predicts one number. Give --label_column one column.")
    note_columns(table, notes, texts, targets)
    names = [table.columns[column] for column in targets]
    for row in table.rows:
        place = table.place(row)
        if row.fault:
            yield RawExample(place, [""] * len(texts), None, row.fault)
        elif not row.is_blank:
            cells = [row.cells[column] for column in targets]
            cell = cells[0] if len(cells) == 1 else list(flagged_labels(names, cells, place))
            yield RawExample(place, [as_text(row.cells[column]) for column in texts], cell)
