"""kzoo: attention models and pretraining recipes for Keras 3 and TensorFlow."""

from kzoo import data, decoding, io, layers, models, tasks, tokenizers, training
from kzoo.errors import InputError
from kzoo.formats import load, save
from kzoo.runtime import tune_process

__version__ = "0.1.0"

__all__ = [
    "InputError",
    "data",
    "decoding",
    "io",
    "layers",
    "load",
    "models",
    "save",
    "tasks",
    "tokenizers",
    "training",
    "tune_process",
]
