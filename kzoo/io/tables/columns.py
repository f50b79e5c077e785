"""Chooses a table's header and its columns.

A flag always wins. Then come the known layouts and the usual names, and last the content. A guess stands only if no
other reading is plausible; otherwise the error gives the flags for each reading.
"""

import re
import shlex
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice, permutations
from typing import NamedTuple

from kzoo.errors import InputError
from kzoo.io.lines import look_ahead
from kzoo.io.notes import Notes, listing
from kzoo.io.options import ReadOptions
from kzoo.io.tables.table import Row, Table, as_number, as_text, fold, is_continuous, plain


class Layout(NamedTuple):
    """A known arrangement of sources and targets. Each field lists alternatives, in the form that `plain` returns."""

    source: str  # For conversations, the column of turns.
    target: str  # For conversations, the roles that reply.
    context: str = ""  # A column that follows the source, after a blank line.
    mark: str = ""  # For a layout with no header, what its third and last column says.
    role: str = ""  # The keys of a turn's role,
    content: str = ""  # and of its text.


LAYOUTS = {
    "Alpaca": Layout("instruction instructions prompt", "output response completion", context="input context"),
    "Anki": Layout("1", "2", mark="CC-BY"),
    "source and target": Layout("source input src sourcetext inputtext", "target output tgt trg targettext"),
    "summaries": Layout("dialogue article document text", "summary highlights"),
    "questions": Layout("question", "answer response"),
    "OpenAI": Layout("messages", "assistant", role="role", content="content"),
    "ShareGPT": Layout("conversations conversation", "gpt chatgpt", role="from", content="value"),
    "Gemini": Layout("contents", "model", role="role", content="parts"),
    "dialogues": Layout("dialog dialogue turns utterances", "bot", role="speaker", content="text utterance"),
}
_CHATS = [layout for layout in LAYOUTS.values() if layout.role]
CHAT = Layout(*map(" ".join, zip(*_CHATS, strict=True)))  # Files mix these layouts' names freely.

TEXTS = {"text", "texts", "sentence", "sentences", "review", "reviewtext", "content", "body", "document", "article"}
TEXTS |= {"comment", "commenttext", "message", "tweet", "utterance", "phrase", "question", "query", "input"}
PAIRS = [(stem + "1", stem + "2") for stem in ("sentence", "sent", "s", "text", "question", "string")]
PAIRS += [("sentencea", "sentenceb"), ("texta", "textb"), ("1string", "2string"), ("premise", "hypothesis")]
PAIRS += [("text", "pair"), ("text", "textpair"), ("question", "sentence"), ("question", "context")]
PAIRS += [("question", "passage"), ("query", "passage")]
SURE_LABELS = {"label", "labels", "goldlabel"}
LABELS = SURE_LABELS | {"class", "category", "target", "sentiment", "intent", "topic", "tags", "score", "rating"}
SPLITS = {"train", "training", "dev", "val", "valid", "validation", "eval", "test"}
_IDS = {"id", "idx", "index", "uid", "guid"}
_LANGUAGES = {"en", "eng", "english", "de", "deu", "german", "deutsch", "fr", "fra", "french", "es", "spa", "spanish"}
_LANGUAGES |= {"it", "italian", "pt", "portuguese", "nl", "dutch", "ru", "russian", "pl", "polish", "cs", "czech"}
_LANGUAGES |= {"zh", "chinese", "ja", "japanese", "ko", "korean", "ar", "arabic", "hi", "hindi", "tr", "turkish"}
KNOWN = TEXTS | LABELS | _IDS | {"image", "images", "path", "file", "filename", "clip", "video", "caption"}
KNOWN = KNOWN.union(*PAIRS, *(" ".join(x[:3]).split() for x in LAYOUTS.values() if not (x.role or x.mark)))

MAX_TITLE_ROWS = 12
_STAMP = re.compile(r"\S*\d\S*( [\d:]+.{0,12})?")  # An id, a file's name, or a date and time.
_ENDS = tuple(".!?\u3002\u0964\"'")


def table_from_grid(
    path: str, rows: Iterator[Row], named: Collection[str], flag: str, notes: Notes, unit: str
) -> Table:
    """Makes a table of raw rows, which may start with a title and a header. `named` are the columns asked for."""
    start, rows = look_ahead(rows, Row.size)
    filled = [row for row in start if not row.error and not row.is_blank]
    if not filled:
        return Table(path, [], rows, unit)
    grid = [[as_text(cell) for cell in row.cells] for row in filled]
    at, is_sure = _header(grid, named, are_words_data=flag != "--text_column")
    if not is_sure and not named:
        raise InputError(
            f"{path}, {unit} {filled[at].number}: cannot tell whether the row {', '.join(grid[at])!r} is a header. "
            f"Pass {flag} with the column's name if it is, or with the column's number if it is not."
        )
    if at < 0 or not is_sure:
        notes.say(path, "found no header, so the columns go by their numbers.")
        header = [""] * Counter(map(len, grid)).most_common(1)[0][0]
    else:
        if at:
            notes.say(path, f"the header is {unit} {filled[at].number}; what is above it is taken as a title.")
        header, rows = grid[at], islice(rows, start.index(filled[at]) + 1, None)
    columns = [name or str(index + 1) for index, name in enumerate(header)]
    return Table(path, columns, _fitted(rows, header, allows_remarks=unit == "row"), unit)


def named_header(grid: list[list[str]], named: Collection[str]) -> int | None:
    """The index of the first row with the most names that are usual or asked for, unless a table lies above it."""
    asked = {plain(name) for name in named if not name.strip().isdecimal()} - {""}
    width, best, most = commonest(map(_filled, grid)), None, 0
    for index, row in enumerate(grid[:MAX_TITLE_ROWS]):
        names = set(map(plain, row))
        names &= KNOWN | asked | (_LANGUAGES if len(names & _LANGUAGES) > 1 else set())
        # One usual name may be a label that happens to be "question", so it takes more to believe it.
        is_first = all(_filled(above) < max(width, 2) for above in grid[:index]) and _are_names(row)
        hits = len(names) + 2 * len(names & asked)
        if hits > most and (hits > 1 or is_first):
            is_value = all(cell in _others(grid, row, at) for at, cell in enumerate(row) if plain(cell) in names)
            if names & asked or (not is_value and _data_above(grid, index) < 3):
                best, most = index, hits
    return best


def _header(grid: list[list[str]], named: Collection[str], are_words_data: bool) -> tuple[int, bool]:
    """The index of the header, or -1 if there is none, and whether that is sure."""
    if (at := named_header(grid, named)) is not None:
        return at, not _data_above(grid, at) or not set(map(plain, named)).isdisjoint(map(plain, grid[at]))
    full = min(2, commonest(map(_filled, grid)))
    at = next((index for index, row in enumerate(grid[:MAX_TITLE_ROWS]) if _filled(row) >= full), 0)
    row, signs = grid[at], _differences(grid[at], grid[at + 1 :])
    if len(grid) == at + 1 or "recurs" in signs or not _are_names(row, most_words=12):
        return -1, True
    is_short = _are_names(row)
    if is_short and ("kind" in signs or ("label" in signs and signs != {"label", "rare labels"})):
        return at, True
    are_words = not are_words_data and all(len(name.split()) <= 1 for name in row)
    return (at, False) if signs & {"kind", "ending"} or (is_short and (signs or are_words)) else (-1, True)


def _differences(row: list[str], below: list[list[str]]) -> set[str]:
    """The ways in which the row's cells differ from their columns, or "recurs" if one of them is found there."""
    signs: set[str] = set()
    are_phrases = not any(name.endswith(_ENDS) for name in row)
    for at, name in enumerate(row):
        cells = [fold(cell) for cell in _others(below, row, at)]
        if fold(name) in cells:
            return {"recurs"}
        most, singles = 0.9 * len(cells), sum(count == 1 for count in Counter(cells).values())
        is_phrase = are_phrases and 0 < len(name.split()) <= 8 and len(cells) > 2 and _is_prose(cells)
        are_stamps = len(cells) > 2 and sum(bool(_STAMP.fullmatch(cell)) for cell in cells) > most
        is_identifier = re.fullmatch(r"\w+_\w+", name) and sum("_" not in cell for cell in cells) > most
        found = {
            "kind": is_identifier or ((is_numeric(cells) or are_stamps) and not _STAMP.fullmatch(name)),
            "label": singles < len(cells) / 4,
            "rare labels": len(cells) / 50 < singles < len(cells) / 4,
            "length": is_phrase and sum(len(cell) > 1.5 * len(name) for cell in cells) > 0.75 * len(cells),
            "ending": is_phrase and sum(cell.endswith(_ENDS) for cell in cells) > most,
        }
        signs |= {sign for sign, holds in found.items() if holds}
    return signs


def _data_above(grid: list[list[str]], at: int) -> int:
    """How many rows above this one are like those below it, and so are no title."""
    full = (row for row in grid[:at] if len(row) == len(grid[at]) and _filled(row) >= max(2, _filled(grid[at])))
    return sum(_differences(row, grid[at + 1 :]) <= {"recurs"} for row in full)


def _are_names(row: list[str], most_words: int = 4) -> bool:
    return all(len(x.split()) <= most_words and as_number(x) is None and not re.search(r"\w{4}[.!]$", x) for x in row)


def _others(grid: list[list[str]], row: list[str], at: int) -> list[str]:
    """The filled cells of a column, less those of this row and its copies."""
    return [other[at] for other in grid if at < len(other) and other[at] and other != row]


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def commonest(widths: Iterable[int]) -> int:
    """The greater one wins a tie."""
    return max(statistics.multimode(widths))


def _fitted(rows: Iterator[Row], header: list[str], allows_remarks: bool) -> Iterator[Row]:
    """Gives each row the header's width. A worksheet's cells cannot slip sideways, so one beside it is a remark."""
    width = len(header)
    for row in rows:
        if len(row.cells) != width:
            has_more = not allows_remarks and any(map(as_text, row.cells[width:]))
            error = f"{len(row.cells)} cells where {width} are expected" if has_more else row.error
            row = Row(row.number, (row.cells + [""] * width)[:width], error)
        if row.cells != header or _filled(header) < 2:  # Concatenated files repeat their header.
            yield row


def text_columns(table: Table, options: ReadOptions, paired: bool | None, taken: Collection[int] = ()) -> list[int]:
    """The column of the text and, for pairs, that of the second text. `paired` demands or forbids one; None infers."""
    if options.pair_column and paired is False:
        raise InputError("--pair_column names a second text, but the model takes one text a row. Leave the flag out.")
    flags = ("--text_column", "--pair_column")
    given = text, pair = given_columns(table, flags, options.text_column, options.pair_column)
    if text is not None and (pair is not None or not paired):
        return _checked(table, [text] if pair is None else [text, pair], given, flags)

    names = {at: plain(name) for at, name in enumerate(table.columns) if at not in taken}
    by_name = {name: at for at, name in names.items()}
    usual = [[by_name[first], by_name[second]] for first, second in PAIRS if {first, second} <= by_name.keys()]
    possible = [at for at, name in names.items() if name not in {*LABELS, "split"} and not is_id(table.columns[at])]
    possible = [at for at in possible if not table.cells_of(at, dict)] or possible
    full = [at for at in possible if not table.is_sparse(at)]
    worded = [at for at in full if not is_numeric(table.sample(at))]
    prose = [at for at in full if _is_prose(table.sample(at))]
    is_nameless = all(name.isdecimal() for name in names.values()) or bool(table.aliases)
    if paired or pair is not None or (paired is None and (usual or (is_nameless and len(prose) == 2))):
        if both := _agreeing([*usual, prose, worded], given):
            return _checked(table, both, both if both in usual else given, flags)
        raise unclear_columns(table, "the two texts of a pair", flags, list(permutations(prose or worded, 2)))

    chosen = _likeliest(
        usual[0] if usual else [],
        [at for at in possible if names[at] == "text"],
        [at for at in instruction_columns(table) if at not in taken],
        [at for at in prose if names[at] in TEXTS],
        prose,
        [at for at in possible if names[at] in TEXTS],
        [at for at in worded if any(" " in cell for cell in table.sample(at))],
        worded,
        possible,
    )
    if "text" not in by_name and (turns := dialogue_column(table)) is not None and [turns] != chosen:
        raise InputError(
            f"{table.path}: column {table.columns[turns]!r} holds conversations, which are read only as parallel "
            "text or to train a chat model. To take the text from another column, name it with --text_column."
        )
    if len(chosen) != 1:
        as_pair = [chosen] * (len(chosen) == 2 and paired is None)
        raise unclear_columns(table, "the text", flags, [*zip(chosen), *as_pair])
    return _checked(table, chosen, given, flags)


def source_and_target_columns(table: Table, options: ReadOptions) -> tuple[list[int], int]:
    """The columns that make the source together, and that of the target."""
    flags = ("--source_column", "--target_column")
    given = source, target = given_columns(table, flags, options.source_column, options.target_column)
    if source is not None and target is not None:
        return _checked(table, [source, target], given, flags)[:1], target
    known = [[*sources, *ends] for sources, ends in known_layouts(table) if ends]
    if known and len(known[0]) > 2 and source is None and target not in known[0][:2]:  # A source in two columns.
        both = [known[0][0], known[0][-1] if target is None else target]
        return known[0][:2], _checked(table, both, both, flags)[1]
    known = [[at, columns[-1]] for columns in known for at in columns[:-1]]
    if given == (None, None) and len({end for _, end in known}) > 1:
        raise unclear_columns(table, "the source and the target", flags, known)
    worded = [at for at, name in enumerate(table.columns) if not is_id(name) and not table.is_sparse(at)]
    worded = [at for at in worded if not is_numeric(table.sample(at))]
    if not (both := _agreeing([*known, worded], given)):
        raise unclear_columns(table, "the source and the target", flags, list(permutations(worded, 2)))
    return both[:1], _checked(table, both, both if both in known else given, flags)[1]


def known_layouts(table: Table) -> Iterator[tuple[list[int], list[int]]]:
    """For each layout of pairs that the table has, its columns of the source, and that of the target if it is there."""
    index = {plain(name): at for at, name in enumerate(table.columns)} | {"1": 0, "2": 1}
    for layout in LAYOUTS.values():
        source, target, context = ([index[x] for x in names.split() if x in index][:1] for names in layout[:3])
        is_marked = not layout.mark or (len(table.columns) == 3 and any(layout.mark in x for x in table.sample(2)))
        if source and is_marked and not layout.role:
            yield source + context, target


def instruction_columns(table: Table) -> list[int]:
    """The columns of an instruction and of its input, if the table has both."""
    return next((source for source, _ in known_layouts(table) if len(source) > 1), [])


def dialogue_column(table: Table) -> int | None:
    """The column whose cells are lists of turns."""
    lists = [at for at in range(len(table.columns)) if table.cells_of(at, list)]
    spoken = [at for at in lists if any(turn.keys() & CHAT.role.split() for turn in table.cells_of(at, dict))]
    named = [at for at in lists if plain(table.columns[at]) in CHAT.source.split() or at in spoken]
    return named[0] if named else lists[0] if len(table.columns) == len(lists) == 1 else None


def named_label_columns(table: Table, options: ReadOptions) -> list[int]:
    given = options.label_column or ""
    names = [given] if fold(given) in map(fold, table.columns) else given.split(",")
    return [table.find(name, "--label_column") for name in names if given]


def label_column(table: Table, texts: Collection[int], numeric: bool) -> int:
    """The column of labels or, if `numeric`, of numbers to regress on."""
    if len(table.columns) == len(texts):
        raise InputError(
            f"{table.path}: found no labels, only {listing([f'column {name!r}' for name in table.columns])}. Give a "
            "table with a column for --label_column, a folder per class, or a line-aligned file of labels. If each "
            "line is `label text`, pass --label_column=1."
        )
    cells = {at: table.sample(at) for at in range(len(table.columns)) if at not in texts}
    names = {at: plain(table.columns[at]) for at in cells}
    usual = [at for at in cells if names[at] in LABELS or names[at].removesuffix("id") in LABELS]
    # The names of splits and stray remarks repeat as labels do, but are none.
    others = [at for at in cells if names[at] == "split" or (cells[at] and set(map(fold, cells[at])) <= SPLITS)]
    others += [at for at in cells if table.is_sparse(at) and re.fullmatch(r"(unnamed)?\d+", names[at])]
    possible = [at for at in cells if at in usual or at not in others]
    free = [at for at in possible if not is_id(table.columns[at])]
    filled = [at for at in free if cells[at]]
    fitting = [at for at in filled if (is_measure if numeric else _is_classes)(cells[at])]
    # A column of ids may number the classes, unless another column names the same classes.
    ids = [at for at in possible if at not in free and not numeric and _is_classes(cells[at])]
    ids = [at for at in ids if not any(_are_alike(cells[at], cells[other]) for other in fitting)]
    chosen = _likeliest(
        [at for at in free if names[at] in SURE_LABELS and (at in fitting or not numeric)],
        [at for at in fitting + ids if at in usual],
        fitting and fitting + [at for at in ids if 1 < len(set(cells[at])) <= min(20, len(cells[at]) / 2)],
        [at for at in filled if at in usual],
        filled,
        ids,
        free,
    )
    if len(chosen) != 1:
        raise unclear_columns(table, "the target" if numeric else "the labels", ["--label_column"], list(zip(chosen)))
    return chosen[0]


def note_columns(table: Table, notes: Notes, *, copies: Sequence[int] = (), **roles: Sequence[int]) -> None:
    """Says which columns are used for what, and which are not."""
    used = {f"{role.replace('_', ' ')} from": columns for role, columns in roles.items()} | {"copying": copies}
    used["unused:"] = [at for at in range(len(table.columns)) if not any(at in own for own in used.values())]
    said = [f"{role} column {listing([repr(table.columns[at]) for at in own])}" for role, own in used.items() if own]
    notes.say(table.path, "; ".join(said) + ".")


def given_columns(table: Table, flags: Sequence[str], *names: str | None) -> tuple[int | None, int | None]:
    """The indices of two columns that the user may have named, with None for one that was not named."""
    first, second = (table.find(name, flag) if name else None for name, flag in zip(names, flags, strict=True))
    if first is not None and first == second:
        raise InputError(f"{' and '.join(flags)} name the same column.")
    return first, second


def _agreeing(candidates: list[list[int]], given: tuple[int | None, int | None]) -> list[int]:
    """The first pair of columns that has those given, in their order."""
    both = next((both for both in candidates if len(both) == 2 and set(given) - {None} <= set(both)), [])
    return both[::-1] if both and (given[0] == both[1] or given[1] == both[0]) else both


def _checked(table: Table, columns: list[int], sure: Collection[int | None], flags: Sequence[str]) -> list[int]:
    """Refuses columns that hold no plain text. For those that are not `sure`, it also watches the rows to come."""
    for at, flag in zip(columns, flags, strict=False):
        name = table.columns[at]
        if table.cells_of(at, dict):
            raise InputError(
                f"{table.path}: column {name!r} holds nested objects, not text. Save one flat object a row, or set "
                f"{flag}."
            )
        is_one_text = plain(name) in TEXTS - {"texts"} | {"tokens", "words"} and len(table.sample(at)) > 1
        if at not in sure and table.cells_of(at, list) and not is_one_text:
            raise InputError(
                f"{table.path}: column {name!r} holds lists. Pass {flag}={shlex.quote(name)} if each list is one "
                "text, or save one text a row."
            )
        if at not in sure:
            table.rows = _keeping_their_key(table, table.rows, at, flag)
    return columns


def _keeping_their_key(table: Table, rows: Iterator[Row], column: int, flag: str) -> Iterator[Row]:
    """Stops at a row that has its text under another key, one that never comes with the chosen one."""
    rivals = [at for at, name in enumerate(table.columns) if plain(name) in TEXTS or _is_prose(table.sample(at))]
    rivals = [at for at in rivals if not table.are_filled_together(at, column)]
    for row in rows:
        if row.cells[column] is None:
            others = [*(row.cells[at] for at in rivals), *row.cells[len(table.columns) :]]
            if any(isinstance(cell, str) and cell.strip() for cell in others):
                raise InputError(
                    f"{table.place(row)} has its text under another key than {table.columns[column]!r}. Give all "
                    f"rows the same key, or pass {flag}={shlex.quote(table.columns[column])} to take it as empty."
                )
        yield row


def unclear_columns(table: Table, what: str, flags: Sequence[str], readings: Sequence[Sequence[int]]) -> InputError:
    """The error for a table that can be read in several ways. It gives the flags for each of the `readings`."""
    names = [shlex.quote(x) if table.columns.count(x) == 1 else at + 1 for at, x in enumerate(table.columns)]
    ways = [" ".join(f"{flag}={names[at]}" for flag, at in zip(flags, own, strict=False)) for own in readings[:6]]
    return InputError(
        f"{table.path}: cannot find the column for {what}. Pass {', or '.join(ways) or ' and '.join(flags)}. "
        f"The columns are: {listing(table.columns, 40)}."
    )


def _likeliest(*candidates: list[int]) -> list[int]:
    """The first group that has any column. If it has several, they are equally plausible."""
    return next(filter(None, candidates), [])


def is_id(name: str) -> bool:
    """Whether a column's name says that it holds ids."""
    return plain(name) in _IDS or re.search(r"(?i:[\W_]id)$|[a-z]I[dD]$", name) is not None


def _is_prose(cells: list[str]) -> bool:
    # Length counts too, for scripts that are written without spaces.
    wordy = sum(len(cell.split(None, 2)) > 2 or (len(cell) > 7 and cell[0] >= "\u0e00") for cell in cells)
    return wordy > len(cells) / 2 and len(set(cells)) > len(cells) / 10


def is_numeric(cells: list[str]) -> bool:
    return sum(as_number(cell) is not None for cell in cells) > len(cells) / 2


def is_measure(cells: list[str]) -> bool:
    """Whether the cells are mostly numbers, and do not just count the rows."""
    counts_rows = len(cells) > 2 and any(cells == [str(start + n) for n in range(len(cells))] for start in (0, 1))
    return is_numeric(cells) and not counts_rows


def _is_classes(cells: list[str]) -> bool:
    return len({fold(cell) for cell in cells}) <= max(2, 0.7 * len(cells)) and not is_continuous(cells)


def _are_alike(first: list[str], second: list[str]) -> bool:
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=False)))
