"""Masked-LM steps of bert-mini from the same weights: 32 sequences of 128, 20 masks each, AdamW, no dropout."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tools.benchmarks import peers
from tools.benchmarks.case import Case, Done, Turn, within

BATCH_SIZE, LENGTH, MASKS, VOCABULARY, HIDDEN_SIZE, LAYERS = 32, 128, 20, 30_522, 256, 4
LEARNING_RATE, STEPS = 1e-4, 2
EPSILON = 1e-12  # too small to matter, since Keras and PyTorch add it at different points of the formula


def _batch() -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    inputs = {
        "token_ids": random.integers(5, VOCABULARY, (BATCH_SIZE, LENGTH), dtype="int32"),
        "padding_mask": np.ones((BATCH_SIZE, LENGTH), bool),
        "segment_ids": np.zeros((BATCH_SIZE, LENGTH), "int32"),
        "mask_positions": np.stack([random.permutation(LENGTH)[:MASKS] for _ in range(BATCH_SIZE)]).astype("int32"),
    }
    return (
        inputs,
        random.integers(5, VOCABULARY, (BATCH_SIZE, MASKS), dtype="int32"),
        np.ones((BATCH_SIZE, MASKS), "float32"),
    )


def _turn(step: Callable[[], float]) -> Turn:
    return lambda *_: Done(STEPS * BATCH_SIZE * LENGTH, [step() for _ in range(STEPS)])


def _keras_turn(model: Any) -> Turn:
    import tensorflow as tf

    return _turn(peers.keras_steps(model, tf.data.Dataset.from_tensors(_batch()).repeat()))


def prepare(folder: Path) -> None:
    import kzoo

    model = kzoo.tasks.MaskedLM(kzoo.models.from_preset("bert-mini", dropout=0.0, attention_dropout=0.0))
    kzoo.save(model, folder / "kzoo")
    kzoo.formats.to_huggingface(model, folder / "transformers")


def with_kzoo(precision: str, folder: Path) -> Turn:
    import kzoo

    kzoo.tune_process(precision)
    model = kzoo.load(folder / "kzoo")
    model.compile(kzoo.training.AdamW(LEARNING_RATE, epsilon=EPSILON), precision=precision)
    return _keras_turn(model)


def with_keras_hub(precision: str, folder: Path) -> Turn:
    import keras

    model = peers.in_keras_hub(folder / "kzoo", precision)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        keras.optimizers.AdamW(LEARNING_RATE, 0.01, epsilon=EPSILON),
        loss,
        metrics=None,
        weighted_metrics=None,
        jit_compile=True,
    )
    return _keras_turn(model)


def with_transformers(precision: str, compiled: bool, folder: Path) -> Turn:
    import torch
    import transformers

    model = transformers.BertForMaskedLM.from_pretrained(folder / "transformers").train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, eps=EPSILON, fused=True)
    inputs, labels, _ = _batch()
    ids, at, targets = (torch.tensor(x).long() for x in (inputs["token_ids"], inputs["mask_positions"], labels))

    def loss_of(ids: Any) -> Any:
        hidden = model.bert(ids).last_hidden_state.gather(1, at[..., None].expand(-1, -1, HIDDEN_SIZE))
        return torch.nn.functional.cross_entropy(model.cls(hidden).flatten(0, 1), targets.flatten())

    forward = torch.compile(loss_of) if compiled else loss_of

    def step() -> float:
        optimizer.zero_grad()
        with peers.autocast(precision):
            loss = forward(ids)
        loss.backward()
        optimizer.step()
        return loss.item()

    return _turn(step)


def case(precision: str) -> Case:
    return Case(
        sides={
            "kzoo": partial(with_kzoo, precision),
            "keras_hub": partial(with_keras_hub, precision),
            "transformers": partial(with_transformers, precision, False),
            "transformers_compiled": partial(with_transformers, precision, True),
        },
        unit="tokens",
        flops=6
        * (
            LAYERS * (12 * HIDDEN_SIZE + 2 * LENGTH) * HIDDEN_SIZE
            + MASKS / LENGTH * (VOCABULARY + HIDDEN_SIZE) * HIDDEN_SIZE
        ),
        turns=6,
        check=within(1e-3 if precision == "float32" else 0.02, relative=True),
        prepare=prepare,
        reads_data=False,
    )
