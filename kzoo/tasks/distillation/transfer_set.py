"""The texts on which a student learns from its teacher, with the labels that any of them have."""

import dataclasses
import logging
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from kzoo.data.splits import split_rows
from kzoo.errors import InputError
from kzoo.io import Examples, ReadOptions, Source, read_inputs
from kzoo.io.sources import describe, split_sources

log = logging.getLogger("kzoo")

_HELD_OUT_FRACTION, _MOST_HELD_OUT = 0.05, 1000


@dataclasses.dataclass(frozen=True)
class TransferSet:
    """`targets` has each text's label, labels, number, tags or reference translation, or None if it has none."""

    texts: list[str]
    pairs: list[str] | None
    targets: list[Any]

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def columns(self) -> list[list[str]]:
        return [self.texts] if self.pairs is None else [self.texts, self.pairs]

    @property
    def labelled_rows(self) -> list[int]:
        return [row for row, target in enumerate(self.targets) if target is not None]

    def take(self, indices: Iterable[int]) -> "TransferSet":
        rows = list(indices)
        pairs = None if self.pairs is None else [self.pairs[row] for row in rows]
        return TransferSet([self.texts[row] for row in rows], pairs, [self.targets[row] for row in rows])

    def with_spliced(self, count: int) -> "TransferSet":
        """Adds texts that each join the start of one text to the end of another, between words. They have no labels.

        The choices are the same in every run, so that the teacher's cached outputs serve for any seed.
        """
        random, columns = np.random.default_rng(0), [list(column) for column in self.columns]
        for _ in range(count):
            rows = random.integers(len(self), size=2)
            for column in columns:
                first, second = (column[row].split() or [""] for row in rows)
                end, start = random.integers(len(first) // 2, len(first)) + 1, random.integers(len(second) // 2 + 1)
                column.append(" ".join(first[:end] + second[start:]))
        return TransferSet(columns[0], None if self.pairs is None else columns[1], self.targets + [None] * count)

    def split(self) -> tuple["TransferSet", "TransferSet"]:
        """Holds out a twentieth of the texts, or 1,000 if that is fewer. Repeats of a text stay on one side."""
        examples = Examples(self.texts, self.pairs, [0.0] * len(self), "number", [])
        kept, held = split_rows(examples, min(_HELD_OUT_FRACTION, _MOST_HELD_OUT / len(self)))
        return self.take(kept), self.take(held)


def unlabelled(texts: list[str], pairs: list[str] | None = None) -> TransferSet:
    return TransferSet(texts, pairs, [None] * len(texts))


def read_texts(source: Source, options: ReadOptions, paired: bool = False, turns: int | None = None) -> TransferSet:
    """The texts that `recipes.predict` would answer, less the empty ones."""
    rows = list(read_inputs(source, options, paired=paired, turns=turns))
    kept = [row for row in rows if row.text and (row.pair or not paired)]
    if not kept:
        raise InputError(f"{describe(source)} holds no text.")
    if len(kept) < len(rows):
        log.warning("%s: skipped %s rows with an empty text.", describe(source), f"{len(rows) - len(kept):,}")
    return unlabelled([row.text for row in kept], [row.pair or "" for row in kept] if paired else None)


def read_with_any_labels(
    source: Source, read_labelled: Callable[[Source], TransferSet | None], read_plain: Callable[[Source], TransferSet]
) -> TransferSet:
    """Some of the sources may have labels and others none. `read_labelled` returns None for a source with none."""
    sources = split_sources(source) if isinstance(source, str) else []
    found = [read_labelled(part) for part in sources] if len(sources) > 1 else []
    if not any(found):  # Several files may be the columns of one table, so they are read together.
        return read_labelled(source) or read_plain(source)
    parts = [labelled or read_plain(part) for part, labelled in zip(sources, found, strict=True)]
    if len({part.pairs is None for part in parts}) > 1:
        raise InputError(f"Some of {describe(source)} hold pairs of texts, and others single texts. Give one kind.")
    pairs = None if parts[0].pairs is None else [pair for part in parts for pair in part.pairs or ()]
    return TransferSet([x for part in parts for x in part.texts], pairs, [x for part in parts for x in part.targets])
