"""The layers of the recurrent models, against their papers' formulas."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kzoo
from kzoo import layers
from tests import formulas as f
from tests.toys import normal, randomised

IS_TOKEN = np.arange(6) < np.array([[6], [4]])
PADDED = {"padding_mask": IS_TOKEN}
SCORES = {
    "dot": lambda _, q, keys: keys @ q,
    "scaled_dot": lambda _, q, keys: keys @ q / np.sqrt(8),
    "bilinear": lambda score, q, keys: q @ score.key.kernel.numpy().T @ keys.T,
    "additive": f.additive,
}


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("name", SCORES)
def test_each_score(name):
    query, source = normal(2, 3, 8), normal(2, 6, 8)
    layer = randomised(layers.ScoredAttention(name), query, source)
    mixed, weights = layer(query, source, PADDED, return_weights=True)
    expected = f.softmax(np.array([SCORES[name](layer.score, q, source[1, :4]) for q in query[1]]))
    close(weights[1], np.pad(expected, [(0, 0), (0, 2)]))
    close(mixed[1], expected @ source[1, :4])


def test_a_monotonic_window_follows_the_position_and_stops_at_the_end():
    query, source = normal(2, 7, 8), normal(2, 6, 8)
    weights = layers.ScoredAttention("dot", layers.MonotonicWindow(1))(query, source, PADDED, return_weights=True)[1]
    for at, seen in enumerate([[0, 1], [0, 1, 2], [1, 2, 3], [2, 3], [2, 3], [2, 3], [2, 3]]):
        close(weights[1, at].numpy()[seen], f.softmax(source[1, seen] @ query[1, at]))
    close(np.sum(weights, axis=-1), np.ones((2, 7)))


def test_a_predicted_window_is_luongs_equations_9_and_10():
    query, source = normal(2, 3, 8), normal(2, 6, 8)
    layer = randomised(layers.ScoredAttention("dot", layers.PredictedWindow(2)), query, source)
    weights = layer(query, source, PADDED, return_weights=True)[1]
    for q, found in zip(query[1], weights[1], strict=True):
        distances = np.arange(4) - 4 * f.sigmoid(
            f.linear(layer.window.logits, np.tanh(f.linear(layer.window.hidden, q)))
        )
        aligned = f.softmax(np.where(np.abs(distances) <= 2, source[1, :4] @ q, -np.inf))
        close(found[:4], aligned * np.exp(-(distances**2) / (2 * 1.0**2)))


def test_pooling_whole_and_in_groups():
    x, groups = normal(2, 6, 8), np.tile(np.array([0, 0, 0, 1, 1, 2]) == np.arange(3)[:, None], (2, 1, 1))
    layer = randomised(layers.AttentionPooling(), x)
    close(layer(x, PADDED)[1], f.pooling_weights(layer, x[1, :4]) @ x[1, :4])
    close(layer(x, PADDED, groups)[1], [f.pooling_weights(layer, x[1, :3]) @ x[1, :3], x[1, 3], np.zeros(8)])


def test_soft_alignment_uses_one_matrix_both_ways():
    first, second = normal(2, 3, 8), normal(2, 6, 8)
    of_first, of_second = layers.SoftAlignment()(first, second, second_tokens=PADDED)
    products = first[1] @ second[1, :4].T
    close(of_first[1], f.softmax(products) @ second[1, :4])
    close(of_second[1, :4], f.softmax(products.T) @ first[1])


@given(st.lists(st.integers(0, 8), min_size=4, max_size=4))
def test_copying_is_sees_equation_9_and_sums_to_one(ids):
    features, logits, weights = normal(1, 3, 6), normal(1, 3, 5), f.softmax(normal(1, 3, 4))
    layer = layers.CopyMechanism()
    log_probs, copying = layer(features, logits, weights, np.array([ids]))
    writes = f.sigmoid(f.linear(layer.logits, features))
    close(
        np.exp(log_probs),
        writes * np.pad(f.softmax(logits), [(0, 0), (0, 0), (0, 4)]) + (1 - writes) * weights @ np.eye(9)[ids],
    )
    close(np.exp(log_probs).sum(axis=-1), np.ones((1, 3)))
    close(copying, 1 - writes[..., 0])


def test_the_coverage_loss_counts_what_is_attended_again():
    close(layers.coverage_loss(np.array([[[0.75, 0.25, 0], [0.5, 0.5, 0], [0, 0, 1]]], "float32")), [[0, 0.75, 0]])


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_recurrence_is_keras_own_and_starts_each_document_afresh(kind):
    x = normal(2, 6, 5)
    layer = randomised(layers.BiRecurrence(8, kind), x)
    own = keras.layers.Bidirectional(getattr(keras.layers, kind.upper())(4, return_sequences=True))
    own(x)
    own.set_weights(layer.get_weights())
    close(layer(x), own(x))
    found = layer(x, PADDED | {"document_ids": np.tile([0, 0, 7, 7, 7, 0], (2, 1))})
    close(found[1, :4], np.vstack([f.read_both_ways(layer, x[1, :2]), f.read_both_ways(layer, x[1, 2:4])]))


def test_they_follow_keras_masks_in_a_functional_model_and_are_saved(tmp_path):
    ids = keras.Input((None,), dtype="int32")
    x = layers.BiRecurrence(8)(keras.layers.Embedding(9, 4, mask_zero=True)(ids))
    x = layers.ScoredAttention(layers.AdditiveScore(3), layers.PredictedWindow(2))(x, layers.Recurrence(6, "gru")(x)[0])
    model = keras.Model(ids, layers.AttentionPooling()(x))
    model.set_weights([normal(*weight.shape) for weight in model.weights])
    model.save(tmp_path / "model.keras")
    close(keras.saving.load_model(tmp_path / "model.keras")(np.array([[3, 4, 5, 0, 0]])), model(np.array([[3, 4, 5]])))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.ScoredAttention("cosine"), "dot, scaled_dot, bilinear, additive"),
        (lambda: layers.ScoredAttention("dot")(normal(1, 2, 3), normal(1, 2, 4)), "3 and 4"),
        (lambda: layers.Recurrence(4, "elman"), "lstm, gru"),
        (lambda: layers.BiRecurrence(5), "even"),
        (lambda: layers.MonotonicWindow(0), "radius"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(kzoo.InputError, match=message):
        make()
