"""A run's folder: whose it is, and the files that describe the run."""

import contextlib
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from kzoo import InputError
from kzoo.io.storage.checkpoints import CHECKPOINTS, checkpoint_steps
from kzoo.io.storage.folder import CONFIG, WEIGHTS, has_config
from kzoo.io.storage.writing import LOCK, PARTIAL, list_folder, locked, make_folder, read_file, remove, write_files
from kzoo.tokenizers import Tokenizer
from kzoo.training import cluster
from recipes.cli.command import Options

log = logging.getLogger("kzoo")

SETTINGS, FLAGS, RESULTS, CARD = "run.json", "flags.txt", "results.json", "README.md"
METRICS, CURVES, TENSORBOARD, SEEDS = "metrics.jsonl", "curves.png", "tensorboard", "seeds"
PRUNING, PRUNING_CURVE, PACE = "pruning.json", "pruning.png", "pace.json"
_OWN = (
    *(CONFIG, WEIGHTS, *Tokenizer.all_files(), CHECKPOINTS, FLAGS, RESULTS, CARD),
    *(METRICS, CURVES, TENSORBOARD, SEEDS, PRUNING, PRUNING_CURVE, PACE),
)
_OVERWRITING = ".overwriting"  # marks an unfinished run that began with --overwrite
# These may change on resume, but workers that differed in them would wait for each other.
_IN_STEP = ("steps", "epochs", "minutes", "valid_every", "patience", "best_metric", "seeds", "precision", "accumulate")


def check_early(options: Options) -> None:
    """The refusals that need no data, so that they come before it is read."""
    path = options.output_dir
    if path is None:
        if "TF_CONFIG" in os.environ or options.overwrite:
            raise InputError("Give --output_dir: --overwrite, and training with several workers, both need it.")
        return
    if tf.io.gfile.exists(path) and not tf.io.gfile.isdir(path):
        raise InputError(f"--output_dir={path} is a file.")
    model = getattr(options, "model", None)
    if model and (os.path.realpath(model) + "/").startswith(os.path.realpath(path) + "/"):
        raise InputError("--output_dir would replace --model. Choose another; to resume, repeat the run's own command.")
    if not options.overwrite and _stored(path) is None and (found := _visible(path)):
        raise InputError(
            f"{path} holds files that are not a kzoo run's, such as {found[0]}. Choose another --output_dir, "
            "or pass --overwrite."
        )


@contextlib.contextmanager
def claim(options: Options, settings: dict[str, Any], strategy: tf.distribute.Strategy) -> Iterator[str]:
    """Yields the run's folder, locked. A run resumes there only if all its `settings` are the same."""
    settings = json.loads(json.dumps({"recipe": options.recipe, **settings}))
    path = options.output_dir or _default_folder(options.recipe, settings)
    in_step = {name: getattr(options, name, None) for name in _IN_STEP}
    digest = int(hashlib.sha256(json.dumps([settings, in_step], sort_keys=True).encode()).hexdigest()[:12], 16)
    if len(set(cluster.from_all_workers(strategy, digest)[:, 0])) > 1:
        raise InputError("The workers have different data, models or flags. Give all of them the same.")
    cluster.require_shared_folder(strategy, path)
    is_chief = cluster.is_chief(strategy)
    with locked(path) if is_chief else contextlib.nullcontext():
        # Running the same command again must resume, even if that command says --overwrite.
        repeats = _OVERWRITING in list_folder(path) and _stored(path) == settings
        if options.overwrite and repeats:
            log.info("This command's own run is unfinished, so it goes on. To start again, remove %s.", path)
        if not options.overwrite:
            _require_same(path, settings)
            if has_config(path) and not checkpoint_steps(path) and SEEDS not in list_folder(path):
                raise InputError(
                    f"{path} holds a finished model, and no checkpoint to resume from. Go on from it with --model "
                    "and another --output_dir, or pass --overwrite to start again there."
                )
        if is_chief:
            for name in list_folder(path):
                if (options.overwrite and not repeats and name in (*_OWN, _OVERWRITING)) or _is_leftover(name):
                    remove(os.path.join(path, name))
            make_folder(path)
            typed = [flag for flag in options.typed if flag != "--overwrite"]
            write_json(path, SETTINGS, settings)
            write_files(path, {FLAGS: "".join(f"{flag}\n" for flag in typed).encode()})
            if options.overwrite:
                write_files(path, {_OVERWRITING: b""})
        cluster.from_all_workers(strategy, 0)  # nobody resumes from what the chief is removing
        yield path
        if is_chief:
            remove(os.path.join(path, _OVERWRITING))


def write_json(folder: str, name: str, value: Any) -> None:
    write_files(folder, {name: (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()})


def copy_logs(source: str, target: str) -> None:
    write_files(target, {name: read_file(os.path.join(source, name)) for name in (METRICS, CURVES)})


def _is_leftover(name: str) -> bool:
    return name.startswith(".") and name.endswith(PARTIAL)


def _visible(path: str) -> list[str]:
    return [
        name for name in list_folder(path) if not (name == LOCK or name.startswith(".shared-") or _is_leftover(name))
    ]


def _stored(path: str) -> dict[str, Any] | None:
    try:
        stored = json.loads(read_file(os.path.join(path, SETTINGS)))
    except (OSError, ValueError):
        return None
    return stored if isinstance(stored, dict) and "recipe" in stored else None


def _default_folder(recipe: str, settings: dict[str, Any]) -> str:
    paths = (os.path.join("runs", recipe + (f"-{number}" if number > 1 else "")) for number in itertools.count(1))
    return next(path for path in paths if _stored(path) == settings or not _visible(path))


def _require_same(path: str, settings: dict[str, Any]) -> None:
    stored = _stored(path) or settings
    changed = [name for name in stored if stored[name] != settings.get(name)]  # a later kzoo may add settings
    if changed:
        shown = [
            name if _is_long(stored[name]) else f"{name} ({stored[name]}, not {settings.get(name)})" for name in changed
        ]
        raise InputError(
            f"{path} holds a run that differs in: {', '.join(shown)}. Its flags are in {FLAGS}. "
            "Choose another --output_dir, or pass --overwrite to start again there."
        )


def _is_long(value: Any) -> bool:
    return len(str(value)) > 30
