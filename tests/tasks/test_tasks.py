import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import log_softmax

import kzoo
from kzoo.io import Examples
from kzoo.tasks import Classifier, MaskedLM
from kzoo.tasks.targets import renumbered
from tests import toys

TEXTS = ["the film was very good and it was good", "bad", "", "a plot " * 200, "\ud800 \x00"]


def trained(model, data, epochs=12, **options):
    model.compile(learning_rate=0.01, **options)
    model.fit(data, epochs=epochs, verbose=0)
    return model


@pytest.mark.slow
def test_a_masked_lm_learns_to_fill_masks(corpus_file, tokenizer):
    data = kzoo.data.masked_lm(corpus_file, tokenizer, seq_len=16, batch_size=16)
    model = trained(MaskedLM(toys.backbone(width=32, layers=1, heads=4), tokenizer), data, epochs=12)
    filled, plain = model.infer(["the cow eats [MASK] . the [MASK] eats milk .", "the cat"])
    assert filled["text"] == "the cow eats grass . the cat eats milk ."
    assert [mask[0]["token"] for mask in filled["masks"]] == ["grass", "cat"]
    assert plain == {"text": "the cat", "masks": []}
    assert model.evaluate(data, verbose=0)[1] > 0.7  # an endless set is scored in one pass
    assert model.seq_len == 16 and model.backbone.pretrained


@pytest.mark.slow
def test_the_masked_lm_loss_is_the_mean_over_scored_tokens():
    model, (inputs, targets, weights) = MaskedLM(toys.backbone(init_std=0.5)), toys.masked_batch()
    model.compile(jit_compile=False)
    everywhere = model(inputs["token_ids"]).numpy()
    logits = np.take_along_axis(everywhere, inputs["mask_positions"][..., None], 1)
    losses = -np.take_along_axis(log_softmax(logits, -1), targets[..., None], -1)[..., 0]
    expected = [np.average(x, weights=weights) for x in (losses, logits.argmax(-1) == targets)]
    np.testing.assert_allclose(
        model.evaluate(inputs, targets, 3, sample_weight=weights, verbose=0), expected, rtol=1e-5
    )
    np.testing.assert_allclose(model.predict(inputs, verbose=0), logits, atol=1e-5)


@pytest.mark.slow
def test_negative_targets_are_not_scored_and_impossible_ones_show():
    model, (inputs, targets, weights) = MaskedLM(toys.backbone(layers=1)), toys.masked_batch()
    model.compile(jit_compile=False)
    assert model.test_on_batch(inputs, np.where(weights, targets, -100)) == model.test_on_batch(
        inputs, targets, weights
    )
    with pytest.raises(kzoo.InputError, match="from 0 to 29"):
        model.test_on_batch(inputs, targets + 1000)
    assert np.isnan(model.score((inputs, tf.constant(targets + 1000), None), False)[1]["loss"][0])
    with pytest.raises(kzoo.InputError, match="do not fit"):
        model.test_on_batch(inputs["token_ids"], targets)


@pytest.mark.slow
def test_next_sentence_prediction_trains_the_pooler(corpus_file, tokenizer):
    model = MaskedLM(toys.backbone("bert-mini", layers=1), tokenizer, next_sentence=True)
    before = model.backbone.pooler.bias.numpy()
    data = kzoo.data.masked_lm(corpus_file, tokenizer, seq_len=16, next_sentence=True)
    history = trained(model, data, epochs=1, jit_compile=False).history.history
    assert history["next_sentence_loss"][0] == pytest.approx(np.log(2), abs=0.05)
    assert not np.allclose(model.backbone.pooler.bias.numpy(), before)


@pytest.mark.slow
def test_a_classifier_learns_and_answers_rows_alike_in_any_batch(table_file, tokenizer):
    model = Classifier(toys.backbone(), tokenizer, labels=["pos", "neg"])
    trained(model, kzoo.data.classification(table_file, tokenizer, labels=model.labels))
    results = model.infer(TEXTS)
    assert [result["label"] for result in results[:2]] == ["pos", "neg"]
    for text, result in zip(TEXTS, results, strict=True):
        assert (
            result["score"]
            == result["probabilities"][result["label"]]
            == pytest.approx(model.infer(text)[0]["score"], abs=1e-5)
        )
    np.testing.assert_allclose(
        tf.nn.softmax(model(tokenizer.pack(TEXTS, seq_len=128)))[:, 0],
        [r["probabilities"]["pos"] for r in results],
        atol=1e-5,
    )
    assert model.infer([]) == []
    with pytest.raises(kzoo.InputError, match="one text in each example"):
        model.infer([("a", "b")])
    with pytest.raises(kzoo.InputError, match="row 1 is None"):
        model.infer(["a", None])


@pytest.mark.slow
def test_windows_see_the_end_of_a_long_text(tokenizer):
    rows = Examples(
        ["the film " * 7 + word for word in ("bad", "good")] * 16, None, ["neg", "pos"] * 16, "label", ["neg", "pos"]
    )
    data = kzoo.data.classification(rows, tokenizer, seq_len=8, windows=3, batch_size=8)
    model = trained(Classifier(toys.backbone(layers=1), tokenizer, rows.labels), data)
    results = model.infer([*rows.texts[:2], "good"])
    assert [result["label"] for result in results[:2]] == ["neg", "pos"]
    assert results[2]["score"] == pytest.approx(model.infer("good")[0]["score"], abs=1e-5)


@pytest.mark.slow
def test_several_labels_a_row(tokenizer):
    texts, targets = ["cat", "dog", "cat dog", "the"], [("c",), ("d",), ("c", "d"), ()]
    data = kzoo.data.classification(
        Examples(texts * 8, None, targets * 8, "labels", ["c", "d"]), tokenizer, batch_size=4
    )
    model = trained(Classifier(toys.backbone(layers=1), tokenizer, ["c", "d"], multi_label=True), data)
    assert [tuple(result["labels"]) for result in model.infer(texts)] == targets


@pytest.mark.slow
def test_regression_on_pairs_at_a_large_scale(tokenizer, tmp_path):
    rows = Examples(["cat", "cat"] * 16, ["good", "bad"] * 16, [250_000.0, 100_000.0] * 16, "number", [])
    model = Classifier(toys.backbone("bert-mini", layers=1), tokenizer, dropout=0.0)
    kzoo.save(trained(model, kzoo.data.classification(rows, tokenizer, batch_size=8), epochs=20), tmp_path)
    results = kzoo.load(tmp_path).infer([("cat", "good"), ("cat", "bad")])
    assert [result["score"] for result in results] == pytest.approx([250_000, 100_000], rel=0.05)


@pytest.mark.parametrize("encode", [lambda y: y, lambda y: y[:, None], lambda y: np.eye(3)[y]])
def test_arrays_with_any_usual_form_of_target(encode, tokenizer):
    model, inputs, y = (
        Classifier(toys.backbone(layers=1, init_std=0.5), labels=list("abc")),
        tokenizer.pack(TEXTS, seq_len=9),
        np.arange(5) % 3,
    )
    model.compile(jit_compile=False)
    expected = -log_softmax(model(inputs).numpy(), -1)[np.arange(5), y].mean()
    assert model.evaluate(inputs, encode(y), verbose=0)[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_layer_decay_and_freezing(table_file, tokenizer):
    def updates(freeze=None, **options):
        keras.utils.set_random_seed(0)
        model = Classifier(toys.backbone(), tokenizer, ["neg", "pos"])
        if freeze is not None:
            model.backbone.freeze(freeze)
        model.compile(keras.optimizers.SGD(1.0), **options)
        before = toys.weights_of(model)
        model.fit(kzoo.data.classification(table_file, tokenizer), steps_per_epoch=1, verbose=0)
        return {name: value - before[name] for name, value in toys.weights_of(model).items()}

    plain = updates()
    for found, (embeddings, first) in ((updates(layer_decay=0.5), (0.25, 0.5)), (updates(freeze=1), (0, 0))):
        expected = {
            n: u * (embeddings if "embedding" in n else first if "blocks.0" in n else 1) for n, u in plain.items()
        }
        toys.assert_same_weights(found, expected, atol=1e-6)


@pytest.mark.slow
def test_stock_callbacks_and_training_sets_used_for_scoring(table_file, tokenizer, tmp_path):
    model = Classifier(toys.backbone(layers=1), tokenizer, np.array(["neg", "pos"]), seq_len=np.int64(128))
    model.backbone.freeze(0)
    model.compile()
    data = kzoo.data.classification(table_file, tokenizer, labels=np.array(model.labels))
    saving = keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", "val_accuracy", save_best_only=True)
    model.fit(data, validation_data=data, callbacks=[saving, keras.callbacks.EarlyStopping("val_accuracy")], verbose=0)
    loaded = keras.saving.load_model(tmp_path / "best.keras")
    assert len(loaded.trainable_weights) == len(model.weights) - 2 and loaded.optimizer.iterations.numpy() == 4
    expected = [row["probabilities"]["pos"] for row in model.infer([text for text, _ in toys.reviews(120)])]
    np.testing.assert_allclose(tf.nn.softmax(model.predict(data, verbose=0))[:, 1], expected, atol=1e-5)


@pytest.mark.slow
def test_infer_is_float32_unless_asked_and_leaves_the_policy(tokenizer):
    model = Classifier(toys.backbone(init_std=0.3), tokenizer, ["a", "b"])
    exact = float(tf.nn.softmax(model(tokenizer.pack(TEXTS[:1], seq_len=16)))[0, 0])
    model.compile(precision="mixed_bfloat16")
    plain, fast = (model.infer(TEXTS[:1], **k)[0]["probabilities"]["a"] for k in ({}, {"precision": "mixed_bfloat16"}))
    assert abs(plain - exact) < 1e-6 < abs(fast - exact) < 0.03
    assert model.backbone.compute_dtype == "bfloat16"


@pytest.mark.slow
def test_mistakes_are_named(table_file, tokenizer):
    backbone = toys.backbone(layers=1)
    model = Classifier(backbone, tokenizer, ["pos", "neg"])
    model.compile()
    for message, mistake in {
        "labels=classifier.labels": lambda: model.fit(kzoo.data.classification(table_file, tokenizer)),
        "vocab_size=tokenizer.vocab_size": lambda: MaskedLM(toys.backbone(vocab_size=6), tokenizer),
        "data's targets": lambda: model.evaluate(kzoo.data.classification(table_file, tokenizer, training=False)),
        "one column": lambda: model.infer({"text": ["a"]}),
        "different names": lambda: Classifier(backbone, tokenizer, ["a"]),
        "bert-": lambda: MaskedLM(backbone, next_sentence=True),
        r"\.backbone": lambda: Classifier(model),
        "no tokenizer": lambda: MaskedLM(backbone).infer(["a"]),
        "infer": lambda: model(tf.constant(["a"])),
    }.items():
        with pytest.raises(kzoo.InputError, match=message):
            mistake()


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_model_whose_numeric_labels_are_in_text_order_takes_the_default_data(multi_label, tokenizer):
    """Release 0.1 sorted them so, and its programs gave `kzoo.data` no labels."""
    names = ["2", "10", "1"]
    table = {"text": ["cat", "dog", "cow"], "label": [[name] for name in names] if multi_label else names}
    model = Classifier(toys.backbone(layers=1), tokenizer, sorted(names), multi_label=multi_label)
    data = renumbered(kzoo.data.classification(table, tokenizer, training=False), model.labels)
    targets = next(iter(data))[1].numpy()
    assert [model.labels[at] for at in (targets.argmax(1) if multi_label else targets)] == names
    assert model._check(data).labels == tuple(model.labels)
