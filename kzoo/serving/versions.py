"""A model's numbered folders. The server takes any that it sees to be whole."""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kzoo.errors import InputError
from kzoo.io.storage.writing import PARTIAL, is_local, list_folder, make_folder, sync


def base_folder(path: str | os.PathLike) -> Path:
    """The absolute path of a folder that versions can go into."""
    if not is_local(os.fspath(path)):
        raise InputError(
            f"A bucket cannot show a folder all at once, so the server could load half of {path}. Export to a local "
            "folder, and copy the version as docs/serving.md says."
        )
    base = Path(os.path.abspath(os.path.expanduser(path)))
    if base.is_file() or (base / "saved_model.pb").exists() or (base / "config.json").exists():
        raise InputError(f"{path} is a file or a model itself. Name a folder for this model's numbered versions.")
    if base.name.isdecimal() or not re.fullmatch(r"\w[\w.-]*", base.name, re.ASCII):
        raise InputError(
            f"The folder's name, {base.name!r}, becomes the model's in URLs. "
            "Use letters, digits, _ and -, and no version number."
        )
    return base


@contextlib.contextmanager
def staging_in(base: Path) -> Iterator[Path]:
    """A folder under a name that the server passes over. It is removed unless it was published."""
    make_folder(str(base))
    with tempfile.TemporaryDirectory(PARTIAL, ".", base) as private:
        yield Path(private, "version")  # with the usual permissions, which the temporary folder lacks


def publish(staging: Path, base: Path) -> int:
    """Gives it the next number. A rename fails if another export took that first, and never replaces one."""
    for path in [*staging.rglob("*"), staging]:
        sync(str(path))
    while True:
        version = 1 + max((int(name) for name in list_folder(str(base)) if name.isdecimal()), default=0)
        try:
            staging.rename(base / str(version))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        else:
            sync(str(base))
            return version
