"""The contract of the backbones that read pictures or vectors, and their parts against the papers' formulas."""

import keras
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import kzoo
from kzoo import layers
from tests import toys
from tests.formulas import linear, softmax
from tests.layers.test_variants import check, close
from tests.processes import ROOT

VIT = ROOT / "tests/fixtures/vit"
each_model = pytest.mark.parametrize("name", toys.SEEING)


def batch_for(model, x):
    if model.kind == "classifier":
        return {model.backbone.config.input_key: x}, np.array([0, 1, 0])
    return {"images": x, "decoder_token_ids": np.ones((3, 2), "int32")}, np.array([[2, 3], [4, 5], [6, 7]])


@pytest.mark.slow
@each_model
def test_it_counts_its_parameters_and_survives_both_ways_of_saving(name, tmp_path):
    model, x = toys.seer(name)
    assert model.backbone.count_params() == model.backbone.config.parameter_count()
    kzoo.save(model, tmp_path / "folder")
    model.save(tmp_path / "model.keras")
    for loaded in (kzoo.load(tmp_path / "folder"), keras.saving.load_model(tmp_path / "model.keras")):
        assert loaded.backbone.config == model.backbone.config
        close(loaded(batch_for(model, x)[0]), model(batch_for(model, x)[0]), 0)


@pytest.mark.slow
@each_model
def test_it_compiles_and_fits_in_mixed_precision(name):
    model, x = toys.seer(name)
    inputs, targets = batch_for(model, x)
    close(tf.function(model, jit_compile=True, autograph=False)(inputs), exact := model(inputs))
    model.compile(keras.optimizers.Adam(0.02), precision="mixed_bfloat16", jit_compile=False)
    close(model(inputs), exact, 0.15)
    losses = model.fit(inputs, targets, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < 0.6 * losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vit", "vivit", "perceiver"])
def test_pixels_may_come_in_any_usual_form(name):
    model, x = toys.seer(name)
    expected = model(x)
    for same in (x / 255, x.astype("float32"), x.astype("int64")):
        close(model(same), expected)
    close(model(x[..., 0]), model(np.repeat(x[..., :1], 3, -1)))
    found = [list(row["probabilities"].values()) for row in model.infer(x / 255, batch_size=2)]
    close(found, softmax(expected.numpy()))
    assert len(model.infer(tf.constant(x[0]))) == 1
    weights = model.backbone(x, intermediates=True)["attention_weights.0"]
    close(np.sum(weights, -1), np.ones((3, 2, model.backbone.config.tokens)))
    with pytest.raises(kzoo.InputError, match="resize"):
        model(x[..., 1:, :, :])


def test_patches_are_a_convolution():
    x, kernel = toys.normal(2, 4, 6, 9, 3), toys.normal(2, 3, 3, 3, 5)
    expected = tf.nn.conv3d(x, kernel, [1, 2, 3, 3, 1], "VALID").numpy().reshape(2, -1, 5)
    close(layers.Patches(3, frames=2)(x) @ kernel.transpose(3, 0, 1, 2, 4).reshape(-1, 5), expected)


def test_factorised_heads_keep_to_a_frame_or_to_a_place(monkeypatch):
    monkeypatch.setattr("tests.layers.test_variants.T", 12)
    frame, place = np.divmod(np.arange(12), 4)
    visible = np.stack([frame == frame[:, None], place == place[:, None]])
    check(layers.FactorisedAttention(2, places=4), lambda q, k: softmax(np.where(visible, q @ k.mT / 2, -np.inf)))


def test_latents_read_their_input():
    norms = {name: keras.layers.Identity() for name in ("latent_norm", "source_norm", "feed_forward_norm")}
    x, attention = toys.normal(1, 9, 6), layers.MultiHeadAttention(1)
    layer = toys.randomised(layers.LatentBottleneck(3, 4, attention, layers.Linear(4), **norms), x)
    latents = layer.embeddings.numpy()
    weights = softmax(linear(attention.query, latents) @ linear(attention.key, x[0, :7]).T / 2)
    read = latents + linear(attention.out, weights @ linear(attention.value, x[0, :7]))
    close(layer(x, tokens={"padding_mask": np.arange(9)[None] < 7})[0], read + linear(layer.feed_forward, read))


def test_a_set_has_no_order_and_no_padding():
    model, x = toys.seer("vectors")
    rows = model.infer([x[0], x[0, ::-1], x[1, :2]])
    assert rows[0]["score"] == pytest.approx(rows[1]["score"], abs=1e-5)
    assert rows[2]["score"] == pytest.approx(np.max(softmax(model(x[1:2, :2]).numpy())), abs=1e-5)
    alone = {"vectors": x, "attention_mask": layers.graph_mask(np.zeros((3, 5, 5)))}
    close(model.backbone(alone)["sequence_output"][:, :1], model.backbone(x[:, :1])["sequence_output"])


@pytest.mark.slow
def test_a_caption_is_what_the_uncached_model_would_write():
    model, x = toys.seer("captioner")
    ids = np.full((3, 1), model.tokenizer.decoder_start_id)
    for _ in range(4):
        ids = np.hstack([ids, np.argmax(model({"images": x, "decoder_token_ids": ids})[:, -1:], -1)])
    rows = [row[: [*row, model.tokenizer.end_id].index(model.tokenizer.end_id)] for row in ids[:, 1:].tolist()]
    assert model.generate(x, 4) == model.tokenizer.decode(rows) and any(model.tokenizer.decode(rows))
    assert model.generate(toys.encoded(x[0]), 4) == model.tokenizer.decode(rows)[0]


def test_what_cannot_work_is_refused(tokenizer):
    model, x = toys.seer("vit")
    for call, message in [
        (lambda: kzoo.tasks.MaskedLM(model.backbone), "cannot use a Vit backbone"),
        (lambda: kzoo.tasks.Classifier(model.backbone, tokenizer, ["a", "b"]), "takes no tokenizer"),
        (lambda: toys.seer("vit", patch_size=5), "patch_size, 5, must divide"),
        (lambda: model.infer([x[0] - 300.0]), "not 0 to 255"),
        (lambda: model.infer([x[0].transpose(2, 0, 1)]), "channels last"),
        (lambda: toys.seer("vivit")[0].infer([toys.encoded(x[0])]), "reads clips"),
        (lambda: toys.seer("vivit")[0].infer(list(x)), "not a clip"),
        (lambda: toys.seer("vectors")[0].infer([[[1, 2, np.nan]]]), "finite numbers"),
    ]:
        with pytest.raises(kzoo.InputError, match=message):
            call()


def test_a_vit_of_transformers_opens_answers_alike_and_goes_back(tmp_path):
    model, expected = kzoo.load(VIT), safetensors.numpy.load_file(VIT / "expected.safetensors")
    assert model.labels == ["crane", "cat", "crane (2)"]
    close(model(0.5 * expected["pixel_values"].transpose(0, 2, 3, 1) + 0.4), expected["logits"], 1e-5)
    found = model.infer([toys.encoded(image) for image in expected["images"]])
    close([list(row["probabilities"].values()) for row in found], softmax(expected["logits"]), 2e-3)
    kzoo.formats.to_huggingface(model, tmp_path / "out")
    toys.assert_same_weights(*(safetensors.numpy.load_file(x / "model.safetensors") for x in (tmp_path / "out", VIT)))
    assert kzoo.load(tmp_path / "out").backbone.config == model.backbone.config
