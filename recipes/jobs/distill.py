"""Trains a student on a teacher's outputs, and compares the two."""

import dataclasses
import logging
import math
import shlex
from typing import Any

import tensorflow as tf

from kzoo import InputError
from kzoo.data.cache import TokenCache
from kzoo.formats.loading import open_model
from kzoo.formats.stored import Stored
from kzoo.io import Corpus
from kzoo.models import Encoder
from kzoo.tasks import Distiller, Task
from kzoo.tasks.distillation.distiller import objective_for
from kzoo.tasks.distillation.transfer_set import TransferSet
from kzoo.training.cluster import is_chief
from recipes.cli.flags import with_values
from recipes.jobs import distill_report
from recipes.options.distill import DistillOptions
from recipes.runs import batches, devices, folder, training
from recipes.runs.budget import Budget
from recipes.runs.checks import at_most_one, check_sizes, ignore, number_list, read_options, require
from recipes.runs.folder import digest
from recipes.runs.origin import Origin, encoders, generators, origin_of
from recipes.runs.validation import Validation
from recipes.runs.vocabulary import with_tokenizer

log = logging.getLogger("kzoo")

_SETTINGS = "temperature", "label_weight", "augment"  # the flags that are arguments of a Distiller
_DEFAULT_EPOCHS, _LEAST_STEPS = 3, 300
_SHORT_STEPS, _SHORT_MINUTES = 50, 1  # Such a run does not repay compiling its step.


def run(options: DistillOptions) -> None:
    own, cache_dir = options.distillation, options.data.cache_dir
    _check_flags(options)
    strategy = devices.strategy_for(options.devices)

    # Models
    teacher, stored = _teacher(options, strategy)
    origin = _students_origin(options, teacher, stored)
    options = with_values(options, origin.flag_values)
    usual_size = objective_for(teacher).batch_size
    batch_size = batches.batch_size(options.batches, options.step, options.folder, origin.seq_len, strategy, usual_size)
    devices.require_room(origin, batch_size, options.step, options.devices, strategy)

    # Data
    reader = objective_for(teacher).for_reading(teacher, own.label_weight)
    reading = read_options(options.data.reading)
    train = reader.read(options.data.train or "", reading)
    if options.data.valid and reader.validates_on_texts:
        valid = reader.read(options.data.valid, reading, own.valid_target)
    else:
        train, valid = reader.split(train, cache_dir)
    scored = reader.for_scoring(valid)
    if options.data.valid and not reader.validates_on_texts:
        scored = teacher.read_data(options.data.valid, reading, own.valid_target)
    if isinstance(train, TransferSet):
        counts = (f"{count:,}" for count in (len(train), len(train.labelled_rows), len(valid)))
        log.info("Texts: %s for training, of which %s have labels; %s for validation", *counts)
        origin, _ = with_tokenizer(origin, (text for column in train.columns for text in column))

    with strategy.scope():
        student = _student(origin, teacher, options)
        model = Distiller(student, teacher, **{name: getattr(own, name) for name in _SETTINGS})

    settings = {
        "teacher": digest([stored.fingerprint(), teacher.describe()[0]]),
        "train": _fingerprint(train),
        "valid": _fingerprint(valid),
        "batch_size": batch_size,
        **model.settings(),
        **origin.settings(),
        **training.optimizer_settings(options.optimizer, options.seed),
    }
    with folder.claim(options.folder, settings, strategy, origin.tokenizer) as path:
        # Fit
        is_short = options.budget.is_within(_SHORT_STEPS, _SHORT_MINUTES) and not options.devices.tpu
        jit_compile = False if is_short else "auto"
        training.compile_task(model, options.optimizer, options.step, options.seed, jit_compile=jit_compile)
        shape: dict[str, Any] = {"batch_size": batch_size, "fixed_shapes": bool(options.devices.tpu)}
        data = model.make_dataset(train, seed=options.seed, cache_dir=cache_dir, **shape)
        held_out = model.make_dataset(valid, training=False, cache_dir=cache_dir, **shape)
        scores = _fit(model, data, held_out, options, path)

        # Save
        log.info("Comparing the student with the teacher")
        results = {"step": model.run.step, **scores, **distill_report.compared(model, valid, scored, cache_dir)}
        training.save(student, options.command, path, results, distill_report.report(model, results))
    if is_chief(strategy):
        print(f"\nNext:\n  python -m recipes.predict --model={shlex.quote(path)} --input=new_texts.txt")


def _check_flags(options: DistillOptions) -> None:
    own, origin = options.distillation, options.origin
    require(options.command, teacher=own.teacher, train=options.data.train)
    if not (origin.model or origin.preset or own.keep_layers):
        raise InputError("Choose the student: a --model, a --preset, or some of the teacher's layers (--keep_layers).")
    at_most_one(preset=origin.preset, keep_layers=own.keep_layers)
    if own.valid_target:
        require(options.command, valid=options.data.valid)
    if own.label_weight > 1:
        raise InputError(f"--label_weight must be from 0 to 1, not {own.label_weight}.")
    _kept_layers(own.keep_layers)
    check_sizes(options.budget, options.batches)
    folder.check_early(options.folder)


def _kept_layers(text: str | None) -> tuple[int, ...]:
    return tuple(number_list("keep_layers", text, int, "0,2,4"))


def _teacher(options: DistillOptions, strategy: tf.distribute.Strategy) -> tuple[Any, Stored]:
    stored, prefix = open_model(options.distillation.teacher or ""), options.distillation.source_prefix
    with strategy.scope():  # Each replica may run it in the step.
        teacher = stored.build()
    objective = objective_for(teacher)
    unused = [name for name in _SETTINGS if name not in objective.settings_in_use(teacher)]
    ignore(options.command, unused, f"does not apply to this {type(teacher).__name__}")
    if prefix is not None:
        if not teacher.scores_generated_text:
            raise InputError(f"--source_prefix does not apply to a {type(teacher).__name__}.")
        teacher.source_prefix = prefix
    return teacher, stored


def _students_origin(options: DistillOptions, teacher: Task, stored: Stored) -> Origin:
    own, objective, given = options.distillation, objective_for(teacher), options.origin
    if issubclass(objective.task.backbone_kind, Encoder):
        family = encoders(objective.task, given.cased)
    else:
        family = generators(objective.task, given.preset or "", prefix_space=teacher.scores_generated_text)
    if not (given.model or given.preset):
        given = dataclasses.replace(given, model=own.teacher)
    origin = origin_of(family, given, options.data.reading, options.command)
    if origin.config.reads != "text":
        raise InputError(f"The student reads {origin.config.reads}, and the teacher reads text.")
    if origin.tokenizer is None and not (given.tokenizer or given.vocab_size or given.cased):
        config = origin.config.replace(vocab_size=teacher._text_tokenizer.vocab_size)
        origin = dataclasses.replace(origin, tokenizer=teacher.tokenizer, config=config)
    objective.require_tokenizer(origin.tokenizer, teacher)
    # A Hugging Face model's length is the most that it can read, which is seldom worth paying for.
    length = min(family.seq_len, teacher.seq_len) if stored.is_foreign else teacher.seq_len
    seq_len = given.seq_len or min(length, origin.config.max_length)
    return dataclasses.replace(origin, seq_len=seq_len, kept_layers=_kept_layers(own.keep_layers))


def _student(origin: Origin, teacher: Task, options: DistillOptions) -> Any:
    saved = origin.saved if origin.is_same_task else {}
    if not options.origin.model and saved:  # It is made of the teacher, whose settings a flag may have changed.
        saved = saved | teacher.settings()
    settings, keeps_head = objective_for(teacher).student_settings(teacher, saved, origin.config)
    if options.origin.dropout is not None and "dropout" in teacher.settings():
        settings["dropout"] = options.origin.dropout
    return origin.make_task(settings | {"seq_len": origin.seq_len}, options.seed, keeps_head)


def _fingerprint(data: Any) -> str:
    if isinstance(data, TokenCache):
        return data.fingerprint
    if isinstance(data, Corpus):
        return data.fingerprint()
    return digest(vars(data) if isinstance(data, TransferSet) else data)


def _fit(model: Distiller, data: Any, held_out: Any, options: DistillOptions, path: str) -> dict[str, Any]:
    """Trains the student, and returns its loss and its agreement on the validation batches."""

    def score(steps_between: int | None = None) -> dict[str, Any]:
        """During the run, a sample keeps the cost to a few percent."""
        batches = held_out.take(steps_between // 10 + 1) if steps_between else held_out
        return model.evaluate(batches, verbose=0, return_dict=True)

    epoch, monitoring = data.steps_per_epoch, options.monitoring
    budget = Budget(options.budget, epoch, max(_DEFAULT_EPOCHS * epoch, _LEAST_STEPS), len(held_out))
    validation = Validation(score, budget, lambda steps: monitoring.valid_every or max(10, math.ceil(steps / 6)))
    training.fit(model, data, monitoring, path, budget, validation)
    return validation.last or score()
