"""`tf.data` pipelines, one for each objective. Their batches are Keras's `(inputs, targets, weights)`."""

from kzoo.data.classification import classification
from kzoo.data.masked_lm import masked_lm
from kzoo.data.splits import split_examples

__all__ = ["classification", "masked_lm", "split_examples"]
