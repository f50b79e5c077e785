"""Gives a classifier the thresholds, the temperature and the minimum confidence that the flags ask for."""

import logging
from collections.abc import Sequence
from typing import Any

from kzoo import InputError
from kzoo.tasks import Classifier
from kzoo.tasks.decisions import Decisions
from recipes.options.inference import DecisionOptions
from recipes.options.training import TuningOptions
from recipes.runs.checks import at_most_one, numbers_by_label

log = logging.getLogger("kzoo")


def decide(model: Any, options: DecisionOptions) -> None:
    """Applies --threshold and --min_confidence, in place of the model's own."""
    if not isinstance(model, Classifier):
        _refuse(_given(options), f"a classifier, not a {type(model).__name__}")
        return
    if options.threshold is not None:
        model.set_threshold(threshold := _threshold(options))
        if not (model.multi_label or isinstance(threshold, dict)):
            first, second = list(model.labels or ())
            log.warning(f"The threshold is for the label {second!r}. For the other, use --threshold={first}=NUMBER.")
    if options.min_confidence is not None:
        model.set_min_confidence(options.min_confidence)


def check_tuning(options: TuningOptions, labels: Sequence[str] | None, multi_label: bool) -> None:
    """Refuses before training what `tune` would refuse after it. `labels` is None unless the task is to classify."""
    if not labels:
        _refuse(_given(options), "--task=classify")
    threshold = None if options.threshold is None else _threshold(options)
    settings = {"thresholds": threshold, "min_confidence": options.min_confidence}
    rules = Decisions.from_settings(settings, labels, multi_label)
    if options.tune_thresholds:
        rules.require_thresholds()
        if not (multi_label and isinstance(threshold, dict)):  # a list sets some labels', and leaves the rest tuned
            at_most_one(tune_thresholds=True, threshold=options.threshold)


def tune(model: Any, options: TuningOptions, valid: Any, results: dict[str, Any]) -> dict[str, Any]:
    """Sets a trained model's decisions, from the flags and the validation examples. Returns its new results."""
    if not _given(options):
        return results
    if options.calibrate:
        model.calibrate(valid.texts, valid.targets, pairs=valid.pairs)
    if options.tune_thresholds:
        model.tune_thresholds(valid.texts, valid.targets, pairs=valid.pairs)
    decide(model, options)
    scores = model.score_data(valid)
    before = {name: results[name] for name in scores if isinstance(results.get(name), float)}
    return results | scores | {"decisions": model.decisions, "before_decisions": before}


def warn_of_earlier_decisions(saved: dict[str, Any]) -> None:
    """`saved` holds the settings of --model. Training leaves its decisions behind."""
    flags = {"thresholds": "--tune_thresholds or --threshold", "temperature": "--calibrate"}
    flags["min_confidence"] = "--min_confidence"
    if names := [name for name in flags if name in (saved.get("decisions") or {})]:
        log.warning(
            "The new model does not inherit the %s of --model, since training changes its probabilities. "
            "It gets its own from %s.",
            " or ".join(names),
            ", and ".join(flags[name] for name in names),
        )


def _threshold(options: DecisionOptions) -> float | dict[str, float]:
    return numbers_by_label("threshold", options.threshold or "", "a probability, or a list such as spam=0.3,ads=0.6")


def _given(options: DecisionOptions) -> list[str]:
    return [name for name, value in vars(options).items() if value is not None and value is not False]


def _refuse(flags: list[str], purpose: str) -> None:
    if flags:
        raise InputError(f"--{flags[0]} is for {purpose}.")
