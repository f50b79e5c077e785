"""A corpus that needs no download: the prose in the docstrings of installed packages."""

import hashlib
import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path

from kzoo.io.storage.writing import make_folder, write_files

_PACKAGES = ("numpy", "scipy", "sklearn", "matplotlib", "keras", "tensorflow")
_DOCSTRING = re.compile(r'"""(.*?)"""', re.DOTALL)
_WORD = re.compile(r"[A-Za-z][a-z'-]*[.,;:]?")


def docstring_corpus(cache_dir: str) -> str:
    """Writes a docstring a line, and returns the file's path."""
    documents = dict.fromkeys(filter(None, map(_prose, _docstrings())))
    text = "\n".join(documents).encode()
    name = f"docstrings-{hashlib.sha256(text).hexdigest()[:24]}.txt"  # A plain name could be that of a user's file.
    make_folder(cache_dir)
    write_files(cache_dir, {name: text})
    return os.path.join(cache_dir, name)


def _docstrings() -> Iterator[str]:
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        for file in sorted(Path(spec.origin).parent.rglob("*.py")) if spec and spec.origin else []:
            if "test" not in file.name:
                yield from _DOCSTRING.findall(file.read_text(encoding="utf-8", errors="replace"))


def _prose(docstring: str) -> str:
    """The paragraphs that are sentences of plain words, and not code, tables or lists of arguments."""
    paragraphs = [words for part in re.split(r"\n\s*\n", docstring) if len(words := part.split()) >= 8]
    is_prose = (words for words in paragraphs if sum(map(bool, map(_WORD.fullmatch, words))) >= 0.85 * len(words))
    return " ".join(" ".join(words) for words in is_prose if words[-1].endswith("."))
