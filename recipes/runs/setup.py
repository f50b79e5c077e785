"""From flags to the objects that a training job needs."""

import dataclasses
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

import kzoo
from kzoo import InputError
from kzoo.data.cache import default_cache_dir
from kzoo.formats.native import load_tokenizer, open_folder, parts_of
from kzoo.io import ReadOptions
from kzoo.io.writing import make_folder, write_files
from kzoo.models.config import require_memory
from kzoo.models.encoder import EncoderConfig
from kzoo.models.presets import from_config
from kzoo.tasks import Task
from kzoo.tokenizers import Tokenizer, WordPiece
from kzoo.training.cluster import is_chief, worker_count
from kzoo.training.weights import named_weights
from recipes.cli.command import Options

log = logging.getLogger("kzoo")

DEFAULT_PRESET = "modern-mini"


def require(options: Options, *names: str) -> None:
    if missing := [f"--{name}" for name in names if not getattr(options, name)]:
        raise InputError(f"Give {' and '.join(missing)}. See python -m recipes.{options.recipe} --help.")


def at_most_one(options: Options, *names: str) -> None:
    if len(given := [f"--{name}" for name in names if getattr(options, name, None)]) > 1:
        raise InputError(f"{' and '.join(given)} do not go together. Give one of them.")


def read_options(options: Options) -> ReadOptions:
    names = [field.name for field in dataclasses.fields(ReadOptions)]
    return ReadOptions(**{name: value for name, value in vars(options).items() if name in names})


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
    strategy = kzoo.training.make_strategy(
        options.strategy, cpu_replicas=options.cpu_replicas, tpu=options.tpu, timeout=options.worker_timeout
    )
    if not is_chief(strategy):
        log.setLevel(logging.ERROR)
    return strategy


def batch_size(options: Options, seq_len: int, strategy: tf.distribute.Strategy, default: int = 32) -> int:
    rows = options.batch_size or (max(1, options.batch_tokens // seq_len) if options.batch_tokens else default)
    if rows % (strategy.num_replicas_in_sync * options.accumulate):
        raise InputError(
            f"--batch_size={rows} is global, and must divide by the {strategy.num_replicas_in_sync} replicas "
            f"times --accumulate={options.accumulate}."
        )
    return rows


@dataclasses.dataclass
class Origin:
    """Where a job's model comes from: a `--model` folder, or a `--preset`."""

    config: EncoderConfig
    seq_len: int
    path: str | None = None
    tokenizer: Tokenizer | None = None  # None until one is learned
    saved: dict[str, Any] = dataclasses.field(default_factory=dict)  # the folder's config

    def settings(self) -> dict[str, Any]:
        """What must stay the same for a run to resume."""
        return {
            "model": self.saved.get("files", {}).get("model.safetensors"),
            "tokenizer": self.tokenizer and self.tokenizer.fingerprint(),
            "seq_len": self.seq_len,
            **dataclasses.asdict(self.config),
        }

    def make_task(self, make: Callable[[kzoo.models.Encoder], Task], seed: int, keep_head: bool) -> Task:
        keras.utils.set_random_seed(seed)
        if self.path is None:
            return make(from_config(self.config))
        earlier = kzoo.load(self.path, **dataclasses.asdict(self.config))
        task = make(earlier.backbone)
        if not keep_head:
            log.info("Starting a fresh head on the backbone of %s", self.path)
            return task
        old = named_weights(earlier)
        for name, weight in named_weights(task).items():
            if name in old and old[name] is not weight:
                weight.assign(old[name])
        return task


def origin_of(options: Options, **defaults: Any) -> Origin:
    """Checks the model's flags, and builds nothing. `defaults` are config fields that those flags override."""
    overrides = dict(defaults)
    if options.dropout is not None:
        overrides |= {"dropout": options.dropout, "attention_dropout": options.dropout}
    for setting in options.set:
        key, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"--set takes key=value, as in --set=layers=6, not {setting!r}.")
        overrides[key.strip()] = value.strip()
    origin = _saved_origin(options, overrides) if getattr(options, "model", None) else _new_origin(options, overrides)
    if origin.seq_len > origin.config.max_length:
        log.info("Raising the model's max_length from %d to %d", origin.config.max_length, origin.seq_len)
        origin.config = origin.config.replace(max_length=origin.seq_len)
    if settings := origin.config.unexportable():
        log.warning("With %s, this model cannot be exported to Hugging Face.", " and ".join(settings))
    return origin


def _saved_origin(options: Options, overrides: dict[str, Any]) -> Origin:
    for name in ("preset", "tokenizer", "vocab_size", "cased"):
        at_most_one(options, "model", name)
    path, folder = open_folder(options.model, with_weights=False)
    config, tokenizer = parts_of(folder, path)
    if tokenizer is None:
        raise InputError(f"{path} has no tokenizer, so it cannot train on text.")
    seq_len = options.seq_len or folder.config["task"]["seq_len"]
    return Origin(config.replace(**overrides), seq_len, options.model, tokenizer, folder.config)


def _new_origin(options: Options, overrides: dict[str, Any]) -> Origin:
    tokenizer = None
    if options.tokenizer not in (None, "wordpiece"):
        at_most_one(options, "tokenizer", "vocab_size")
        if not tf.io.gfile.exists(options.tokenizer):
            raise InputError(f"--tokenizer={options.tokenizer} is not wordpiece, a model folder or a vocab.txt.")
        is_folder = tf.io.gfile.isdir(options.tokenizer)
        tokenizer = (
            load_tokenizer(options.tokenizer)
            if is_folder
            else WordPiece.from_file(options.tokenizer, not options.cased)
        )
    if size := tokenizer.vocab_size if tokenizer else options.vocab_size:
        overrides["vocab_size"] = size
    config = kzoo.models.preset_config(options.preset or DEFAULT_PRESET, **overrides)
    return Origin(config, options.seq_len or min(128, config.max_length), tokenizer=tokenizer)


def learn_tokenizer(
    origin: Origin, options: Options, texts: Iterable[str], fingerprint: str | None = None
) -> Tokenizer:
    """Gives `origin` a tokenizer if it has none. With the texts' `fingerprint`, the vocabulary is cached."""
    if origin.tokenizer is not None:
        return origin.tokenizer
    size, lowercase, folder = origin.config.vocab_size, not options.cased, options.cache_dir or default_cache_dir()
    name = f"vocab-{digest([fingerprint, size, lowercase])[:24]}.txt"
    if fingerprint and tf.io.gfile.exists(os.path.join(folder, name)):
        origin.tokenizer = WordPiece.from_file(os.path.join(folder, name), lowercase)
    else:
        log.info("Learning a vocabulary of %s pieces", f"{size:,}")
        origin.tokenizer = WordPiece.train(texts, size, lowercase)
        if fingerprint:
            make_folder(folder)
            write_files(folder, {name: origin.tokenizer.assets()["vocab.txt"]})
    origin.config = origin.config.replace(vocab_size=origin.tokenizer.vocab_size)
    return origin.tokenizer


def require_fit(origin: Origin, options: Options, rows: int, strategy: tf.distribute.Strategy) -> None:
    """A floor on what a step needs: weights, gradients and optimizer state, then the attention of one micro-batch."""
    config, count = origin.config, origin.config.parameter_count()
    require_memory(12 * count, f"Training {count:,} parameters", "Choose a smaller --preset, or smaller settings.")
    if not tf.config.get_visible_devices("GPU") and not options.tpu:
        per_row = 4 * origin.seq_len * (config.heads * origin.seq_len + config.inner_width + 4 * config.width)
        needed = (
            per_row * rows / options.accumulate / worker_count(strategy) * (1 if options.recompute else config.layers)
        )
        advice = "Try --accumulate or --recompute, or a smaller --batch_size or --seq_len."
        require_memory(needed, f"A step of {rows} rows of {origin.seq_len:,} tokens", advice)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
