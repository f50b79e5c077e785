"""BERT-base's mean vectors for 1,000 sentences of SST-2, from text. Every side gets batches of 32 of like length."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tools.benchmarks import peers
from tools.benchmarks.case import Case, Done, Turn, lines, within
from tools.benchmarks.machine import fastest_precision

MODEL = "google-bert/bert-base-uncased"
TEXTS, BATCH_SIZE, TURNS, MEAN_TOKENS = 1000, 32, 4, 25.0


def _turn(encode: Callable[[list[str]], Any]) -> Turn:
    """Each turn has short and long batches alike. The warm-up meets the whole range of lengths."""
    # With plain spaces, since KerasHub does not split at a no-break one.
    texts = sorted((" ".join(line.split()[1:]) for line in lines("sst2-sentences/stsa.binary.train")[:TEXTS]), key=len)
    batches = [texts[at : at + BATCH_SIZE] for at in range(0, TEXTS, BATCH_SIZE)]

    def turn(number: int, _: str) -> Done:
        own = batches[number - 1 :: TURNS] if number else [*batches[::9], *batches[-2:]]
        vectors = np.concatenate([np.asarray(encode(batch), np.float32) for batch in own])
        return Done(len(vectors), vectors[:, :4].ravel().tolist())

    return turn


def with_kzoo(_: Path) -> Turn:
    import kzoo

    kzoo.tune_process(precision := fastest_precision())
    base = kzoo.load(MODEL)
    model = kzoo.tasks.Embedder(base.backbone, base.tokenizer, normalize=False)
    return _turn(lambda texts: [row["embedding"] for row in model.infer(texts, precision=precision)])


def with_keras_hub(_: Path) -> Turn:
    import tensorflow as tf

    task = peers.in_keras_hub(MODEL, fastest_precision())
    task.preprocessor.build(None)
    pack = tf.function(lambda texts: task.preprocessor.packer(task.preprocessor.tokenizer(texts))[0])

    @tf.function(jit_compile=True)
    def mean(ids: Any) -> Any:
        inputs = {"token_ids": ids, "padding_mask": ids > 0, "segment_ids": 0 * ids}
        hidden, mask = (tf.cast(x, tf.float32) for x in (task.backbone(inputs)["sequence_output"], ids[..., None] > 0))
        return tf.reduce_sum(hidden * mask, 1) / tf.reduce_sum(mask, 1)

    def encode(texts: list[str]) -> Any:
        ids = np.asarray(pack(tf.constant(texts)))
        return mean(peers.to_multiple(ids[:, : (ids > 0).sum(1).max()]))

    return _turn(encode)


def with_transformers(compiled: bool, _: Path) -> Turn:
    import torch
    import transformers

    dtype = torch.float32 if fastest_precision() == "float32" else torch.bfloat16
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=dtype, add_pooling_layer=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    if compiled:
        model.compile(dynamic=True)

    @torch.inference_mode()
    def encode(texts: list[str]) -> Any:
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        mask = inputs["attention_mask"][..., None]
        return (model(**inputs).last_hidden_state.float() * mask).sum(1) / mask.sum(1)

    return _turn(encode)


CASE = Case(
    sides={
        "kzoo": with_kzoo,
        "keras_hub": with_keras_hub,
        "transformers": partial(with_transformers, False),
        "transformers_compiled": partial(with_transformers, True),
    },
    unit="texts",
    flops=2 * 12 * 12 * 768**2 * MEAN_TOKENS,
    turns=TURNS,
    check=within(1e-3 if fastest_precision() == "float32" else 0.1),
)
