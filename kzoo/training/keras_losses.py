"""The loss given to `compile`, as a (sum, count) term. Keras returns a mean, so this undoes its division."""

import math
from typing import Any

import keras
import tensorflow as tf

from kzoo.errors import InputError
from kzoo.training.keras_internals import keras_mask
from kzoo.training.terms import Tensor


def compiled_loss_term(model: keras.Model, batch: Any, predictions: Any, training: bool) -> tuple[Tensor, Tensor]:
    """What layers add to the loss is included."""
    x, y, weights = batch
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    total = tf.cast(model.compute_loss(x, y, predictions, weights, training=training), "float32")
    losses, outputs = keras.tree.flatten(model.loss), keras.tree.flatten(predictions)
    parts, count = replicas * model.accumulate, tf.cast(tf.shape(outputs[0])[0], "float32")

    if len(losses) > 1 or len(outputs) > 1:
        if parts > 1 and (any(map(_has_own_divisor, losses)) or any(keras_mask(out) is not None for out in outputs)):
            raise InputError(
                "Several outputs with masks, ignore_class or another reduction would be averaged differently on "
                "each replica or micro-batch. Subclass Trainable, and return (sum, count) terms from score()."
            )
    elif getattr(losses[0], "reduction", None) == "sum":
        # Nothing is divided, so the parts' counts add up to 1. Each part has its own copy of what layers add.
        added = tf.add_n([tf.cast(tf.reduce_sum(loss), "float32") for loss in model.losses] or [0.0])
        return total - added / replicas + added / parts, tf.constant(1 / parts)
    elif factors := _counted(losses[0], keras.tree.flatten(y)[0], outputs[0], keras.tree.flatten(weights)[0]):
        count = tf.reduce_sum(math.prod(tf.cast(factor, "float32") for factor in factors))
    return tf.math.multiply_no_nan(total * replicas, count), count


def _has_own_divisor(loss: Any) -> bool:
    if not isinstance(loss, keras.losses.Loss):
        return False
    return loss.reduction not in ("sum_over_batch_size", "mean") or loss.get_config().get("ignore_class") is not None


def _counted(loss: Any, y: Tensor, output: Tensor, weights: Tensor | None) -> list[Tensor]:
    """The masks and weights whose product Keras divides by; none if it divides by the size."""
    factors = [keras_mask(output)]
    if _has_own_divisor(loss):
        factors.append(keras_mask(loss.call(tf.cast(y, "float32"), tf.cast(output, "float32"))))
        factors.append(weights if loss.reduction == "mean_with_sample_weight" else None)
    return [factor for factor in factors if factor is not None]
