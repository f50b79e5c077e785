"""Tasks to and from kzoo's model folder."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.errors import InputError
from kzoo.io.checkpoints import OPTIMIZER, newest_checkpoint
from kzoo.io.folder import CONFIG, WEIGHTS, Folder, has_config, read_config, read_folder, write_folder
from kzoo.models.backbone import BackboneConfig
from kzoo.models.presets import ARCHITECTURES, from_config
from kzoo.tasks import CausalLM, Classifier, MaskedLM, Seq2Seq, Task
from kzoo.tokenizers import Tokenizer
from kzoo.training.cluster import is_chief
from kzoo.training.weights import get_arrays, named_weights, set_arrays

_TASKS: dict[str, type[Task]] = {task.kind: task for task in (MaskedLM, Classifier, CausalLM, Seq2Seq)}


def save(model: Task, path: str | os.PathLike) -> None:
    """Writes a task as a model folder. It may replace an earlier kzoo model, but no other file."""
    if not isinstance(model, Task):
        raise InputError(f"kzoo.save takes a task. Save a {type(model).__name__} with its .save('name.keras').")
    path = os.fspath(path)
    if tf.io.gfile.exists(path) and not tf.io.gfile.isdir(path):
        raise InputError(f"{path} is a file. A model is saved as a folder.")
    if is_chief(model.distribute_strategy):
        _require_free(path, [WEIGHTS, *model.describe()[1]])
        write_model(model, path)


def write_model(model: Task, path: str) -> None:
    config, assets = model.describe()
    arrays = {name: array.astype(np.float32) for name, array in get_arrays(named_weights(model)).items()}
    write_folder(path, Folder(config, {WEIGHTS: arrays}, assets))


def _require_free(path: str, names: list[str]) -> None:
    if has_config(path):
        read_config(path)
    elif taken := [name for name in names if tf.io.gfile.exists(os.path.join(path, name))]:
        raise InputError(f"{path} holds a {taken[0]} that is not part of a kzoo model. Choose another folder.")


def load(path: str | os.PathLike, **overrides: Any) -> Task:
    """Opens a model folder, or an unfinished run at its newest checkpoint.

    `overrides` change settings of the backbone, such as `dropout`. A larger `max_length` repeats a table of
    learned positions to fill it.
    """
    path, folder = open_folder(path)
    model = _make_task(folder, path, overrides)
    weights, arrays = named_weights(model), folder.arrays[WEIGHTS]
    if "max_length" in overrides and (table := "backbone.position_embedding.embeddings") in arrays:
        arrays[table] = np.resize(arrays[table], weights[table].shape)
    set_arrays(weights, arrays, os.path.join(path, WEIGHTS))
    model.backbone.pretrained = True
    return model


def load_tokenizer(path: str | os.PathLike) -> Tokenizer:
    """The tokenizer of a model folder."""
    path, folder = open_folder(path, with_weights=False)
    if (tokenizer := parts_of(folder, path)[1]) is None:
        raise InputError(f"The model in {path} has no tokenizer.")
    return tokenizer


def open_folder(path: str | os.PathLike, with_weights: bool = True) -> tuple[str, Folder]:
    """The model at `path`, and the folder that it was found in."""
    path, skip = os.fspath(path), [OPTIMIZER] if with_weights else [OPTIMIZER, WEIGHTS]
    if not tf.io.gfile.isdir(path):
        raise InputError(f"There is no model folder at {path}.")
    if has_config(path):
        return path, read_folder(path, skip)
    if found := newest_checkpoint(path, skip):
        return found
    raise InputError(f"{path} is not a model folder: it has no {CONFIG}, and no checkpoint.")


def parts_of(folder: Folder, path: str) -> tuple[BackboneConfig, Tokenizer | None]:
    """The backbone's config and the tokenizer."""
    with _config_faults(path):
        backbone, tokenizer = dict(folder.config["backbone"]), folder.config["tokenizer"]
        config = ARCHITECTURES[backbone.pop("architecture")].config_class(**backbone)
        return config, tokenizer and Tokenizer.from_assets(tokenizer, folder.assets)


def _make_task(folder: Folder, path: str, overrides: dict[str, Any]) -> Task:
    config, tokenizer = parts_of(folder, path)
    backbone = from_config(config.replace(**overrides))
    with _config_faults(path):
        settings = dict(folder.config["task"])
        settings["seq_len"] = min(settings["seq_len"], backbone.config.max_length)
        return _TASKS[settings.pop("kind")](backbone, tokenizer, **settings)


@contextlib.contextmanager
def _config_faults(path: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(
            f"{os.path.join(path, CONFIG)} describes no model that this kzoo can build: {cause}."
        ) from None
