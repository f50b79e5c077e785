"""Writes that a kill or a full disk cannot leave half done. Paths may be anything that `tf.io.gfile` opens."""

import contextlib
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import filelock
import tensorflow as tf

from kzoo.errors import InputError

PARTIAL = ".partial"  # ends the name of whatever is still being written
LOCK = ".lock"
_BLOCK_BYTES = 1 << 20


def is_local(path: str) -> bool:
    return "://" not in path


@contextlib.contextmanager
def os_errors(path: str) -> Iterator[None]:
    """Gives local and remote failures one type, `OSError`, and a file name."""
    try:
        yield
    except tf.errors.OpError as error:
        raise OSError(0, error.message, path) from error
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from error


def read_file(path: str) -> bytes:
    with os_errors(path), tf.io.gfile.GFile(path, "rb") as file:
        return file.read()


def checksum_of(path: str) -> int:
    """A file's CRC-32."""
    checksum = 0
    with os_errors(path), open(path, "rb") if is_local(path) else tf.io.gfile.GFile(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def starts_like(path: str, pattern: bytes) -> bool:
    """Whether `path` is a plain file whose first megabyte matches a regular expression."""
    if not is_plain_file(path):
        return False
    with os_errors(path), tf.io.gfile.GFile(path, "rb") as file:
        return re.match(pattern, file.read(_BLOCK_BYTES), re.DOTALL) is not None


def exists(path: str) -> bool:
    """A broken link exists too."""
    return os.path.lexists(path) if is_local(path) else tf.io.gfile.exists(path)


def is_plain_file(path: str) -> bool:
    """Whether it is a file, and not a link or a folder."""
    if is_local(path):
        return os.path.isfile(path) and not os.path.islink(path)
    return tf.io.gfile.exists(path) and not tf.io.gfile.isdir(path)


def holds(path: str, data: bytes) -> bool:
    """Whether it is a plain file with just this content, so that writing it again loses nothing."""
    return is_plain_file(path) and tf.io.gfile.stat(path).length == len(data) and read_file(path) == data


def is_leftover(name: str) -> bool:
    """Whether it is the name of a file that `write_files` was killed in the middle of."""
    return re.fullmatch(rf"\..+\.[0-9a-f]{{8}}{re.escape(PARTIAL)}", name) is not None


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()


def make_folder(path: str) -> None:
    with os_errors(path):
        tf.io.gfile.makedirs(path)


def remove(path: str) -> None:
    """Removes a file or a folder, if it is there. It follows no link. The caller must know that it is kzoo's."""
    with os_errors(path), contextlib.suppress(tf.errors.NotFoundError, FileNotFoundError):
        if is_local(path):
            (shutil.rmtree if os.path.isdir(path) and not os.path.islink(path) else os.remove)(path)
        else:
            (tf.io.gfile.rmtree if tf.io.gfile.isdir(path) else tf.io.gfile.remove)(path)


def remove_if_empty(path: str) -> None:
    """Removes a local folder if it holds only empty folders, and otherwise just those."""
    for folder, _, _ in os.walk(path, topdown=False) if is_local(path) and not os.path.islink(path) else ():
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def discard_folder(path: str, ending: str = PARTIAL) -> None:
    """Removes a folder so that a kill cannot leave half of it under its own name."""
    if is_local(path) and os.path.exists(path):
        remove(doomed := f"{path}.old{ending}")
        os.rename(path, doomed)
        path = doomed
    remove(path)


@contextlib.contextmanager
def locked(folder: str) -> Iterator[None]:
    """Keeps other processes from using a local folder. The lock ends with its holder, however that dies."""
    if not is_local(folder):
        yield
        return
    make_folder(folder)
    lock = filelock.FileLock(os.path.join(os.path.realpath(folder), LOCK), is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another run is using {folder}. Wait for it, or choose another --output_dir.") from None
    try:
        yield
    finally:
        lock.release()


def list_folder(path: str) -> list[str]:
    """The names in a folder; none if it does not exist."""
    with os_errors(path):
        return sorted(name.rstrip("/") for name in tf.io.gfile.listdir(path)) if tf.io.gfile.isdir(path) else []


def list_tree(path: str) -> list[str]:
    """The files and links at any depth of a folder, by their paths in it."""
    found = []
    for name in list_folder(path):
        is_folder = tf.io.gfile.isdir(inner := os.path.join(path, name)) and not os.path.islink(inner)
        found += [f"{name}/{file}" for file in list_tree(inner)] if is_folder else [name]
    return found


def write_files(folder: str, files: Mapping[str, bytes]) -> None:
    """Writes all the files under temporary names, then renames them in order.

    It replaces whatever is there. Where a user may have files, write through a `Manifest`.
    """
    if not is_local(folder):
        for name, data in files.items():  # an object store shows a file only once it is whole
            with os_errors(folder), tf.io.gfile.GFile(os.path.join(folder, name), "wb") as file:
                file.write(data)
        return
    staged = {name: _temporary_name(os.path.join(folder, name)) for name in files}
    try:
        for name, data in files.items():
            with os_errors(os.path.join(folder, name)), open(staged[name], "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        for name in files:
            os.replace(staged[name], os.path.join(folder, name))
        sync(folder)
    finally:
        for path in staged.values():
            remove(path)


def _temporary_name(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def write_file(path: str | os.PathLike, data: bytes) -> None:
    """Writes one file, in a folder that is made if need be. A link stays a link."""
    path = os.fspath(path)
    if not os.path.basename(path) or tf.io.gfile.isdir(path):
        raise InputError(f"{path} is a folder. Give the name of a file.")
    folder, name = os.path.split(os.path.realpath(path) if is_local(path) else path)
    make_folder(folder)
    write_files(folder, {name: data})


@contextlib.contextmanager
def staged_folder(path: str, ending: str = PARTIAL) -> Iterator[str]:
    """Yields a folder to fill, which then takes the place of `path`. One writer at a time.

    The caller must know that all of `path` is kzoo's, as is anything named `path` with this `ending`.

    Object stores cannot rename a folder in one go, so there it is filled in place. Readers must therefore
    count a folder as whole only if it has the file that is written last.
    """
    staging = path + ending if is_local(path) else path
    remove(staging)
    make_folder(staging)
    try:
        yield staging
        if staging != path:
            discard_folder(path, ending)
            os.rename(staging, path)
            sync(os.path.dirname(path))
    except BaseException:
        remove(staging)
        raise


def sync(path: str) -> None:
    """Puts a file, or a folder's list of names, on the disk."""
    descriptor = os.open(path or ".", os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
