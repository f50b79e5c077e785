"""Every part in a whole model, at a tiny size. The published variants are in the contract tests too."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import kzoo
from kzoo.layers.variants.reversible import call_reversible
from kzoo.mode import Mode
from tests import toys

IDS = np.array([[2, 7, 9, 11, 13, 6, 3], [2, 8, 20, 5, 9, 21, 3]], "int32")
SMALL = {"radius": 2, "ramp": 2, "position_width": 4, "hash_buckets": 2, "rank": 3, "max_length": 256}
PARTS = [
    *(f"attention={name}" for name in ("window", "span", "lsh", "linear", "low_rank", "xl")),
    *(f"positions={name}" for name in ("learned", "sinusoidal", "concatenated", "relative", "bucketed", "none")),
    *("norm=rms", "norm=ada", "norm=power", "norm_first=false", "feed_forward=plain", "feed_forward=switch"),
    *("wiring=reversible", "wiring=universal"),
]


def close(actual, expected, atol=3e-5):
    np.testing.assert_allclose(actual, expected, atol=atol)


def made(preset, *parts, **overrides):
    backbone = toys.backbone(preset, **SMALL | dict(part.split("=") for part in parts) | overrides)
    return toys.randomised(backbone, IDS)


@pytest.mark.parametrize("part", [*(part for part in PARTS if part != "attention=xl"), "positions=convolved"])
def test_in_an_encoder(part):
    backbone = made("plain-mini", part, layers=1 + (part == "wiring=universal"))
    assert backbone.count_params() == backbone.config.parameter_count()
    packed = {
        "token_ids": np.pad(IDS.reshape(1, 14), [(0, 0), (0, 3)], constant_values=9),
        "document_ids": np.repeat([[5, 2]], [7, 10], axis=1),
        "padding_mask": np.arange(17)[None] < 14,
    }
    found, expected = backbone(packed, intermediates=True), backbone(IDS)["sequence_output"]
    close(np.reshape(found["sequence_output"][:, :14], (2, 7, 16)), expected)
    weights = found["attention_weights.0"].numpy()[0, :, :14]
    assert not weights[:, :7, 7:].any() and not weights[:, 7:, :7].any() and not weights[..., 14:].any()


@pytest.mark.slow
@pytest.mark.parametrize("part", [part for part in PARTS if part != "attention=low_rank"])
def test_in_a_language_model(part):
    backbone = made("plain-nano", part, *["positions=none"] * (part == "attention=xl"))
    assert backbone.count_params() == backbone.config.parameter_count()
    expected = tf.nn.log_softmax(backbone.logits_of(backbone(IDS))).numpy()
    lengths = np.array([1, 4])
    log_probs, context, state = backbone.prefill(
        {"token_ids": IDS[:, :4], "padding_mask": np.arange(4) < lengths[:, None]}, 9
    )
    close(log_probs, expected[[0, 1], lengths - 1])
    for index in (lengths, lengths + 1, lengths + 2):
        log_probs, state = backbone.step(IDS[[0, 1], index], index, state, context)
        close(log_probs, expected[[0, 1], index])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "parts"),
    [
        ("plain-nano", "attention=lsh wiring=reversible positions=concatenated norm=ada"),
        ("plain-nano", "attention=linear feed_forward=switch norm=power wiring=universal"),
        ("plain-nano", "attention=span norm_first=false"),
        ("plain-nano", "attention=window"),
        ("plain-nano", "positions=relative"),
    ],
)
def test_parts_together_train_under_xla_in_bfloat16_and_write_after_saving(preset, parts, tmp_path):
    tokenizer = kzoo.tokenizers.Characters(" .abcdefghiklmnoprstuwy")
    settings = SMALL | dict(part.split("=") for part in parts.split()) | {"layers": 1, "dropout": 0.1}
    model = kzoo.tasks.CausalLM(toys.backbone(preset, vocab_size=tokenizer.vocab_size, **settings), tokenizer)
    model.compile(keras.optimizers.SGD(0.2), precision="mixed_bfloat16", jit_compile=True)
    inputs = {"token_ids": IDS, "document_ids": np.tile([1, 1, 1, 2, 2, 2, 2], (2, 1))}
    batches = tf.data.Dataset.from_tensors((inputs, np.roll(IDS, -1, axis=1)))
    losses = model.fit(batches, epochs=12, verbose=0).history["loss"]
    assert losses[-1] < losses[0] - 0.3
    model.use_precision("float32")
    kzoo.save(model, tmp_path)
    close((loaded := kzoo.load(tmp_path))(IDS), model(IDS), 0)
    ids = tokenizer.encode("the cat")
    expected = tf.nn.log_softmax(model(np.array([ids]))[0, -1]).numpy().max()
    assert loaded.infer(["the cat"], max_new_tokens=1)[0]["score"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["longformer-mini", "reformer-mini", "linear-mini", "linformer-mini", "plain-nano"])
def test_no_tensor_has_an_entry_for_every_pair(preset):
    own = {"attention": "linear"} if preset == "plain-nano" else {}
    backbone, length = toys.backbone(preset, layers=1, max_length=4096, radius=8, **own), 4096

    def run(ids):
        inputs = {"token_ids": ids, "document_ids": ids, "padding_mask": ids > 0}
        outputs = backbone(inputs, training=True)["sequence_output"]
        return tf.gradients(outputs, [weight.value for weight in backbone.trainable_weights])

    graph = tf.function(run, autograph=False).get_concrete_function(tf.TensorSpec([1, length], tf.int32)).graph
    sizes = [x.shape.num_elements() or 0 for op in graph.get_operations() for x in op.outputs]
    assert 16 * length <= max(sizes) <= length**2 / 16


def test_linear_attention_decodes_with_a_state_that_does_not_grow():
    backbone = made("plain-nano", "attention=linear")
    short, long = (backbone.prefill(np.tile(IDS, (1, n)), 10 * n)[2] for n in (1, 20))
    assert [x.shape for x in tf.nest.flatten(short)] == [x.shape for x in tf.nest.flatten(long)]


def test_segments_give_what_the_whole_text_does_and_a_new_document_forgets():
    backbone, state, found = made("xl-nano", radius=3), {}, []
    documents = np.array([[0, 0, 0, 0, 0, 0, 0], [0, 0, 0, 1, 1, 1, 1]])
    for part in (slice(0, 2), slice(2, 4), slice(4, 7)):
        own = documents[:, part] - documents[:, max(part.start - 1, 0), None]
        outputs = backbone({"token_ids": IDS[:, part], "document_ids": own, **state})
        state, found = {"carried_state": outputs["carried_state"]}, [*found, outputs["sequence_output"]]
    close(np.hstack(found), backbone({"token_ids": IDS, "document_ids": documents})["sequence_output"])


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["full", "lsh"])
def test_reversible_gradients_are_those_of_stored_activations(attention):
    blocks = made("reformer-mini", attention=attention, layers=3, dropout=0.2, attention_dropout=0.2).blocks
    x, tokens = tf.constant(toys.normal(2, 7, 2, 16)), {"positions": tf.range(7)[None]}
    weights, direction = [w for block in blocks for w in block.trainable_weights], toys.normal(2, 7, 2, 16)

    def stored(x):
        for block in blocks:
            x = block(x, tokens=tokens, training=True)
        return x

    def gradients(function):
        with keras.StatelessScope(), tf.GradientTape() as tape:  # both start from the same seeds
            tape.watch(x)
            output = function(x)
        return [output, *tape.gradient(output, [x, *weights], tf.constant(direction))]

    for found, expected in zip(gradients(lambda x: call_reversible(blocks, x, tokens)), gradients(stored), strict=True):
        close(found, expected, 1e-4 * max(1, np.abs(expected).max()))


@pytest.mark.slow
def test_added_losses_and_running_averages_hold_under_recomputation_and_on_replicas():
    def train(strategy, **options):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            backbone = toys.backbone("switch-nano", layers=1, norm="power", balance_weight=1.0, dropout=0.1, experts=2)
            model = kzoo.tasks.CausalLM(backbone)
            model.compile(keras.optimizers.SGD(0.1), jit_compile=False, **options)
        history = model.fit(IDS, np.roll(IDS, -1, axis=1), epochs=3, shuffle=False, verbose=0).history
        assert 0.9 < history["added_loss"][0] < 2
        return toys.weights_of(model)

    plain, make = train(kzoo.training.make_strategy("one")), kzoo.training.make_strategy
    toys.assert_same_weights(train(make("one"), recompute=True), plain, atol=1e-5)
    mirrored = train(make(cpu_replicas=2))
    assert all(np.abs(x["backbone.final_norm.correction"]).max() > 0 for x in (plain, mirrored))


def test_with_no_positions_a_set_has_no_order_and_a_graph_limits_the_view():
    backbone, order = made("plain-mini", "positions=none", "pooling=max", layers=1), [3, 0, 6, 1, 5, 2, 4]
    close(backbone(IDS[:, order])["pooled_output"], backbone(IDS)["pooled_output"])
    chain = kzoo.layers.tree_mask(np.tile(np.arange(7) - 1, (2, 1)))
    first, second = (
        backbone({"token_ids": ids, "attention_mask": chain})["sequence_output"].numpy()
        for ids in (IDS, np.where(np.arange(7) == 3, 10, IDS))
    )
    assert np.flatnonzero(np.abs(first - second).max(axis=(0, 2)) > 1e-6).tolist() == [2, 3, 4]


@pytest.mark.parametrize("part", ["attention=span", "attention=lsh", "attention=xl", "positions=relative"])
def test_a_pruned_head_is_a_silent_one(part):
    model = kzoo.tasks.CausalLM(made("plain-nano", part, layers=1))
    pruned = kzoo.analysis.remove_heads(model, ["decoder.0.0"])
    with Mode(head_gates={id(model.backbone.blocks[0].attention): tf.constant([[0.0, 1.0]])}).applied():
        close(pruned(IDS), model(IDS))


def test_a_low_rank_model_opens_at_a_greater_length(tmp_path):
    model = kzoo.tasks.MaskedLM(made("linformer-mini", layers=1, max_length=8))
    kzoo.save(model, tmp_path)
    with pytest.raises(kzoo.InputError, match="max_length, 8"):
        model(np.tile(IDS, 2))
    longer = kzoo.load(tmp_path, max_length=16)
    close(longer(IDS), model(IDS))
    assert longer(np.tile(IDS, 2)).shape[1] == 14


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("plain-nano", {"attention": "low_rank"}, "attention=low_rank cannot go with a causal model"),
        ("plain-mini", {"attention": "xl"}, "attention=xl cannot go with an encoder"),
        ("linear-mini", {"positions": "relative"}, "positions=relative cannot go with attention=linear"),
        ("xl-nano", {"positions": "learned"}, "positions=learned cannot go with attention=xl"),
        ("reformer-mini", {"norm_first": "false"}, "norm_first=false cannot go with wiring=reversible"),
        ("reformer-mini", {"feed_forward": "switch"}, "feed_forward=switch cannot go with wiring=reversible"),
        ("reformer-mini", {"hash_buckets": 3}, "hash_buckets must be even"),
        ("longformer-mini", {"global_tokens": -1}, "global_tokens must be a whole number, 0 or more"),
        ("universal-mini", {"removed_heads": "encoder.0.0"}, "not pruned"),
        ("gpt-nano", {"norm": "ada"}, "plain-mini and plain-nano"),
        ("modern-mini", {"norm": "ada"}, "plain-mini and plain-nano"),
    ],
)
def test_what_cannot_work_is_refused_by_name(preset, settings, message):
    with pytest.raises(kzoo.InputError, match=message):
        kzoo.models.preset_config(preset, **settings)
