"""Hidden token attribution and integrated gradients."""

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import kzoo
from kzoo import analysis, tasks
from kzoo.analysis.influence import integrate_path
from kzoo.analysis.reading import hidden_states, intermediates, read, with_embeddings
from tests import toys


def finite_differences(model, reading, step=0.01):
    """Each stack's shares [layers, T, inputs]."""
    outputs, stacks = intermediates(model, reading), list(reading.ids)
    x = np.concatenate([hidden_states(model, outputs, stack)[0] for stack in stacks])
    nudges = step * np.eye(x.size, dtype="float32").reshape(-1, *x.shape)

    def states(x):
        parts = tf.split(x, [len(ids) for ids in reading.ids.values()], axis=1)
        outputs = model.backbone(with_embeddings(reading, dict(zip(stacks, parts, strict=True))), intermediates=True)
        return {stack: np.stack(hidden_states(model, outputs, stack)[1:], axis=1) for stack in stacks}

    above, below, shares = states(x + nudges), states(x - nudges), {}
    for stack in stacks:
        squares = ((above[stack] - below[stack]) ** 2).sum(axis=-1)
        norms = np.sqrt(squares.reshape(*x.shape, *squares.shape[1:]).sum(axis=1)).transpose(1, 2, 0)
        shares[stack] = norms / norms.sum(axis=-1, keepdims=True)
    return shares


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pair"), [("bert", None), ("modern", None), ("llama", None), ("t5", "ab"), ("bart", "a")]
)
def test_attribution_agrees_with_finite_differences(make, name, pair):
    model, text = make(name), "a cat"
    expected = finite_differences(model, read(model, text, pair))
    for stack, found in analysis.hidden_attribution(model, text, pair, probes=None).items():
        np.testing.assert_allclose(found.shares, expected[stack][..., : found.shares.shape[-1]], atol=2e-3)
        np.testing.assert_allclose(found.shares.sum(axis=-1), 1, atol=1e-5)
        assert not found.errors.any()


@pytest.mark.slow
def test_the_estimate_is_as_good_as_its_errors_say(make):
    model, text = make("bert"), "the cat eats milk and a very good dog was playing"
    exact, rough, fine = (analysis.hidden_attribution(model, text, probes=n)["encoder"] for n in (None, 4, 64))
    for found in (rough, fine):
        assert 0.7 < np.linalg.norm(found.shares - exact.shares) / np.linalg.norm(found.errors) < 1.4
    assert np.linalg.norm(fine.errors) < np.linalg.norm(rough.errors) / 3


def test_own_share_and_share_by_distance():
    shares = np.array([[[0.2, 0.8, 0.0, 0.0], [0.1, 0.3, 0.6, 0.0], [0.3, 0.2, 0.1, 0.4]]])  # one source token first
    found = analysis.Attribution(shares, 0 * shares)
    np.testing.assert_allclose(found.own_share(), [[0.8, 0.6, 0.4]])
    np.testing.assert_allclose(found.by_distance(), [[0.6, 0.2, 0.2]])


TASKS = {
    "regression": lambda *parts: tasks.Classifier(*parts),
    "multi_label": lambda *parts: tasks.Classifier(*parts, ["a", "b"], multi_label=True),
    "masked_lm": tasks.MaskedLM,
    "tagger": lambda *parts: tasks.Tagger(*parts, ["O", "B-X", "I-X"]),
    "answerer": tasks.SpanAnswerer,
    "embedder": tasks.Embedder,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TASKS, "gpt2", "transformer"])
def test_integrated_gradients_add_up_to_the_change(make, name):
    model = TASKS[name](make("bert").backbone, toys.make_tokenizer()) if name in TASKS else make(name)
    pair = {"answerer": "a dog eats bones", "transformer": "ab"}.get(name)
    found = analysis.integrated_gradients(model, "the [MASK] eats" if name in TASKS else "a cat", pair, steps=128)
    assert abs(found.gap) < 0.02 * np.abs(found.scores).sum()
    assert not found.scores[np.isin(found.ids, [model.tokenizer.end_id])].any()
    if name == "answerer":
        assert f"“{model.infer('the [MASK] eats', pair)[0]['answer']}”" in found.explains


@pytest.mark.slow
def test_integrated_gradients_find_the_word_that_decides(table_file, tokenizer):
    model = tasks.Classifier(toys.backbone("bert-mini", layers=1), tokenizer, ["neg", "pos"])
    model.compile(learning_rate=0.02, jit_compile=False)
    model.fit(kzoo.data.classification(table_file, tokenizer, batch_size=8), epochs=6, verbose=0)
    text = "the film was good and very"
    found, against = (analysis.integrated_gradients(model, text, label=label) for label in (None, "neg"))
    assert found.explains == "the log-odds of “pos”" and found.ids[found.scores.argmax()] == tokenizer.token_to_id(
        "good"
    )
    assert scipy.special.expit(found.value) == pytest.approx(model.infer(text)[0]["score"], abs=1e-5)
    np.testing.assert_allclose(against.scores, -found.scores, atol=1e-4)


def test_a_sudden_change_is_integrated_from_few_points():
    visited = []

    def evaluate(places):
        visited.extend(places)
        rise = np.tanh(200 * (places - 0.3))
        return zip(rise + places**3, np.stack([200 * (1 - rise**2), 3 * places**2], axis=1), strict=True)

    np.testing.assert_allclose(integrate_path(evaluate, 32), [2, 1], atol=0.02)
    assert len(visited) == 31
