"""`kzoo.data.Dataset`: what survives each transformation, and what `fit` and `evaluate` then read."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf

import kzoo
from kzoo.data import Dataset, Metadata
from kzoo.errors import InputError
from kzoo.io import Examples
from kzoo.training import Checkpoint, Trainable
from tests import toys

METADATA = Metadata("classifier", labels=["neg", "pos"], target="label", seq_len=16)
SAME_STEPS = {
    "map": lambda data: data.map(lambda *batch: batch),
    "prefetch": lambda data: data.prefetch(1),
    "with_options": lambda data: data.with_options(tf.data.Options()),
    "apply": lambda data: data.apply(lambda batches: batches.prefetch(1)),
}
OTHER_STEPS = {
    "take": lambda data: data.take(2),
    "skip": lambda data: data.skip(1),
    "cache": lambda data: data.cache(),
    "shuffle": lambda data: data.shuffle(2),
    "repeat": lambda data: data.repeat(2),
    "filter": lambda data: data.filter(lambda *batch: True),
    "unbatch": lambda data: data.unbatch().batch(3),
    "rebatch": lambda data: data.rebatch(1),
    "shard": lambda data: data.shard(2, 0),
    "enumerate": lambda data: data.enumerate().map(lambda _, batch: batch),
    "concatenate": lambda data: data.concatenate(data),
    "apply": lambda data: data.apply(tf.data.experimental.assert_cardinality(data.cardinality())),
}


def counting():
    """An endless set whose batch at step n holds n, with epochs of 4 steps. Its single pass holds 100 and 101."""

    def batches(start, end):
        return tf.data.Dataset.range(start, end).map(lambda n: (tf.fill([2, 1], tf.cast(n, tf.float32)), tf.zeros(2)))

    def from_step(step):
        return batches(step, 2**40).repeat()

    return Dataset(from_step(0), METADATA, from_step=from_step, steps_per_epoch=4, one_pass=lambda: batches(100, 102))


def numbers(batches):
    return [int(batch[0][0, 0]) for batch in batches]


class Reader(Trainable):
    """Reports the mean of its inputs as the metric "seen"."""

    def __init__(self):
        super().__init__()
        self.weight = self.add_weight(name="weight", shape=(), initializer="zeros")
        self.built = True
        self.compile(keras.optimizers.SGD(), jit_compile=False)

    def score(self, batch, training):
        one = tf.constant(1.0)
        return batch[0], {"loss": (self.weight * one, one)}, {"seen": (tf.reduce_mean(batch[0]), one)}

    def seen(self, data, **options):
        return self.fit(data, verbose=0, **options).history["seen"]


@pytest.mark.parametrize("transform", SAME_STEPS.values(), ids=SAME_STEPS)
def test_seeking_and_the_single_pass_survive(transform):
    data = transform(counting())
    assert isinstance(data, tf.data.Dataset) and data.metadata is METADATA and data.can_seek
    assert data.steps_per_epoch == 4 and numbers(data.one_pass()) == [100, 101]
    assert numbers(data.from_step(10**6).take(2)) == [10**6, 10**6 + 1]


@pytest.mark.parametrize("transform", OTHER_STEPS.values(), ids=OTHER_STEPS)
def test_the_metadata_survives_where_seeking_does_not(transform):
    data = transform(counting())
    assert data.metadata is METADATA and not data.can_seek and not data.has_other_targets


def test_a_map_applies_to_every_view_as_it_was_when_given():
    data = counting()
    for added in (1.0, 10.0):
        data = data.map(lambda x, y: (x + added, y))  # noqa: B023
    assert numbers(data.take(1)) == [11] and numbers(data.from_step(5).take(1)) == [16]
    assert numbers(data.one_pass()) == [111, 112]


def test_a_map_may_edit_its_inputs():
    def edit(inputs, targets):
        inputs["x"] += 1
        return inputs, targets

    data = counting().map(lambda x, y: ({"x": x}, y)).map(edit)
    assert next(iter(data.from_step(3)))[0]["x"][0, 0] == 4


def test_fit_reads_what_a_transformation_leaves_and_says_so_once(caplog):
    model, data = Reader(), counting().skip(10).take(3).prefetch(1)
    assert data.steps_per_epoch == 3 and not caplog.records
    assert model.seen(data, epochs=2) == [11, 11] and model.seen(data) == [11] and model.run.step == 9
    assert model.evaluate(data, verbose=0, return_dict=True)["seen"] == 11
    assert caplog.text.count("After .skip() the data set cannot seek") == 1


def test_an_endless_set_keeps_its_epoch_or_asks_for_one():
    model, odd = Reader(), counting().filter(lambda x, y: x[0, 0] % 2 == 1)
    assert model.seen(counting().skip(10), epochs=2) == [11.5, 15.5]
    assert model.seen(odd, steps_per_epoch=2) == [2]
    with pytest.raises(InputError, match="needs steps_per_epoch"):
        model.fit(odd)
    with pytest.raises(InputError, match="needs steps"):
        model.evaluate(odd)
    with pytest.raises(InputError, match="validation_steps"):
        model.fit(counting(), validation_data=odd)
    assert model.evaluate(odd, steps=2, verbose=0, return_dict=True)["seen"] == 2


@pytest.mark.parametrize("transform, expected", [(SAME_STEPS["map"], 5.5), (OTHER_STEPS["skip"], 6.5)])
def test_a_resumed_run_reads_on(transform, expected, tmp_path):
    Reader().seen(transform(counting()), callbacks=[Checkpoint(tmp_path)])
    assert Reader().seen(transform(counting()), epochs=2, callbacks=[Checkpoint(tmp_path)]) == [expected]


def test_a_classifier_refuses_labels_in_another_order_after_any_transformation(tokenizer):
    data = kzoo.data.classification(
        Examples(["a cat", "a dog"], None, ["neg", "pos"], "label", ["neg", "pos"]), tokenizer
    )
    backbone = toys.backbone(layers=1)
    model = kzoo.tasks.Classifier(backbone, tokenizer, labels=["pos", "neg"])
    one_hot = data.map(lambda x, y, weights: (x, tf.one_hot(y, 2), weights))
    for changed in [one_hot, *(transform(data) for transform in [*SAME_STEPS.values(), *OTHER_STEPS.values()])]:
        with pytest.raises(InputError, match="The data's targets are"):
            model.fit(changed)
    swapped = data.map(lambda x, y, weights: (x, 1 - y, weights)).with_metadata(labels=["pos", "neg"])
    assert model._check(swapped).labels == model._check(swapped.one_pass()).labels == ("pos", "neg")
    assert model._check(data.map(lambda x, y, weights: (x, tf.ones((2, 8))))) is None
    with pytest.raises(InputError, match="the same labels"):
        data.concatenate(swapped)


def test_the_metadata_is_frozen_and_facts_is_its_dictionary():
    data = counting()
    with pytest.raises(dataclasses.FrozenInstanceError):
        data.metadata.seq_len = 8
    assert data.facts["labels"] == ["neg", "pos"] and "shapes" not in data.facts
    data.facts |= {"seq_len": 8, "origin": "mine"}
    assert data.metadata.seq_len == 8 and data.take(1).facts["origin"] == "mine"
    with pytest.raises(InputError, match="not a ndarray"):
        Dataset(np.zeros(3), METADATA)
