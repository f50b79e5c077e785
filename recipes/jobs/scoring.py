"""A model's scores on a data set. Validation and `recipes.evaluate` share these."""

import itertools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.data.classification import encode_targets, target_encoder
from kzoo.data.images import captioning
from kzoo.data.translation import scoring_batches
from kzoo.io import Examples, Picture, Questions, Tagged
from kzoo.tasks import Classifier, SpanAnswerer, Tagger, Task
from kzoo.training.scores import ClassScores, MultiLabelScores, answer_scores, regression_scores, tag_scores

_ROUGES = ("rouge1", "rouge2", "rougeL")


def score_tokens(model: Task, batches: tf.data.Dataset, bytes_per_token: float | None = None) -> dict[str, Any]:
    scores = model.evaluate(batches, verbose=0, return_dict=True)
    scores.pop("smoothing", None)
    bits = {"bits_per_byte": scores["loss"] / math.log(2) / bytes_per_token} if bytes_per_token else {}
    return {"loss": scores["loss"], "perplexity": math.exp(min(scores["loss"], 700))} | bits | scores


def pair_batches(model: Any, pairs: list[Any], rows: int, fixed_shapes: bool = False) -> tf.data.Dataset:
    """For `score_tokens`, with the sources as the model reads them when it generates."""
    if (config := model.backbone.config).reads == "images":
        sizes = {"seq_len": model.seq_len, "batch_size": rows}
        return captioning(pairs, model.tokenizer, config.size, training=False, fixed_shapes=fixed_shapes, **sizes)
    return scoring_batches(
        pairs, model.tokenizer, model.seq_len, rows, fixed_shapes, model.source_prefix, model.keeps_end
    )


def sources_and_references(pairs: list[Any]) -> tuple[list[Any], list[list[str]]]:
    """An image is captioned once, and scored against all its captions. A text counts each time that it occurs."""
    rows: dict[Any, tuple[Any, list[str]]] = {}
    for at, (source, target) in enumerate(pairs):
        rows.setdefault(source if isinstance(source, Picture) else at, (source, []))[1].append(target)
    return [source for source, _ in rows.values()], [targets for _, targets in rows.values()]


def score_translations(translations: list[str], references: list[list[str]]) -> dict[str, Any]:
    """Cased sacreBLEU and chrF, and the mean F1 of ROUGE, all with their default settings."""
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu.metrics import BLEU, CHRF

    metrics = {"bleu": BLEU(force=True), "chrf": CHRF()}  # force only silences a remark on tokenized text
    columns: list[Any] = list(itertools.zip_longest(*references))
    scores = {name: float(metric.corpus_score(translations, columns).score) for name, metric in metrics.items()}
    rouges = list(map(RougeScorer(_ROUGES).score_multi, references, translations))
    scores |= {name: 100 * float(np.mean([row[name].fmeasure for row in rouges])) for name in _ROUGES}
    are_exact = (text.split() in map(str.split, own) for text, own in zip(translations, references, strict=True))
    scores["exact_match"] = sum(are_exact) / len(references)
    signatures = {"signature": metrics["bleu"].get_signature(), "chrf_signature": metrics["chrf"].get_signature()}
    return scores | {name: str(signature) for name, signature in signatures.items()} | {"rows": len(references)}


def score_by_length(
    sources: list[str], translations: list[str], references: list[list[str]], groups: int
) -> list[dict[str, Any]]:
    """In groups of about the same size, or in fewer if many sources have the same number of words."""
    lengths, found = np.array([len(source.split()) for source in sources]), []
    limits = np.quantile(lengths, np.linspace(0, 1, min(groups, len(lengths)) + 1)[1:], method="inverted_cdf")
    group_of = np.searchsorted(limits, lengths)
    for rows in (np.flatnonzero(group_of == group) for group in np.unique(group_of)):
        scores = score_translations([translations[row] for row in rows], [references[row] for row in rows])
        numbers = {name: value for name, value in scores.items() if not isinstance(value, str)}
        found.append({"words": [int(lengths[rows].min()), int(lengths[rows].max())], **numbers})
    return found


def score_rows(model: Any, rows: Any, **infer_options: Any) -> dict[str, Any]:
    """Through `infer`, so that what is scored is what `predict` answers."""
    score: Any = {"classifier": _classifier, "tagger": _tagger, "span_answerer": _answerer, "embedder": _embedder}[
        model.kind
    ]
    return score(model, rows, **infer_options) | {"rows": len(rows)}


def _tagger(model: Tagger, tagged: Tagged, **infer_options: Any) -> dict[str, Any]:
    probabilities = model.word_probabilities(tagged.words, **infer_options)
    _require_finite(np.concatenate(probabilities))
    return tag_scores(tagged.tags, probabilities, model.labels)


def _answerer(model: SpanAnswerer, questions: Questions, **infer_options: Any) -> dict[str, Any]:
    answers, losses = model.infer_with_losses(questions, **infer_options)
    _require_finite(losses)
    return {"loss": float(losses.mean())} | answer_scores(answers, [row.answers for row in questions.rows])


def _embedder(model: Task, pairs: Examples, **infer_options: Any) -> dict[str, Any]:
    """How well the cosine of two texts follows their given similarity."""
    first, second = (
        np.array([row["embedding"] for row in model.infer(texts or [], **infer_options)])
        for texts in (pairs.texts, pairs.pairs)
    )
    cosines = (first * second).sum(axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
    found = regression_scores(np.array(pairs.targets), cosines)
    return {"loss": 1 - found["pearson"] ** 2, "pearson": found["pearson"], "spearman": found["spearman"]}


def _require_finite(outputs: np.ndarray) -> None:
    if not np.isfinite(outputs).all():
        raise FloatingPointError("The model's answers are NaN: it has diverged. Try a lower --learning_rate.")


def _classifier(model: Classifier, examples: Examples, **infer_options: Any) -> dict[str, Any]:
    if model.labels is None:
        outputs = np.array([row["score"] for row in model.infer(examples.texts, examples.pairs, **infer_options)])
        _require_finite(outputs)
        return regression_scores(encode_targets(examples, []).astype(float), outputs, model.target_std or 1.0)
    targets_of = target_encoder(examples, model.labels)
    scores = (MultiLabelScores if model.multi_label else ClassScores)(model.labels)

    def add(indices: np.ndarray, probabilities: np.ndarray) -> None:
        _require_finite(probabilities)
        scores.add(targets_of(indices), probabilities)

    model._for_each_batch(examples.texts, examples.pairs, add, **infer_options)
    return scores.result()
