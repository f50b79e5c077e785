"""Where a training job's model and tokenizer come from."""

import dataclasses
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
from kzoo.io.writing import make_folder, read_file, write_files
from kzoo.models.backbone import BackboneConfig
from kzoo.models.config import require_memory
from kzoo.models.presets import architecture_of, from_config, preset_names
from kzoo.tasks import Task
from kzoo.tokenizers import ByteLevelBPE, Characters, SentencePiece, Tokenizer, WordPiece
from kzoo.training.cluster import worker_count
from kzoo.training.weights import named_weights
from recipes.cli.command import Options
from recipes.runs.setup import at_most_one, digest

log = logging.getLogger("kzoo")

_LEARNERS: dict[str, Any] = {kind.kind: kind for kind in (WordPiece, ByteLevelBPE, SentencePiece, Characters)}


@dataclasses.dataclass(frozen=True)
class Family:
    """The models that a recipe trains."""

    task: type[Task]
    default_preset: str
    tokenizers: dict[str, dict[str, Any]]  # the kinds that it learns, the default first, with their settings


def encoders(task: type[Task], options: Options) -> Family:
    return Family(task, "modern-mini", {"wordpiece": {"lowercase": not getattr(options, "cased", False)}})


def generators(task: type[Task], default_preset: str, prefix_space: bool) -> Family:
    settings = {"prefix_space": prefix_space}
    return Family(task, default_preset, {"bpe": settings, "sentencepiece": settings, "characters": {}})


@dataclasses.dataclass
class Origin:
    """Where a job's model comes from: a `--model` folder, or a `--preset`."""

    family: Family
    config: BackboneConfig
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

    def make_task(self, make: Callable[[Any], Task], seed: int, keep_head: bool) -> Task:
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


def origin_of(options: Options, family: Family, **defaults: Any) -> Origin:
    """Checks the model's flags, and builds nothing. `defaults` are config fields that those flags override."""
    overrides = dict(defaults)
    if options.dropout is not None:
        overrides |= {"dropout": options.dropout, "attention_dropout": options.dropout}
    for setting in options.set:
        key, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"--set takes key=value, as in --set=layers=6, not {setting!r}.")
        overrides[key.strip()] = value.strip()
    origin = (_saved_origin if getattr(options, "model", None) else _new_origin)(options, family, overrides)
    if origin.seq_len > origin.config.max_length:
        log.info("Raising the model's max_length from %d to %d", origin.config.max_length, origin.seq_len)
        origin.config = origin.config.replace(max_length=origin.seq_len)
    if settings := origin.config.unexportable():
        log.warning("With %s, this model cannot be exported to Hugging Face.", " and ".join(settings))
    return origin


def _saved_origin(options: Options, family: Family, overrides: dict[str, Any]) -> Origin:
    for name in ("preset", "tokenizer", "vocab_size", "cased"):
        at_most_one(options, "model", name)
    path, folder = open_folder(options.model, with_weights=False)
    config, tokenizer = parts_of(folder, path)
    if not issubclass(architecture_of(config), family.task.backbone_kind):
        raise InputError(f"{path} is a {architecture_of(config).__name__} model, which {options.recipe} cannot train.")
    if tokenizer is None:
        raise InputError(f"{path} has no tokenizer, so it cannot train on text.")
    seq_len = options.seq_len or folder.config["task"]["seq_len"]
    return Origin(family, config.replace(**overrides), seq_len, options.model, tokenizer, folder.config)


def _new_origin(options: Options, family: Family, overrides: dict[str, Any]) -> Origin:
    preset, presets = options.preset or family.default_preset, preset_names(family.task.backbone_kind)
    if preset not in presets:
        raise InputError(f"There is no preset {preset!r} for {options.recipe}. Choose from {', '.join(presets)}.")
    tokenizer = None
    if options.tokenizer not in (None, *family.tokenizers):
        at_most_one(options, "tokenizer", "vocab_size")
        if tf.io.gfile.isdir(options.tokenizer):
            tokenizer = load_tokenizer(options.tokenizer)
        elif "wordpiece" in family.tokenizers and tf.io.gfile.exists(options.tokenizer):
            tokenizer = WordPiece.from_file(options.tokenizer, **family.tokenizers["wordpiece"])
        else:
            reused = "a model folder or a vocab.txt" if "wordpiece" in family.tokenizers else "or a model folder"
            raise InputError(f"--tokenizer={options.tokenizer} is not {', '.join(family.tokenizers)}, {reused}.")
    if size := tokenizer.vocab_size if tokenizer else options.vocab_size:
        overrides["vocab_size"] = size
    config = kzoo.models.preset_config(preset, **overrides)
    return Origin(family, config, options.seq_len or min(128, config.max_length), tokenizer=tokenizer)


def learn_tokenizer(
    origin: Origin, options: Options, texts: Iterable[str], fingerprint: str | None = None
) -> Tokenizer:
    """Gives `origin` a tokenizer if it has none. With the texts' `fingerprint`, the vocabulary is cached."""
    if origin.tokenizer is not None:
        return origin.tokenizer
    kind = options.tokenizer or next(iter(origin.family.tokenizers))
    size, settings = origin.config.vocab_size, origin.family.tokenizers[kind]
    folder = options.cache_dir or default_cache_dir()
    name = f"vocab-{digest([fingerprint, kind, size, settings])[:24]}.json"
    if fingerprint and tf.io.gfile.exists(os.path.join(folder, name)):
        tokenizer = _LEARNERS[kind].from_config(json.loads(read_file(os.path.join(folder, name))))
    else:
        log.info("Learning a vocabulary of %s", "characters" if kind == "characters" else f"{size:,} pieces")
        tokenizer = _LEARNERS[kind].train(texts, size, **settings)
        if fingerprint:
            make_folder(folder)
            write_files(folder, {name: json.dumps(tokenizer.get_config()).encode()})
    origin.tokenizer, origin.config = tokenizer, origin.config.replace(vocab_size=tokenizer.vocab_size)
    return tokenizer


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
