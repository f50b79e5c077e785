"""The inputs of a model that reads pictures or vectors, and the signatures of a task on such an encoder."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.io import pixels
from kzoo.layers.part import Tensor
from kzoo.serving.guards import Limits, Outputs, with_classes
from kzoo.serving.service import DEFAULT, Arrays, Service, Signature
from kzoo.tasks.columns import columns_for

_EXAMPLES = 4


@dataclasses.dataclass(frozen=True)
class PictureLimits(Limits):
    def by_name(self) -> dict[str, int]:
        limits = {"max_pixels": pixels.MAX_PIXELS, "max_new_tokens": self.max_new_tokens}
        return {name: limit for name, limit in limits.items() if limit}


@dataclasses.dataclass
class Feed:
    """How requests bring a model its inputs."""

    specs: dict[str, tf.TensorSpec]
    read: Callable[..., tuple[Tensor, Outputs]]  # gives a batch as `spec_for` has it, and any outputs about that
    rows: list[Any]  # examples, for `infer`
    example: Arrays  # the same, as a request
    longest: Arrays  # one row at the limits


def feed_for(model: Any, examples: Any, limits: Limits) -> Feed:
    config, random = model.backbone.config, np.random.default_rng(0)
    if config.reads == "vectors":
        rows = random.normal(size=(_EXAMPLES, 5, config.features)) if examples is None else examples
        return _vectors(columns_for(config, rows, None)[0][0], config.features, limits.seq_len)
    rows = random.integers(256, size=(_EXAMPLES, *config.size, 3), dtype=np.uint8) if examples is None else examples
    return _pictures(columns_for(config, rows, None)[0][0], config.size)


def array_service(model: Any, limits: Limits, feed: Feed) -> Service:
    def serve(**inputs: Tensor) -> Outputs:
        batch, about = feed.read(**inputs)
        answer = model.answer_arrays(batch)
        return with_classes(model, answer | about, tf.size(answer["is_cut"]))

    signatures = {DEFAULT: Signature(serve, feed.specs, feed.example)}
    return Service(limits, signatures, DEFAULT, lambda: model.infer(feed.rows), model.result, feed.longest)


def _pictures(rows: list[np.ndarray], size: tuple[int, ...]) -> Feed:
    name, frames = "frame_bytes" if len(size) == 3 else "image_bytes", size[:-2]

    def read(**inputs: Tensor) -> tuple[Tensor, Outputs]:
        images, states = pixels.decode_images(tf.reshape(inputs[name], [-1]), size[-2:])
        is_read = tf.reduce_all(tf.reshape(states == pixels.READ, [-1, math.prod(frames)]), axis=1)
        return tf.reshape(images, [-1, *size, 3]), {"is_unreadable": ~is_read}

    side = int(pixels.MAX_PIXELS**0.5)
    largest = tf.io.encode_png(tf.zeros([side, side, 1], tf.uint8), compression=1).numpy()
    example = np.array([tf.io.encode_png(row).numpy() for row in rows], object)
    specs = {name: tf.TensorSpec([None, *frames], tf.string)}
    return Feed(specs, read, rows, {name: example}, {name: np.resize(np.array([largest], object), (1, *frames))})


def _vectors(rows: list[np.ndarray], features: int, seq_len: int) -> Feed:
    def read(vectors: Tensor, length: Tensor) -> tuple[Tensor, Outputs]:
        vectors = tf.where(tf.math.is_finite(vectors), vectors, 0.0)
        return tf.ragged.boolean_mask(vectors, tf.range(tf.shape(vectors)[1]) < length[:, None]), {}

    def request(rows: list[np.ndarray]) -> Arrays:
        lengths = np.array([len(row) for row in rows], np.int32)
        padded = [np.pad(row, [(0, max(1, *lengths) - len(row)), (0, 0)]) for row in rows]
        return {"vectors": np.array(padded, np.float32), "length": lengths}

    specs = {"vectors": tf.TensorSpec([None, None, features]), "length": tf.TensorSpec([None], tf.int32)}
    return Feed(specs, read, rows, request(rows), request([np.ones((seq_len, features))]))
