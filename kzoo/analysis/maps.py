"""Each layer's attention for one text, raw and effective."""

import dataclasses
import functools

import numpy as np

from kzoo.analysis.effective import alternative_attention, effective_attention
from kzoo.analysis.reading import intermediates, output_name, read, require_heads
from kzoo.errors import InputError
from kzoo.layers import MultiHeadAttention
from kzoo.tasks import Task


@dataclasses.dataclass(eq=False, repr=False)
class AttentionMap:
    """One layer's attention. The first axis of its arrays follows `heads`."""

    heads: list[int]  # their numbers, which have gaps in a pruned model
    weights: np.ndarray  # [H, T, S]
    values: np.ndarray  # [H, S, E]
    projection: np.ndarray  # each head's part of the output projection, [H, E, D]
    visible: np.ndarray  # [T, S]

    @property
    def projected(self) -> np.ndarray:
        """The paper's T, [H, S, D]: the heads' outputs are `weights @ projected`."""
        return self.values @ self.projection

    @property
    def effective(self) -> np.ndarray:
        """[H, T, S]. It may be negative, and its rows need not sum to 1."""
        return self._effective[0]

    @property
    def null_dimensions(self) -> np.ndarray:
        """[H, T]: in how many directions each query's weights can move without changing the output."""
        return self._effective[1]

    def alternative(self, head: int) -> np.ndarray:
        """`alternative_attention` for the head of that number."""
        if head not in self.heads:
            raise InputError(f"This layer has the heads {self.heads}, and no {head}.")
        at = self.heads.index(head)
        return alternative_attention(self.weights[at], self._narrow[at], self.visible)

    @functools.cached_property
    def _narrow(self) -> np.ndarray:
        """`projected` turned into E dimensions, [H, S, E], which has the same left singular vectors and values."""
        return self.values @ np.linalg.qr(self.projection.mT.astype(np.float64)).R.mT

    @functools.cached_property
    def _effective(self) -> tuple[np.ndarray, np.ndarray]:
        return effective_attention(self.weights, self._narrow, self.visible)


def attention_maps(model: Task, text: str, pair: str | None = None) -> dict[str, list[AttentionMap]]:
    """Each layer's map, under "encoder", "decoder" or "cross". For a translator, `pair` is the target."""
    reading = read(model, text, pair)
    require_heads(model, "attention_maps, unlike explain,")
    return maps_of(model, intermediates(model, reading))


def maps_of(model: Task, outputs: dict[str, np.ndarray]) -> dict[str, list[AttentionMap]]:
    def one(kind: str, layer: int, attention: MultiHeadAttention) -> AttentionMap:
        weights, values = (outputs[output_name(model, kind, f"attention_{x}.{layer}")] for x in ("weights", "values"))
        projection = np.asarray(attention.out.matrix()).reshape(len(values), values.shape[-1], -1)
        return AttentionMap(attention.head_numbers, weights, values, projection, visible_to(attention, weights))

    stacks = model.backbone.attentions().items()
    return {kind: [one(kind, *numbered) for numbered in enumerate(stack)] for kind, stack in stacks}


def visible_to(attention: MultiHeadAttention, weights: np.ndarray) -> np.ndarray:
    """[T, S], for the weights [H, T, S] of a row with no padding."""
    mask = attention.visible(*({"positions": np.arange(count)[None]} for count in weights.shape[1:]))
    return np.ones(weights.shape[1:], bool) if mask is None else np.asarray(mask)[0]
