"""Tables in binary formats: Parquet, Excel workbooks and TFRecords."""

import importlib
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from kzoo.errors import InputError
from kzoo.io.files import File
from kzoo.io.lines import MAX_LINE, undecodable
from kzoo.io.notes import Notes, listing
from kzoo.io.options import ReadOptions
from kzoo.io.tables.records import Record
from kzoo.io.tables.table import Row


def parquet_records(file: File, options: ReadOptions) -> Iterator[Record]:
    arrow, parquet = _optional("pyarrow", file), _optional("pyarrow.parquet", file)
    with file.open() as stream:
        try:
            reader = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            rows = (row for batch in reader.iter_batches(256, use_threads=False) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Record(number, {name: _decoded(cell, options) for name, cell in row.items()})
        except UnicodeError:
            raise undecodable(file.path, options) from None
        except arrow.ArrowException as error:
            raise InputError(f"{file.path} is not a whole Parquet file ({error}). Export it again.") from None


def _decoded(cell: Any, options: ReadOptions) -> Any:
    return cell.decode(options.encoding, options.encoding_errors) if isinstance(cell, bytes) else cell


def worksheet_rows(file: File, options: ReadOptions, notes: Notes) -> Iterator[Row]:
    openpyxl = _optional("openpyxl", file)
    unescape = _optional("openpyxl.utils.escape", file).unescape
    with file.open() as stream:
        try:
            with warnings.catch_warnings(action="ignore"):  # About styles and extensions, which are not read.
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            with closing(book):
                done = 0
                for number, values in enumerate(_choose_sheet(file, book, options, notes).values, 1):
                    # Excel counts rows below the data that only have a format. They are not rows of the table.
                    if any(value is not None for value in values):
                        yield from (Row(blank, []) for blank in range(done + 1, number))
                        yield Row(number, [unescape(cell) if isinstance(cell, str) else cell for cell in values])
                        done = number
        except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
            raise InputError(f"{file.path} is not a whole .xlsx workbook ({error}). Save it again.") from None


def _choose_sheet(file: File, book: Any, options: ReadOptions, notes: Notes) -> Any:
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs record a wrong size, which would cut the table short.
    if options.sheet:
        sheets = [sheet for sheet in book.worksheets if sheet.title.strip().lower() == options.sheet.strip().lower()]
    else:
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        # A cover or a page of notes has one column. A table has more.
        filled = {sheet: [len(row) - row.count(None) for row in islice(sheet.values, 100)] for sheet in visible}
        widths = {sheet: max(counts, default=0) for sheet, counts in filled.items()}
        sheets = [sheet for sheet in visible if widths[sheet] >= min(2, max(widths.values()))]
    if len(sheets) != 1:
        cause = f"has no sheet {options.sheet!r}" if options.sheet else "has several sheets"
        raise InputError(f"{file.path} {cause}. Set --sheet to one of: {listing(book.sheetnames)}.")
    if len(book.worksheets) > 1:
        notes.say(file.path, f"reading the sheet {sheets[0].title!r}.")
    return sheets[0]


def tfrecord_records(file: File, options: ReadOptions) -> Iterator[Record]:
    """The framing is read here, as TensorFlow's own reader takes only a path, and so no member of an archive."""
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    with file.open() as stream:
        number = 0
        while head := stream.read(12):  # A length of 8 bytes, and its checksum.
            number += 1
            length = int.from_bytes(head[:8], "little")
            body = stream.read(min(length, MAX_LINE) + 4)  # The data, and its checksum.
            place = f"{file.path}, record {number}"
            if len(body) != length + 4:
                raise InputError(f"{place} is cut off, damaged or over {MAX_LINE >> 20} MiB. Write the file again.")
            try:
                features = tf.train.Example.FromString(body[:-4]).features.feature
                yield Record(number, {name: _feature(features[name], options) for name in sorted(features)})
            except DecodeError:
                yield Record(number, {}, "not a tf.train.Example")
            except UnicodeError:
                raise undecodable(place, options) from None


def _feature(feature: Any, options: ReadOptions) -> Any:
    texts = [_decoded(value, options) for value in feature.bytes_list.value]
    values = [*texts, *feature.int64_list.value, *feature.float_list.value]
    return values[0] if len(values) == 1 else values or None


def _optional(module: str, file: File) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"Reading {file.path} needs {module}. Run: pip install 'kzoo[tables]'") from None
