"""From a file's bytes to lines of text."""

import io
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, TypeVar

from kzoo.errors import InputError
from kzoo.io.files import File
from kzoo.io.options import ReadOptions

MAX_LINE = 64 << 20
SAMPLE_ITEMS = 1000
SAMPLE_CHARACTERS = 1 << 20

T = TypeVar("T")


def read_lines(file: File, options: ReadOptions) -> Iterator[str]:
    """Streams the lines, without their ends. Only LF, CRLF and CR end a line."""
    with file.open() as stream:
        # UTF-16 and UTF-32 text is full of zero bytes too.
        if _is_binary(stream.peek(1024)[:1024]) and b"\0" not in "a".encode(options.encoding):
            raise InputError(
                f"{file.path}, line 1: this is a binary file, not {options.encoding} text. Leave it out or, if it was "
                'saved as "Unicode text", pass --encoding=utf-16 (--encoding_errors cannot mend this).'
            )
        readline = io.TextIOWrapper(stream, options.encoding, options.encoding_errors).readline
        number = 1
        try:
            while line := readline(MAX_LINE + 1):
                line = line.removesuffix("\n")
                if len(line) > MAX_LINE:
                    raise too_long(f"{file.path}, line {number}")
                yield line.removeprefix("\ufeff")  # On any line, because files get concatenated.
                number += 1
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # The decoder works a block ahead of the lines.
                number += len(re.findall(rb"\r\n?|\n", error.object[: error.start]))
            raise undecodable(f"{file.path}, line {number}", options) from None


def _is_binary(start: bytes) -> bool:
    """Whether there is a zero byte among many control codes. Exports do leave the odd one in text."""
    return b"\0" in start and len(re.findall(rb"[\0-\x08\x0e-\x1a\x1c-\x1f]", start)) > len(start) / 50


def too_long(place: str) -> InputError:
    return InputError(
        f"{place} is over the limit of {MAX_LINE >> 20} MiB. Break it into shorter lines (for JSON, use JSON Lines)."
    )


def undecodable(place: str, options: ReadOptions) -> InputError:
    return InputError(
        f"{place}: the bytes are not {options.encoding} text. Name the file's encoding (likely --encoding=cp1252, "
        "latin-1, utf-16 or utf-8), or pass --encoding_errors=replace to read past them."
    )


def look_ahead(items: Iterator[T], size: Callable[[Any], int] = len) -> tuple[list[T], Iterator[T]]:
    """A sample from the start of a stream, and the whole stream."""
    sample, total = [], 0
    for item in items:
        sample.append(item)
        total += size(item)
        if len(sample) >= SAMPLE_ITEMS or (total >= SAMPLE_CHARACTERS and len(sample) > 2):
            break
    return sample, chain(sample, items)
