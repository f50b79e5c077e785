"""From what the user typed to a list of files."""

import glob
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from fnmatch import fnmatchcase

from kzoo.errors import InputError
from kzoo.io.files import Archive, File, gfile, is_remote, reading
from kzoo.io.notes import Notes, listing

Source = str | os.PathLike | Sequence[str | os.PathLike]

_ARCHIVE = re.compile(r"(?i)\.(tar(\.gz|\.bz2|\.xz)?|tgz)(?=/|$)")
_WILDCARD = re.compile(r"[*?\[]")
_SYSTEM_FILE = re.compile(r"(?i)(^|/)(\.[^./]|~\$|(__MACOSX|__pycache__)/|(_SUCCESS|Thumbs\.db|desktop\.ini)$)")
_ABOUT_THE_DATA = re.compile(r"(?i)(readme|licen[cs]e|copying|_about)(\.(txt|md|rst|html))?")


def split_sources(source: Source) -> list[str]:
    """The entries of a comma-separated list. A path that exists is one entry, even with a comma in its name."""
    if isinstance(source, os.PathLike):
        return [os.fspath(source)]
    if not isinstance(source, str):
        return [os.fspath(entry) for entry in source]
    if os.path.exists(source):
        return [source]
    return [entry.strip() for entry in source.split(",") if entry.strip()]


def describe(source: Source) -> str:
    return listing(split_sources(source), 3)


def standard_input() -> File:
    return File("standard input", 0, lambda: nullcontext(sys.stdin.buffer))


def list_files(source: Source, notes: Notes) -> list[File]:
    """The files of each entry in turn: sorted by path, or in an archive's own order."""
    entries = split_sources(source)
    if not entries:
        raise InputError("No input was given. Name a file, a folder or a glob.")
    files: list[File] = []
    for entry in entries:
        with reading(entry):
            found = list(_expand(os.path.expanduser(entry)))
        data = [file for file in found if not (file.found_under and _ABOUT_THE_DATA.fullmatch(file.name))]
        if not found:
            raise InputError(f"{entry} is empty: it holds no files.")
        if data and len(data) < len(found):
            left_out = sorted({file.name for file in found} - {file.name for file in data})
            notes.say(entry, f"left out {listing(left_out)}, as not data. Name such a file to include it.")
        files += data or found
    return files


def _expand(entry: str) -> Iterator[File]:
    outer, inner = entry, ""
    if (archive := _ARCHIVE.search(entry)) and not _is_folder(entry[: archive.end()]):
        outer, inner = entry[: archive.end()], entry[archive.end() :].strip("/")
    exists = gfile().exists(outer) if is_remote(outer) and not _WILDCARD.search(outer) else os.path.exists(outer)
    if not exists and not _WILDCARD.search(outer):
        raise InputError(f"No such file or folder: {outer}. Check the path.")
    matches = [outer] if exists else _glob(outer)
    if not matches:
        raise InputError(f"No file matches {outer}. Check the pattern.")
    paths = dict.fromkeys(path for match in matches for path in (_walk(match) if _is_folder(match) else [match]))
    for path in paths:
        if _ARCHIVE.search(os.path.basename(path)):
            yield from _members(path, inner, entry)
        else:
            yield File.at(path, None if path == entry else entry)


def _is_folder(path: str) -> bool:
    return gfile().isdir(path) if is_remote(path) else os.path.isdir(path)


def _glob(pattern: str) -> list[str]:
    paths = gfile().glob(pattern) if is_remote(pattern) else glob.glob(pattern, recursive=True)
    return sorted(path for path in paths if not _SYSTEM_FILE.search(os.path.basename(path)))


def _walk(folder: str) -> list[str]:
    def fail(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    tree = gfile().walk(folder) if is_remote(folder) else os.walk(folder, onerror=fail, followlinks=True)
    paths = (os.path.join(parent, name) for parent, _, names in tree for name in names)
    return sorted(path for path in paths if not _SYSTEM_FILE.search(path[len(folder) :]))


def _members(archive: str, inner: str, entry: str) -> Iterator[File]:
    """The archive's files that `inner`, a file, folder or glob in it, selects."""
    files = {file.path[len(archive) + 1 :]: file for file in Archive(archive).files(entry)}
    if inner in files:
        files[inner].found_under = None
        yield files[inner]
        return
    files = {name: file for name, file in files.items() if not _SYSTEM_FILE.search(name)}
    chosen = [
        file
        for name, file in files.items()
        if not inner or name.startswith(inner + "/") or fnmatchcase(name, inner) or fnmatchcase(name, inner + "/*")
    ]
    if inner and not chosen:
        found = sorted({os.path.dirname(name) or name for name in files})
        raise InputError(f"{archive} holds nothing at {inner}. It has: {listing(found)}.")
    yield from chosen
