"""A task's losses, logs, summary and export behave as Keras users expect."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import log_softmax
from seqeval.metrics import f1_score as span_f1
from sklearn.metrics import f1_score

import kzoo
from kzoo.tasks import Classifier, SpanAnswerer, Tagger
from tests import toys

TEXTS = [text for text, _ in toys.reviews(6)]


def classifier(*args, **settings):
    return Classifier(toys.backbone(layers=1, init_std=0.5), toys.make_tokenizer(), *args, seq_len=12, **settings)


def logged(model, inputs, targets, outputs, weights=None):
    """The model's own metrics, summed over two batches."""
    batch = tf.nest.map_structure(lambda x: x if x is None else tf.constant(x), (inputs, targets, weights, outputs))
    halves = (tf.nest.map_structure(lambda x, at=at: x if x is None else x[at::2], batch) for at in range(2))
    return model.metrics_from_sums(sum(np.float64(model.metric_sums(half[:3], half[3])) for half in halves))


@pytest.mark.parametrize(
    "loss",
    [
        "sparse_categorical_crossentropy",
        keras.losses.sparse_categorical_crossentropy,
        keras.losses.SparseCategoricalCrossentropy(),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    ],
)
def test_a_cross_entropy_is_told_that_it_gets_logits(loss):
    model, targets = classifier(list("abc")), np.arange(6) % 3
    model.compile(loss=loss)
    logits = 3 * toys.normal(6, 3)
    assert float(model.loss(targets, logits)) == pytest.approx(
        -log_softmax(logits, 1)[range(6), targets].mean(), rel=1e-5
    )


def test_metrics_that_expect_probabilities_are_named_and_a_subclass_is_left_alone(caplog):
    classifier(list("ab"), multi_label=True).compile(
        metrics=[keras.metrics.AUC(), keras.metrics.Precision(), keras.metrics.Recall(thresholds=0)]
    )
    assert re.findall(r"(\w+) expects probabilities", caplog.text) == ["AUC", "Precision"]

    class WithSoftmax(Classifier):
        def call(self, inputs, training=False):
            return tf.nn.softmax(super().call(inputs, training))

    model = WithSoftmax(toys.backbone(layers=1), labels=["a", "b"])
    model.compile(loss="sparse_categorical_crossentropy")
    assert model.loss == "sparse_categorical_crossentropy"


def test_targets_out_of_range_are_refused_however_they_come(caplog):
    model = classifier(list("abc"))
    model.compile(jit_compile=False)
    ids, targets, before = model.tokenizer.pack(TEXTS, seq_len=12), np.arange(6) % 3 + 1, toys.weights_of(model)
    for mistake in (
        lambda: model.fit(ids, targets),
        lambda: model.fit(TEXTS, targets),
        lambda: model.fit(ids, targets - 1, validation_data=(ids, targets)),
        lambda: model.fit(tf.data.Dataset.from_tensors((ids, targets)), verbose=0),
        lambda: model.evaluate(ids, targets, verbose=0),
        lambda: model.train_on_batch(ids, targets),
    ):
        with pytest.raises(kzoo.InputError, match="from 0 to 2, but they run from 1 to 3"):
            mistake()
    with pytest.raises(kzoo.InputError, match=r"whole numbers .* one is 0\.5"):
        model.fit(ids, targets / 2)
    with pytest.raises(kzoo.InputError, match="from 0 to 1, not from 0 to 2"):
        model.fit(ids, 2 * np.eye(3)[targets - 1])
    toys.assert_same_weights(toys.weights_of(model), before)
    model._check_targets(np.array([-1, 1]), None, is_all=True)
    assert "1 of 2 targets are negative" in caplog.text
    (regression := classifier()).compile()
    with pytest.raises(kzoo.InputError, match="NaN"):
        regression.fit(TEXTS[:2], [1.0, np.nan])


def test_f1_and_pearson_are_those_of_scikit_learn_and_scipy():
    logits, targets, weights = toys.normal(40, 5), np.random.randint(4, size=40), np.random.random(40).astype("f")
    logits[:, 4] = -9  # a class that never occurs does not count
    expected = f1_score(targets, logits.argmax(1), average="macro", sample_weight=weights)
    for form in (targets, targets[:, None], np.eye(5)[targets]):
        assert logged(classifier(list("abcde")), None, form, logits, weights) == pytest.approx({"f1": expected})

    hot = toys.normal(40, 4) > 0
    expected = {
        name: f1_score(hot, logits[:, :4] > 0, average=x) for name, x in (("f1", "macro"), ("micro_f1", "micro"))
    }
    assert logged(classifier(list("abcd"), multi_label=True), None, hot, logits[:, :4]) == pytest.approx(expected)

    true, found = 1000 + 50 * logits[:, 0], 1000 + 50 * (logits[:, :1] + logits[:, 1:2])
    errors = found[:, 0] - true
    expected = {
        "pearson": stats.pearsonr(true, found[:, 0])[0],
        "mse": np.mean(errors**2),
        "mae": np.abs(errors).mean(),
    }
    model = classifier(target_mean=990.0, target_std=40.0)
    assert logged(model, None, true, found) == pytest.approx(expected, rel=1e-4)
    assert logged(model, None, true, 0 * found + 3)["pearson"] == 0


TAGS = ["O", "B-X", "I-X", "B-Y", "I-Y", "E-Y", "S-Y"]


@pytest.fixture(scope="module")
def tagger():
    return Tagger(toys.backbone(layers=1), labels=TAGS)


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6), st.booleans(), st.booleans()), min_size=24, max_size=24)
)
def test_span_f1_is_seqevals(tagger, cells):
    true, other, is_word, agrees = np.array(cells).reshape(4, 6, 4).transpose(2, 0, 1)
    found, is_word = np.where(agrees, true, other), is_word.astype(bool)
    sides = ([[TAGS[tag] for tag in tags[kept]] for tags, kept in zip(x, is_word, strict=True)] for x in (true, found))
    scores = logged(tagger, {"is_word_start": is_word}, true, np.eye(7, dtype="f")[found])
    assert scores["f1"] == pytest.approx(span_f1(*sides, zero_division=0) if is_word.any() else 0)


def test_an_answers_f1_counts_the_tokens_that_two_spans_share():
    logits = 9 * np.eye(8, dtype="f")[[[2, 4], [2, 4], [0, 0], [6, 7]]].transpose(0, 2, 1)
    targets = np.array([[2, 4], [3, 7], [0, 0], [1, 2]])
    scores = logged(SpanAnswerer(toys.backbone(layers=1)), None, targets, logits)
    assert scores == pytest.approx({"exact_match": 2 / 4, "f1": (1 + 2 * 2 / (3 + 5) + 1 + 0) / 4})


def summary_of(model, **options):
    lines = []
    model.summary(print_fn=lambda text, **_: lines.append(text), **options)
    return "".join(lines)


def test_a_summary_has_shapes():
    model = classifier(list("abc"))
    text = summary_of(model, expand_nested=True)
    assert "?" not in text and f"{model.count_params():,}" in text
    shapes = re.findall(r"\(None, .*?\)", summary_of(model))  # the backbone, tokenizer, transform, dropout and logits
    assert shapes == ["(None, 12, 16)", "(None, None)", "(None, 16)", "(None, 16)", "(None, 3)"]
    assert summary_of(model.backbone).count("(None, None, 16)") == len(model.backbone.layers)


@pytest.mark.parametrize("name", ["gpt2", "t5", "bahdanau", "vit"])
def test_each_family_has_a_summary(name):
    model = toys.seer(name)[0] if name == "vit" else toys.generator(name, layers=1)
    assert "?" not in summary_of(model)


@pytest.mark.slow
@pytest.mark.parametrize("on_strings", [False, True])
def test_export_after_fit_serves_what_predict_gives(on_strings, tmp_path):
    model = classifier(["neg", "pos"])
    model.compile(jit_compile=False)
    ids = model.tokenizer.pack(TEXTS, seq_len=12)
    x = tf.constant(TEXTS) if on_strings else {"token_ids": ids["token_ids"], "padding_mask": ids["padding_mask"]}
    model.fit(x, [0, 1] * 3, verbose=0)
    model.export(tmp_path / "saved", verbose=False)
    loaded, expected = tf.saved_model.load(tmp_path / "saved"), model(ids)
    np.testing.assert_allclose(loaded.serve(x), expected, atol=1e-5)
    np.testing.assert_allclose(loaded.serve(model.tokenizer.pack(TEXTS[:2], seq_len=20)), expected[:2], atol=1e-5)
    served = loaded.signatures["serving_default"](**{"inputs": x} if on_strings else x)
    np.testing.assert_allclose(served["output_0"], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["llama-options", "t5", "lstm-lm", "xl"])
def test_every_backbone_freezes_its_embeddings_and_lowest_blocks(name):
    backbone = toys.generator(name, layers=2).backbone
    backbone.freeze(1)
    weights = kzoo.training.weights.named_weights(backbone)
    frozen = {name for name, weight in weights.items() if not weight.trainable}
    assert frozen >= {name for name in weights if re.match(r"token_embedding|\w*blocks\.0\.", name)}
    assert not [name for name in frozen if re.match(r"output_embedding|final_norm|\w*blocks\.1\.", name)]
    with pytest.raises(kzoo.InputError, match="2 blocks, so 3"):
        backbone.freeze(3)


def test_a_huge_text_is_cut_before_it_is_tokenized(monkeypatch, caplog):
    model, seen = classifier(["a", "b"]), []
    batch = kzoo.tasks.inference.as_batch
    monkeypatch.setattr(
        "kzoo.tasks.inference.as_batch", lambda config, texts: seen.extend(texts) or batch(config, texts)
    )
    huge, short = model.infer(["a cat " * 1_000_000, "a cat " * 5])
    assert huge == short and max(map(len, seen)) == model.max_bytes == 16_384 and "1 of 2 texts" in caplog.text


@pytest.mark.parametrize("form", [list, np.array, tf.constant, lambda texts: {"text": texts}])
def test_a_single_batch_of_strings_is_refused_with_the_way_to_give_them(form):
    model, strings = classifier(["neg", "pos"]), form(TEXTS)
    model.compile()
    for method, instead in (model.train_on_batch, "fit"), (model.test_on_batch, "evaluate"):
        with pytest.raises(kzoo.InputError, match=f"{method.__name__} takes token ids.* to {instead}, or"):
            method(strings, np.zeros(6))
    with pytest.raises(kzoo.InputError, match=r"predict_on_batch takes token ids.* to predict, or"):
        model.predict_on_batch(strings)


def test_a_single_batch_takes_labels_by_name_and_arrays_even_eagerly():
    model = classifier(["neg", "pos"])
    model.compile(run_eagerly=True)
    ids = model.tokenizer.pack(TEXTS, seq_len=model.seq_len)
    assert model.test_on_batch(ids, ["neg", "pos"] * 3) == model.test_on_batch(ids, np.arange(6) % 2)
