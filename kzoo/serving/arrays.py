"""The inputs of a model that reads images or vectors, and the signatures of a task on such an encoder."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.errors import InputError
from kzoo.io.images import pixels
from kzoo.layers.part import Tensor
from kzoo.serving.guards import Limits, Outputs, with_classes
from kzoo.serving.service import DEFAULT, Arrays, Service, Signature
from kzoo.tasks.columns import columns_for

_EXAMPLES = 4

Finish = Callable[[Outputs], Outputs]


@dataclasses.dataclass(frozen=True)
class ImageLimits(Limits):
    def by_name(self) -> dict[str, int]:
        limits = {"max_pixels": pixels.MAX_PIXELS, "max_new_tokens": self.max_new_tokens}
        return {name: limit for name, limit in limits.items() if limit}


@dataclasses.dataclass
class Feed:
    """How requests bring a model its inputs."""

    specs: dict[str, tf.TensorSpec]
    read: Callable[..., tuple[Tensor, Finish]]  # gives a batch as `spec_for` has it, and what finishes its answers
    samples: list[Any]  # for `infer`
    example: Arrays  # the same, as a request
    longest: Arrays  # one example at the limits


def feed_for(model: Any, examples: Any, limits: Limits) -> Feed:
    config, random = model.backbone.config, np.random.default_rng(0)
    are_vectors = config.reads == "vectors"
    if examples is None and are_vectors:
        examples = random.normal(size=(_EXAMPLES, 5, config.features))
    elif examples is None:
        examples = random.integers(256, size=(_EXAMPLES, *config.size, 3), dtype=np.uint8)
    (samples,), errors = columns_for(config, examples, None)
    if errors or not samples:
        raise InputError(f"There are {'unreadable' if errors else 'no'} examples. Give valid ones, or leave them out.")
    return _vectors(samples, config.features, limits.seq_len) if are_vectors else _images(samples, config.size)


def array_service(model: Any, limits: Limits, feed: Feed) -> Service:
    def serve(**inputs: Tensor) -> Outputs:
        batch, finish = feed.read(**inputs)
        answer = model.answer_arrays(batch)
        return with_classes(model, finish(answer), tf.size(answer["is_cut"]))

    signatures = {DEFAULT: Signature(serve, feed.specs, feed.example)}
    return Service(limits, signatures, DEFAULT, lambda: model.infer(feed.samples), model.result, feed.longest)


def _images(samples: list[np.ndarray], size: tuple[int, ...]) -> Feed:
    name, frames = "frame_bytes" if len(size) == 3 else "image_bytes", size[:-2]

    def read(**inputs: Tensor) -> tuple[Tensor, Finish]:
        images, states = pixels.decode_images(tf.reshape(inputs[name], [-1]), size[-2:])
        is_read = tf.reduce_all(tf.reshape(states == pixels.READ, [-1, math.prod(frames)]), axis=1)

        def finish(answers: Outputs) -> Outputs:
            """An unreadable image gets zeros and empty strings, in place of the answer to a black one."""
            kept = {key: tf.transpose(x) for key, x in answers.items() if key != "is_cut"}
            kept = {key: tf.transpose(tf.where(is_read, x, tf.zeros_like(x))) for key, x in kept.items()}
            return kept | {"is_unreadable": ~is_read}

        return tf.reshape(images, [-1, *size, 3]), finish

    side = int(pixels.MAX_PIXELS**0.5)
    largest = tf.io.encode_png(tf.zeros([side, side, 1], tf.uint8), compression=1).numpy()
    example = np.array([tf.io.encode_png(row).numpy() for row in samples], object)
    specs = {name: tf.TensorSpec([None, *frames], tf.string)}
    return Feed(specs, read, samples, {name: example}, {name: np.resize(np.array([largest], object), (1, *frames))})


def _vectors(samples: list[np.ndarray], features: int, seq_len: int) -> Feed:
    def read(vectors: Tensor, length: Tensor) -> tuple[Tensor, Finish]:
        vectors = tf.where(tf.math.is_finite(vectors), vectors, 0.0)
        return tf.ragged.boolean_mask(vectors, tf.range(tf.shape(vectors)[1]) < length[:, None]), dict

    def request(samples: list[np.ndarray]) -> Arrays:
        lengths = np.array([len(row) for row in samples], np.int32)
        padded = [np.pad(row, [(0, max(1, *lengths) - len(row)), (0, 0)]) for row in samples]
        return {"vectors": np.array(padded, np.float32), "length": lengths}

    specs = {"vectors": tf.TensorSpec([None, None, features]), "length": tf.TensorSpec([None], tf.int32)}
    return Feed(specs, read, samples, request(samples), request([np.ones((seq_len, features))]))
