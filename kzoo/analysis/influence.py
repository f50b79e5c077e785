"""Integrated gradients (Sundararajan et al. 2017): which tokens moved a prediction."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.analysis.quadrature import integrate_path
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
from kzoo.io.text.tags import OUTSIDE
from kzoo.layers.part import Tensor
from kzoo.tasks import Task

STEPS = 32
_BATCH_TOKENS = 512

Goal = tuple[str, Callable[[Tensor], Tensor]]  # in words; and from the task's outputs, a number for each row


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

    The path runs straight from the embeddings of a row in which padding replaces all but the special tokens.
    `steps` is the most points on it at which the gradient is taken.
    """
    reading = read(model, text, pair)
    if not has_prediction(model, reading):
        raise InputError("A MaskedLM predicts only at masks, so put one in the text.")
    return integrate(model, reading, label, steps)


def has_prediction(model: Any, reading: Reading) -> bool:
    return model.kind != "masked_lm" or model.tokenizer.mask_id in reading.ids["encoder"]


def integrate(model: Any, reading: Reading, label: str | None, steps: int) -> Influence:
    if steps < 3:
        raise InputError(f"steps must be 3 or more, not {steps}.")
    if label is not None and (model.kind != "classifier" or label not in (model.labels or ())):
        labels = ", ".join(model.labels or ()) if model.kind == "classifier" else ""
        raise InputError(f"The model has no class {label!r} to explain." + f" It has: {labels}." * bool(labels))
    stack, tokenizer = first_stack(model), model.tokenizer
    ids, key = reading.ids[stack], next(name for name in reading.inputs if name.endswith("token_ids"))
    markers = set(tokenizer.special_ids) - {tokenizer.unknown_id}
    blank = np.where(np.isin(ids, list(markers)), ids, tokenizer.pad_id)
    start, end = (
        hidden_states(model, intermediates(model, Reading(reading.inputs | {key: row[None]}, {}, 0)), stack)[0]
        for row in (blank, ids)
    )

    def points(shares: np.ndarray) -> Tensor:
        return tf.constant(start + shares[:, None, None] * (end - start), tf.float32)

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
    explains, measure = _goal(model, reading, ends[1].numpy(), label)
    rows = max(1, _BATCH_TOKENS // sum(map(len, reading.ids.values())))

    def slopes_at(shares: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
        for at in range(0, len(shares), rows):
            measured, gradient = gradient_at(points(shares[at : at + rows]))
            slopes = (gradient.numpy() * (end - start)).sum(axis=-1)
            yield from zip(measured.numpy().tolist(), slopes, strict=True)

    baseline, value = measure(ends).numpy().tolist()
    return Influence(explains, ids, integrate_path(slopes_at, steps), value, baseline)


def _goal(model: Any, reading: Reading, outputs: np.ndarray, label: str | None) -> Goal:
    """`outputs` are the task's for the text itself."""
    tokenizer, ids = model.tokenizer, reading.ids[first_stack(model)]
    if model.kind == "classifier":
        return _class_goal(model, outputs, label)
    if model.kind == "embedder":
        own = outputs / np.linalg.norm(outputs)
        return "the cosine with the text's own vector", lambda x: tf.linalg.matvec(tf.math.l2_normalize(x, 1), own)
    if model.kind == "seq2seq":
        written: Any = reading.written
        return "the log-odds of the target's tokens, summed", _log_odds(np.arange(len(written)), written)
    if model.kind == "span_answerer":
        return _span_goal(model, reading, outputs)
    best = outputs[:, : tokenizer.vocab_size].argmax(axis=1)
    if model.kind == "tagger":
        best, is_word = outputs.argmax(axis=1), ~np.isin(ids, [tokenizer.start_id, tokenizer.end_id])
        in_span = is_word & (np.array(model.labels)[best] != OUTSIDE)
        places = np.flatnonzero(in_span if in_span.any() else is_word)
        tags = ", ".join(dict.fromkeys(model.labels[at] for at in best[places]))
        return f"the log-odds of the tags that it gives ({tags}), summed", _log_odds(places, best[places])
    is_masked = model.kind == "masked_lm"
    places = np.flatnonzero(ids == tokenizer.mask_id) if is_masked else np.array([len(ids) - 1])
    words = " and ".join(f"“{tokenizer.decode([id]).strip(' ') or ' '}”" for id in best[places])
    where = "in place of the mask" + "s" * (len(places) > 1) if is_masked else "as the next token"
    return f"the log-odds of {words} {where}", _log_odds(places, best[places])


def _class_goal(model: Any, logits: np.ndarray, label: str | None) -> Goal:
    if model.labels is None:
        return "the predicted number", lambda x: x[:, 0]
    at = int(logits.argmax()) if label is None else model.labels.index(label)
    among_all = _log_odds(np.array([0]), np.array([at]))
    return f"the log-odds of “{model.labels[at]}”", lambda x: x[:, at] if model.multi_label else among_all(x[:, None])


def _span_goal(model: Any, reading: Reading, logits: np.ndarray) -> Goal:
    ids, tokenizer = reading.ids["encoder"], model.tokenizer
    places = np.arange(len(ids))
    in_context = (places > np.argmax(ids == tokenizer.end_id)) & (ids != tokenizer.end_id)
    lengths = places - places[:, None]
    allowed = in_context[:, None] & in_context & (lengths >= 0) & (lengths < model.max_answer_tokens)
    allowed[0, 0] = model.can_abstain
    first, last = np.divmod(np.where(allowed, logits[:, :1] + logits[:, 1], -np.inf).argmax(), len(ids))
    answer = f"the answer “{tokenizer.decode(ids[first : last + 1]).strip()}”" if first else "no answer"
    both = _log_odds(np.arange(2), np.array([first, last]))
    return f"the log-odds of {answer}, summed for its two ends", lambda x: both(tf.transpose(x, (0, 2, 1)))


def _log_odds(places: np.ndarray, classes: np.ndarray) -> Callable[[Tensor], Tensor]:
    """For logits [B, T, C]. Unlike a probability, it does not flatten out once the model is sure."""

    def measure(logits: Tensor) -> Tensor:
        logits = tf.gather(logits, places, axis=1)
        is_chosen = tf.range(tf.shape(logits)[-1]) == tf.cast(classes[:, None], tf.int32)
        chosen = tf.reduce_sum(tf.where(is_chosen, logits, 0.0), axis=-1)
        return tf.reduce_sum(chosen - tf.reduce_logsumexp(tf.where(is_chosen, -1e30, logits), axis=-1), axis=1)

    return measure
