"""Loads a trained model as the flags say, and reads inputs in the form that it takes."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import kzoo
from kzoo import InputError
from kzoo.decoding.options import settle
from kzoo.io import InputRow, ReadOptions, read_inputs
from kzoo.io.images.labelled import image_inputs
from kzoo.serving.lite import loading as lite
from kzoo.tasks import Embedder
from kzoo_lite.streaming import stop_strings
from recipes.cli.flags import with_values
from recipes.options.common import Command, SavedModelOptions
from recipes.options.inference import DecodingOptions, EmbeddingOptions
from recipes.runs.checks import ignore_text_flags, require

_TAKE_EXPORTS = ("predict", "evaluate", "chat", "search")


def load_model(options: SavedModelOptions, command: Command) -> tuple[Any, dict[str, Any]]:
    """The `--model`, with the settings that flags change, and the defaults of the given flags that it ignores."""
    (path,) = require(command, model=options.model)
    is_exported = command.recipe in _TAKE_EXPORTS and lite.is_export(path)
    model = lite.as_task(path) if is_exported else kzoo.load(path, dtype=options.dtype)
    if is_exported and options.dtype:
        raise InputError("An export holds its weights as it was written, so --dtype does not apply.")
    if is_exported and options.windows not in (None, model.windows):
        raise InputError("An export's --windows are fixed. Export the model again with that flag.")
    ignored = ignore_text_flags(command, model.backbone.config)
    options = with_values(options, ignored)
    if options.seq_len:
        if options.seq_len > (most := model.backbone.config.max_length):
            raise InputError(f"--seq_len={options.seq_len} is over the model's max_length, {most}.")
        model.seq_len = options.seq_len
    changes = {
        "source_prefix": options.source_prefix,
        "query_prefix": options.query_prefix,
        "passage_prefix": options.passage_prefix,
        "windows": options.windows,
        "can_abstain": options.can_abstain or None,
        "turns": options.turns,
    }
    for name, value in changes.items():
        if value is not None:
            if name not in {*vars(model), *model.settings()}:  # TensorFlow stores no attribute that equals the class's
                raise InputError(f"--{name} does not apply to a {type(model).__name__}.")
            setattr(model, name, value)
    if isinstance(model, Embedder) and (options.query_prefix or options.passage_prefix):
        model.default_role = model.default_role or "query"
    return model, ignored


def load_for_text(options: SavedModelOptions, command: Command, *also: str) -> tuple[Any, dict[str, Any]]:
    """The same for a job that gives the model text. `also` is what else the job can give it to read."""
    model, ignored = load_model(options, command)
    if (reads := model.backbone.config.reads) not in ("text", *also):
        raise InputError(f"{options.model} reads {reads}, which {command.recipe} does not take.")
    if model.tokenizer is None and model.backbone.config.vocab_size:
        raise InputError(f"{options.model} has no tokenizer, so it cannot take text.")
    return model, ignored


def embedding_arguments(options: EmbeddingOptions, model: Any, path: str | None) -> dict[str, Any]:
    """Applies --dimensions to the model from `path`, and returns --role as an argument of `infer`."""
    given = [name for name, value in dataclasses.asdict(options).items() if value]
    if given and not isinstance(model, Embedder):
        raise InputError(f"--{given[0]} is for an embedder, not a {type(model).__name__}.")
    if options.dimensions:
        if lite.is_export(path or ""):
            raise InputError("An export's --dimensions are fixed. Export the model again with that flag.")
        model._require_sizes(options.dimensions)
        model.dimensions = options.dimensions
        if model._cut_size != options.dimensions:
            raise InputError(f"A {type(model).__name__} computes its own vectors, so --dimensions cannot cut them.")
    return {"role": options.role} if options.role else {}


def decoding_arguments(options: DecodingOptions, model: Any) -> dict[str, Any]:
    """The decoding flags that were given."""
    given = {name: value for name, value in dataclasses.asdict(options).items() if value not in (None, (), [])}
    if given and not model.generates:
        raise InputError(f"--{next(iter(given))} is for a generative model, not a {type(model).__name__}.")
    if model.generates:  # so that an error shows before anything is typed
        settle(model.decoding, {name: value for name, value in given.items() if name != "stop"})
        stop_strings(given.get("stop"))
    return given


def read_model_inputs(
    model: Any, source: str | None, reading: ReadOptions, keep: Sequence[str] = ()
) -> Iterator[InputRow]:
    """The inputs that the model is to answer."""
    if (config := model.backbone.config).reads != "text":
        return image_inputs(source, config.size, reading, keep)
    paired = bool(reading.pair_column) if model.paired is None else model.paired
    strip, turns = not model.returns_offsets, model.turns
    return read_inputs(source, reading, paired=paired, keep_columns=keep, strip=strip, turns=turns)
