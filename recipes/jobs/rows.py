"""Rows for a model that is already trained, and so fixes their form and their labels."""

from collections.abc import Iterator, Sequence
from typing import Any

from kzoo.io import (
    InputRow,
    ReadOptions,
    read_inputs,
)
from kzoo.io.images.labelled import picture_inputs


def input_rows(model: Any, source: str | None, reading: ReadOptions, keep: Sequence[str] = ()) -> Iterator[InputRow]:
    """The inputs that the model is to answer."""
    if (config := model.backbone.config).reads != "text":
        return picture_inputs(source, config.size, reading, keep)
    paired = bool(reading.pair_column) if model.paired is None else model.paired
    strip, turns = not model.returns_offsets, model.turns
    return read_inputs(source, reading, paired=paired, keep_columns=keep, strip=strip, turns=turns)
