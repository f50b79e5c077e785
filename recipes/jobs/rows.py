"""Rows for a model that is already trained, and so fixes their form and their labels."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from kzoo import InputError
from kzoo.io import (
    Examples,
    InputRow,
    Questions,
    ReadOptions,
    read_examples,
    read_inputs,
    read_labelled_pictures,
    read_questions,
    read_tagged,
)
from kzoo.io.images.labelled import picture_inputs
from kzoo.tasks.pointing import Pointing

log = logging.getLogger("kzoo")


def input_rows(model: Any, source: str | None, reading: ReadOptions, keep: Sequence[str] = ()) -> Iterator[InputRow]:
    """The inputs that the model is to answer."""
    if (config := model.backbone.config).reads != "text":
        return picture_inputs(source, config.size, reading, keep)
    paired = getattr(model, "paired", None)
    paired = bool(reading.pair_column) if paired is None else paired
    strip, turns = not isinstance(model, Pointing), getattr(model, "turns", None)
    return read_inputs(source, reading, paired=paired, keep_columns=keep, strip=strip, turns=turns)


def read_rows(model: Any, source: list[str], reading: ReadOptions) -> Any:
    if model.kind == "embedder" and model.backbone.config.reads != "text":
        raise InputError("An Embedder is scored on pairs of texts, and this one reads images.")
    read = {
        "classifier": lambda: _read_classes(model, source, reading),
        "embedder": lambda: read_examples(source, reading, target="number", paired=True),
        "tagger": lambda: read_tagged(source, reading, labels=model.labels),
        "span_answerer": lambda: _read_questions(model, source, reading),
    }
    return read[model.kind]()


def _read_questions(model: Any, source: list[str], reading: ReadOptions) -> Questions:
    questions = read_questions(source, reading)
    if not model.can_abstain and not all(row.answers for row in questions.rows):
        log.warning("Some questions have no answer, and the model always gives one. For SQuAD 2.0, pass --can_abstain.")
    return questions


def _read_classes(model: Any, source: list[str], reading: ReadOptions) -> Examples:
    """Public sets often number the classes that a pretrained model names."""
    read = functools.partial(read_examples, source, reading, target=model.target, paired=model.paired)
    if (config := model.backbone.config).reads != "text":
        read = functools.partial(read_labelled_pictures, source, config.size, reading, target=model.target, part="test")
    try:
        return read(labels=model.labels)
    except InputError as error:
        if model.target != "label" or not model.backbone.config.published or any(map(str.isdecimal, model.labels)):
            raise
        try:
            examples = read(labels=[str(number) for number in range(len(model.labels))])
        except InputError:
            raise error from None
    log.warning(
        "The labels are taken as class numbers: %s.", ", ".join(f"{n} is {x}" for n, x in enumerate(model.labels))
    )
    return dataclasses.replace(
        examples, labels=list(model.labels), targets=[model.labels[int(str(x))] for x in examples.targets]
    )
