"""Tasks to and from kzoo's model folder."""

import os

import numpy as np
import tensorflow as tf

from kzoo.errors import InputError
from kzoo.formats.stored import Stored, unbuildable
from kzoo.io.storage.checkpoints import OPTIMIZER, newest_checkpoint
from kzoo.io.storage.folder import CONFIG, WEIGHTS, Folder, has_config, read_config, read_folder, write_folder
from kzoo.models.presets import ARCHITECTURES
from kzoo.tasks import Task
from kzoo.tokenizers import Tokenizer
from kzoo.training.cluster import is_chief
from kzoo.training.weights import get_arrays, named_weights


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


def read_model(path: str) -> Stored:
    """A model folder, or an unfinished run at its newest checkpoint."""
    path, folder = _open(path, [OPTIMIZER])
    source, tokenizer = os.path.join(path, CONFIG), _tokenizer(path, folder)
    try:
        backbone, task = dict(folder.config["backbone"]), dict(folder.config["task"])
        if (name := backbone["architecture"]) not in ARCHITECTURES:
            raise InputError(
                f"it has no architecture {name!r}. Upgrade kzoo, or first import the code that registers it"
            )
        config = ARCHITECTURES[backbone.pop("architecture")].config_class(**backbone)
    except (KeyError, TypeError, ValueError) as error:
        raise unbuildable(source, error) from None
    return Stored(
        source, config, tokenizer, task, lambda: folder.config["files"][WEIGHTS], lambda _: dict(folder.arrays[WEIGHTS])
    )


def read_tokenizer(path: str) -> Tokenizer | None:
    return _tokenizer(*_open(path, [OPTIMIZER, WEIGHTS]))


def _open(path: str, skip: list[str]) -> tuple[str, Folder]:
    if has_config(path):
        return path, read_folder(path, skip)
    if found := newest_checkpoint(path, skip):
        return found
    raise InputError(f"{path} is not a model folder: it has no {CONFIG}, and no checkpoint.")


def _tokenizer(path: str, folder: Folder) -> Tokenizer | None:
    try:
        return folder.config["tokenizer"] and Tokenizer.from_assets(folder.config["tokenizer"], folder.assets)
    except (KeyError, TypeError, ValueError) as error:
        raise unbuildable(os.path.join(path, CONFIG), error) from None
