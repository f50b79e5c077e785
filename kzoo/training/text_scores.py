"""Scores of generated text against references."""

import itertools
from typing import Any

import numpy as np

from kzoo.io import Picture

_ROUGES = ("rouge1", "rouge2", "rougeL")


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
