"""A teacher's outputs, computed once and kept on disk under a hash of the teacher and its inputs."""

import contextlib
import hashlib
import io
import json
import logging
import os
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.data.cache import absolute, default_cache_dir
from kzoo.errors import InputError
from kzoo.io.storage.locks import one_builder
from kzoo.io.storage.writing import read_if_present, write_files
from kzoo.tasks import inference
from kzoo.tasks.task import Task
from kzoo.training.weights import named_weights

log = logging.getLogger("kzoo")

MOST_CACHED = 2**28  # numbers, which take 1 GiB; with more, the teacher runs in each step

_BATCH_TOKENS, _SECONDS_BETWEEN_NOTES = 2048, 30


def cached_outputs(teacher: Task, inputs: Any, cache_dir: Any, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """The result of `compute`, which must depend only on the teacher and on `inputs`, which is JSON."""
    key = hashlib.sha256(json.dumps([teacher.describe()[0], teacher._text_tokenizer.fingerprint(), inputs]).encode())
    for weight in named_weights(teacher).values():
        key.update(np.asarray(weight.numpy()).tobytes())
    folder, stem = absolute(cache_dir or default_cache_dir()), f"teacher-{key.hexdigest()[:24]}"
    path = os.path.join(folder, f"{stem}.npz")
    if (outputs := _read(path)) is not None:
        log.info("Reusing the teacher's outputs in %s", path)
        return outputs
    with one_builder(os.path.join(folder, f"{stem}-building")):
        if (outputs := _read(path)) is None:  # Another process may have held the lock.
            outputs = compute()
            if outputs.dtype.kind == "f" and not np.isfinite(outputs).all():
                raise InputError("Some of the teacher's outputs are NaN or infinite. Try --precision=float32.")
            np.savez(file := io.BytesIO(), outputs=outputs)  # Unlike .npy, this format has a checksum.
            write_files(folder, {f"{stem}.npz": file.getvalue()})
    return outputs


def _read(path: str) -> np.ndarray | None:
    """None if the file is missing or damaged."""
    data = read_if_present(path)
    with contextlib.suppress(zipfile.BadZipFile, EOFError, KeyError, ValueError):
        return np.load(io.BytesIO(data or b""))["outputs"]
    return None


def outputs_by_length(
    teacher: Task, inputs_of: Callable[[np.ndarray], dict[str, Any]], lengths: np.ndarray, precision: str
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the indices of some examples of similar length, and the teacher's outputs for them."""
    order = np.argsort(lengths, kind="stable")
    batch_numbers = np.cumsum(lengths[order], dtype=np.int64) // _BATCH_TOKENS
    first = inputs_of(order[:1])
    specs = {name: tf.TensorSpec([None] * len(x.shape), x.dtype) for name, x in first.items()}
    call = inference.traced(teacher, ("outputs", str(specs)), lambda inputs: teacher(inputs), [specs], precision)
    for index in with_progress(np.split(order, np.flatnonzero(np.diff(batch_numbers)) + 1), len(order)):
        yield index, call(inputs_of(index)).numpy()


def with_progress(batches: Iterable[Any], total: int) -> Iterator[Any]:
    log.info("Running the teacher on %s examples", f"{total:,}")
    done, noted = 0, time.monotonic()
    for batch in batches:
        yield batch
        done += len(batch)
        if time.monotonic() > noted + _SECONDS_BETWEEN_NOTES:
            noted = time.monotonic()
            log.info("The teacher has done %s of %s", f"{done:,}", f"{total:,}")
