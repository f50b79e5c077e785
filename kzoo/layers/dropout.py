"""Dropout with a cheap source of random bits."""

import keras
import tensorflow as tf

from kzoo.layers.part import Tensor, register


@register
class Dropout(keras.layers.Dropout):
    """Keras's, but that it hashes each element's place with the seed.

    XLA's own generator takes half of a small model's step on a CPU. A hash fuses into the arithmetic around it.
    """

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training or self.rate == 0:
            return inputs
        seed = tf.cast(self.seed_generator.next(), tf.uint32)
        places = tf.reshape(tf.cast(tf.range(tf.size(inputs)), tf.uint32), tf.shape(inputs))
        is_kept = _hash(places + _hash(seed[0] + _hash(seed[1]))) >= tf.constant(int(self.rate * 2**32), tf.uint32)
        return tf.where(is_kept, inputs * (1 / (1 - self.rate)), tf.zeros((), inputs.dtype))


def _hash(x: Tensor) -> Tensor:
    """MurmurHash3's finalizer: each bit of a uint32 changes every bit of the result, half of the time."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, shift)) * tf.constant(factor, tf.uint32)
    return tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, 16))
