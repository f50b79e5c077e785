"""Trains a head on an encoder, from a pretrained model or from scratch."""

import dataclasses
import math
import os
import shlex
import statistics
from typing import Any

import tensorflow as tf

from kzoo import InputError
from kzoo.tasks import Classifier, Task
from kzoo.training.cluster import is_chief
from kzoo.training.scores import LOWER_IS_BETTER, MAX_RANKED, rank
from recipes.cli.flags import with_values
from recipes.jobs.classifier_report import report, warn_of_one_label
from recipes.jobs.decisions import check_tuning, tune, warn_of_earlier_decisions
from recipes.jobs.heads import Head, head_class
from recipes.jobs.images import own_sizes, preset_for_images, size_of
from recipes.jobs.labelled import Labelled, columns_of, keep_label_order, read_labelled
from recipes.options.training import ClassifyOptions
from recipes.runs import batches, devices, files, folder, training
from recipes.runs.budget import Budget
from recipes.runs.checks import check_sizes, numbers_by_label, require
from recipes.runs.folder import digest
from recipes.runs.origin import Origin, encoders, origin_of
from recipes.runs.validation import Validation
from recipes.runs.vocabulary import warn_of_unknown_tokens, with_tokenizer

_DEFAULT_EPOCHS, _LEAST_STEPS = 3, 300
_ENOUGH_STEPS = 2000  # for a pretrained model, which gains little from further passes over a large set
_SHORT_STEPS, _SHORT_MINUTES = 50, 1  # such a run does not repay compiling the step for packed batches
_DROPOUT = 0.1  # pretraining may use none, but labelled sets are small


def run(options: ClassifyOptions) -> None:
    options, strategy, origin, head, batch_size = _plan_run(options)

    # Data
    labelled = read_labelled(options.data, options.valid_share, head, options.command)
    train, metrics = labelled.train, head.metrics(labelled.train)
    metric = options.best_metric or ("f1" if "f1" in metrics else "pearson")
    if metric not in metrics:
        raise InputError(f"--best_metric={metric} is not one of this task's: {', '.join(metrics)}.")
    labels = train.labels if options.head.task == "classify" else None
    check_tuning(options.tuning, labels, bool(labels) and train.target == "labels")
    warn_of_earlier_decisions(origin.saved)
    if not head.size:
        texts = train.texts + (train.pairs or [])
        origin, tokenizer = with_tokenizer(origin, texts)
        warn_of_unknown_tokens(tokenizer, {"training texts": texts})

    # The model is built before the folder is claimed, since that checks the remaining flags.
    job = _Job(options, strategy, origin, head, labelled, batch_size, metric)
    prepared = job.prepare(options.seed)
    with folder.claim(options.folder, job.settings(), strategy, origin.tokenizer) as path:
        if keep_label_order(labelled, path):
            prepared = job.prepare(options.seed)

        # Fit
        runs: list[dict[str, Any]] = []
        best = -math.inf, -math.inf
        for seed in range(options.seed, options.seed + options.seeds):
            model, data = job.prepare(seed) if runs else prepared
            own_folder = os.path.join(path, files.SEEDS, str(seed)) if options.seeds > 1 else path
            runs.append(job.fit(model, data, seed, own_folder))
            if (ranked := rank(runs[-1][metric], runs[-1]["loss"], metric in LOWER_IS_BETTER)) > best:
                best, kept, results = ranked, model, runs[-1]

        # Save
        if options.seeds > 1:
            results = results | {"seeds": _spread(runs, metrics)}
            if is_chief(strategy):
                folder.copy_logs(os.path.join(path, files.SEEDS, str(results["seed"])), path)
        results = tune(kept, options.tuning, labelled.valid, results)
        warn_of_one_label(results)
        training.save(kept, options.command, path, results, report(results, metric))
    if is_chief(strategy):
        print(f"\nNext:\n  python -m recipes.predict --model={shlex.quote(path)} {_files_to_predict(options, origin)}")


def _files_to_predict(options: ClassifyOptions, origin: Origin) -> str:
    """Flags for new files like those of training."""
    if origin.config.reads != "text":
        return f"--input=new_{origin.config.reads}"
    if options.head.task == "answer":
        return "--input=questions.json"
    if (extension := os.path.splitext(options.data.train or "")[1].lower()) in (".csv", ".tsv", ".xlsx", ".parquet"):
        return f"--input=new{extension} --output=answers{extension}"
    return "--input=new_texts.txt"


def _plan_run(options: ClassifyOptions) -> tuple[ClassifyOptions, tf.distribute.Strategy, Origin, Head, int]:
    """Checks the flags, and chooses the devices, the architecture, the head and the batch size.

    The options come back with the defaults of the architecture and the head.
    """
    command, task, head_type = options.command, options.head.task, head_class(options.head.task)
    require(command, train=options.data.train, **({"model": options.origin.model} if command.has("model") else {}))
    check_sizes(options.budget, options.batches)
    strategy = devices.strategy_for(options.devices)
    if task in ("classify", "regress"):
        options = with_values(options, {"preset": preset_for_images("vit-tiny", options.origin, options.data)})
    sizes = own_sizes(options.origin, options.data, "number" if task == "regress" else "label")
    family = encoders(head_type.task, options.origin.cased, head_type.seq_len)
    origin = origin_of(family, options.origin, options.data.reading, command, _DROPOUT, sizes)
    options = with_values(options, origin.flag_values)
    options = with_values(options, {"windows": options.head.windows or head_type.windows})
    head = head_type(options.head, options.data.reading, size_of(origin))
    batch_size = batches.batch_size(options.batches, options.step, options.folder, origin.seq_len, strategy)
    folder.check_early(options.folder)
    devices.require_room(origin, batch_size, options.step, options.devices, strategy)
    return options, strategy, origin, head, batch_size


@dataclasses.dataclass(frozen=True)
class _Job:
    """What the runs of all the seeds share."""

    options: ClassifyOptions
    strategy: tf.distribute.Strategy
    origin: Origin
    head: Head
    labelled: Labelled
    batch_size: int
    metric: str

    def settings(self) -> dict[str, Any]:
        """What must stay the same for a run to resume."""
        options = self.options
        return {
            "train": digest(columns_of(self.labelled.train)),
            "valid": digest(columns_of(self.labelled.valid)),
            "train_weights": options.data.train_weights,
            "batch_size": self.batch_size,
            "several_seeds": options.seeds > 1,
            "class_weights": options.head.class_weights,
            "pooling": options.head.pooling,
            "windows": options.head.windows,
            "layer_decay": options.layer_decay,
            "freeze": options.freeze,
            **({"positive_weights": options.positive_weights} if options.positive_weights else {}),
            **self.origin.settings(),
            **training.optimizer_settings(options.optimizer, options.seed),
        }

    def prepare(self, seed: int) -> tuple[Task, tf.data.Dataset]:
        """A compiled model, and its training batches."""
        options, origin, train = self.options, self.origin, self.labelled.train
        arguments, keep_head = self.head.settings(train, origin.saved if origin.is_same_task else {})
        data = self.head.batches(
            train,
            origin.tokenizer,
            arguments,
            seq_len=origin.seq_len,
            windows=options.head.windows,
            batch_size=self.batch_size,
            row_weights=self.labelled.weights,
            fixed_shapes=bool(options.devices.tpu),
            seed=seed,
        )
        if options.budget.is_within(_SHORT_STEPS, _SHORT_MINUTES) and not options.devices.tpu:
            data = data.unpacked()
        dropout = _DROPOUT if options.origin.dropout is None else options.origin.dropout
        with self.strategy.scope():
            model = origin.make_task(arguments | {"dropout": dropout}, seed, keep_head)
        if options.freeze is not None:
            model.backbone.freeze(options.freeze)
        if isinstance(model, Classifier):
            model.decisions = {}  # a user's subclass is rebuilt with those of --model
        own = {"layer_decay": options.layer_decay} | _positive_weights(options)
        training.compile_task(model, options.optimizer, options.step, seed, **own)
        return model, data

    def fit(self, model: Task, data: tf.data.Dataset, seed: int, path: str) -> dict[str, Any]:
        """Leaves the model with its best weights, and returns their scores."""
        valid, monitoring, epoch = self.labelled.valid, self.options.monitoring, data.steps_per_epoch
        steps = (self.origin.epochs or _DEFAULT_EPOCHS) * epoch
        steps = min(steps, max(epoch, _ENOUGH_STEPS)) if self.origin.stored else steps
        budget = Budget(self.options.budget, epoch, max(steps, _LEAST_STEPS), 2 * len(valid) / self.batch_size)
        validation = Validation(
            lambda _: self._scores(model),
            budget,
            # After each epoch, but at least 6 times in a run and, for tiny sets, no more than 20.
            lambda steps: monitoring.valid_every or max(min(epoch, math.ceil(steps / 6)), min(steps // 20, 20)),
            self.metric,
            self.metric in LOWER_IS_BETTER,
            self.options.patience,
        )
        checkpoint = training.fit(model, data, monitoring, path, budget, validation)
        step = checkpoint.best_step if checkpoint.restore_best() else model.run.step
        return {"seed": seed, "step": step, **self._scores(model)}

    def _scores(self, model: Task) -> dict[str, Any]:
        scores = model.score_data(self.labelled.valid)
        if scores[self.metric] is None:
            raise InputError(
                f"These validation examples give no {self.metric}. It needs a label that only some of them have, and "
                f"at most {MAX_RANKED:,} probabilities in all. Choose another --best_metric."
            )
        return scores


def _positive_weights(options: ClassifyOptions) -> dict[str, Any]:
    """The argument of `compile`, if the flag is given."""
    if not (text := options.positive_weights):
        return {}
    if options.head.task != "classify":
        raise InputError(f"--positive_weights is for --task=classify, not {options.head.task}.")
    forms = "balanced, a number, or a list such as refund=10,bug=2"
    return {"positive_weights": text if text == "balanced" else numbers_by_label("positive_weights", text, forms)}


def _spread(runs: list[dict[str, Any]], names: tuple[str, ...]) -> dict[str, Any]:
    columns = {name: [run[name] for run in runs] for name in names if runs[0][name] is not None}
    return {
        name: {"mean": statistics.mean(values), "std": statistics.stdev(values), "values": values}
        for name, values in columns.items()
    }
