"""Ranks passages for queries by their vectors, to score an embedder or to find hard negatives."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from kzoo.io import Examples, RetrievalSet, TextPairs
from kzoo.training.retrieval_scores import DEPTH, highest, retrieval_scores, similarities, unit_vectors
from kzoo.training.scores import regression_scores

Encode = Callable[[Any, str], np.ndarray]  # (texts, role) -> vectors of length 1


def scores(encode: Encode, data: Examples | TextPairs | RetrievalSet) -> dict[str, Any]:
    if isinstance(data, Examples):
        return _correlations(encode, data)
    return _search_scores(encode, RetrievalSet.from_pairs(data) if isinstance(data, TextPairs) else data)


def scores_by_size(encode: Encode, data: Any, sizes: Iterable[int]) -> dict[int, dict[str, Any]]:
    """The scores of the vectors when they are cut to each size. The texts are embedded only once."""
    by_role: dict[str, np.ndarray] = {}

    def cut(size: int, texts: Any, role: str) -> np.ndarray:
        if role not in by_role:
            by_role[role] = encode(texts, role)
        return unit_vectors(by_role[role][:, :size])

    return {size: scores(functools.partial(cut, size), data) for size in sizes}


def _correlations(encode: Encode, data: Examples) -> dict[str, Any]:
    """How well the cosine of two texts follows their given similarity."""
    cosines = (encode(data.texts, "query") * encode(data.pairs, "passage")).sum(axis=1, dtype=float)
    found = regression_scores(np.array(data.targets), cosines)
    scores = {name: found[name] for name in ("pearson", "spearman")}
    return {"loss": 1 - found["pearson"] ** 2, **scores, "rows": len(data)}


def _search_scores(encode: Encode, data: RetrievalSet) -> dict[str, Any]:
    cosines = similarities(encode(data.queries, "query"), encode(data.passages, "passage"))
    rankings = [
        [passage for passage in highest(own, DEPTH + 1).tolist() if passage != data.excluded.get(query)]
        for query, own in enumerate(cosines)
    ]
    return retrieval_scores(rankings, data.relevance) | {"rows": len(data), "passages": len(data.passages)}


def with_hard_negatives(
    encode: Encode, pairs: TextPairs, count: int, others: Iterable[str], margin: float
) -> TextPairs:
    data = RetrievalSet.from_pairs(pairs)
    texts = list(dict.fromkeys([*data.passages, *others]))
    all_cosines = similarities(encode(data.queries, "query"), encode(texts, "passage"))
    most = count + 1 + max(map(len, pairs.negatives))  # the query and its given negatives may be among the nearest
    nearest = {}
    for query, relevant, cosines in zip(data.queries, data.relevance, all_cosines, strict=True):
        own = cosines[list(relevant)].min()
        cosines[cosines > own - margin * abs(own)] = cosines[list(relevant)] = -np.inf
        nearest[query] = [texts[at] for at in highest(cosines, most) if cosines[at] > -np.inf]
    negatives = [
        (*given, *[text for text in nearest[query] if text not in (query, *given)][:count])
        for query, given in zip(pairs.queries, pairs.negatives, strict=True)
    ]
    return TextPairs(pairs.queries, pairs.passages, negatives)
