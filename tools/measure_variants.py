"""Measures how the efficient presets grow with length, and the reversible one with depth. Run nothing else meanwhile.

  python tools/measure_variants.py

Memory is the peak of TensorFlow's own allocations, less what was held before.
"""

import json
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

os.environ |= {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_ENABLE_ONEDNN_OPTS": "0"}  # the allocator that keeps statistics

import tensorflow as tf

import kzoo

PRESETS = "plain-mini", "longformer-mini", "linear-mini", "linformer-mini", "reformer-mini"
LENGTHS, TURNS = (2048, 8192), 5
DEPTHS, BATCH_SHAPE = (2, 4, 8, 16), (4, 512)


def peak_mib(run: Callable[[], Any]) -> float:
    run()
    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    run()
    return round((tf.config.experimental.get_memory_info("CPU:0")["peak"] - before) / 2**20, 1)


def forward(preset: str, length: int) -> Callable[[], Any]:
    backbone = kzoo.models.from_preset(preset)
    ids = tf.random.uniform((1, length), 0, backbone.config.vocab_size, tf.int32)
    traced = tf.function(lambda ids: backbone(ids)["sequence_output"], autograph=False)
    return lambda: traced(ids).numpy()


def backward(wiring: str, layers: int) -> Callable[[], Any]:
    backbone = kzoo.models.from_preset("reformer-mini", wiring=wiring, layers=layers)

    @tf.function(autograph=False)
    def gradients(ids: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(backbone(ids, training=True)["pooled_output"]))
        found = tape.gradient(loss, backbone.trainable_variables)
        return tf.add_n([tf.reduce_sum(tf.convert_to_tensor(x)) for x in found])

    return lambda: gradients(tf.random.uniform(BATCH_SHAPE, 0, backbone.config.vocab_size, tf.int32)).numpy()


def main() -> None:
    runs = {(preset, length): forward(preset, length) for preset in PRESETS for length in LENGTHS}
    memory, seconds = {key: peak_mib(run) for key, run in runs.items()}, {key: list[float]() for key in runs}
    for key in [*runs] * TURNS:
        started = time.perf_counter()
        runs[key]()
        seconds[key].append(time.perf_counter() - started)
    for preset in PRESETS:
        times = [round(statistics.median(seconds[preset, length]), 3) for length in LENGTHS]
        print(json.dumps({"preset": preset, "seconds": times, "mib": [memory[preset, n] for n in LENGTHS]}), flush=True)
    for wiring in ("plain", "reversible"):
        print(json.dumps({"wiring": wiring, "mib": {n: peak_mib(backward(wiring, n)) for n in DEPTHS}}), flush=True)


if __name__ == "__main__":
    main()
