"""What an export needs to know of a model."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kzoo.serving.guards import Limits, Outputs

DEFAULT = "serving_default"
TEXT = tf.TensorSpec([None], tf.string)
IDS = {"token_ids": tf.TensorSpec([None, None], tf.int32), "length": tf.TensorSpec([None], tf.int32)}

Arrays = dict[str, np.ndarray]


class Signature(NamedTuple):
    function: Callable[..., Outputs]
    specs: dict[str, tf.TensorSpec]
    example: Arrays  # a request, for the check and the warm-up


@dataclasses.dataclass
class Service:
    limits: Limits
    signatures: dict[str, Signature]
    checked: str  # the signature whose example is compared with the model's own answers
    expected: Callable[[], list[Any]]  # those answers, one for each example
    result: Callable[[dict[str, Any]], Any] = lambda row: row  # puts a served answer into the same form
    longest: Arrays = dataclasses.field(default_factory=dict)  # an input at the limits, where that is not a long text


def strings(texts: list[str]) -> np.ndarray:
    return np.array([text.encode(errors="replace") for text in texts], object)


def ids_example(sequences: list[list[int]]) -> Arrays:
    longest = max(1, *map(len, sequences))
    padded = [ids + [0] * (longest - len(ids)) for ids in sequences]
    return {"token_ids": np.array(padded, np.int32), "length": np.array([len(ids) for ids in sequences], np.int32)}
