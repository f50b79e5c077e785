"""Parallel text, as a stream of sources and their targets."""

from collections.abc import Iterator
from itertools import chain, takewhile

from kzoo.errors import InputError
from kzoo.io.files import File
from kzoo.io.lines import read_lines
from kzoo.io.notes import Notes, Skipped, listing
from kzoo.io.options import DEFAULT_OPTIONS, ReadOptions
from kzoo.io.sources import Source, describe, list_files
from kzoo.io.tables.columns import source_and_target_columns
from kzoo.io.tables.names import LANGUAGES, SOURCES_AND_TARGETS, plain
from kzoo.io.tables.opening import aligned_table, are_small_texts, fingerprint_of, misalignment, open_table
from kzoo.io.tables.table import Row, Table, as_text
from kzoo.io.text.dialogues import Dialogue, dialogue_column, dialogue_lines, dialogues_in

Pair = tuple[str, str]
_Row = tuple[str, str, str, str | None]  # its place, source, target and fault

_USUAL_NAMES = sorted({name for pair in SOURCES_AND_TARGETS for name in pair})


class ParallelText:
    """`(source, target)` pairs of non-empty strings. Each pass streams them afresh, in the same order.

    Args:
        source: tables with a column for each side; dialogues; or, with `target`, the source side's files.
        target: line-aligned files, in the order of `source`; or a folder with the same file names as `source`.
    """

    def __init__(self, source: Source, target: Source | None = None, options: ReadOptions = DEFAULT_OPTIONS) -> None:
        self._options, self._notes, self._reported = options, Notes(), False
        self.turns: int | None = None  # for dialogues, how many make a source
        self._sources = list_files(source, self._notes)
        self._targets = [] if target is None else _matched(self._sources, list_files(target, self._notes))
        self._whole_files = bool(self._targets) and self._are_whole_files()
        if self._whole_files:
            self._notes.say(describe(source), "each file is one text (--documents=files).")
        if next(self._pairs(skipped := Skipped()), None) is None:
            raise InputError(f"{describe(source)} has no pair of texts. {skipped}".strip())

    def __iter__(self) -> Iterator[Pair]:
        yield from self._pairs(skipped := Skipped())
        if not self._reported:
            self._reported = True
            skipped.report()

    def fingerprint(self) -> str:
        """A hash of the files' content and of how it is read."""
        return fingerprint_of([*self._sources, *self._targets], (self._options, len(self._targets), self._whole_files))

    def _are_whole_files(self) -> bool:
        if self._options.documents != "auto":
            return self._options.documents == "files"
        pairs = list(zip(self._sources, self._targets, strict=True))
        if len(pairs) == 1 or not all(file.found_under for file in self._sources):
            return False
        return are_small_texts(self._sources) or sum(bool(misalignment(p, self._options)) for p in pairs) * 2 > len(
            pairs
        )

    def _pairs(self, skipped: Skipped) -> Iterator[Pair]:
        for place, source, target, fault in self._rows():
            if source and target and not fault:
                yield source, target
            elif source or target or fault:
                skipped.add(place, fault or ("no target" if source else "no source"))

    def _rows(self) -> Iterator[_Row]:
        options = self._options
        for index, file in enumerate(self._sources):
            files = [file, *self._targets[index : index + 1]]
            if self._whole_files:
                source, target = (as_text("\n".join(read_lines(side, options))) for side in files)
                yield file.path, source, target, None
                continue
            yield from _cells(aligned_table(files, options), [0, 1]) if self._targets else self._rows_of(file)

    def _rows_of(self, file: File) -> Iterator[_Row]:
        if dialogues := dialogue_lines(file, self._options):
            return self._answers(file, dialogues)
        table = open_table(file, self._options, self._notes, _USUAL_NAMES, has_labels=False)
        table = _unnested(_with_language_header(table))
        if not table.columns:
            return iter(())
        names = set(map(plain, table.columns))
        has_target = self._options.target_column or any(set(pair) <= names for pair in SOURCES_AND_TARGETS)
        if not has_target and (column := dialogue_column(table)) is not None:
            return self._answers(file, dialogues_in(table, column))
        if len(table.columns) == 1:
            raise InputError(
                f"{file.path} has one column, and parallel text needs two. Line-aligned files go in apart: as "
                "--train_source and --train_target, --valid_source and --valid_target, or --data and --reference."
            )
        columns = source_and_target_columns(table, self._options)
        source, target = (table.columns[column] for column in columns)
        self._notes.say(file.path, f"source from column {source!r}; target from column {target!r}.")
        return _cells(table, columns)

    def _answers(self, file: File, dialogues: Iterator[Dialogue]) -> Iterator[_Row]:
        self.turns = self._options.turns
        before = "the turn" if self.turns == 1 else f"up to {self.turns} turns"
        self._notes.say(file.path, f"dialogues; each reply is the target of {before} before it (--turns).")
        for dialogue in (dialogue for dialogue in dialogues if dialogue.turns or dialogue.fault):
            if dialogue.fault or not (pairs := dialogue.pairs(self.turns)):
                yield dialogue.place, "", "", dialogue.fault or "no reply"
            else:
                yield from ((dialogue.place, *pair, None) for pair in pairs)


def _cells(table: Table, columns: list[int]) -> Iterator[_Row]:
    for row in table.rows:
        yield table.place(row), as_text(row.cells[columns[0]]), as_text(row.cells[columns[1]]), row.fault


def _matched(sources: list[File], targets: list[File]) -> list[File]:
    """The targets in the sources' order: by name if they are found in folders that share names."""
    ours, theirs = (_by_name(files) for files in (sources, targets))
    if all(file.found_under for file in (*sources, *targets)) and ours.keys() & theirs.keys():
        if lone := [(ours | theirs)[name].path for name in sorted(ours.keys() ^ theirs.keys())]:
            raise InputError(f"The two folders must hold the same file names, but {listing(lone, 5)} has no match.")
        return [theirs[name] for name in ours]
    if len(sources) != len(targets):
        raise InputError(f"There are {len(sources)} source files and {len(targets)} target files. Each needs a match.")
    return targets


def _by_name(files: list[File]) -> dict[str, File]:
    paths = [file.path.removesuffix(".gz").split("/") for file in files]
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*(path[:-1] for path in paths), strict=False))))
    return {"/".join(path[shared:]): file for path, file in zip(paths, files, strict=True)}


def _with_language_header(table: Table) -> Table:
    """A first row such as `en`, `de` looks like any other short one, but for its words."""
    first = next((row for row in table.rows if not row.is_blank), None)
    if first is None:
        return table
    names = [as_text(cell) for cell in first.cells]
    if all(map(str.isdecimal, table.columns)) and len({name.casefold() for name in names} & LANGUAGES) > 1:
        return Table(table.path, names, table.rows, table.unit)
    return Table(table.path, table.columns, chain([first], table.rows), table.unit)


def _unnested(table: Table) -> Table:
    """Opens up a column such as `{"translation": {"en": ..., "de": ...}}`."""
    nested = [
        at for at, name in enumerate(table.columns) if name.casefold() == "translation" and table.holds_objects(at)
    ]
    if not nested:
        return table
    cells = ((row, row.cells[nested[0]] if isinstance(row.cells[nested[0]], dict) else {}) for row in table.rows)
    first = next((pair for pair in cells if pair[1]), None)
    if first is None:
        return Table(table.path, [], iter(()))
    names = list(first[1])
    rows = (Row(row.number, [cell.get(name) for name in names], row.fault) for row, cell in chain([first], cells))
    return Table(table.path, names, rows, table.unit)
