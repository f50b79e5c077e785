"""Finding a run's checkpoints: the model folders `checkpoints/step-N`."""

import logging
import os
import re
from collections.abc import Collection

from kzoo.errors import InputError
from kzoo.io.storage.folder import Folder, NewerFormatError, has_config, read_folder
from kzoo.io.storage.writing import list_folder

log = logging.getLogger("kzoo")

CHECKPOINTS = "checkpoints"
OPTIMIZER = "optimizer.safetensors"


def checkpoint_path(run: str, step: int) -> str:
    return os.path.join(run, CHECKPOINTS, f"step-{step:08d}")


def checkpoint_steps(run: str) -> list[int]:
    """Oldest first, whole or not."""
    names = list_folder(os.path.join(run, CHECKPOINTS))
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-(\d{8,})", name)))


def newest_checkpoint(run: str, skip: Collection[str] = ()) -> tuple[str, Folder] | None:
    """The path and the content of the newest whole checkpoint, or None if the run has saved none."""
    damaged = None
    for step in reversed(checkpoint_steps(run)):
        path = checkpoint_path(run, step)
        if not has_config(path):  # the config is written last, and marks it complete
            log.warning("Passing over %s, which is not complete.", path)
            continue
        try:
            return path, read_folder(path, skip)
        except NewerFormatError:
            raise
        except InputError as error:
            log.warning("Passing over the checkpoint of step %d. %s", step, error)
            damaged = path
    if damaged:
        raise InputError(
            f"Every checkpoint in {os.path.dirname(damaged)} is damaged. Remove that folder to start again."
        )
    return None
