import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from kzoo import InputError, layers
from tests.toys import normal, randomised


def attention_formula(query, key, value, visible):
    scores = np.einsum("bthe,bshe->bhts", query, key) / np.sqrt(query.shape[-1])
    weights = softmax(np.where(visible[:, None], scores, -np.inf), axis=-1)
    return np.einsum("bhts,bshe->bthe", weights, value), weights


@given(*[st.integers(1, 4)] * 5, st.integers(0, 99))
def test_dot_product_attention_is_the_formula(rows, targets, sources, heads, width, seed):
    draw = np.random.default_rng(seed)
    query, key, value = (
        draw.normal(size=(rows, n, heads, width)).astype("float32") for n in (targets, sources, sources)
    )
    visible = (draw.random((rows, targets, sources)) < 0.6) | (np.arange(sources) == 0)
    found = layers.DotProductAttention()(query, key, value, visible, return_weights=True)
    for actual, expected in zip(found, attention_formula(query, key, value, visible), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_query_that_sees_nothing_gets_zeros():
    x = normal(1, 3, 2, 4)
    output, weights = layers.DotProductAttention()(x, x, x, np.zeros((1, 3, 3), bool), return_weights=True)
    assert not np.any(output) and not np.any(weights)


def test_cross_attention_is_the_formula():
    x, source, is_token = normal(2, 3, 8), normal(2, 5, 6), np.arange(5) < np.array([[5], [2]])
    layer = randomised(layers.MultiHeadAttention(2), x, source)

    def through(linear, inputs):
        return inputs @ linear.kernel.numpy() + linear.bias.numpy()

    heads = [
        through(w, v).reshape(2, -1, 2, 4) for w, v in ((layer.query, x), (layer.key, source), (layer.value, source))
    ]
    mixed, weights = attention_formula(*heads, is_token[:, None])
    output, found = layer(x, source, source_tokens={"padding_mask": is_token}, return_weights=True)
    np.testing.assert_allclose(output, through(layer.out, mixed.reshape(2, 3, 8)), atol=1e-5)
    np.testing.assert_allclose(found, weights, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "tokens", "visible"),
    [
        ({"causal": True}, {}, ["1000", "1100", "1110", "1111"]),
        ({"radius": 1}, {}, ["1100", "1110", "0111", "0011"]),
        ({}, {"padding_mask": [[1, 1, 1, 0]]}, ["1110"] * 4),
        ({}, {"document_ids": [[7, 7, 2, 2]]}, ["1100", "1100", "0011", "0011"]),
        ({"causal": True}, {"document_ids": [[1, 2, 2, 2]]}, ["1000", "0100", "0110", "0111"]),
        ({}, {"attention_mask": [np.eye(4)[::-1] > 0]}, ["0001", "0010", "0100", "1000"]),
    ],
)
def test_masks(options, tokens, visible):
    tokens = {name: np.array(value) for name, value in tokens.items()}
    weights = layers.MultiHeadAttention(1, **options)(normal(1, 4, 4), tokens=tokens, return_weights=True)[1]
    assert ["".join(str(int(weight > 0)) for weight in row) for row in weights[0, 0]] == visible


def test_keras_masks_count_as_padding():
    attention = layers.MultiHeadAttention(2, init_std=0.5)
    block = layers.EncoderBlock(attention, layers.FeedForward(8), layers.LayerNorm(), layers.LayerNorm())
    model = keras.Sequential([keras.layers.Embedding(9, 8, mask_zero=True), block])
    np.testing.assert_allclose(model(np.array([[3, 4, 0, 0]]))[:, :2], model(np.array([[3, 4]])), atol=1e-5)


def test_a_width_that_heads_do_not_divide_is_refused():
    with pytest.raises(InputError, match="3 heads"):
        layers.MultiHeadAttention(3)(normal(1, 2, 8))


def decoder_block(norm_first=True):
    return layers.DecoderBlock(
        layers.MultiHeadAttention(2, causal=True, positions=layers.RotaryPositions(), query_norm=layers.RMSNorm()),
        layers.GatedFeedForward(12, "silu"),
        layers.RMSNorm(),
        layers.LayerNorm(),
        cross_attention=layers.MultiHeadAttention(2),
        cross_attention_norm=layers.RMSNorm(),
        norm_first=norm_first,
        dropout=0.1,
    )


@pytest.mark.parametrize("norm_first", [True, False])
def test_a_decoder_block_wires_its_parts_and_never_looks_ahead(norm_first):
    x, source = normal(2, 5, 8), normal(2, 3, 6)
    block = randomised(decoder_block(norm_first), x, source)
    expected = x
    for part, norm in (
        (block.attention, block.attention_norm),
        (lambda y: block.cross_attention(y, source), block.cross_attention_norm),
        (block.feed_forward, block.feed_forward_norm),
    ):
        expected = expected + part(norm(expected)) if norm_first else norm(expected + part(expected))
    np.testing.assert_allclose(block(x, source), expected, atol=1e-5)
    np.testing.assert_allclose(block(x[:, :3], source), expected[:, :3], atol=1e-5)
    assert block(x, source, return_weights=True)[1]["cross"].shape == (2, 2, 5, 3)


def test_a_decoder_block_refuses_attention_that_looks_ahead():
    with pytest.raises(InputError, match="causal=True"):
        layers.DecoderBlock(layers.MultiHeadAttention(2), layers.FeedForward(4), None, None)


@pytest.mark.slow
def test_layers_train_and_save_in_a_plain_keras_model(tmp_path):
    ids, source = keras.Input((None,), dtype="int32"), keras.Input((None, 6))
    x = layers.LearnedPositions(8)(layers.SinusoidalPositions()(layers.Embedding(9, 8)(ids)))
    x = layers.EncoderBlock(layers.MultiHeadAttention(2), layers.FeedForward(8), None, layers.LayerNorm())(x)
    x = layers.HeadTransform(layers.Linear(4), "relu", layers.LayerNorm())(decoder_block()(x, source))
    model, inputs = keras.Model([ids, source], x), [np.random.randint(0, 9, (4, 5)), normal(4, 3, 6)]
    model.compile("adam", "mse")
    losses = model.fit(inputs, normal(4, 5, 4), epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(inputs), model(inputs))
