"""What a task says that `kzoo.analysis` should explain."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.layers.part import Tensor

Explained = tuple[str, Callable[[Tensor], Tensor]]  # a description, and that number [B] from the task's outputs


def log_odds(positions: Any, classes: Any) -> Callable[[Tensor], Tensor]:
    """Sums the log-odds of a class at each position of logits [B, T, C]. Unlike a probability, they never saturate."""

    def measure(logits: Tensor) -> Tensor:
        logits = tf.gather(logits, positions, axis=1)
        is_chosen = tf.range(tf.shape(logits)[-1]) == tf.cast(np.asarray(classes)[:, None], tf.int32)
        chosen = tf.reduce_sum(tf.where(is_chosen, logits, 0.0), axis=-1)
        return tf.reduce_sum(chosen - tf.reduce_logsumexp(tf.where(is_chosen, -1e30, logits), axis=-1), axis=1)

    return measure


def best_tokens(tokenizer: Any, logits: np.ndarray, positions: np.ndarray, where: str) -> Explained:
    """The likeliest tokens at these positions of logits [T, V]."""
    best = logits[positions, : tokenizer.vocab_size].argmax(axis=1)
    words = " and ".join(f"“{tokenizer.decode([id]).strip(' ') or ' '}”" for id in best)
    return f"the log-odds of {words} {where}", log_odds(positions, best)
