"""Where a training job's model and tokenizer come from."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import keras

import kzoo
from kzoo import InputError
from kzoo.choices import learned_tokenizers
from kzoo.formats.embeddings import vector_size_of
from kzoo.formats.huggingface.repository import is_hub_name
from kzoo.formats.loading import load_tokenizer, open_model
from kzoo.formats.stored import Stored, unbuildable
from kzoo.io import ReadOptions
from kzoo.io.storage.writing import exists, is_folder
from kzoo.models.backbone import BackboneConfig
from kzoo.models.presets import architecture_of, from_config, preset_names
from kzoo.tasks import CausalLM, MaskedLM, Seq2Seq, Task, keep_layers
from kzoo.tasks.new_words import Words, most_useful_words, with_words
from kzoo.tasks.quantization import hold_as_stored, int8_layers
from kzoo.tasks.registry import is_built_in, setting_names, task_class
from kzoo.tasks.task import DEFAULT_SEQ_LEN
from kzoo.tokenizers import Tokenizer, WordPiece
from kzoo.training.weights import named_layers, named_weights
from recipes.cli.flags import with_values
from recipes.options.common import Command, ReadingOptions
from recipes.options.runs import LoraOptions, OriginOptions
from recipes.runs.checks import at_most_one, config_overrides, ignore, ignore_text_flags, read_options
from recipes.runs.lora import check_lora, continues_adapters, enable_lora, lora_settings

log = logging.getLogger("kzoo")

_WHY_NOT: dict[tuple[str, type[Task]], str] = {
    ("linformer-mini", CausalLM): ", since a low-rank projection cannot be causal",
    ("vit-tiny", Seq2Seq): "; captioner-tiny has its patches before a decoder",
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


def encoders(task: type[Task], cased: bool, seq_len: int = DEFAULT_SEQ_LEN) -> Family:
    return Family(task, "modern-mini", learned_tokenizers("encoders", lowercase=not cased), seq_len)


def generators(task: type[Task], default_preset: str, prefix_space: bool) -> Family:
    return Family(task, default_preset, learned_tokenizers("generators", prefix_space=prefix_space))


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a job's model comes from: a `--model`, or a `--preset`."""

    family: Family
    config: BackboneConfig
    seq_len: int
    stored: Stored | None = None
    tokenizer: Tokenizer | None = None  # None until one is learned
    tokenizer_kind: str | None = None  # of the one to learn, if it is not the family's default
    new_words: Words = dataclasses.field(default_factory=list)
    embeddings: tuple[str, ReadOptions] | None = None  # what a new model's embeddings are initialized from
    epochs: int | None = None  # its architecture's default budget, if it has one
    # The values that this model gives to flags: its own defaults, and the usual ones of the flags that it ignores.
    flag_values: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    lora: LoraOptions = dataclasses.field(default_factory=LoraOptions)
    dtype: str | None = None  # of the frozen weights
    kept_layers: tuple[int, ...] = ()  # if the model has only some of the layers of `stored`

    @property
    def saved(self) -> dict[str, Any]:
        """The settings of the task that `--model` is, including any that a subclass's constructor leaves out."""
        return self.stored.task | self.stored.task.get("attributes", {}) if self.stored else {}

    @property
    def is_same_task(self) -> bool:
        """Whether `--model` is the task that the recipe trains, or a subclass of it."""
        return self.stored is not None and issubclass(_class_of(self.stored), self.family.task)

    def with_words(self, texts: Iterable[str], count: int) -> tuple["Origin", Tokenizer]:
        """This origin and its tokenizer, with the most useful words of `texts` added."""
        if not (self.stored and issubclass(_class_of(self.stored), MaskedLM)) or self.tokenizer is None:
            raise InputError("--add_words needs a --model that is a masked LM. A new vocabulary has the words already.")
        if self.lora.lora_rank:
            raise InputError(
                "--add_words needs the embeddings to train, and --lora_rank freezes them. Give one of them."
            )
        words = most_useful_words(self.tokenizer, texts, count)
        tokenizer = self.tokenizer.with_words(words)
        return dataclasses.replace(self, tokenizer=tokenizer, new_words=words), tokenizer

    def settings(self) -> dict[str, Any]:
        """What must stay the same for a run to resume."""
        return {
            "model": self.stored and self.stored.fingerprint(),
            "tokenizer": self.tokenizer and self.tokenizer.fingerprint(),
            "seq_len": self.seq_len,
            "embeddings": self.embeddings and self.embeddings[0],
            **dataclasses.asdict(self.config),
            **lora_settings(self.lora, self.dtype),
            **({"keep_layers": self.kept_layers} if self.kept_layers else {}),
        }

    def make_task(self, settings: dict[str, Any], seed: int, keep_head: bool) -> Any:
        """Builds the family's task with these arguments. A `--model` that keeps its head keeps a user's subclass."""
        keras.utils.set_random_seed(seed)
        task = self._task(settings, keep_head)
        if self.dtype == "int8":
            task.quantize("int8")
        if not task.backbone.lora_enabled:
            enable_lora(task, self.lora)
        return task

    def _task(self, settings: dict[str, Any], keep_head: bool) -> Any:
        if self.stored is None:
            task = self.family.task(from_config(self.config), self.tokenizer, **settings)
            if self.embeddings:
                kzoo.start_embeddings(task, *self.embeddings)
            return task
        dtype = "float32" if not self.lora.lora_rank else None if self.dtype == "int8" else self.dtype
        earlier: Any = self.stored.build(dtype, **dataclasses.asdict(self.config))
        if earlier.backbone.lora_enabled and (self.kept_layers or not continues_adapters(earlier, self.lora)):
            log.info("Merging the LoRA adapters of --model into its weights")
            earlier.backbone.merge_lora()
        earlier = keep_layers(earlier, self.kept_layers) if self.kept_layers else earlier
        earlier = with_words(earlier, self.new_words) if self.new_words else earlier
        if keep_head and self.is_same_task and not is_built_in(type(earlier)):
            task = _rebuilt(earlier, self.tokenizer, settings)
        else:
            task = self.family.task(earlier.backbone, self.tokenizer, **settings)
        if not keep_head:
            log.info("Starting a fresh head on the backbone of --model, in place of its %s", type(earlier).__name__)
            return task
        hold_as_stored(task, int8_layers(earlier).keys() & named_layers(task).keys(), None)
        old = named_weights(earlier)
        for name, weight in named_weights(task).items():
            if name not in old:
                log.info("Starting afresh: %s", name)
            elif old[name] is not weight:
                weight.assign(keras.ops.cast(old[name], weight.dtype))
        return task


def _class_of(stored: Stored) -> type[Task]:
    try:
        return task_class(stored.task["kind"])
    except (KeyError, InputError) as error:
        raise unbuildable(stored.source, error) from None


def _rebuilt(earlier: Task, tokenizer: Tokenizer | None, settings: dict[str, Any]) -> Task:
    """A task of the same subclass, on the same backbone, with `settings` in place of its own."""
    arguments = earlier.settings()
    attributes = arguments.pop("attributes", {})
    values = arguments | attributes
    # The subclass may pass some arguments to its base class itself, so it gets only those that change.
    changed = {name: value for name, value in settings.items() if value is not None and value != values.get(name)}
    names, others = setting_names(type(earlier), {*arguments, *changed})
    values |= changed
    own = {name: values[name] for name in names if name in values}  # `settings` may leave out one that is unused
    own["attributes"] = {name: values[name] for name in others if name in values}
    return type(earlier).from_settings(earlier.backbone, tokenizer, **own)


def origin_of(
    family: Family,
    options: OriginOptions,
    reading: ReadingOptions,
    command: Command,
    least_dropout: float = 0.0,
    defaults: Mapping[str, Any] | None = None,
) -> Origin:
    """Checks the model's flags, and builds nothing. `defaults` are config fields that the flags override."""
    check_lora(options.lora, options.dtype)
    given = config_overrides(options)
    overrides = {**(defaults or {}), **given}
    if options.model:
        origin = _saved_origin(options.model, family, options, command, overrides)
    else:
        origin = _new_origin(family, options, reading, command, overrides)

    if options.lora.lora_rank and not origin.stored:
        raise InputError("--lora_rank adapts a trained model. Give --model.")
    if origin.stored and origin.stored.int8_layers and not options.lora.lora_rank:
        raise InputError(f"{options.model} is quantized, so only adapters on it can be trained. Give --lora_rank.")
    origin, config = dataclasses.replace(origin, lora=options.lora, dtype=options.dtype), origin.config
    if options.dropout is not None:
        names = [name for name in dataclasses.asdict(config) if name.endswith("dropout") and name not in given]
        config = config.replace(**dict.fromkeys(names, options.dropout))
    elif "dropout" not in given:
        config = config.replace(dropout=max(config.dropout, least_dropout))

    own_defaults = config.training_defaults()
    epochs = own_defaults.pop("epochs", None)
    values = {**origin.flag_values, **_flag_defaults(origin, own_defaults, command)}
    options = with_values(options, values)
    seq_len = options.seq_len or origin.seq_len
    if seq_len > config.max_length:
        log.info("Raising the model's max_length from %d to %d", config.max_length, seq_len)
        config = config.replace(max_length=seq_len)
    if settings := config.unexportable():
        log.warning("With %s, this model cannot be exported to Hugging Face.", " and ".join(settings))
    return dataclasses.replace(
        origin, config=config, seq_len=seq_len, tokenizer_kind=options.tokenizer, epochs=epochs, flag_values=values
    )


def _flag_defaults(origin: Origin, defaults: dict[str, Any], command: Command) -> dict[str, Any]:
    """The model's own values for those of the recipe's flags that were not given."""
    given, sizes = command.given, {"batch_size", "batch_tokens"}
    ignored = origin.flag_values.keys()
    given = given | sizes if (given & sizes) - ignored else given - sizes  # either flag sets the size of a batch
    if origin.stored:
        defaults = defaults | {"tokenizer": None, "seq_len": origin.seq_len}
    if "turns" in origin.saved:
        defaults = defaults | {"turns": origin.saved["turns"]}
    return {name: value for name, value in defaults.items() if command.has(name) and name not in given}


def _saved_origin(
    path: str, family: Family, options: OriginOptions, command: Command, overrides: dict[str, Any]
) -> Origin:
    at_most_one(model=path, preset=options.preset)
    at_most_one(model=path, tokenizer=options.tokenizer)
    at_most_one(model=path, vocab_size=options.vocab_size)
    at_most_one(model=path, cased=options.cased)
    at_most_one(model=path, embeddings=options.embeddings)
    stored = open_model(path)
    config, tokenizer = stored.config, stored.tokenizer
    ignored = ignore_text_flags(command, config)
    options = with_values(options, ignored)
    if not issubclass(architecture_of(config), family.task.backbone_kind) or config.reads not in family.reads:
        raise InputError(f"{path} is a {architecture_of(config).__name__} model, which {command.recipe} cannot train.")
    if tokenizer is None and config.vocab_size:
        raise InputError(f"{path} has no tokenizer, so it cannot train on text.")
    usual = min(family.seq_len, config.max_length)
    origin = Origin(family, config.replace(**overrides), usual, stored, tokenizer, flag_values=ignored)
    # A Hugging Face model's length is the most that it can read, which is seldom worth paying for in training.
    keeps_length = not stored.is_foreign and (family.seq_len == DEFAULT_SEQ_LEN or origin.is_same_task)
    own = origin.saved.get("seq_len", usual) if keeps_length else usual
    return dataclasses.replace(origin, seq_len=options.seq_len or own)


def _new_origin(
    family: Family, options: OriginOptions, reading: ReadingOptions, command: Command, overrides: dict[str, Any]
) -> Origin:
    preset, presets = options.preset or family.default_preset, preset_names(family.task.backbone_kind, family.reads)
    if preset not in presets:
        why = _WHY_NOT.get((preset, family.task), "")
        raise InputError(f"There is no preset {preset!r} for {command.recipe}{why}. Choose from {', '.join(presets)}.")
    ignored = ignore_text_flags(command, kzoo.models.preset_config(preset))
    options, reading = with_values(options, ignored), with_values(reading, ignored)
    tokenizer = _reused_tokenizer(family, options, command)
    if size := tokenizer.vocab_size if tokenizer else options.vocab_size:
        overrides = overrides | {"vocab_size": size}
    config, embeddings = kzoo.models.preset_config(preset, **overrides), None
    if options.embeddings:
        embeddings = options.embeddings, read_options(reading)
        width = vector_size_of(*embeddings)
        if "embedding_width" in dataclasses.asdict(config) and "embedding_width" not in overrides:
            config = config.replace(embedding_width=width)
    seq_len = options.seq_len or min(family.seq_len, config.max_length)
    return Origin(family, config, seq_len, tokenizer=tokenizer, embeddings=embeddings, flag_values=ignored)


def _reused_tokenizer(family: Family, options: OriginOptions, command: Command) -> Tokenizer | None:
    """The tokenizer that `--tokenizer` names, or None if one is to be learned."""
    source = options.tokenizer
    if source is None or source in family.tokenizers:
        return None
    at_most_one(tokenizer=source, vocab_size=options.vocab_size)
    if is_folder(source) or ("/" in source and is_hub_name(source)):  # A bare word is a misspelled kind.
        ignore(command, ["cased"], "is for a new vocabulary or a vocab.txt")
        return load_tokenizer(source)
    if "wordpiece" in family.tokenizers and exists(source):
        return WordPiece.from_file(source, **family.tokenizers["wordpiece"])
    reused = "a vocab.txt, " * ("wordpiece" in family.tokenizers) + "a model folder, or a hub name with its owner"
    raise InputError(f"--tokenizer={source} is not {', '.join(family.tokenizers)}, {reused}.")
