"""Integrated gradients (Sundararajan et al. 2017): which tokens moved a prediction."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.analysis.reading import (
    FLOAT32,
    Reading,
    first_stack,
    hidden_states,
    intermediates,
    read,
    with_embeddings,
)
from kzoo.errors import InputError
from kzoo.layers.part import Tensor
from kzoo.tasks import Task

STEPS = 32
_BATCH_TOKENS = 512

_FIRST_PIECES = 4


@dataclasses.dataclass(eq=False)
class Influence:
    """What `integrated_gradients` found for a text."""

    explains: str  # the number that is explained, in words
    ids: np.ndarray  # [T], of the text that the model reads
    scores: np.ndarray  # [T]: how much each token raised that number
    value: float
    baseline: float  # the number when padding stands in for the text

    @property
    def gap(self) -> float:
        """By how much the scores miss adding up to `value - baseline`. More steps shrink it."""
        return float(self.scores.sum()) - (self.value - self.baseline)


def integrated_gradients(
    model: Task, text: str, pair: str | None = None, *, label: str | None = None, steps: int = STEPS
) -> Influence:
    """Explains the model's own answer or, for a classifier, the given `label`.

    The path runs straight from the embeddings of a sequence in which padding replaces all but the special tokens.
    `steps` is the most points on it at which the gradient is taken.
    """
    return integrate(model, read(model, text, pair), label, steps)


def integrate(model: Any, reading: Reading, label: str | None, steps: int) -> Influence:
    if steps < 3:
        raise InputError(f"steps must be 3 or more, not {steps}.")
    stack, tokenizer = first_stack(model), model.tokenizer
    ids, key = reading.ids[stack], next(name for name in reading.inputs if name.endswith("token_ids"))
    markers = set(tokenizer.special_ids) - {tokenizer.unknown_id}
    blank = np.where(np.isin(ids, list(markers)), ids, tokenizer.pad_id)
    start, end = (
        hidden_states(model, intermediates(model, Reading(reading.inputs | {key: sequence[None]}, {}, 0)), stack)[0]
        for sequence in (blank, ids)
    )

    def points(fractions: np.ndarray) -> Tensor:
        return tf.constant(start + fractions[:, None, None] * (end - start), tf.float32)

    def outputs_at(x: Tensor) -> Tensor:
        with FLOAT32.applied():
            return model(with_embeddings(reading, {stack: x}))

    def with_gradient(x: Tensor) -> tuple[Tensor, Tensor]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(x)
            measured = measure(outputs_at(x))
        return measured, tape.gradient(measured, x)

    ends = outputs_at(points(np.array([0.0, 1.0])))
    is_loop = not model.backbone.attentions()  # many small ops, which are slow unless they are traced
    spec = tf.TensorSpec([None, *start.shape])
    gradient_at = tf.function(with_gradient, [spec], autograph=False) if is_loop else with_gradient
    explains, measure = model.explained(
        ids if reading.target_ids is None else reading.target_ids, ends[1].numpy(), label
    )
    batch_size = max(1, _BATCH_TOKENS // sum(map(len, reading.ids.values())))

    def slopes_at(fractions: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
        for at in range(0, len(fractions), batch_size):
            measured, gradient = gradient_at(points(fractions[at : at + batch_size]))
            slopes = (gradient.numpy() * (end - start)).sum(axis=-1)
            yield from zip(measured.numpy().tolist(), slopes, strict=True)

    baseline, value = measure(ends).numpy().tolist()
    return Influence(explains, ids, integrate_path(slopes_at, steps), value, baseline)


def integrate_path(evaluate: Callable[[np.ndarray], Iterable[tuple[float, np.ndarray]]], points: int) -> np.ndarray:
    """The integrals from 0 to 1 of the parts of a function's slope, from at most that many points.

    `evaluate` gives the function's value and those parts at each point. Evenly spread points miss a sudden rise. But
    the values tell what each piece's parts must add up to, so Simpson's rule halves the piece that misses by most.
    """
    found: dict[float, tuple[float, np.ndarray]] = {}

    def visit(positions: list[float]) -> None:
        found.update(zip(positions, evaluate(np.array(positions)), strict=True))

    visit(np.linspace(0, 1, 2 * min(_FIRST_PIECES, (points - 1) // 2) + 1).tolist())
    while True:
        positions = np.array(sorted(found))
        values, slopes = (np.array(x) for x in zip(*(found[position] for position in positions), strict=True))
        pieces = np.diff(positions[::2])[:, None] * (slopes[:-1:2] + 4 * slopes[1::2] + slopes[2::2]) / 6
        first, middle, last = positions[2 * np.abs(pieces.sum(axis=1) - np.diff(values[::2])).argmax() :][:3]
        halves = [(first + middle) / 2, (middle + last) / 2]
        if len(found) + 2 > points or not found.keys().isdisjoint(halves):  # a jump is halved until floats run out
            return pieces.sum(axis=0)
        visit(halves)
