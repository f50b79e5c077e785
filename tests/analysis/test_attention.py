"""Effective attention, and other attention with the same output."""

import numpy as np
import pytest
import scipy.linalg
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import kzoo
from kzoo import analysis
from kzoo.analysis.reading import hidden_states, intermediates, read

TEXT = "the cat eats milk . a dog was very good"


def random_head(length, head_width, seed):
    random = np.random.default_rng(seed)
    projected = random.normal(size=(length, head_width)) @ random.normal(size=(head_width, 12))
    return scipy.special.softmax(random.normal(size=(length, length)), axis=1), projected


@given(st.integers(1, 14), st.integers(1, 8), st.integers(0, 99))
def test_effective_attention_is_the_papers(length, head_width, seed):
    weights, projected = random_head(length, head_width, seed)
    null = scipy.linalg.null_space(projected.T, rcond=1e-9)
    effective, dimensions = analysis.effective_attention(weights, projected)
    np.testing.assert_allclose(effective, weights - weights @ null @ null.T, atol=1e-6)
    np.testing.assert_allclose(effective @ projected, weights @ projected, atol=1e-4)
    assert set(dimensions) == {max(0, length - head_width)}
    if length <= head_width:
        np.testing.assert_allclose(effective, weights, atol=1e-6)


@given(st.integers(1, 12), st.integers(1, 6), st.booleans(), st.integers(0, 99))
def test_another_attention_is_valid_and_gives_the_same_output(length, head_width, causal, seed):
    weights, projected = random_head(length, head_width, seed)
    visible = np.tri(length, dtype=bool) | (not causal)
    weights = weights * visible / (weights * visible).sum(axis=1, keepdims=True)
    other = analysis.alternative_attention(weights, projected, visible)
    assert other.min() >= 0 and not other[~visible].any()
    np.testing.assert_allclose(other.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(other @ projected, weights @ projected, atol=1e-4)
    assert ((np.abs(other - weights).max(axis=1) > 1e-4) == (visible.sum(axis=1) > head_width + 1)).all()


@pytest.mark.parametrize("name", ["bert", "modern", "gpt2", "llama", "transformer-tiny", "t5", "bart"])
def test_the_maps_explain_each_attentions_real_output(make, name):
    model = make(name)
    pair = "a good film" if model.kind == "seq2seq" else None
    maps, outputs = analysis.attention_maps(model, TEXT, pair), intermediates(model, read(model, TEXT, pair))
    assert list(maps) == list(model.backbone.attentions())
    for kind in maps.keys() - {"cross"}:
        block = getattr(model.backbone, f"{kind}_blocks" if pair else "blocks")[1]
        x = hidden_states(model, outputs, kind)[1][None]
        real = block.attention(block.attention_norm(x) if block.norm_first else x)[0]
        layer, bias = maps[kind][1], getattr(block.attention.out, "bias", 0)
        np.testing.assert_allclose((layer.effective @ layer.projected).sum(axis=0) + bias, real, atol=1e-4)
    for layer in (layer for layers in maps.values() for layer in layers):
        np.testing.assert_allclose(layer.effective @ layer.projected, layer.weights @ layer.projected, atol=1e-4)
        assert not layer.effective[:, ~layer.visible].any() and not layer.weights[:, ~layer.visible].any()
        assert (layer.null_dimensions >= layer.visible.sum(axis=1) - 4).all() and layer.null_dimensions.any()
    np.testing.assert_allclose(
        layer.alternative(3) @ layer.projected[3], layer.weights[3] @ layer.projected[3], atol=1e-4
    )
    if pair:
        cross = model.backbone.decoder_blocks[1].cross_attention
        values = np.reshape(cross.value(outputs["encoder_sequence_output"]), (-1, 4, 4))
        np.testing.assert_allclose(maps["cross"][1].values, values.swapaxes(0, 1), atol=1e-5)


def test_analysis_is_in_float32_whatever_the_model_trains_in(make):
    model = make("bert")
    exact = analysis.attention_maps(model, TEXT)["encoder"][1].weights
    model.compile(precision="mixed_bfloat16")
    np.testing.assert_array_equal(analysis.attention_maps(model, TEXT)["encoder"][1].weights, exact)
    assert model.backbone.blocks[0].compute_dtype == "bfloat16"


@pytest.mark.slow
def test_bad_input(make):
    model, writer = make("bert"), make("gpt2")
    for call, message in [
        (lambda: analysis.explain(model.backbone, "cat"), "needs a task"),
        (lambda: analysis.explain(model, " "), "empty"),
        (lambda: analysis.explain(model, ["cat"]), "One text"),
        (lambda: analysis.explain(model, "cat", label="meh"), "It has: neg, pos"),
        (lambda: analysis.explain(model, "cat", probes=1), "2 probes"),
        (lambda: analysis.explain(writer, "cat", "dog"), "not a pair"),
        (lambda: analysis.token_identifiability(model, ["cat"] * 9), "5 different texts"),
        (lambda: analysis.effective_attention(np.eye(3), np.eye(4)), "go with values"),
    ]:
        with pytest.raises(kzoo.InputError, match=message):
            call()
