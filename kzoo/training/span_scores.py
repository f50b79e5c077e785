"""Scores of the spans that a model found."""

import collections
import re
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from kzoo.io.text.tags import meanings, spans_of


def tag_scores(
    tags: Sequence[Sequence[str]], probabilities: Sequence[np.ndarray], labels: Sequence[str]
) -> dict[str, Any]:
    """For each sentence's true tags and probabilities [words, C]. `loss` and `accuracy` are by word. The rest is by
    span, which counts only if its kind and both its ends are right, as for CoNLL."""
    meaning, number = list(meanings(labels).values()), {label: at for at, label in enumerate(labels)}
    true = [[number[tag] for tag in row] for row in tags]
    wanted, found = (
        {(row, *span) for row, classes in enumerate(side) for span in spans_of([meaning[at] for at in classes])}
        for side in (true, [x.argmax(axis=1) for x in probabilities])
    )
    targets, flat = np.concatenate(true), np.concatenate(probabilities)
    by_class = {
        kind: _overlap(*({span for span in spans if span[1] == kind} for spans in (wanted, found)))
        | {"rows": sum(span[1] == kind for span in wanted)}
        for kind in sorted({span[1] for span in wanted | found})
    }
    return {
        "loss": float(-np.log(np.maximum(flat[np.arange(len(targets)), targets], np.finfo(np.float32).tiny)).mean()),
        "accuracy": float(np.mean(flat.argmax(axis=1) == targets)),
        **_overlap(wanted, found),
        "by_class": by_class,
    }


def answer_scores(answers: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """SQuAD's two scores, each against a question's closest reference. With none, only "" is right."""
    scores = []
    for answer, texts in zip(answers, references, strict=True):
        ours, options = _words(answer), [words for text in texts if (words := _words(text))] or [[]]
        counts = collections.Counter(ours)
        f1 = max(1.0 if ours == words else _overlap(collections.Counter(words), counts)["f1"] for words in options)
        scores.append((ours in options, f1))
    return dict(zip(("exact_match", "f1"), np.mean(scores, axis=0).tolist(), strict=True))


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(str.maketrans("", "", string.punctuation))).split()


def _overlap(wanted: Any, found: Any) -> dict[str, float]:
    """Of two sets, or two counters."""
    right, due, said = (collections.Counter(x).total() for x in (wanted & found, wanted, found))
    return {"precision": right / max(said, 1), "recall": right / max(due, 1), "f1": 2 * right / max(due + said, 1)}
