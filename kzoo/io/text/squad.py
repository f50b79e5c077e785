"""Questions about a text, in SQuAD's JSON."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from kzoo.errors import InputError
from kzoo.io.files import File
from kzoo.io.lines import read_lines
from kzoo.io.notes import Notes, Skipped
from kzoo.io.options import DEFAULT_OPTIONS, ReadOptions
from kzoo.io.sources import Source, describe, list_files
from kzoo.io.tables.table import as_number, as_text, fold


class Question(NamedTuple):
    question: str
    context: str
    answers: tuple[str, ...]  # none if the context holds no answer
    start: int  # the character of the context that the first answer starts at


@dataclass
class Questions:
    """Questions with their contexts and their answers, as `read_questions` gives them."""

    rows: list[Question]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def texts(self) -> list[str]:
        return [row.question for row in self.rows]

    @property
    def pairs(self) -> list[str]:
        return [row.context for row in self.rows]

    def take(self, indices: Iterable[int]) -> "Questions":
        return Questions([self.rows[row] for row in indices])


def read_questions(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Questions:
    """Reads SQuAD 1.1 or 2.0, or JSON objects that each have a `question`, a `context` and `answers`."""
    rows, skipped = [], Skipped()
    for file in list_files(source, Notes()):
        for number, record in enumerate(question_records(file, options), 1):
            try:
                rows.append(_question(record))
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
                skipped.add(f"{file.path}, question {number}", cause)
    if not rows:
        raise InputError(f"{describe(source)} has no usable questions. {skipped}".strip())
    skipped.report()
    return Questions(rows)


def question_records(file: File, options: ReadOptions) -> Iterator[dict[str, Any]]:
    """An object for each question, with its context in it."""
    text, decoder, at = "\n".join(read_lines(file, options)), json.JSONDecoder(strict=False), 0
    while value_start := re.compile(r"\S").search(text, at):
        try:
            value, at = decoder.raw_decode(text, value_start.start())
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{file.path}, line {getattr(error, 'lineno', 1)}: not valid JSON "
                f"({getattr(error, 'msg', 'too deep')}). "
                "Questions must be in SQuAD's JSON, or JSON Lines with `question`, `context` and `answers`."
            ) from None
        yield from _flattened(value, {})


def _flattened(value: Any, outer: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _flattened(item, outer)
        return
    fields = outer | _folded(value)
    inner = next((fields.pop(name) for name in ("data", "paragraphs", "qas") if name in fields), None)
    yield from [fields] if inner is None else _flattened(inner, fields)


def _folded(value: Any) -> dict[str, Any]:
    return {fold(key): item for key, item in value.items()} if isinstance(value, dict) else {}


def _question(record: dict[str, Any]) -> Question:
    question, context, answers = as_text(record["question"]), record["context"], record["answers"]
    if not (question and isinstance(context, str) and context.strip()):
        raise ValueError("no text")
    if isinstance(answers, dict):  # a list for each key
        columns = _folded(answers)
        answers = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    answers = [_folded(answer) for answer in answers]
    texts = tuple(str(answer["text"] or "").strip() for answer in answers)
    if not texts:
        return Question(question, context, (), 0)
    # Offsets slip when a context is edited, or was counted in other units.
    places = [match.start() for match in re.finditer(f"(?={re.escape(texts[0])})", context)] if texts[0] else []
    if not places:
        raise ValueError("the answer is not in the context")
    given = as_number(answers[0].get("answer_start")) or 0
    return Question(question, context, texts, min(places, key=lambda place: abs(place - given)))
