"""Dialogues, as pairs of some turns and the turn that answers them."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from kzoo.io.files import File
from kzoo.io.lines import look_ahead, read_lines
from kzoo.io.options import ReadOptions
from kzoo.io.tables.columns import CHAT
from kzoo.io.tables.opening import format_of
from kzoo.io.tables.records import json_values
from kzoo.io.tables.table import Table, as_text

END_OF_TURN = "__eou__"
_TEXT_KEYS, _ROLE_KEYS, _REPLYING_ROLES = CHAT.content.split(), CHAT.role.split(), set(CHAT.target.split())
_ASKING_ROLES, _UNSPOKEN_ROLES = {"user", "human"}, {"system", "developer"}


class Turns(str):
    """A source made of turns. It knows its whole `dialogue`, which must stay on one side of a split."""

    dialogue: str

    @classmethod
    def of(cls, turns: list[str], dialogue: str) -> Self:
        source = cls("\n".join(turns))
        source.dialogue = dialogue
        return source


class Dialogue(NamedTuple):
    place: str
    turns: list[Any]  # strings, or objects with a text and perhaps a role
    error: str | None = None

    def pairs(self, most: int) -> list[tuple[Turns, str]]:
        """Each turn is a target after the `most` before it; where one role is an assistant's, its turns alone."""
        turns = _spoken(self.turns)
        texts, roles = [text for _, text in turns], [role for role, _ in turns]
        replying, whole = _REPLYING_ROLES.intersection(roles) or set(roles) - _ASKING_ROLES, "\n".join(texts)
        replies = (at for at in range(1, len(texts)) if roles[at] in replying)
        return [(Turns.of(texts[max(0, at - most) : at], whole), texts[at]) for at in replies]


def last_turns(dialogue: Any, most: int) -> str:
    """The source for the next reply, from a list of turns or from a line in any of the forms."""
    if not isinstance(dialogue, list):
        text = as_text(dialogue)
        dialogue = _json_turns(text) or text.replace(END_OF_TURN, "\n").split("\n")
    return "\n".join(text for _, text in _spoken(dialogue)[-most:])


def dialogue_lines(file: File, options: ReadOptions) -> Iterator[Dialogue] | None:
    """For a file of lines whose turns end in `__eou__`, or of JSON arrays of turns. A blank line has no turns."""
    if format_of(file) not in ("text", "json"):
        return None
    start, lines = look_ahead(read_lines(file, options))
    first = next((line.strip() for line in start if line.strip()), "")
    places = ((f"{file.path}, line {number}", line) for number, line in enumerate(lines, 1))
    if format_of(file) == "text" and END_OF_TURN in first and not first.startswith(("{", "[")):
        return (Dialogue(place, line.split(END_OF_TURN) if line.strip() else []) for place, line in places)
    if format_of(file) == "json" and re.match(r"\s*\[\s*\[", "".join(start)):
        items = json_values(file.path, lines)
        return _from_arrays((f"{file.path}, line {number}", item) for number, item in items)
    if _json_turns(first):
        return _from_arrays((place, _json_array(line) if line.strip() else []) for place, line in places)
    return None


def dialogues_in(table: Table, column: int) -> Iterator[Dialogue]:
    for row in table.rows:
        if isinstance(turns := row.cells[column], list):
            yield Dialogue(table.place(row), turns, row.error)
        elif not row.is_blank:
            yield Dialogue(table.place(row), [], row.error or "no list of turns")


def _from_arrays(values: Iterator[tuple[str, Any]]) -> Iterator[Dialogue]:
    for place, turns in values:
        yield Dialogue(place, turns) if isinstance(turns, list) else Dialogue(place, [], "not a JSON array")


def _json_array(line: str) -> list[Any] | None:
    try:
        return json.loads(line.strip().removesuffix(","), strict=False) if line.lstrip().startswith("[") else None
    except (ValueError, RecursionError):
        return None


def _json_turns(line: str) -> list[Any]:
    turns = _json_array(line) or []
    return turns if all(isinstance(turn, str) or _is_turn_object(turn) for turn in turns) else []


def _is_turn_object(turn: Any) -> bool:
    """A row of a table may have a text too, but it has no role, or more than these."""
    return isinstance(turn, dict) and len(turn) == 2 and all(turn.keys() & keys for keys in (_TEXT_KEYS, _ROLE_KEYS))


def _spoken(turns: list[Any]) -> list[tuple[str, str]]:
    return [(role, text) for role, text in map(_role_and_text, turns) if text and role not in _UNSPOKEN_ROLES]


def _role_and_text(turn: Any) -> tuple[str, str]:
    """A turn is kept to one line, since a line break marks its end."""
    fields = turn if isinstance(turn, dict) else {"text": turn}
    role, text = (
        next((_text_of(fields[key]) for key in keys if key in fields), "") for keys in (_ROLE_KEYS, _TEXT_KEYS)
    )
    return role.casefold(), text.replace("\n", " ")


def _text_of(content: Any) -> str:
    """A message may be a list of parts. Those with no text, such as images and calls of tools, are left out."""
    if isinstance(content, list):
        return as_text(list(map(_text_of, content)))
    return as_text(content.get("text") if isinstance(content, dict) else content)
