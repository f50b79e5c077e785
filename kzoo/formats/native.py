"""Tasks to and from kzoo's model folder."""

import os
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.errors import InputError
from kzoo.io.folder import CONFIG, WEIGHTS, Folder, has_config, read_config, read_folder, write_folder
from kzoo.models.presets import ARCHITECTURES
from kzoo.tasks import Classifier, MaskedLM, Task
from kzoo.tokenizers import Tokenizer
from kzoo.training.weights import get_arrays, named_weights, set_arrays

_TASKS: dict[str, type[Task]] = {task.kind: task for task in (MaskedLM, Classifier)}


def save(model: Task, path: str | os.PathLike) -> None:
    """Writes a task as a model folder. It may replace an earlier kzoo model, but no other file."""
    if not isinstance(model, Task):
        raise InputError(f"kzoo.save takes a task. Save a {type(model).__name__} with its .save('name.keras').")
    path = os.fspath(path)
    config, assets = model.describe()
    if has_config(path):
        read_config(path)
    elif tf.io.gfile.exists(path) and not tf.io.gfile.isdir(path):
        raise InputError(f"{path} is a file. A model is saved as a folder.")
    elif taken := [name for name in (WEIGHTS, *assets) if tf.io.gfile.exists(os.path.join(path, name))]:
        raise InputError(f"{path} holds a {taken[0]} that is not part of a kzoo model. Choose another folder.")
    arrays = {name: array.astype(np.float32) for name, array in get_arrays(named_weights(model)).items()}
    write_folder(path, Folder(config, {WEIGHTS: arrays}, assets))


def load(path: str | os.PathLike, **overrides: Any) -> Task:
    """Opens a model folder.

    `overrides` change settings of the backbone, such as `dropout`. A larger `max_length` repeats a table of
    learned positions to fill it.
    """
    path = _model_folder(path)
    folder = read_folder(path)
    model = _make_task(folder, path, overrides)
    weights, arrays = named_weights(model), folder.arrays[WEIGHTS]
    if "max_length" in overrides and (table := "backbone.position_embedding.embeddings") in arrays:
        arrays[table] = np.resize(arrays[table], weights[table].shape)
    set_arrays(weights, arrays, os.path.join(path, WEIGHTS))
    model.backbone.pretrained = True
    return model


def load_tokenizer(path: str | os.PathLike) -> Tokenizer:
    """The tokenizer of a model folder."""
    folder = read_folder(_model_folder(path), skip=[WEIGHTS])
    return Tokenizer.from_assets(folder.config.get("tokenizer"), folder.assets)  # type: ignore[arg-type]


def _model_folder(path: str | os.PathLike) -> str:
    path = os.fspath(path)
    if not tf.io.gfile.isdir(path):
        raise InputError(f"There is no model folder at {path}.")
    if not has_config(path):
        raise InputError(f"{path} is not a model folder: it has no {CONFIG}.")
    return path


def _make_task(folder: Folder, path: str, overrides: dict[str, Any]) -> Task:
    try:
        task, backbone = dict(folder.config["task"]), dict(folder.config["backbone"])
        task_class, architecture = _TASKS[task.pop("kind")], ARCHITECTURES[backbone.pop("architecture")]
        config = architecture.config_class(**backbone)
        tokenizer = folder.config["tokenizer"] and Tokenizer.from_assets(folder.config["tokenizer"], folder.assets)
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(path, error) from None
    config = config.replace(**overrides)
    try:
        return task_class(
            architecture(config), tokenizer, **task | {"seq_len": min(task["seq_len"], config.max_length)}
        )
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(path, error) from None


def _damaged(path: str, error: Exception) -> InputError:
    cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error).rstrip(".")
    return InputError(f"{os.path.join(path, CONFIG)} does not describe a model that this kzoo can build: {cause}.")
