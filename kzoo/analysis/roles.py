"""What each head does (Voita et al. 2019), judged by where its largest weight goes."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kzoo.analysis.maps import visible_to
from kzoo.analysis.reading import Reading, first_stack, output_name, read_corpus, traced_intermediates
from kzoo.analysis.syntax import RelationScore, score_relations
from kzoo.errors import InputError
from kzoo.io import Parse
from kzoo.models.backbone import Head
from kzoo.tasks import Task

_POSITIONAL, _RARE = 0.9, 0.5
_RAREST = 2  # tokens of a text


@dataclasses.dataclass
class HeadRole:
    """Special tokens count neither as queries nor as keys."""

    head: Head
    confidence: float  # the mean of a query's largest weight
    offset: int  # the commonest place of that weight, from the query's
    offset_share: float  # how often it is there
    rare_share: float  # how often it is on one of the text's two rarest tokens
    rare_chance: float  # how often that would happen by chance
    relations: dict[str, RelationScore] = dataclasses.field(default_factory=dict)  # such as "nsubj>governor"

    @property
    def roles(self) -> list[str]:
        """Any of "positional", "rare" and "syntactic"."""
        has = {
            "positional": self.offset_share >= _POSITIONAL,
            "rare": self.rare_share >= max(_RARE, 2 * self.rare_chance),
            "syntactic": any(score.beats_baseline for score in self.relations.values()),
        }
        return [role for role in has if has[role]]


def head_roles(
    model: Task, texts: Iterable[Any], pairs: Iterable[str] | None = None, *, parses: Sequence[Parse] = ()
) -> list[HeadRole]:
    """For each head of the stack that reads the text. Tokens are as rare as they are in `texts`.

    Syntactic heads need `parses`, from `kzoo.io.read_parses`.
    """
    readings = read_corpus(model, texts, pairs)
    tally, run = RoleTally(model, readings), traced_intermediates(model, readings[0])
    for reading in readings:
        tally.add(reading, run(reading))
    return tally.roles(parses)


class RoleTally:
    def __init__(self, model: Any, readings: list[Reading]) -> None:
        self._model, self._stack = model, first_stack(model)
        self._heads = [head for head in model.backbone.heads() if head.kind == self._stack]
        self._counts = np.bincount(np.concatenate([reading.ids[self._stack] for reading in readings]))
        self._offsets: list[collections.Counter[int]] = [collections.Counter() for _ in self._heads]
        self._sums, self._queries = np.zeros((3, len(self._heads))), 0  # confidence, rare hits, their chance

    def add(self, reading: Reading, outputs: dict[str, np.ndarray]) -> None:
        model, ids = self._model, reading.ids[self._stack]
        places = np.flatnonzero(~np.isin(ids, model.tokenizer.special_ids))
        if not len(places):
            return
        counts = self._counts[ids[places]]
        is_rare = counts <= np.sort(counts)[:_RAREST].max()
        layers, chances = [], []
        for layer, attention in enumerate(model.backbone.attentions()[self._stack]):
            weights = outputs[output_name(model, self._stack, f"attention_weights.{layer}")]
            visible = visible_to(attention, weights)[np.ix_(places, places)]
            layers.append(np.where(visible, weights[:, places[:, None], places], -1))
            chances += [((visible & is_rare).sum(axis=1) / visible.sum(axis=1)).sum()] * len(weights)
        weights = np.concatenate(layers)  # [heads, queries, keys]
        chosen = weights.argmax(axis=-1)
        self._sums += [weights.max(axis=-1).sum(axis=1), is_rare[chosen].sum(axis=1), chances]
        self._queries += len(places)
        for counter, offsets in zip(self._offsets, (places[chosen] - places).tolist(), strict=True):
            counter.update(offsets)

    def roles(self, parses: Sequence[Parse]) -> list[HeadRole]:
        if not self._queries:
            raise InputError("The texts hold only special and unknown tokens. Are they in the model's language?")
        relations = score_relations(self._model, parses) if parses else [{} for _ in self._heads]
        roles = []
        for at, head in enumerate(self._heads):
            confidence, rare, chance = (self._sums[:, at] / self._queries).tolist()
            offset, count = self._offsets[at].most_common(1)[0]
            roles.append(HeadRole(head, confidence, offset, count / self._queries, rare, chance, relations[at]))
        return roles
