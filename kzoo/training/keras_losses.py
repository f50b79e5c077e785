"""The Keras loss that is given to `compile`."""

import inspect
import logging
import math
from typing import Any

import keras
import tensorflow as tf

from kzoo.errors import InputError
from kzoo.training.keras_internals import keras_mask
from kzoo.training.terms import Tensor

log = logging.getLogger("kzoo")

_FOR_PROBABILITIES = {
    "binary_crossentropy": keras.losses.BinaryCrossentropy,
    "binary_focal_crossentropy": keras.losses.BinaryFocalCrossentropy,
    "categorical_crossentropy": keras.losses.CategoricalCrossentropy,
    "categorical_focal_crossentropy": keras.losses.CategoricalFocalCrossentropy,
    "sparse_categorical_crossentropy": keras.losses.SparseCategoricalCrossentropy,
}


def compiled_loss_term(model: keras.Model, batch: Any, predictions: Any, training: bool) -> tuple[Tensor, Tensor]:
    """The loss as a (sum, count) term, with what layers add. Keras returns a mean, so this undoes its division."""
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


def taking_logits(loss: Any) -> Any:
    """`loss`, but that a cross-entropy which expects probabilities is given `from_logits=True`."""
    if isinstance(loss, list | tuple | dict):
        return keras.tree.map_structure(taking_logits, loss)
    instance = _FOR_PROBABILITIES[name]() if (name := _function_name(loss)) in _FOR_PROBABILITIES else loss
    instance = keras.losses.get(instance) if isinstance(instance, str) else instance
    if type(instance) not in _FOR_PROBABILITIES.values() or instance.get_config()["from_logits"]:
        return loss
    log.warning("The model returns logits, so the loss %s is used with from_logits=True.", instance.name)
    return type(instance).from_config(instance.get_config() | {"from_logits": True})


def _function_name(loss: Any) -> str | None:
    function = keras.losses.get(loss) if isinstance(loss, str) else loss
    return function.__name__ if inspect.isfunction(function) and function.__module__.startswith("keras.") else None


def warn_of_probabilities(loss: Any, metrics: Any) -> None:
    """Names the other losses and metrics of Keras that would take logits for probabilities."""
    for thing in keras.tree.flatten([loss, metrics]):
        config = thing.get_config() if isinstance(thing, keras.metrics.Metric) else {}
        thresholds = [config[name] for name in ("threshold", "thresholds") if name in config]
        has_half = thresholds in ([0.5], [[0.5]]) or (thresholds == [None] and config.get("top_k", 0) is None)
        is_loss = isinstance(thing, keras.losses.KLDivergence) or thing in ("kl_divergence", "kld")
        if is_loss or config.get("from_logits") is False or has_half:
            log.warning(
                "%s expects probabilities, and the model returns logits. Give it from_logits=True or a threshold of 0, "
                "or wrap it to apply a softmax or a sigmoid first.",
                thing if isinstance(thing, str) else type(thing).__name__,
            )
