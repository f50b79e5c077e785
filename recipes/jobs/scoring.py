"""A model's scores on a data set. Validation and `recipes.evaluate` share these."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.data.classification import encode_targets
from kzoo.io import Examples
from kzoo.tasks import Classifier, Task


def score_tokens(model: Task, batches: tf.data.Dataset, bytes_per_token: float | None = None) -> dict[str, Any]:
    scores = model.evaluate(batches, verbose=0, return_dict=True)
    scores.pop("smoothing", None)
    bits = {"bits_per_byte": scores["loss"] / math.log(2) / bytes_per_token} if bytes_per_token else {}
    return {"loss": scores["loss"], "perplexity": math.exp(min(scores["loss"], 700))} | bits | scores


def score_translations(translations: list[str], references: list[str]) -> dict[str, Any]:
    """Cased sacreBLEU and chrF, with their default settings."""
    from sacrebleu.metrics import BLEU, CHRF

    metrics = {"bleu": BLEU(force=True), "chrf": CHRF()}  # force only silences a remark on tokenized text
    scores = {name: float(metric.corpus_score(translations, [references]).score) for name, metric in metrics.items()}
    signatures = {"signature": metrics["bleu"].get_signature(), "chrf_signature": metrics["chrf"].get_signature()}
    return scores | {name: str(signature) for name, signature in signatures.items()} | {"rows": len(references)}


def score_classifier(model: Classifier, examples: Examples, **infer_options: Any) -> dict[str, Any]:
    """Through `infer`, so that what is scored is what `predict` answers."""
    from kzoo.training import scores  # scikit-learn takes a second to import

    results = model.infer(examples.texts, examples.pairs, **infer_options)
    targets = encode_targets(examples, model.labels or [])
    outputs = np.array([list(row["probabilities"].values()) if model.labels else row["score"] for row in results])
    if not np.isfinite(outputs).all():
        raise FloatingPointError("The model's answers are NaN: it has diverged. Try a lower --learning_rate.")
    if model.labels is None:
        found = scores.regression_scores(targets.astype(float), outputs, model.target_std or 1.0)
    else:
        found = (scores.multi_label_scores if model.multi_label else scores.class_scores)(
            targets, outputs, model.labels
        )
    return found | {"rows": len(examples)}
