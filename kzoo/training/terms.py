"""Losses and metrics as (sum, count) terms, which add up exactly however a batch is divided."""

from typing import Any

import keras
import tensorflow as tf

from kzoo.errors import InputError
from kzoo.training.keras_internals import keras_mask

Tensor = Any
Terms = dict[str, tuple[Tensor, Tensor]]


def weighted_term(values: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The term of a weighted mean. Weights may lack trailing axes: one for each row will do."""
    weights = _broadcast(weights, values)
    return tf.reduce_sum(tf.cast(values, "float32") * weights), tf.reduce_sum(weights)


def _broadcast(weights: Tensor | None, values: Tensor) -> Tensor:
    weights = tf.cast(1.0 if weights is None else weights, "float32")
    if weights.shape.rank > values.shape.rank:
        weights = tf.squeeze(weights, -1)
    while weights.shape.rank < values.shape.rank:
        weights = weights[..., None]
    return tf.broadcast_to(weights, tf.shape(values))


def class_terms(targets: Tensor, logits: Tensor, weights: Tensor | None = None) -> tuple[Any, Any]:
    """The cross-entropy and the accuracy of logits [..., C] against integer targets [...].

    A negative target, such as Transformers' -100, is not scored. One of C or more makes the loss NaN, since
    compiled code cannot raise.
    """
    classes, shape = logits.shape[-1], tf.shape(logits)[:-1]
    if not targets.shape[: logits.shape.rank - 1].is_compatible_with(logits.shape[:-1]):
        raise InputError(f"Targets of shape {targets.shape} do not fit logits of shape {logits.shape}.")
    targets = tf.ensure_shape(tf.reshape(tf.cast(targets, "int32"), shape), logits.shape[:-1])
    weights = _broadcast(weights, targets) * tf.cast(targets >= 0, "float32")
    flat = tf.reshape(logits, (-1, classes))
    shifted = flat - tf.stop_gradient(tf.reduce_max(flat, axis=-1, keepdims=True))
    # A comparison, not a gather or an argmax: XLA fuses it and its gradient into passes that it makes anyway.
    target = tf.reduce_sum(tf.where(tf.range(classes) == tf.reshape(targets, (-1, 1)), shifted, 0.0), axis=-1)
    losses = tf.reshape(tf.math.log(tf.reduce_sum(tf.exp(shifted), axis=-1)) - target, shape)
    losses += tf.where((targets >= classes) & (weights != 0), float("nan"), 0.0)
    return weighted_term(losses, weights), weighted_term(tf.reshape(target >= 0, shape), weights)


def compiled_loss_term(model: keras.Model, batch: Any, predictions: Any, training: bool) -> tuple[Tensor, Tensor]:
    """The loss given to `compile`, and what layers add to it. Keras returns a mean, so this undoes its division."""
    x, y, weights = batch
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    if getattr(model.loss, "reduction", None) == "sum":
        # Nothing is divided, so the parts' counts add up to 1. Each part has its own copy of what layers add.
        share = tf.constant(1 / (replicas * model.accumulate))
        added = tf.add_n([tf.cast(tf.reduce_sum(loss), "float32") for loss in model.losses] or [0.0])
        return model.loss(y, predictions, weights) + share * added, share
    mean = tf.cast(model.compute_loss(x, y, predictions, weights, training=training), "float32") * replicas
    count = _divisor(model.loss, y, predictions, weights)
    return tf.math.multiply_no_nan(mean, count), count


def _divisor(loss: Any, y: Any, predictions: Any, weights: Tensor | None) -> Tensor:
    first, *others = keras.tree.flatten(predictions)
    if not others:
        masks = [keras_mask(first)]
        if isinstance(loss, keras.losses.Loss):
            masks.append(keras_mask(loss.call(tf.cast(y, "float32"), tf.cast(first, "float32"))))  # ignore_class
            if loss.reduction == "mean_with_sample_weight":
                masks.append(weights)
        if factors := [tf.cast(mask, "float32") for mask in masks if mask is not None]:
            product = factors[0]
            for factor in factors[1:]:
                product *= factor
            return tf.reduce_sum(product)
    return tf.cast(tf.shape(first)[0], "float32")
