"""Subclasses, losses and data sets of the user's, which a task's own checks and metrics must leave working."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import kzoo
from kzoo.tasks import Classifier, MaskedLM, Tagger, strings
from kzoo.training import feeding
from tests import toys

LABELS, IDS = ["neg", "pos"], np.full((2, 4), 6, "int32")
slices = tf.data.Dataset.from_tensor_slices


def task(kind, *args):
    return kind(toys.backbone(layers=1), toys.make_tokenizer(), *args)


class WithFeatures(Classifier):
    def call(self, inputs, training=False):
        return super().call(self.tokenizer.pack(inputs["review"], seq_len=8), training) + inputs["features"]


FEATURED = {"review": np.array(["good", "bad"]), "features": np.eye(2, dtype="float32")}


def test_a_call_that_takes_strings_among_other_inputs_gets_them_and_has_a_summary(capsys):
    model = task(WithFeatures, LABELS)
    assert not strings.holds_text(model, FEATURED)
    assert not strings.holds_text(model, slices((FEATURED, [1, 0])).batch(2))
    model.summary()
    assert f"Total params: {model.count_params():,}" in capsys.readouterr().out


@pytest.mark.slow
def test_a_call_with_inputs_of_its_own_is_exported_after_fit(tmp_path):
    model = task(WithFeatures, LABELS)
    model.compile(keras.optimizers.SGD(0.1), jit_compile=False)
    model.fit(FEATURED, np.array([1, 0]), verbose=0)
    model.export(tmp_path, verbose=False)
    inputs, loaded = tf.nest.map_structure(tf.constant, FEATURED), tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(loaded.serve(inputs), model(inputs), atol=1e-5)


def test_a_subclass_may_order_its_arguments_and_name_its_layers_as_it_likes():
    class Reordered(Classifier):
        def __init__(self, backbone, labels, tokenizer, **kwargs):
            super().__init__(backbone, tokenizer, labels, **kwargs)

        def build(self, input_shape=None):
            self.dropout = keras.layers.Dropout(0.3)
            super().build(input_shape)

    class SelfMade(Classifier):
        def __init__(self, labels):
            super().__init__(toys.backbone(layers=1), None, labels)

    model = Reordered(toys.backbone(layers=1), LABELS, toys.make_tokenizer())
    rebuilt = Reordered.from_config(model.get_config())
    assert (rebuilt.labels, rebuilt.dropout.rate, rebuilt.settings()) == (LABELS, 0.3, model.settings())
    assert SelfMade.from_config({"labels": LABELS}).labels == LABELS


def test_a_loss_that_is_set_on_one_model_is_used():
    model = task(MaskedLM)
    model.compile()
    model.loss_terms = lambda targets, logits, weights: ({"loss": (7.0, 1.0)}, {})
    assert model.score((IDS, tf.constant(IDS), None), False)[1] == {"loss": (7.0, 1.0)}


@pytest.mark.parametrize("kind", [Classifier, Tagger])
def test_an_ignore_class_is_neither_refused_nor_counted(kind):
    model, targets, logits = task(kind, LABELS), np.array([1, 255]), np.array([[0, 1], [0, 1]], "float32")
    targets, logits = (targets[None], logits[None]) if kind is Tagger else (targets, logits)
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=255))
    model._check_targets(targets, None, is_all=True)
    sums = model.metric_sums((IDS, tf.constant(targets), None), tf.constant(logits))
    assert model.metrics_from_sums(sums.numpy())["f1"] == 1
    model.compile(loss="sparse_categorical_crossentropy")
    with pytest.raises(kzoo.InputError, match="ignore_class=-1"):
        model._check_targets(np.where(targets == 255, -1, targets), None)


def test_a_plain_data_set_may_be_given_the_attributes_of_kzoos():
    data = slices((IDS, [0, 1])).batch(1).repeat()
    data.steps_per_epoch, data.one_pass = 2, lambda: slices((IDS, [0, 1])).batch(2)
    data.from_step = lambda step: slices((IDS, [0, 1])).batch(1).repeat().skip(step)
    data.facts = {"task": "classifier", "target": "label", "labels": LABELS, "seq_len": 9}
    assert len(feeding.for_scoring(data)) == 1
    with pytest.raises(kzoo.InputError, match="The data's targets are"):
        task(Classifier, LABELS[::-1]).evaluate(data)
    model = task(Classifier, LABELS)
    model.compile()
    model.fit(data, epochs=0)
    assert model.seq_len == 9


def test_a_subclass_may_use_the_names_of_newer_properties():
    model = kzoo.tasks.Embedder(toys.backbone(layers=1))
    model.main_metric, model.max_bytes, model.target = "mine", 7, "other"
    assert (model.main_metric, model.max_bytes, model.target) == ("mine", 7, "other")


def test_a_checkpoint_warns_if_it_would_keep_the_worst(tmp_path, caplog):
    kzoo.training.Checkpoint(tmp_path, monitor="val_loss"), kzoo.training.Checkpoint(tmp_path, monitor="f1", mode="max")
    assert not caplog.text
    kzoo.training.Checkpoint(tmp_path, monitor="val_f1")
    assert 'mode="max"' in caplog.text
