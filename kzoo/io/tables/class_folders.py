"""A folder per class, with one text a file."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from kzoo.errors import InputError
from kzoo.io.files import File
from kzoo.io.notes import Notes, listing
from kzoo.io.tables.columns import SPLITS
from kzoo.io.tables.opening import are_small_texts, format_of
from kzoo.io.tables.table import fold


def class_of(file: File) -> str:
    return folder if (folder := os.path.basename(_folder(file))).strip(".") else Path(_folder(file)).resolve().name


def files_in_classes(files: Sequence[File], labels: Sequence[str] | None, notes: Notes) -> list[File]:
    """The files that are examples of their folder's class. Empty if the files are not laid out that way."""
    texts = [file for file in files if file.found_under and format_of(file) == "text"]
    if len(texts) <= len(files) / 2:
        return []
    # Files that lie beside the class folders describe the set: lists of URLs, a vocabulary.
    folders = Counter(map(_folder, texts))
    parents = {parent for folder in folders for parent in Path(folder).parents}
    above = {folder for folder in folders if Path(folder) in parents}
    examples = [file for file in texts if _folder(file) not in above]
    is_one_folder = len({class_of(file) for file in examples}) == 1
    if (is_one_folder and not _is_one_class(examples, labels)) or any(folders[x] > len(examples) for x in above):
        return []

    require_classes(examples, "text", notes)
    kept = {file.path for file in examples}
    if others := [file.path for file in files if file.path not in kept]:
        entry = examples[0].found_under or ""
        notes.say(entry, f"left out what is not a text in a class folder: {listing(others, 5)}.")
    return examples


def require_classes(examples: Sequence[File], what: str, notes: Notes) -> None:
    """Refuses folders that are not plainly the classes of these files, each of which is one `what`."""
    for entry in filter(None, dict.fromkeys(file.found_under for file in examples)):
        roots = sorted({os.path.dirname(_folder(file)) for file in examples if file.found_under == entry})
        if len(roots) > 1:
            hint = " For folders of frames, pass --preset=vivit-tiny." * (what == "image")
            raise InputError(f"{entry} has class folders in several places. Name one of: {listing(roots)}.{hint}")
    entry, classes = examples[0].found_under or examples[0].path, sorted({class_of(file) for file in examples})
    if len(classes) > 1 and set(map(fold, classes)) <= SPLITS:
        raise InputError(f"{entry}: the folders {listing(classes)} are splits, not classes. Name one of them.")
    subject = "file is one text," if what == "text" else f"{what} is"
    notes.say(entry, f"each {subject} labelled by its folder: {listing(classes)}.")


def _is_one_class(files: Sequence[File], labels: Sequence[str] | None) -> bool:
    """Whether the files of a single folder are examples of one class, and not the shards or columns of a table."""
    entry = files[0].found_under or ""
    is_subfolder = os.path.isdir(entry) and _folder(files[0]) != entry.rstrip("/")
    return is_subfolder or are_small_texts(files) or fold(class_of(files[0])) in map(fold, labels or ())


def _folder(file: File) -> str:
    return os.path.dirname(file.path)
