"""One pass of MiniLM over SST-2's sentences, with dropout, clipping and AdamW.

Every side starts from the same weights and gets kzoo's batches: 32 examples of like length, padded to the longest.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tools.benchmarks import peers
from tools.benchmarks.case import Case, Disagreement, Done, Turn
from tools.benchmarks.machine import fastest_precision

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LEARNING_RATE, MEAN_TOKENS = 5e-5, 25.0
WARM_UP, TURNS, STEPS = 17, 5, 40  # 217 steps in all

Batch = tuple[np.ndarray, np.ndarray]  # ids, with 0 for padding, and labels


def prepare(folder: Path) -> None:
    import kzoo

    base = kzoo.load(MODEL)
    model = kzoo.tasks.Classifier(base.backbone, base.tokenizer, ["0", "1"])
    kzoo.save(model, folder / "kzoo")
    kzoo.formats.to_huggingface(model, folder / "transformers")
    data = kzoo.data.classification(Path(os.environ["KZOO_DATA"], "sst2-sentences/stsa.binary.train"), base.tokenizer)
    arrays = [x for inputs, labels, _ in data.as_numpy_iterator() for x in (inputs["token_ids"], labels)]
    np.savez(folder / "batches.npz", *arrays)


def _batches(folder: Path) -> list[Batch]:
    arrays = list(np.load(folder / "batches.npz").values())
    batches = list(zip(arrays[::2], arrays[1::2], strict=True))
    # The warm-up gets one of each shape that KerasHub compiles for.
    early = {peers.to_multiple(ids).shape: at for at, (ids, _) in enumerate(batches)}.values()
    return [batches[at] for at in sorted(range(len(batches)), key=lambda at: at not in early)]


def _turn(step: Callable[[], float]) -> Turn:
    return lambda number, _: Done(32 * STEPS, [step() for _ in range(STEPS if number else WARM_UP)])


def _keras_turn(model: Any, batches: list[Batch]) -> Turn:
    import tensorflow as tf

    data = tf.data.Dataset.from_generator(
        lambda: batches, output_signature=(tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None], tf.int32))
    ).map(lambda ids, labels: ({"token_ids": ids, "padding_mask": ids > 0, "segment_ids": 0 * ids}, labels))
    return _turn(peers.keras_steps(model, data))


def with_kzoo(folder: Path) -> Turn:
    import kzoo

    kzoo.tune_process(fastest_precision())
    model = kzoo.load(folder / "kzoo")
    model.compile(learning_rate=LEARNING_RATE, schedule=None, precision=fastest_precision())
    return _keras_turn(model, _batches(folder))


def with_keras_hub(folder: Path) -> Turn:
    import keras

    model = peers.in_keras_hub(folder / "kzoo", fastest_precision())
    optimizer = keras.optimizers.AdamW(LEARNING_RATE, global_clipnorm=1.0)
    model.compile(
        optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=None, jit_compile=True
    )
    return _keras_turn(model, [(peers.to_multiple(ids), labels) for ids, labels in _batches(folder)])


def with_transformers(compiled: bool, folder: Path) -> Turn:
    import torch
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "transformers").train()
    optimizer, batches = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True), iter(_batches(folder))
    if compiled:
        model.compile(dynamic=True)

    def step() -> float:
        ids, labels = (torch.tensor(x).long() for x in next(batches))
        optimizer.zero_grad()
        with peers.autocast(fastest_precision()):
            loss = model(ids, attention_mask=ids > 0, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        return loss.item()

    return _turn(step)


def check(theirs: list[float], ours: list[float]) -> dict[str, float]:
    """Each example is seen once, so the second half's loss is that of unseen text. Dropout makes the sides differ."""
    loss, our_loss = (float(np.mean(losses[len(losses) // 2 :])) for losses in (theirs, ours))
    if not abs(loss - our_loss) < 0.03:
        raise Disagreement(f"its loss is {loss:.3f}, and kzoo's is {our_loss:.3f}")
    return {"loss": loss}


CASE = Case(
    sides={
        "kzoo": with_kzoo,
        "keras_hub": with_keras_hub,
        "transformers": partial(with_transformers, False),
        "transformers_compiled": partial(with_transformers, True),
    },
    unit="examples",
    flops=6 * 6 * 12 * 384**2 * MEAN_TOKENS,
    turns=TURNS,
    check=check,
    prepare=prepare,
)
