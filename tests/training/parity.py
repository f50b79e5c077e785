"""Twelve steps whose result must not depend on the devices. As a script it is one of several workers."""

import json
import sys

import keras
import numpy as np
import tensorflow as tf

import kzoo
from kzoo.training.cluster import is_chief
from tests import toys


def train(strategy, optimizer="muon", **options):
    """The weights, and the scores of 9 rows in batches of 4."""
    keras.utils.set_random_seed(0)
    start = toys.weights_of(kzoo.tasks.MaskedLM(toys.backbone(layers=1)))
    with strategy.scope():
        model = kzoo.tasks.MaskedLM(toys.backbone(layers=1))
        for name, weight in kzoo.training.weights.named_weights(model).items():
            weight.assign(start[name])
        # Clipping is active, so clipping before the all-reduce would show.
        model.compile(keras.optimizers.SGD(0.5, global_clipnorm=0.3) if optimizer == "sgd" else optimizer, **options)
    batches = [tf.data.Dataset.from_tensors(toys.masked_batch(seed=seed)) for seed in range(12)]
    data = tf.data.Dataset.choose_from_datasets(batches, tf.data.Dataset.range(12))
    model.fit(data, steps_per_epoch=12, verbose=0)
    inputs, targets, weights = toys.masked_batch(rows=9, seed=99)
    return toys.weights_of(model), model.evaluate(inputs, targets, 4, sample_weight=weights, verbose=0)


if __name__ == "__main__":
    strategy = kzoo.training.make_strategy(timeout=120)
    weights, scores = train(strategy, precision="float32")
    if is_chief(strategy):
        np.savez(sys.argv[1], **weights)
        print(json.dumps({"scores": scores, "replicas": strategy.num_replicas_in_sync}))
