"""What every architecture that writes must do, at a tiny size."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import kzoo
from kzoo.decoding.search import gather_rows
from tests import toys

IDS = np.array([[2, 7, 9, 11, 13, 6, 3], [2, 8, 20, 5, 9, 21, 3]], "int32")
SOURCE = {"encoder_token_ids": IDS[::-1, 1:], "encoder_padding_mask": np.arange(6) < np.array([[6], [3]])}


def inputs_for(model, ids=IDS):
    return SOURCE | {"decoder_token_ids": ids} if isinstance(model, kzoo.tasks.Seq2Seq) else {"token_ids": ids}


@pytest.fixture(params=toys.GENERATIVE)
def model(request):
    model = toys.generator(request.param, dropout=0.1)
    return toys.randomised(model, inputs_for(model))


def close(actual, expected, atol=3e-5):
    np.testing.assert_allclose(actual, expected, atol=atol)


def test_the_config_counts_its_parameters(model):
    assert model.count_params() == model.backbone.config.parameter_count()


def test_no_output_depends_on_a_later_token(model):
    changed = model(inputs_for(model, np.where(np.arange(7) < 4, IDS, 10))).numpy()
    close(changed[:, :4], model(inputs_for(model))[:, :4], 1e-6)
    assert not np.allclose(changed[:, 4], model(inputs_for(model))[:, 4])


def test_padding_and_packing_change_nothing(model):
    plain = model(inputs_for(model))
    if isinstance(model, kzoo.tasks.Seq2Seq):
        short = model({"encoder_token_ids": IDS[:1, 1:4], "decoder_token_ids": IDS[1:]})
        close(short, plain[1:, :, : short.shape[2]])  # a model that copies has an output for each place
    else:
        packed = {"token_ids": IDS.reshape(1, 14), "document_ids": np.repeat([[1, 2]], 7, axis=1)}
        close(np.reshape(model(packed), plain.shape), plain)


def test_the_cache_gives_what_the_whole_text_does(model):
    expected, backbone = tf.nn.log_softmax(model(inputs_for(model))).numpy(), model.backbone
    if isinstance(model, kzoo.tasks.Seq2Seq):
        lengths, prompt = np.array([1, 1]), inputs_for(model, IDS[:, :1])
    else:
        lengths = np.array([1, 4])
        prompt = {"token_ids": IDS[:, :4], "padding_mask": np.arange(4) < lengths[:, None]}
    log_probs, context, state = backbone.prefill(prompt, 9)
    assert {tensor.shape[0] for tensor in tf.nest.flatten([context, state])} == {2}
    close(log_probs, expected[[0, 1], lengths - 1])
    for index in (lengths, lengths + 1, lengths + 2):
        log_probs, state = backbone.step(IDS[[0, 1], index], index, state, context)
        close(log_probs, expected[[0, 1], index])


@pytest.mark.parametrize("name", ["t5", "pointer-generator"])
def test_beams_may_share_a_context(name):
    model = toys.generator(name)
    _, context, state = toys.randomised(model, inputs_for(model)).backbone.prefill(inputs_for(model, IDS[:, :1]), 9)
    rows = [0, 0, 0, 1, 1, 1]
    arguments = IDS[0, :6], np.ones(6, "int32"), gather_rows(state, rows)
    close(model.backbone.step(*arguments, context)[0], model.backbone.step(*arguments, gather_rows(context, rows))[0])


@pytest.mark.slow
def test_reading_a_weight_copies_nothing(tmp_path):
    """TensorFlow copies a variable on each read once a sparse op has touched it, which made decoding thrice as slow."""
    kzoo.save(toys.generator("gpt2", layers=1, max_length=20_000), tmp_path)
    model = kzoo.load(tmp_path)
    model.generate("a cat", 2)
    for weight in model.weights:
        first, second = (np.asarray(memoryview(weight.value.read_value())) for _ in range(2))
        assert np.shares_memory(first, second), weight.path


@pytest.mark.parametrize("model", toys.TRANSFORMERS, indirect=True)
def test_intermediates_come_by_name(model):
    outputs = model.backbone(inputs_for(model), intermediates=True)
    assert outputs["hidden_states.0"].shape == outputs["hidden_states.2"].shape == (2, 7, 16)
    weights = outputs["attention_weights.1"].numpy()
    close(np.tril(weights).sum(axis=-1), np.ones(weights.shape[:3]))
    if isinstance(model, kzoo.tasks.Seq2Seq):
        close(np.sum(outputs["cross_attention_weights.1"][1, :, :, :3], axis=-1), np.ones((2, 7)))
        assert outputs["encoder_attention_weights.0"].shape == (2, 2, 6, 6)


@pytest.mark.slow
def test_xla_gives_the_same_and_dropout_acts_in_training_only(model):
    inputs = inputs_for(model)
    close(tf.function(model, jit_compile=True, autograph=False)(inputs), model(inputs), 1e-4)
    assert not np.allclose(model(inputs, training=True), model(inputs))


@pytest.mark.slow
def test_it_survives_both_ways_of_saving(model, tmp_path):
    model.decoding = {"beams": 2}
    kzoo.save(model, tmp_path / "folder")
    model.save(tmp_path / "model.keras")
    for loaded in (kzoo.load(tmp_path / "folder"), keras.saving.load_model(tmp_path / "model.keras")):
        close(loaded(inputs_for(model)), model(inputs_for(model)), 0)
        assert loaded.describe() == model.describe() and loaded.decoding == {"beams": 2}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama", "transformer", "t5", "lstm-lm", "pointer-generator"])
def test_it_fits_and_writes_in_mixed_precision(name):
    model = toys.generator(name, layers=1)
    inputs = inputs_for(model)
    exact = model(inputs).numpy()
    model.compile(keras.optimizers.Adam(0.02), precision="mixed_bfloat16", jit_compile=False)
    assert model(inputs).dtype == tf.float32
    close(model(inputs), exact, 0.15)
    losses = model.fit(inputs, np.roll(IDS, -1, axis=1), epochs=15, verbose=0).history["loss"]
    assert losses[-1] < losses[0] - 0.3
    assert np.isfinite(model.infer(["the cat"], max_new_tokens=3, precision="mixed_bfloat16")[0]["score"])
    (traced,) = model._traces.functions.values()
    in_loops = [
        node for function in traced.graph.as_graph_def(add_shapes=True).library.function for node in function.node_def
    ]
    casts = [node.attr["_output_shapes"].list.shape[0] for node in in_loops if node.op == "Cast"]
    assert casts and [16, 24] not in [[size.size for size in shape.dim] for shape in casts]  # it is cast before
    assert "ReadVariableOp" not in {node.op for node in in_loops}


@pytest.mark.slow
def test_a_translator_trains_alike_on_replicas_with_recomputation():
    def train(strategy, **options):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model = toys.generator("transformer", layers=1)
            model.compile(keras.optimizers.SGD(0.5), jit_compile=False, **options)
        weights = np.arange(7) < np.array([[7], [2]])
        model.fit(inputs_for(model), np.roll(IDS, -1, axis=1), sample_weight=weights, epochs=3, verbose=0)
        return toys.weights_of(model)

    make = kzoo.training.make_strategy
    toys.assert_same_weights(train(make(cpu_replicas=2), recompute=True), train(make("one")), atol=1e-5)


def test_the_papers_transformer_in_numpy():
    model = toys.generator("transformer", layers=1)
    inputs = {"encoder_token_ids": IDS[:1], "decoder_token_ids": IDS[1:, :5]}
    w = {k.removeprefix("backbone."): v for k, v in toys.weights_of(toys.randomised(model, inputs)).items()}
    table = w["token_embedding.embeddings"]

    def embed(ids):
        angles = np.arange(len(ids))[:, None] / 10_000 ** (np.arange(16) // 2 * 2 / 16)
        return 4 * table[ids] + np.where(np.arange(16) % 2, np.cos(angles), np.sin(angles))

    def add_and_norm(name, x, update):
        x = x + update
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * w[f"{name}_norm.scale"] + w[f"{name}_norm.bias"]

    def attend(name, x, source, visible=True):
        q, k, v = (y @ w[f"{name}.{part}.kernel"] for y, part in ((x, "query"), (source, "key"), (source, "value")))
        heads = []
        for head in (slice(0, 8), slice(8, 16)):
            weights = np.exp(q[:, head] @ k[:, head].T / np.sqrt(8)) * visible
            heads.append(weights / weights.sum(-1, keepdims=True) @ v[:, head])
        return add_and_norm(name, x, np.hstack(heads) @ w[f"{name}.out.kernel"])

    def feed_forward(name, x):
        inner = np.maximum(x @ w[f"{name}.up.kernel"] + w[f"{name}.up.bias"], 0)
        return add_and_norm(name, x, inner @ w[f"{name}.down.kernel"] + w[f"{name}.down.bias"])

    source, x = embed(IDS[0]), embed(IDS[1, :5])
    source = feed_forward("encoder_blocks.0.feed_forward", attend("encoder_blocks.0.attention", source, source))
    x = attend("decoder_blocks.0.cross_attention", attend("decoder_blocks.0.attention", x, x, np.tri(5)), source)
    close(model(inputs)[0], feed_forward("decoder_blocks.0.feed_forward", x) @ table.T)
