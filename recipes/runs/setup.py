"""From flags to what every job needs: read options, a strategy and a batch size."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tensorflow as tf

import kzoo
from kzoo import InputError
from kzoo.data.cache import default_cache_dir
from kzoo.decoding import Options as DecodingOptions
from kzoo.io import ReadOptions
from kzoo.io.storage.writing import is_local
from kzoo.models import BackboneConfig
from kzoo.training.cluster import is_chief
from recipes.cli.command import Options

log = logging.getLogger("kzoo")

_FOR_TOKENS = "tokenizer", "vocab_size", "embeddings", "cased", "seq_len"
_FOR_READING_TEXT = "windows", "pair_column", "batch_tokens", "source_prefix", "turns", "max_ratio", "documents"
_FOR_TEXT_FILES = (
    "train_source",
    "train_target",
    "valid_source",
    "valid_target",
    "reference",
    "by_length",
    "prepare_only",
)


def tune_process(options: Options) -> None:
    """Only training compiles for long enough to keep the code."""
    cache_dir = options.cache_dir or default_cache_dir() if hasattr(options, "steps") else None
    is_tpu = getattr(options, "tpu", None)
    compiled_dir = Path(cache_dir, "compiled") if cache_dir and is_local(cache_dir) and not is_tpu else None
    precision = getattr(options, "precision", "float32")
    kzoo.tune_process("mixed_bfloat16" if precision == "bfloat16" else precision, compiled_dir)


def require(options: Options, *names: str) -> None:
    if missing := [f"--{name}" for name in names if not getattr(options, name)]:
        raise InputError(f"Give {' and '.join(missing)}. See python -m recipes.{options.recipe} --help.")


def at_most_one(options: Options, *names: str) -> None:
    if len(given := [f"--{name}" for name in names if getattr(options, name, None)]) > 1:
        raise InputError(f"{' and '.join(given)} do not go together. Give one of them.")


def typed_flags(options: Options) -> set[str]:
    return {flag.lstrip("-").partition("=")[0] for flag in options.typed}


def ignore(options: Options, names: Iterable[str], why: str) -> None:
    """Unsets flags that can do nothing here, and says so. `why` follows a flag's name."""
    for name in sorted(typed_flags(options).intersection(names)):
        if getattr(options, name, None) is not None:
            log.warning("Ignoring --%s, which %s.", name, why)
            setattr(options, name, None)


def ignore_text_flags(options: Options, config: BackboneConfig) -> None:
    if config.reads != "text":
        names = [*_FOR_READING_TEXT, *([] if config.vocab_size else _FOR_TOKENS)]
        ignore(options, names, f"is for text, where the model reads {config.reads}")
        for name in sorted(typed_flags(options).intersection(_FOR_TEXT_FILES)):
            raise InputError(f"--{name} is for files of text, and the model reads {config.reads}.")


def settings_of(options: Options) -> dict[str, str]:
    """What `--set` gives."""
    parts = [setting.partition("=") for setting in options.set]
    for key in (key for key, equals, _ in parts if not equals):
        raise InputError(f"--set takes key=value, as in --set=layers=6, not {key!r}.")
    return {key.strip(): value.strip() for key, _, value in parts}


def read_options(options: Options) -> ReadOptions:
    names = [field.name for field in dataclasses.fields(ReadOptions)]
    return ReadOptions(**{name: value for name, value in vars(options).items() if name in names and value is not None})


def decoding_options(options: Options, model: Any) -> dict[str, Any]:
    """The decoding flags that were given."""
    names = [field.name for field in dataclasses.fields(DecodingOptions)]
    given = {name: value for name in names if (value := getattr(options, name, None)) is not None}
    if given and not model.generates:
        raise InputError(f"--{next(iter(given))} is for a generative model, not a {type(model).__name__}.")
    return given


def load_for_text(options: Options, *also: str) -> Any:
    """`also` is what else the job can give a model to read."""
    model = load_model(options)
    if (reads := model.backbone.config.reads) not in ("text", *also):
        raise InputError(f"{options.model} reads {reads}, which {options.recipe} does not take.")
    if model.tokenizer is None and model.backbone.config.vocab_size:
        raise InputError(f"{options.model} has no tokenizer, so it cannot take text.")
    return model


def load_model(options: Options) -> Any:
    """The `--model`, with the settings that flags change."""
    model = kzoo.load(options.model)
    ignore_text_flags(options, model.backbone.config)
    if (options.seq_len or 0) > (most := model.backbone.config.max_length):
        raise InputError(f"--seq_len={options.seq_len} is over the model's max_length, {most}.")
    for name in ("seq_len", "source_prefix", "windows", "can_abstain", "turns"):
        if (value := getattr(options, name, None)) not in (None, False):
            if name != "seq_len" and name not in vars(model):
                raise InputError(f"--{name} does not apply to a {type(model).__name__}.")
            setattr(model, name, value)
    return model


def train_weights(options: Options) -> list[float] | None:
    text = options.train_weights
    try:
        return None if text is None else [float(weight) for weight in text.split(",")]
    except ValueError:
        raise InputError(f"--train_weights takes numbers with commas between, as in 3,1, not {text!r}.") from None


def strategy_for(options: Options) -> tf.distribute.Strategy:
    """Checks the flags that all training shares. Call it before TensorFlow runs any op."""
    at_most_one(options, "steps", "epochs", "minutes")
    at_most_one(options, "batch_size", "batch_tokens")
    if getattr(options, "prepare_only", False):
        return tf.distribute.get_strategy()
    if options.tpu and hasattr(options, "prepare_only") and is_local(options.cache_dir or default_cache_dir()):
        raise InputError("A TPU's hosts read the cache themselves: give a --cache_dir in a bucket.")
    strategy = kzoo.training.make_strategy(
        options.strategy, cpu_replicas=options.cpu_replicas, tpu=options.tpu, timeout=options.worker_timeout
    )
    if not is_chief(strategy):
        log.setLevel(logging.ERROR)
    return strategy


def batch_size(options: Options, seq_len: int, strategy: tf.distribute.Strategy, default: int = 32) -> int:
    size = options.batch_size or (max(1, options.batch_tokens // seq_len) if options.batch_tokens else default)
    if size % (strategy.num_replicas_in_sync * options.accumulate):
        raise InputError(
            f"--batch_size={size} is global, and must divide by the {strategy.num_replicas_in_sync} replicas "
            f"times --accumulate={options.accumulate}."
        )
    return size


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=lambda image: image.digest).encode()).hexdigest()
