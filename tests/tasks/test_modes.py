"""Tracing changes no layer, so threads and modes cannot disturb each other."""

import concurrent.futures
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import kzoo
from kzoo.mode import Mode, current_mode
from kzoo.training.weights import named_layers
from tests import toys

TEXTS = [text for text, _ in toys.reviews(8)]


def classifier():
    return kzoo.tasks.Classifier(toys.backbone(layers=1, init_std=0.5), toys.make_tokenizer(), ["neg", "pos"])


def state_of(model):
    """Each layer's attributes, but for Keras's own notes of a call."""
    return {
        (prefix, name): id(value)
        for prefix, layer in named_layers(model).items()
        for name, value in vars(layer).items()
        if not name.startswith("_") or name in ("_dtype_policy", "_seq_len")
    }


def train_step(model):
    model.compile(precision="mixed_bfloat16", recompute=True, jit_compile=False)
    model.optimizer.build(model.trainable_variables)
    model.make_train_function()
    return lambda: model.train_on_batch(model.tokenizer.pack(TEXTS, seq_len=8), np.zeros(8, "int32"))


WORK = {
    "infer": (classifier, lambda model: lambda: model.infer(TEXTS, precision="mixed_bfloat16")),
    "generate": (lambda: toys.generator("gpt2", layers=1), lambda model: lambda: model.generate("a", 2)),
    "train": (classifier, train_step),
    "rank": (
        classifier,
        lambda model: lambda: kzoo.analysis.head_importance(model, [(np.ones((2, 4), "int32"), np.zeros(2))], steps=1),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WORK)
def test_the_layers_are_unchanged_while_they_are_traced(name, monkeypatch):
    make, prepare = WORK[name]
    model, seen, call = make(), [], kzoo.layers.LayerNorm.call
    work = prepare(model)
    before = {key: value for key, value in state_of(model).items() if not key[1].endswith("_function")}

    def spying(self, x):
        seen.append((current_mode(), state_of(model)))
        return call(self, x)

    monkeypatch.setattr(kzoo.layers.LayerNorm, "call", spying)
    work()
    assert seen and all(mode != Mode() for mode, _ in seen)
    for _, state in seen:
        assert {key: value for key, value in state.items() if not key[1].endswith("_function")} == before


def from_threads(work, count=8):
    barrier = threading.Barrier(count)

    def together(index):
        barrier.wait()
        return work(index)

    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return list(pool.map(together, range(count)))


@pytest.mark.slow
def test_first_calls_from_eight_threads_answer_as_one_thread_does():
    model, twin = classifier(), classifier()
    twin.set_weights(model.get_weights())

    def answer(model, index):
        return model.infer(TEXTS[index], precision=["float32", "mixed_bfloat16"][index % 2])

    assert from_threads(lambda index: answer(model, index)) == [answer(twin, index) for index in range(8)]


@pytest.mark.slow
def test_each_thread_streams_its_own_text():
    model = toys.generator("lstm-lm", layers=1)

    def streamed(index):
        pieces = []
        text = model.generate("abcdefgh"[index], 6, temperature=1.0, seed=index, on_text=pieces.append)
        return "".join(pieces), text

    found = from_threads(streamed)
    assert all(pieces == text for pieces, text in found) and len(set(found)) > 1


def test_a_mode_holds_in_its_own_thread_and_block_alone():
    layer = kzoo.layers.Linear(2)
    with Mode(precision="mixed_bfloat16").applied():
        assert layer(tf.ones((1, 2))).dtype == tf.bfloat16
        assert from_threads(lambda _: layer(tf.ones((1, 2))).dtype, 1) == [tf.float32]
    assert layer(tf.ones((1, 2))).dtype == tf.float32


def test_a_keras_layer_inside_a_backbone_follows_the_mode(monkeypatch):
    monkeypatch.setattr(kzoo.models.ModernBert, "_norm", lambda self: keras.layers.LayerNormalization())
    backbone = toys.backbone(layers=1)
    kzoo.tasks.Embedder(backbone).compile(precision="mixed_bfloat16")
    assert backbone.final_norm.compute_dtype == "bfloat16"
    with Mode(precision="float32").applied():
        assert backbone(np.ones((1, 3), "int32"))["sequence_output"].dtype == tf.float32
