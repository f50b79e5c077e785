"""Trains a head on an encoder, from a pretrained model or from scratch."""

import math
import os
import shlex
import statistics
from typing import Any

import tensorflow as tf

from kzoo import InputError
from kzoo.tasks import Task
from kzoo.training.cluster import is_chief
from kzoo.training.scores import LOWER_IS_BETTER, rank
from recipes.cli.command import Options
from recipes.jobs.classifier_report import report, warn_of_one_label
from recipes.jobs.heads import Head, head_for
from recipes.jobs.labelled import Labelled, columns_of, keep_label_order, read_labelled
from recipes.jobs.pictures import own_sizes, size_of, take_preset_for_images
from recipes.runs import files, folder, setup, training
from recipes.runs.budget import Budget
from recipes.runs.memory import require_room
from recipes.runs.origin import Origin, encoders, origin_of
from recipes.runs.validation import Validation
from recipes.runs.vocabulary import learn_tokenizer, warn_of_unknown_tokens

_DEFAULT_EPOCHS, _LEAST_STEPS = 3, 300
_ENOUGH_STEPS = 2000  # for a pretrained model, which gains little from further passes over a large set
_DROPOUT = 0.1  # pretraining may use none, but labelled sets are small


def run(options: Options) -> None:
    setup.require(options, "train", *(["model"] if hasattr(options, "model") else []))
    strategy = setup.strategy_for(options)
    head = head_for(options)
    take_preset_for_images(options, "vit-tiny")
    sizes = own_sizes(options, "number" if options.task == "regress" else "label")
    origin = origin_of(options, encoders(head.task, options, head.seq_len), least_dropout=_DROPOUT, **sizes)
    head.size, options.windows = size_of(origin), options.windows or head.windows
    rows = setup.batch_size(options, origin.seq_len, strategy)
    folder.check_early(options)
    require_room(origin, options, rows, strategy)
    labelled = read_labelled(options, head)
    train, valid = labelled.train, labelled.valid
    metrics = head.metrics(train)
    metric = options.best_metric or ("f1" if "f1" in metrics else "pearson")
    if metric not in metrics:
        raise InputError(f"--best_metric={metric} is not one of this task's: {', '.join(metrics)}.")
    if not head.size:
        texts = train.texts + (getattr(train, "pairs", None) or [])
        warn_of_unknown_tokens(learn_tokenizer(origin, options, texts), {"training texts": texts})

    settings = {
        "train": setup.digest(columns_of(train)),
        "valid": setup.digest(columns_of(valid)),
        "train_weights": options.train_weights,
        "batch_size": rows,
        "several_seeds": options.seeds > 1,
        **{
            name: getattr(options, name, None)
            for name in ("class_weights", "pooling", "windows", "layer_decay", "freeze")
        },
        **origin.settings(),
        **training.optimizer_settings(options),
    }
    job = _Job(head, strategy, origin, labelled, rows, metric)
    prepared = job.prepare(options.seed)  # before the folder is claimed, since it checks the remaining flags
    with folder.claim(options, settings, strategy, origin.tokenizer) as path:
        if keep_label_order(labelled, path):
            prepared = job.prepare(options.seed)
        runs: list[dict[str, Any]] = []
        best = -math.inf, -math.inf
        for seed in range(options.seed, options.seed + options.seeds):
            model, data = job.prepare(seed) if runs else prepared
            runs.append(
                job.train(model, data, seed, os.path.join(path, files.SEEDS, str(seed)) if options.seeds > 1 else path)
            )
            if (ranked := rank(runs[-1][metric], runs[-1]["loss"], metric in LOWER_IS_BETTER)) > best:
                best, kept, results = ranked, model, runs[-1]
        if options.seeds > 1:
            results = results | {"seeds": _spread(runs, metrics)}
            if is_chief(strategy):
                folder.copy_logs(os.path.join(path, files.SEEDS, str(results["seed"])), path)
        warn_of_one_label(results)
        training.publish(kept, options, path, results, report(results, metric))
    if is_chief(strategy):
        file = (
            "questions.json"
            if options.task == "answer"
            else f"new_{origin.config.reads}"
            if head.size
            else "new_texts.txt"
        )
        print(f"\nNext:\n  python -m recipes.predict --model={shlex.quote(path)} --input={file}")


class _Job:
    """What the runs of all the seeds share."""

    def __init__(
        self,
        head: Head,
        strategy: tf.distribute.Strategy,
        origin: Origin,
        labelled: Labelled,
        rows: int,
        metric: str,
    ) -> None:
        self._head, self._options, self._strategy, self._origin = head, head.options, strategy, origin
        self._train, self._valid, self._row_weights = labelled.train, labelled.valid, labelled.row_weights
        self._rows, self._metric = rows, metric

    def prepare(self, seed: int) -> tuple[Task, tf.data.Dataset]:
        options, origin, head = self._options, self._origin, self._head
        tokenizer: Any = origin.tokenizer
        settings, keep_head = head.settings(self._train, origin.saved)
        data = head.batches(
            self._train,
            tokenizer,
            settings,
            seq_len=origin.seq_len,
            windows=options.windows,
            batch_size=self._rows,
            row_weights=self._row_weights,
            fixed_shapes=bool(options.tpu),
            seed=seed,
        )
        settings["dropout"] = _DROPOUT if options.dropout is None else options.dropout
        with self._strategy.scope():
            model: Any = origin.make_task(lambda backbone: head.task(backbone, tokenizer, **settings), seed, keep_head)
        if getattr(options, "freeze", None) is not None:
            model.backbone.freeze(options.freeze)
        training.compile_task(model, options, seed, layer_decay=options.layer_decay)
        return model, data

    def train(self, model: Task, data: tf.data.Dataset, seed: int, path: str) -> dict[str, Any]:
        """Leaves the model with its best weights, and returns their scores."""
        options, epoch = self._options, data.steps_per_epoch
        steps = (self._origin.epochs or _DEFAULT_EPOCHS) * epoch
        steps = min(steps, max(epoch, _ENOUGH_STEPS)) if self._origin.stored else steps
        budget = Budget(options, epoch, max(steps, _LEAST_STEPS), 2 * len(self._valid) / self._rows)
        validation = Validation(
            lambda _: model.score_data(self._valid),
            budget,
            # After each epoch, but at least 6 times in a run and, for tiny sets, no more than 20.
            lambda steps: options.valid_every or max(min(epoch, math.ceil(steps / 6)), min(steps // 20, 20)),
            self._metric,
            self._metric in LOWER_IS_BETTER,
            options.patience,
        )
        checkpoint = training.fit(model, data, options, path, budget, validation)
        step = checkpoint.best_step if checkpoint.restore_best() else model.run.step
        return {"seed": seed, "step": step, **model.score_data(self._valid)}


def _spread(runs: list[dict[str, Any]], names: tuple[str, ...]) -> dict[str, Any]:
    columns = {name: [run[name] for run in runs] for name in names}
    return {
        name: {"mean": statistics.mean(values), "std": statistics.stdev(values), "values": values}
        for name, values in columns.items()
    }
