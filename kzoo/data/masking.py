"""BERT's masking: of the chosen tokens 80% become `[MASK]`, 10% a random token, and 10% stay."""

import math

import numpy as np
import tensorflow as tf

from kzoo.tokenizers import Tokenizer


def mask_tokens(
    ids: tf.Tensor, tokenizer: Tokenizer, key: tf.Tensor, rate: float, whole_word: bool = False
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    """[B, T] -> the masked ids [B, T], and the chosen positions, their true ids and their weights, each [B, P].

    P is the same for every row; the slots that a row does not use have weight 0.
    """
    shape, slots = tf.shape(ids), math.ceil(rate * ids.shape[1])
    keys = tf.random.split(key, 4)
    is_ordinary = ~np.isin(np.arange(tokenizer.vocab_size), tokenizer.special_ids)
    maskable = tf.gather(is_ordinary, ids)

    # Tokens of one unit, a token or a word, share their random draws.
    joins = tf.gather(tokenizer.continues_word & whole_word, ids) & tf.roll(maskable, 1, axis=1)
    unit = tf.maximum(tf.cumsum(tf.cast(~joins, tf.int32), axis=1) - 1, 0)  # [B, T]
    priority = tf.gather(tf.random.stateless_uniform(shape, keys[0], dtype=tf.float64), unit, batch_dims=1)
    fate = tf.gather(tf.random.stateless_uniform(shape, keys[1]), unit, batch_dims=1)

    # Rounding at random keeps the mean share exact for rows of any length.
    wanted = rate * tf.reduce_sum(tf.cast(maskable, tf.float32), axis=1, keepdims=True)
    wanted = tf.cast(wanted + tf.random.stateless_uniform(tf.shape(wanted), keys[2]), tf.int32)
    priority = tf.where(maskable, priority, -1.0)
    ranked = tf.math.top_k(tf.pad(priority, [[0, 0], [0, 1]], constant_values=-1), slots + 1)
    cutoff = tf.gather(ranked.values, tf.minimum(wanted, slots), batch_dims=1)  # a word that does not fit is left whole
    chosen, used = priority > cutoff, ranked.values[:, :slots] > cutoff
    positions = tf.where(used, ranked.indices[:, :slots], 0)

    ordinary_ids = np.flatnonzero(is_ordinary).astype(np.int32)
    random_ids = tf.gather(ordinary_ids, tf.random.stateless_uniform(shape, keys[3], 0, len(ordinary_ids), tf.int32))
    masked = tf.where(chosen & (fate < 0.8), tokenizer.mask_id, tf.where(chosen & (fate < 0.9), random_ids, ids))
    return masked, positions, tf.gather(ids, positions, batch_dims=1), tf.cast(used, tf.float32)
