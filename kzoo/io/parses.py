"""Dependency trees, in CoNLL-U."""

import re
from typing import NamedTuple

from kzoo.errors import InputError
from kzoo.io.conll import CONLLU_COLUMNS, Line, split_blocks
from kzoo.io.lines import read_lines
from kzoo.io.notes import Notes, Skipped
from kzoo.io.options import DEFAULT_OPTIONS, ReadOptions
from kzoo.io.sources import Source, describe, list_files


class Parse(NamedTuple):
    """A sentence and its dependency tree."""

    words: list[str]
    governors: list[int]  # the index of the word that each depends on; -1 for the root
    relations: list[str]  # without their subtypes: `nsubj:pass` is `nsubj`


def read_parses(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> list[Parse]:
    """A faulty sentence is left out, with a warning."""
    parses, skipped = [], Skipped()
    for file in list_files(source, Notes()):
        for block in split_blocks(list(read_lines(file, options))):
            # Comments, a contraction "1-2" and an implied word "1.1" stand beside the words themselves.
            lines = [line for line in block if not re.match(r"#|\d+[-.]\d", line[1][0])]
            if fault := _fault(lines):
                skipped.add(f"{file.path}, line {fault[0]}", f"{fault[1]}, so its sentence is left out")
            elif lines:
                words, governors, relations = ([cells[at] for _, cells in lines] for at in (1, 6, 7))
                parses.append(Parse(words, [int(x) - 1 for x in governors], [x.partition(":")[0] for x in relations]))
    if not parses:
        raise InputError(f"{describe(source)} has no dependency trees in CoNLL-U. {skipped}".strip())
    skipped.report()
    return parses


def _fault(lines: list[Line]) -> tuple[int, str] | None:
    for place, (number, cells) in enumerate(lines, 1):
        if len(cells) != CONLLU_COLUMNS:
            return number, f"not {CONLLU_COLUMNS} columns"
        if cells[0] != str(place):
            return number, f"word {place} is numbered {cells[0]!r:.20}"
        if not (cells[6].isdecimal() and int(cells[6]) <= len(lines)):
            return number, f"column 7 is {cells[6]!r:.20}, which is no word's number"
    return None
