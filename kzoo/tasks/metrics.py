"""The metrics in a task's logs that are not means, such as F1. The step sums counts, and these finish them."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from kzoo.io.text.tags import meanings
from kzoo.layers.part import Tensor


def class_sums(targets: Tensor, predicted: Tensor, weights: Tensor, classes: int) -> Tensor:
    """How often each class is rightly predicted, is the target, and is predicted: [3, C], from class numbers [B]."""
    is_scored = (targets >= 0) & (targets < classes)  # a loss of the user's may skip a number such as 255
    targets, weights = tf.where(is_scored, targets, 0), tf.where(is_scored, weights, 0.0)
    parts = (tf.where(targets == predicted, weights, 0.0), targets), (weights, targets), (weights, predicted)
    return tf.stack([tf.math.unsorted_segment_sum(values, numbers, classes) for values, numbers in parts])


def multi_label_sums(true: Tensor, predicted: Tensor, weights: Tensor) -> Tensor:
    """The same from booleans [B, C]."""
    return tf.reduce_sum(tf.where(tf.stack([true & predicted, true, predicted]), weights[:, None], 0.0), axis=1)


def f1_score(right: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> float:
    """The mean over the classes that occur or are predicted."""
    totals = np.atleast_1d(true + predicted)
    return float(np.mean(2 * np.atleast_1d(right)[totals > 0] / totals[totals > 0])) if totals.any() else 0.0


def regression_sums(true: Tensor, predicted: Tensor, weights: Tensor) -> Tensor:
    errors = predicted - true
    parts = [tf.ones_like(true), true, predicted, true * true, predicted * predicted, true * predicted]
    return tf.reduce_sum(tf.stack([*parts, errors * errors, tf.abs(errors)]) * weights, axis=1)


def regression_metrics(sums: np.ndarray, scale: float) -> dict[str, float]:
    """The sums are of values that were divided by `scale`. A correlation with a constant counts as 0."""
    _, true, predicted, true_squared, predicted_squared, product, squared_error, error = sums / (sums[0] or 1.0)
    variances = true_squared - true**2, predicted_squared - predicted**2
    varies = variances[0] > 1e-6 * true_squared and variances[1] > 1e-6 * predicted_squared  # the sums are float32
    pearson = np.clip((product - true * predicted) / np.sqrt(np.prod(variances)), -1, 1) if varies else 0.0
    return {"pearson": float(pearson), "mse": float(squared_error * scale**2), "mae": float(error * scale)}


def span_sums(targets: Tensor, predicted: Tensor, is_word: Tensor, weights: Tensor, labels: Sequence[str]) -> Tensor:
    """The numbers of right, true and predicted spans [3], as CoNLL's scorer finds them.

    All are [B, T], with tags as class numbers. `is_word` marks the one token of each word that counts.
    """
    tags = list(meanings(labels).values())
    kinds = [None, *dict.fromkeys(tag.kind for tag in tags if tag.kind is not None)]
    length = tf.shape(is_word)[1]
    order = tf.argsort(tf.range(length) + length * tf.cast(~is_word, tf.int32), axis=1)  # brings the words together
    targets, predicted, is_word, weights = (
        tf.gather(x, order, batch_dims=1) for x in (tf.where(is_word, targets, 0), predicted, is_word, weights)
    )

    def spans(numbers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each word's kind, which is 0 outside a span, and whether a span starts there, and ends there."""
        kind = tf.where(is_word, tf.gather([kinds.index(tag.kind) for tag in tags], numbers), 0)
        begins, closes = (tf.gather(x, numbers) for x in ([x.begins for x in tags], [x.closes for x in tags]))
        goes_on = (kind[:, 1:] == kind[:, :-1]) & ~begins[:, 1:] & ~closes[:, :-1]
        return kind, (kind > 0) & ~tf.pad(goes_on, [[0, 0], [1, 0]]), (kind > 0) & ~tf.pad(goes_on, [[0, 0], [0, 1]])

    true, found = spans(targets), spans(predicted)
    is_wrong = (true[0] > 0) & ((true[0] != found[0]) | (true[1] != found[1]) | (true[2] != found[2]))
    span = tf.reshape(tf.cumsum(tf.reshape(tf.cast(true[1], tf.int32), [-1])), tf.shape(targets))
    errors = tf.math.unsorted_segment_sum(tf.cast(is_wrong, tf.int32), span, tf.size(span) + 1)
    starts = tf.stack([true[1] & (tf.gather(errors, span) == 0), true[1], found[1]])
    return tf.reduce_sum(tf.where(starts, weights, 0.0), axis=[1, 2])
