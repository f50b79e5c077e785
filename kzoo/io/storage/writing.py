"""Writes that a kill or a full disk cannot leave half done. Paths may be anything that `tf.io.gfile` opens."""

import contextlib
import os
import uuid
from collections.abc import Iterator, Mapping

import filelock
import tensorflow as tf

from kzoo.errors import InputError

PARTIAL = ".partial"  # ends the name of whatever is still being written
LOCK = ".lock"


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


def make_folder(path: str) -> None:
    with os_errors(path):
        tf.io.gfile.makedirs(path)


def remove(path: str) -> None:
    """Removes a file or a folder, if it is there."""
    with os_errors(path), contextlib.suppress(tf.errors.NotFoundError):
        (tf.io.gfile.rmtree if tf.io.gfile.isdir(path) else tf.io.gfile.remove)(path)


def discard_folder(path: str) -> None:
    """Removes a folder so that a kill cannot leave half of it under its own name."""
    if is_local(path) and os.path.exists(path):
        remove(doomed := f"{path}.old{PARTIAL}")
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


def write_files(folder: str, files: Mapping[str, bytes]) -> None:
    """Writes all the files under temporary names, then renames them in order."""
    if not is_local(folder):
        for name, data in files.items():  # an object store shows a file only once it is whole
            with os_errors(folder), tf.io.gfile.GFile(os.path.join(folder, name), "wb") as file:
                file.write(data)
        return
    staged = {name: os.path.join(folder, f".{name}.{uuid.uuid4().hex[:8]}{PARTIAL}") for name in files}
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


def write_file(path: str | os.PathLike, data: bytes) -> None:
    """One file, in a folder that is made if need be."""
    folder, name = os.path.split(os.fspath(path))
    if not name or tf.io.gfile.isdir(os.fspath(path)):
        raise InputError(f"{path} is a folder. Give the name of a file.")
    make_folder(folder or ".")
    write_files(folder or ".", {name: data})


@contextlib.contextmanager
def staged_folder(path: str) -> Iterator[str]:
    """Yields a folder to fill, which then takes the place of `path`. One writer at a time.

    Object stores cannot rename a folder in one go, so there it is filled in place. Readers must therefore
    count a folder as whole only if it has the file that is written last.
    """
    staging = path + PARTIAL if is_local(path) else path
    remove(staging)
    make_folder(staging)
    try:
        yield staging
        if staging != path:
            discard_folder(path)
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
