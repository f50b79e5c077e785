"""Ranks a model's heads, removes the least needed, and perhaps fine-tunes what is left."""

import json
import logging
import os
import shlex
import statistics
import time
from typing import Any

import tensorflow as tf

from kzoo import InputError, analysis
from kzoo.analysis.reading import require_heads
from kzoo.formats.loading import open_model
from kzoo.io.storage.writing import read_file
from recipes.cli.command import Options
from recipes.jobs.trials import Trial, trial_for
from recipes.runs import files, folder, setup, training
from recipes.runs.budget import Budget
from recipes.runs.curves import draw_pruning
from recipes.runs.validation import Validation

log = logging.getLogger("kzoo")

_CURVE = (0, 0.2, 0.4, 0.6, 0.8)  # the fractions of heads removed
_TURNS = 5


def run(options: Options) -> None:
    setup.require(options, "model")
    setup.at_most_one(options, "steps", "epochs", "minutes")
    is_tuned = bool(options.steps or options.epochs or options.minutes)
    if not is_tuned:
        tuning = ["optimizer", "learning_rate", "schedule", "warmup", "valid_every", "checkpoint_every"]
        setup.ignore(options, tuning, "is for fine-tuning, which needs --steps, --epochs or --minutes")
    if not options.remove < 1:
        raise InputError(f"--remove is a fraction of the heads, such as 0.4, not {options.remove:g}.")
    folder.check_early(options)
    model = setup.load_for_text(options)
    require_heads(model, "Pruning")
    heads = len(model.backbone.heads())
    count, most = round(options.remove * heads), heads - sum(map(len, model.backbone.attentions().values()))
    if not 1 <= count <= most:
        raise InputError(
            f"--remove={options.remove:g} is {count} of the model's {heads} heads. At least one must go and, since "
            f"each attention keeps one, at most {most}."
        )
    trial = trial_for(model, options)
    settings = {
        "model": open_model(options.model).fingerprint(),
        "data": trial.fingerprint,
        "seq_len": trial.batches.metadata.seq_len,
        **{name: getattr(options, name) for name in ("remove", "method", "ranking_steps", "batch_size")},
        **training.optimizer_settings(options),
    }
    with folder.claim(options, settings, tf.distribute.get_strategy(), model.tokenizer) as path:
        order, curve = _ranked(model, trial, options, path, count)
        pruned = analysis.remove_heads(model, order[:count])
        scores = _fine_tune(pruned, trial, options, path) if is_tuned else curve[heads - count]
        metric, points = trial.metric, {kept: found[trial.metric] for kept, found in curve.items()}
        plot = draw_pruning(points, heads - count, scores[metric] if is_tuned else None, metric)
        files.manifest_of(path).write({files.PRUNING_CURVE: plot})
        results = scores | {"heads": heads - count, "parameters": pruned.count_params()}
        results |= {"speed_up": _speed_up(model, pruned, trial), "before": curve[heads]}
        lines = [
            f"Heads: {heads - count} of {heads}. Parameters: {pruned.count_params():,} of {model.count_params():,}",
            f"Validation {metric}: {points[heads]:.4g} with all heads, {points[heads - count]:.4g} after pruning"
            + f", {scores[metric]:.4g} after fine-tuning" * is_tuned,
            f"Speed: {results['speed_up']:.2f} times the original's, on this machine",
        ]
        training.publish(pruned, options, path, results, "\n".join(lines))
    print(f"Its quality by the heads kept is in {shlex.quote(os.path.join(path, files.PRUNING_CURVE))}")


def _ranked(
    model: Any, trial: Trial, options: Options, path: str, count: int
) -> tuple[list[str], dict[int, dict[str, Any]]]:
    """The heads in the order of removal, and the scores by the number kept. A resumed run finds both in its folder."""
    if not tf.io.gfile.exists(file := os.path.join(path, files.PRUNING)):
        heads, curve = len(model.backbone.heads()), {}
        log.info("Ranking %d heads on %s batches", heads, f"{options.ranking_steps:,}")
        settings = {"method": options.method, "steps": options.ranking_steps, "seed": options.seed}
        order = analysis.rank_heads(model, trial.batches, remove=count / heads, **settings)
        for removed in sorted({count, *(min(round(fraction * heads), len(order)) for fraction in _CURVE)}):
            scores = curve[heads - removed] = trial.score(analysis.remove_heads(model, order[:removed]))
            log.info("%d heads: %s %.4g", heads - removed, trial.metric, scores[trial.metric])
        files.write_json(path, files.PRUNING, {"order": list(map(str, order)), "scores_by_heads_kept": curve})
    stored = json.loads(read_file(file))
    return stored["order"], {int(kept): scores for kept, scores in stored["scores_by_heads_kept"].items()}


def _fine_tune(model: Any, trial: Trial, options: Options, path: str) -> dict[str, Any]:
    """Keeps the last weights, so that the validation data chooses nothing."""
    seq_len = model.seq_len
    training.compile_task(model, options, options.seed)
    budget = Budget(options, trial.batches.steps_per_epoch, 0)
    validation = Validation(
        lambda _: trial.score(model),
        budget,
        lambda steps: options.valid_every or steps,
        trial.metric,
        trial.metric == "loss",
    )
    training.fit(model, trial.batches, options, path, budget, validation)
    model.seq_len = seq_len  # `fit` took the data's
    return validation.last or trial.score(model)


def _speed_up(model: Any, pruned: Any, trial: Trial) -> float:
    """The median of a few turns. The first traces the functions, and does not count."""

    def seconds(model: Any) -> float:
        started = time.perf_counter()
        trial.work(model)
        return time.perf_counter() - started

    fresh = analysis.remove_heads(pruned, [])  # without the precision and the compiled steps of fine-tuning
    return statistics.median([seconds(model) / seconds(fresh) for _ in range(1 + _TURNS)][1:])
