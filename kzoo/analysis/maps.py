"""Each layer's attention for one text, raw and effective (Brunner et al. 2020).

Effective attention is the part that reaches a head's output. That output is A T: the weights A [T, S] times the values
after the head's output projection, T [S, D]. Whatever part of a row of A lies in T's left null space changes nothing.
"""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from kzoo.analysis.reading import intermediates, output_name, read, require_heads
from kzoo.errors import InputError
from kzoo.layers import MultiHeadAttention
from kzoo.tasks import Task

_ROUNDING = 1e-6  # float32 values leave singular values of this fraction of the largest where there should be none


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
    """[T, S], for the weights [H, T, S] of a sequence with no padding."""
    mask = attention.visible(*({"positions": np.arange(count)[None]} for count in weights.shape[1:]))
    return np.ones(weights.shape[1:], bool) if mask is None else np.asarray(mask)[0]


def effective_attention(
    weights: np.ndarray, projected: np.ndarray, visible: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The weights [..., T, S] less their part in the null space, and that space's dimension for each query [..., T].

    Args:
        projected: T, as [..., S, D].
        visible: [T, S], true where a query may look. Each query's null space is then that of the keys that it sees,
            so that no weight moves to a hidden one.
    """
    weights, projected = _checked(weights, projected)
    effective, dimensions = np.zeros(weights.shape), np.zeros(weights.shape[:-1], np.int32)
    for queries, keys in _groups(weights, visible):
        basis, rank = _column_space(projected[..., keys, :])
        effective[..., queries[:, None], keys] = weights[..., queries[:, None], keys] @ basis @ basis.mT
        dimensions[..., queries] = len(keys) - rank[..., None]
    return effective.astype(np.float32), dimensions


def alternative_attention(weights: np.ndarray, projected: np.ndarray, visible: np.ndarray | None = None) -> np.ndarray:
    """Other weights [T, S] for one head that give the same output, are not negative, and sum to 1 in each row.

    Of all such weights these overlap least with the given ones. Where there are no others, they are the same.
    """
    from scipy.optimize import linprog  # it takes a while to import

    weights, projected = _checked(weights, projected)
    if weights.ndim != 2:
        raise InputError(f"Another attention is built for one head at a time, so not for the shape {weights.shape}.")
    other = weights.copy()
    for queries, keys in _groups(weights, visible):
        ones = np.full((len(keys), 1), np.abs(projected[keys]).max() or 1.0)  # these keep the sum
        basis, rank = _column_space(np.hstack([projected[keys], ones]))
        for query in queries if rank < len(keys) else ():
            row = weights[query, keys]
            bounds = np.stack([-row, 1 - row], axis=1)
            change = linprog(row, A_eq=basis.T[:rank], b_eq=np.zeros(rank), bounds=bounds, options={"presolve": False})
            if not change.success:
                raise FloatingPointError(f"No other attention was found for query {query}: {change.message}")
            other[query, keys] = np.maximum(row + change.x, 0)
    return other.astype(np.float32)


def _checked(weights: np.ndarray, projected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    weights, projected = np.asarray(weights, np.float64), np.asarray(projected, np.float64)
    if weights.ndim < 2 or (*weights.shape[:-2], weights.shape[-1]) != projected.shape[:-1]:
        raise InputError(f"Weights [..., T, S] go with values [..., S, D], not {weights.shape} with {projected.shape}.")
    return weights, projected


def _groups(weights: np.ndarray, visible: np.ndarray | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The queries that see the same keys, and those keys."""
    visible = np.broadcast_to(True if visible is None else visible, weights.shape[-2:])
    masks, group = np.unique(visible, axis=0, return_inverse=True)
    for index, mask in enumerate(masks):
        if mask.any():
            yield np.flatnonzero(group.ravel() == index), np.flatnonzero(mask)


def _column_space(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An orthonormal basis, in which the columns past the rank are zero; and the rank."""
    basis, sizes, _ = np.linalg.svd(matrix, full_matrices=False)
    counts = sizes > _ROUNDING * sizes[..., :1]
    return basis * counts[..., None, :], counts.sum(axis=-1)
