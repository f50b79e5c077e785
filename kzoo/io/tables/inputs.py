"""Texts for a trained model to answer, one for each row of the input."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from kzoo.errors import InputError
from kzoo.io.files import File
from kzoo.io.lines import read_lines
from kzoo.io.notes import Notes
from kzoo.io.options import DEFAULT_OPTIONS, ReadOptions
from kzoo.io.sources import Source, list_files, standard_input
from kzoo.io.tables.columns import dialogue_column, instruction_columns, note_columns, text_columns
from kzoo.io.tables.opening import aligned_table, format_of, names_a_file, open_table
from kzoo.io.tables.records import Record, table_from_records
from kzoo.io.tables.table import Table, as_json, as_text, joined
from kzoo.io.text.dialogues import dialogue_lines, last_turns
from kzoo.io.text.squad import question_records


@dataclass(frozen=True)
class InputRow:
    """One row's text, its second text if the model takes pairs, and the cells to copy into its result."""

    text: str
    pair: str | None = None
    kept: dict[str, Any] = field(default_factory=dict)


def read_inputs(
    source: Source | None,
    options: ReadOptions = DEFAULT_OPTIONS,
    *,
    paired: bool = False,
    keep_columns: Sequence[str] = (),
    strip: bool = True,
    turns: int | None = None,
) -> Iterator[InputRow]:
    """Streams one row for each row of `source`, or of standard input if that is None. Empty rows count too.

    A named source is checked, up to its first row, before this returns. Without `strip`, texts keep their outer
    spaces and their line ends, so that a position in one is a position in the user's own. With `turns`, a row is a
    dialogue, and its text is that many of its last turns.
    """
    notes = Notes()
    files = [standard_input()] if source is None else list_files(source, notes)
    rows: Iterator[InputRow]
    if turns:
        rows = (row for file in files for row in _dialogue_rows(file, options, keep_columns, notes, turns))
    else:
        rows = _rows(files, options, paired, keep_columns, notes)
    if strip:
        rows = (InputRow(as_text(row.text), row.pair and as_text(row.pair), row.kept) for row in rows)
    return rows if source is None else chain(list(islice(rows, 1)), rows)


def _rows(
    files: list[File], options: ReadOptions, paired: bool, keep: Sequence[str], notes: Notes
) -> Iterator[InputRow]:
    if names_a_file(files, options) or (
        paired and len(files) == 2 and not any(_has_columns(f, options) for f in files)
    ):
        yield from _table_rows(aligned_table(files, options), options, paired, keep, notes)
        return
    for file in files:
        if paired and _is_squad(file, options):
            records = (Record(number, fields) for number, fields in enumerate(question_records(file, options), 1))
            yield from _table_rows(table_from_records(file.path, records, "question"), options, paired, keep, notes)
        elif format_of(file) != "text" or options.text_column or options.pair_column or keep:
            yield from _table_rows(open_table(file, options, notes, keep), options, paired, keep, notes)
        else:
            yield from _line_rows(file, options, paired)


def _dialogue_rows(
    file: File, options: ReadOptions, keep: Sequence[str], notes: Notes, turns: int
) -> Iterator[InputRow]:
    is_text, names_columns = format_of(file) == "text", options.text_column or keep
    if is_text and not names_columns:  # with no look ahead, since it may be typed
        yield from (InputRow(last_turns(line, turns)) for line in read_lines(file, options))
        return
    if not names_columns and (dialogues := dialogue_lines(file, options)):
        for place, said, error in dialogues:
            if error:
                raise malformed(place, error)
            yield InputRow(last_turns(said, turns))
        return
    yield from _table_rows(open_table(file, options, notes, keep), options, False, keep, notes, turns)


def _is_squad(file: File, options: ReadOptions) -> bool:
    start = "".join(islice(read_lines(file, options), 50)) if format_of(file) == "json" else ""
    return re.search(r'"paragraphs"\s*:\s*\[\s*{', start) is not None


def malformed(place: str, error: str) -> InputError:
    return InputError(f"{place}: {error}. Mend that row; skipping it would misalign the results.")


def _has_columns(file: File, options: ReadOptions) -> bool:
    if format_of(file) != "text" or options.text_column:
        return True
    return any("\t" in line for line in islice(read_lines(file, options), 10))


def _line_rows(file: File, options: ReadOptions, paired: bool) -> Iterator[InputRow]:
    for number, line in enumerate(read_lines(file, options), 1):
        if not paired:
            yield InputRow(line)
            continue
        text, _, pair = line.partition("\t")
        if line.strip() and ("\t" not in line or "\t" in pair.rstrip()):
            raise InputError(
                f"{file.path}, line {number}: the model takes pairs, so a line needs two texts with one tab between "
                "them. For a table, pass --text_column and --pair_column."
            )
        yield InputRow(text, pair)


def _table_rows(
    table: Table, options: ReadOptions, paired: bool, keep: Sequence[str], notes: Notes, turns: int | None = None
) -> Iterator[InputRow]:
    if not table.columns:
        yield from (InputRow("", "" if paired else None, dict.fromkeys(keep)) for _ in table.rows)
        return
    kept = {name: table.find(name, "--keep_columns") for name in keep}
    parts = [] if paired or options.text_column or options.pair_column else instruction_columns(table)
    column = table.find(options.text_column, "--text_column") if options.text_column else dialogue_column(table)
    texts = [column] if turns and column is not None else parts or text_columns(table, options, paired)
    note_columns(
        table, notes, text=texts[:1] if paired else texts, second_text=texts[1:] * paired, copies=[*kept.values()]
    )
    for row in table.rows:
        if row.error:
            raise malformed(table.place(row), row.error)
        cells = [row.cells[at] for at in texts] if paired or len(texts) == 1 else [joined(row, texts)]
        typed = [last_turns(x, turns) if turns else x if isinstance(x, str) else as_text(x) for x in cells]
        yield InputRow(typed[0], typed[1] if paired else None, {x: as_json(row.cells[at]) for x, at in kept.items()})
