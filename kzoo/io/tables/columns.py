"""Chooses the columns of text and of labels, where the user has not."""

from collections.abc import Collection

from kzoo.errors import InputError
from kzoo.io.notes import Notes, listing
from kzoo.io.options import ReadOptions
from kzoo.io.tables.names import LABELS, PAIRS, SOURCES_AND_TARGETS, SURE_LABELS, TEXTS, is_id, plain
from kzoo.io.tables.table import Table, as_number, fold, is_continuous


def text_columns(table: Table, options: ReadOptions, paired: bool | None, taken: Collection[int] = ()) -> list[int]:
    """The column of the text and, for pairs, that of the second text. `paired` demands or forbids one; None infers."""
    columns = _choose_texts(table, options, paired, taken)
    for column in columns:
        if table.holds_objects(column):
            raise InputError(
                f"{table.path}: column {table.columns[column]!r} holds nested objects, not text. Save one flat object "
                "a row, or set --text_column."
            )
    return columns


def _choose_texts(table: Table, options: ReadOptions, paired: bool | None, taken: Collection[int]) -> list[int]:
    if options.pair_column and paired is False:
        raise InputError("--pair_column names a second text, but the model takes one text a row. Leave the flag out.")
    text = table.find(options.text_column, "--text_column") if options.text_column else None
    pair = table.find(options.pair_column, "--pair_column") if options.pair_column else None
    if text is not None and text == pair:
        raise InputError("--text_column and --pair_column name the same column.")
    if text is not None and (pair is not None or not paired):
        return [text] if pair is None else [text, pair]

    names = {index: plain(name) for index, name in enumerate(table.columns) if index not in taken}
    by_name = {name: index for index, name in names.items()}
    usual = [[by_name[first], by_name[second]] for first, second in PAIRS if {first, second} <= by_name.keys()]
    possible = [index for index, name in names.items() if name not in LABELS and not is_id(table.columns[index])]
    possible = [index for index in possible if not table.holds_objects(index)] or possible
    worded = [index for index in possible if not _is_numeric(table.sample(index))]
    prose = [index for index in possible if _is_prose(table.sample(index))]
    nameless = all(name.isdecimal() for name in names.values()) or bool(table.aliases)
    if paired or pair is not None or (paired is None and (usual or (nameless and len(prose) == 2))):
        for both in (*usual, prose, worded):
            if len(both) == 2 and {text, pair} - {None} <= set(both):
                return both[::-1] if text == both[1] or pair == both[0] else both
        raise _toss_up(table, "the two texts of a pair", "--text_column and --pair_column")
    if usual:
        raise _toss_up(table, "the text, as it holds pairs and one text a row is needed", "--text_column")

    chosen = _likeliest(
        [index for index in possible if names[index] == "text"],
        [index for index in prose if names[index] in TEXTS],
        prose,
        [index for index in possible if names[index] in TEXTS],
        [index for index in worded if any(" " in cell for cell in table.sample(index))],
        worded,
        possible,
    )
    if len(chosen) != 1:
        raise _toss_up(table, "the text", "--text_column (and --pair_column, for pairs)")
    return chosen


def source_and_target_columns(table: Table, options: ReadOptions) -> list[int]:
    flags = {"--source_column": options.source_column, "--target_column": options.target_column}
    source, target = (table.find(name, flag) if name else None for flag, name in flags.items())
    if source is not None and target is not None:
        if source == target:
            raise InputError("--source_column and --target_column name the same column.")
        return [source, target]
    by_name = {plain(name): index for index, name in enumerate(table.columns)}
    usual = [[by_name[a], by_name[b]] for a, b in SOURCES_AND_TARGETS if {a, b} <= by_name.keys()]
    worded = [at for at, name in enumerate(table.columns) if not is_id(name) and not _is_numeric(table.sample(at))]
    for both in (*usual, [index for index in worded if table.sample(index)]):
        if len(both) == 2 and {source, target} - {None} <= set(both):
            return both[::-1] if source == both[1] or target == both[0] else both
    raise _toss_up(table, "the source and the target", "--source_column and --target_column")


def named_label_columns(table: Table, options: ReadOptions) -> list[int]:
    if not options.label_column:
        return []
    is_one_name = fold(options.label_column) in map(fold, table.columns)
    names = [options.label_column] if is_one_name else options.label_column.split(",")
    return [table.find(name, "--label_column") for name in names]


def label_column(table: Table, texts: Collection[int], numeric: bool) -> int:
    """The likeliest column of labels or, if `numeric`, of numbers to regress on."""
    if len(table.columns) == len(texts):
        raise InputError(
            f"{table.path}: found no labels, only {listing([f'column {name!r}' for name in table.columns])}. Give a "
            "table with a column for --label_column, a folder per class, or a line-aligned file of labels. If each "
            "line is `label text`, pass --label_column=1."
        )
    free = [index for index, name in enumerate(table.columns) if index not in texts and not is_id(name)]
    filled = [index for index in free if table.sample(index)]
    fitting = [index for index in filled if (_is_measure if numeric else _is_classes)(table.sample(index))]
    chosen = _likeliest(
        [index for index in free if plain(table.columns[index]) in SURE_LABELS and (index in fitting or not numeric)],
        [index for index in fitting if plain(table.columns[index]) in LABELS],
        fitting,
        [index for index in filled if plain(table.columns[index]) in LABELS],
        filled,
        [index for index in range(len(table.columns)) if index not in texts and _is_classes(table.sample(index))],
        free,
    )
    if len(chosen) != 1:
        raise _toss_up(table, "the target" if numeric else "the labels", "--label_column")
    return chosen[0]


def note_columns(table: Table, notes: Notes, texts: list[int], labels: Collection[int] = ()) -> None:
    roles = {"text": texts[:1], "second text": texts[1:], "target": labels}
    chosen = [
        f"{role} from column {listing([repr(table.columns[index]) for index in columns])}"
        for role, columns in roles.items()
        if columns
    ]
    notes.say(table.path, "; ".join(chosen) + ".")


def _likeliest(*candidates: list[int]) -> list[int]:
    """The first group that has any column. More than one in it is a toss-up."""
    return next(filter(None, candidates), [])


def _is_prose(cells: list[str]) -> bool:
    # Length counts too, for scripts that are written without spaces.
    wordy = sum(len(cell.split(None, 2)) > 2 or (len(cell) > 7 and cell[0] >= "\u0e00") for cell in cells)
    return wordy > len(cells) / 2 and len(set(cells)) > len(cells) / 10


def _is_numeric(cells: list[str]) -> bool:
    return sum(as_number(cell) is not None for cell in cells) > len(cells) / 2


def _is_measure(cells: list[str]) -> bool:
    counts_rows = len(cells) > 2 and any(cells == [str(start + n) for n in range(len(cells))] for start in (0, 1))
    return _is_numeric(cells) and not counts_rows


def _is_classes(cells: list[str]) -> bool:
    return len({fold(cell) for cell in cells}) <= max(2, 0.7 * len(cells)) and not is_continuous(cells)


def _toss_up(table: Table, what: str, flags: str) -> InputError:
    return InputError(
        f"{table.path}: cannot find the column for {what}. Set {flags}; the columns are: {listing(table.columns, 40)}."
    )
