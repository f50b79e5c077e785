"""Opens a file, or several line-aligned ones, as a table."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import zip_longest

from kzoo.errors import InputError
from kzoo.io.binary import parquet_records, tfrecord_records, worksheet_rows
from kzoo.io.delimited import delimited_table
from kzoo.io.files import File
from kzoo.io.grids import table_from_grid
from kzoo.io.lines import look_ahead, read_lines
from kzoo.io.names import plain
from kzoo.io.notes import Notes, listing
from kzoo.io.options import ReadOptions
from kzoo.io.records import json_table, table_from_records
from kzoo.io.table import Row, Table

_FORMATS = {
    "csv": "csv",
    "tsv": "tsv",
    "tab": "tsv",
    "json": "json",
    "jsonl": "json",
    "ndjson": "json",
    "parquet": "parquet",
    "xlsx": "xlsx",
    "xlsm": "xlsx",
    "tfrecord": "tfrecord",
    "tfrecords": "tfrecord",
    "tfrec": "tfrecord",
}


def format_of(file: File) -> str:
    """The table format that the file's extension stands for, or "text"."""
    name = re.sub(r"[-.]\d+(-of-\d+)?$", "", file.name)  # Shards are numbered after the extension.
    return _FORMATS.get(os.path.splitext(name)[1][1:].lower(), "text")


def open_table(file: File, options: ReadOptions, notes: Notes, also_named: Collection[str] = ()) -> Table:
    form, named = format_of(file), [*options.named_columns, *also_named]
    if form == "parquet":
        return table_from_records(file.path, parquet_records(file), "row")
    if form == "tfrecord":
        return table_from_records(file.path, tfrecord_records(file, options), "record")
    if form == "xlsx":
        return table_from_grid(file.path, worksheet_rows(file, options, notes), named, notes, "row")
    start, lines = look_ahead(read_lines(file, options))
    if form == "json" or (form == "text" and re.match(r'\s*(\[\s*)?\{\s*"', "".join(start[:10]))):
        return json_table(file.path, lines)
    return delimited_table(file.path, form, lines, named, notes)


def column_names(files: Sequence[File]) -> list[str]:
    """What line-aligned files are called as columns: s1.dev and labels.dev are s1 and labels."""
    parts = [re.split(r"[._-]", file.name) for file in files]
    shared = set(parts[0]).intersection(*parts)
    names = ["_".join(part for part in own if part not in shared) for own in parts]
    return [name or file.name for name, file in zip(names, files, strict=True)]


def names_a_file(files: Sequence[File], options: ReadOptions) -> bool:
    """Whether a column flag names one of several files, which makes each file a column."""
    names = {plain(name) for name in (*column_names(files), *_aliases(files))}
    return len(files) > 1 and any(plain(name) in names and not name.isdecimal() for name in options.named_columns)


def aligned_table(files: Sequence[File], options: ReadOptions) -> Table:
    """A table with one file for each column."""

    def rows() -> Iterator[Row]:
        counts = [0] * len(files)  # Up to each file's last line with text: blank lines at the end harm nothing.
        shortest = None
        for number, lines in enumerate(zip_longest(*(read_lines(file, options) for file in files)), 1):
            counts = [number if line and line.strip() else count for line, count in zip(lines, counts, strict=True)]
            if None not in lines:
                yield Row(number, list(lines))
            elif shortest is None:
                shortest = number - 1
        if shortest is not None and max(counts) > shortest:
            lengths = [f"{file.path} has {count:,}" for file, count in zip(files, counts, strict=True)]
            raise InputError(f"Line-aligned files must have the same number of lines, but {listing(lengths)}.")

    return Table(" + ".join(file.path for file in files), column_names(files), rows(), aliases=_aliases(files))


def _aliases(files: Sequence[File]) -> dict[str, int]:
    return {name: at for at, file in enumerate(files) for name in (file.path, os.path.basename(file.path), file.name)}
