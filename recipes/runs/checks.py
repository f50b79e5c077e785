"""Checks flags against each other and against the model, and parses those whose values have a syntax."""

import dataclasses
import logging
import re
from collections.abc import Callable, Iterable
from typing import Any

from kzoo import InputError
from kzoo.io import ReadOptions
from kzoo.models import BackboneConfig
from recipes.options.common import Command, ReadingOptions
from recipes.options.runs import BatchOptions, BudgetOptions, DataOptions, OriginOptions

log = logging.getLogger("kzoo")

_NAMED_NUMBER = re.compile(r"(.+?)=([^=,]+)(?:,|$)")  # A label may hold commas and equals signs.
_FOR_TOKENS = "tokenizer", "vocab_size", "embeddings", "cased", "seq_len"
_FOR_READING_TEXT = "windows", "pair_column", "batch_tokens", "source_prefix", "turns", "max_ratio", "documents"
_FOR_TEXT_FILES = (
    *("train_source", "train_target", "valid_source", "valid_target"),
    *("reference", "by_length", "prepare_only"),
)


def require(command: Command, **flags: str | None) -> list[str]:
    """Refuses a command that lacks any of these flags. Returns their values."""
    if missing := [f"--{name}" for name, value in flags.items() if not value]:
        raise InputError(f"Give {' and '.join(missing)}. See python -m recipes.{command.recipe} --help.")
    return list(filter(None, flags.values()))


def at_most_one(**flags: Any) -> None:
    if len(given := [f"--{name}" for name, value in flags.items() if value]) > 1:
        raise InputError(f"{' and '.join(given)} do not go together. Give one of them.")


def check_sizes(budget: BudgetOptions, batches: BatchOptions) -> None:
    """The length of a run and the size of a batch may each be given in one way only."""
    at_most_one(steps=budget.steps, epochs=budget.epochs, minutes=budget.minutes)
    at_most_one(batch_size=batches.batch_size, batch_tokens=batches.batch_tokens)


def ignore(command: Command, names: Iterable[str], why: str) -> dict[str, Any]:
    """Warns of the given flags that can do nothing here, and returns their defaults. `why` follows a flag's name."""
    ignored = sorted(command.given.intersection(names))
    for name in ignored:
        log.warning("Ignoring --%s, which %s.", name, why)
    return {name: command.defaults[name] for name in ignored}


def ignore_text_flags(command: Command, config: BackboneConfig) -> dict[str, Any]:
    """The same for the flags about text, if the model reads something else."""
    if config.reads == "text":
        return {}
    names = [*_FOR_READING_TEXT, *([] if config.vocab_size else _FOR_TOKENS)]
    ignored = ignore(command, names, f"is for text, where the model reads {config.reads}")
    if refused := command.given.intersection(_FOR_TEXT_FILES):
        raise InputError(f"--{min(refused)} is for files of text, and the model reads {config.reads}.")
    return ignored


def config_overrides(options: OriginOptions) -> dict[str, str]:
    """What `--set` gives."""
    parts = [setting.partition("=") for setting in options.set]
    for key in (key for key, equals, _ in parts if not equals):
        raise InputError(f"--set takes key=value, as in --set=layers=6, not {key!r}.")
    return {key.strip(): value.strip() for key, _, value in parts}


def read_options(options: ReadingOptions) -> ReadOptions:
    return ReadOptions(**{name: value for name, value in dataclasses.asdict(options).items() if value is not None})


def train_weights(options: DataOptions) -> list[float] | None:
    text = options.train_weights
    return None if text is None else number_list("train_weights", text, float, "3,1")


def comma_list(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def number_list(flag: str, text: str | None, kind: Callable[[str], Any], example: str) -> list[Any]:
    try:
        return [kind(number) for number in text.split(",")] if text else []
    except ValueError:
        raise InputError(f"--{flag} takes numbers with commas between, as in {example}, not {text!r}.") from None


def numbers_by_label(flag: str, text: str, forms: str) -> float | dict[str, float]:
    """Parses one number, or a list such as spam=5,ham=1. `forms` says what the flag takes, for the error."""
    try:
        if "=" not in text:
            return float(text)
        if not _NAMED_NUMBER.sub("", text).strip():
            return {label: float(number) for label, number in _NAMED_NUMBER.findall(text)}
    except ValueError:
        pass
    raise InputError(f"--{flag} takes {forms}, not {text!r}.")
