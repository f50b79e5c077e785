"""Runs a `Classifier` on validation examples, to fit its thresholds and its temperature to their logits."""

from typing import TYPE_CHECKING, Any

import numpy as np

from kzoo.errors import InputError
from kzoo.layers.part import Tensor
from kzoo.tasks import inference
from kzoo.tasks.columns import array_inputs, columns_for
from kzoo.tasks.task import require_finite

if TYPE_CHECKING:
    from kzoo.tasks.classifier import Classifier


def tune_thresholds(model: "Classifier", texts: Any, labels: Any, pairs: Any, batch_size: int) -> dict[str, float]:
    model._rules.require_thresholds()
    model._follow(model._rules.with_tuned_thresholds(*_targets_and_logits(model, texts, labels, pairs, batch_size)))
    return model.decisions["thresholds"]


def calibrate(model: "Classifier", texts: Any, labels: Any, pairs: Any, batch_size: int) -> float:
    before = model._rules
    before.require_labels("Calibration")
    targets, logits = _targets_and_logits(model, texts, labels, pairs, batch_size)
    model._follow(before.with_fitted_temperature(targets, logits))
    temperature = model._rules.temperature or 1.0
    if not model._inherits("call"):
        scaled = _targets_and_logits(model, texts, labels, pairs, batch_size)[1]
        if not np.allclose(scaled * temperature, logits * (before.temperature or 1.0), rtol=1e-3, atol=1e-5):
            model._follow(before)
            raise InputError(
                f"The call of {type(model).__name__} ignores the temperature. It must "
                'divide its logits by self.decisions.get("temperature", 1).'
            )
    return temperature


def _targets_and_logits(
    model: "Classifier", texts: Any, labels: Any, pairs: Any, batch_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Class numbers [N] or multi-hot vectors [N, C], and logits [N, C], of the examples that can be scored."""
    config = model.backbone.config
    columns, errors = columns_for(config, texts, pairs)
    if not columns[0]:
        raise InputError("There are no validation examples.")
    targets = model._encoded(labels)
    if len(targets) != len(columns[0]):
        raise InputError(f"There are {len(columns[0]):,} examples and {len(targets):,} targets.")
    model._require_in_range(targets, None, None, is_all=True)
    if not model.multi_label:
        is_by_class = targets.shape[1:] == (len(model.labels or ()),)
        targets = targets.argmax(axis=1) if is_by_class else targets.ravel().astype(int)

    def logits_of(*batch: Tensor) -> dict[str, Tensor]:
        if config.reads == "text":
            were_cut = (inputs := model.text_inputs(*batch)).pop("is_cut")
        else:
            inputs, were_cut = array_inputs(config, batch[0], model.seq_len)
        return {"logits": model(inputs), "is_cut": were_cut}

    traced = inference.traced_answer(model, columns, "float32", logits_of, "logits")
    logits = np.array([answer["logits"] for answer in inference.in_batches(model, traced, columns, batch_size)])
    require_finite(logits)
    scored = [at for at, target in enumerate(targets) if at not in errors and np.min(target) >= 0]
    if not scored:
        raise InputError("None of the validation examples can be scored.")
    return targets[scored], logits[scored]
