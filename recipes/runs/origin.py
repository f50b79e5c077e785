"""Where a training job's model and tokenizer come from."""

import dataclasses
import logging
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

import kzoo
from kzoo import InputError
from kzoo.choices import learned_tokenizers
from kzoo.formats.embeddings import width_of
from kzoo.formats.huggingface.repository import is_hub_name
from kzoo.formats.loading import load_tokenizer, open_model
from kzoo.formats.stored import Stored
from kzoo.io import ReadOptions
from kzoo.models.backbone import BackboneConfig
from kzoo.models.presets import architecture_of, from_config, preset_names
from kzoo.tasks import Task
from kzoo.tasks.new_words import Words, most_useful_words, with_words
from kzoo.tasks.task import DEFAULT_SEQ_LEN
from kzoo.tokenizers import Tokenizer, WordPiece
from kzoo.training.weights import named_weights
from recipes.cli.command import Options
from recipes.runs.setup import at_most_one, ignore, ignore_text_flags, read_options, settings_of, typed_flags

log = logging.getLogger("kzoo")

_WHY_NOT = {
    ("linformer-mini", "causal_lm"): ", since a low-rank projection cannot be causal",
    ("vit-tiny", "seq2seq"): "; captioner-tiny has its patches before a decoder",
}


@dataclasses.dataclass(frozen=True)
class Family:
    """The models that a recipe trains."""

    task: type[Task]
    default_preset: str
    tokenizers: dict[str, dict[str, Any]]  # the kinds that it learns, the default first, with their settings
    seq_len: int = DEFAULT_SEQ_LEN

    @property
    def reads(self) -> list[str]:
        """No kind of file holds vectors."""
        return [name for name in self.task.can_read if name != "vectors"]


def encoders(task: type[Task], options: Options, seq_len: int = DEFAULT_SEQ_LEN) -> Family:
    settings = {"lowercase": not getattr(options, "cased", False)}
    return Family(task, "modern-mini", learned_tokenizers("encoders", **settings), seq_len)


def generators(task: type[Task], default_preset: str, prefix_space: bool) -> Family:
    return Family(task, default_preset, learned_tokenizers("generators", prefix_space=prefix_space))


@dataclasses.dataclass
class Origin:
    """Where a job's model comes from: a `--model`, or a `--preset`."""

    family: Family
    config: BackboneConfig
    seq_len: int
    stored: Stored | None = None
    tokenizer: Tokenizer | None = None  # None until one is learned
    new_words: Words = dataclasses.field(default_factory=list)
    embeddings: tuple[str, ReadOptions] | None = None  # what a new model's table starts from
    epochs: int | None = None  # its architecture's default budget, if it has one

    @property
    def saved(self) -> dict[str, Any]:
        """The kind and the settings of the task that `--model` is."""
        return self.stored.task if self.stored else {}

    def add_words(self, texts: Iterable[str], count: int) -> Tokenizer:
        if self.saved.get("kind") != "masked_lm" or self.tokenizer is None:
            raise InputError("--add_words needs a --model that is a masked LM. A new vocabulary has the words already.")
        self.new_words = most_useful_words(self.tokenizer, texts, count)
        self.tokenizer = self.tokenizer.with_words(self.new_words)
        return self.tokenizer

    def settings(self) -> dict[str, Any]:
        """What must stay the same for a run to resume."""
        return {
            "model": self.stored and self.stored.fingerprint(),
            "tokenizer": self.tokenizer and self.tokenizer.fingerprint(),
            "seq_len": self.seq_len,
            "embeddings": self.embeddings and self.embeddings[0],
            **dataclasses.asdict(self.config),
        }

    def make_task(self, make: Callable[[Any], Task], seed: int, keep_head: bool) -> Task:
        keras.utils.set_random_seed(seed)
        if self.stored is None:
            task = make(from_config(self.config))
            if self.embeddings:
                kzoo.start_embeddings(task, *self.embeddings)
            return task
        earlier: Any = self.stored.build(**dataclasses.asdict(self.config))
        earlier = with_words(earlier, self.new_words) if self.new_words else earlier
        task = make(earlier.backbone)
        if not keep_head:
            log.info("Starting a fresh head on the backbone of --model, in place of its %s", type(earlier).__name__)
            return task
        old = named_weights(earlier)
        for name, weight in named_weights(task).items():
            if name not in old:
                log.info("Starting afresh: %s", name)
            elif old[name] is not weight:
                weight.assign(old[name])
        return task


def origin_of(options: Options, family: Family, least_dropout: float = 0.0, **defaults: Any) -> Origin:
    """Checks the model's flags, and builds nothing. Flags that were not given get the architecture's own defaults.

    `defaults` are config fields that the flags override.
    """
    given = settings_of(options)
    origin = (_saved_origin if getattr(options, "model", None) else _new_origin)(options, family, defaults | given)
    if options.dropout is not None:
        rates = [name for name in vars(origin.config) if name.endswith("dropout") and name not in given]
        origin.config = origin.config.replace(**dict.fromkeys(rates, options.dropout))
    elif "dropout" not in given:
        origin.config = origin.config.replace(dropout=max(origin.config.dropout, least_dropout))
    _take_defaults(options, origin)
    if origin.seq_len > origin.config.max_length:
        log.info("Raising the model's max_length from %d to %d", origin.config.max_length, origin.seq_len)
        origin.config = origin.config.replace(max_length=origin.seq_len)
    if settings := origin.config.unexportable():
        log.warning("With %s, this model cannot be exported to Hugging Face.", " and ".join(settings))
    return origin


def _take_defaults(options: Options, origin: Origin) -> None:
    typed = typed_flags(options)
    sizes = {"batch_size", "batch_tokens"}
    typed = typed | sizes if any(getattr(options, name, None) for name in sizes) else typed - sizes
    defaults = origin.config.training_defaults()
    origin.epochs = defaults.pop("epochs", None)
    if origin.stored:
        defaults |= {"tokenizer": None, "seq_len": origin.seq_len}
    defaults |= {"turns": origin.saved["turns"]} if "turns" in origin.saved else {}
    vars(options).update({name: x for name, x in defaults.items() if name not in typed and hasattr(options, name)})
    origin.seq_len = options.seq_len or origin.seq_len


def _saved_origin(options: Options, family: Family, overrides: dict[str, Any]) -> Origin:
    for name in ("preset", "tokenizer", "vocab_size", "cased", "embeddings"):
        at_most_one(options, "model", name)
    path, stored = options.model, open_model(options.model)
    config, tokenizer = stored.config, stored.tokenizer
    ignore_text_flags(options, config)
    if not issubclass(architecture_of(config), family.task.backbone_kind) or config.reads not in family.reads:
        raise InputError(f"{path} is a {architecture_of(config).__name__} model, which {options.recipe} cannot train.")
    if tokenizer is None and config.vocab_size:
        raise InputError(f"{path} has no tokenizer, so it cannot train on text.")
    # A published model's length is the most that it can read, which is seldom worth paying for in training.
    own = min(family.seq_len, config.max_length)
    seq_len = options.seq_len or (own if stored.is_foreign else stored.task.get("seq_len", own))
    if family.seq_len != DEFAULT_SEQ_LEN and stored.task.get("kind") != family.task.kind:
        seq_len = options.seq_len or own
    return Origin(family, config.replace(**overrides), seq_len, stored, tokenizer)


def _new_origin(options: Options, family: Family, overrides: dict[str, Any]) -> Origin:
    preset, presets = options.preset or family.default_preset, preset_names(family.task.backbone_kind, family.reads)
    if preset not in presets:
        why = _WHY_NOT.get((preset, family.task.kind), "")
        raise InputError(f"There is no preset {preset!r} for {options.recipe}{why}. Choose from {', '.join(presets)}.")
    ignore_text_flags(options, kzoo.models.preset_config(preset))
    tokenizer = None
    if options.tokenizer not in (None, *family.tokenizers):
        at_most_one(options, "tokenizer", "vocab_size")
        is_name = "/" in options.tokenizer and is_hub_name(options.tokenizer)  # a bare word is a misspelled kind
        if tf.io.gfile.isdir(options.tokenizer) or is_name:
            ignore(options, ["cased"], "is for a new vocabulary or a vocab.txt")
            tokenizer = load_tokenizer(options.tokenizer)
        elif "wordpiece" in family.tokenizers and tf.io.gfile.exists(options.tokenizer):
            tokenizer = WordPiece.from_file(options.tokenizer, **family.tokenizers["wordpiece"])
        else:
            reused = (
                "a vocab.txt, " * ("wordpiece" in family.tokenizers) + "a model folder, or a hub name with its owner"
            )
            raise InputError(f"--tokenizer={options.tokenizer} is not {', '.join(family.tokenizers)}, {reused}.")
    if size := tokenizer.vocab_size if tokenizer else options.vocab_size:
        overrides["vocab_size"] = size
    config = kzoo.models.preset_config(preset, **overrides)
    origin = Origin(family, config, options.seq_len or min(family.seq_len, config.max_length), tokenizer=tokenizer)
    if options.embeddings:
        origin.embeddings = options.embeddings, read_options(options)
        width = width_of(*origin.embeddings)
        if hasattr(config, "embedding_width") and "embedding_width" not in overrides:
            origin.config = config.replace(embedding_width=width)
    return origin
