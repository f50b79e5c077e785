"""An image or a clip in any of its forms, as pixels of the size that a model reads."""

import dataclasses
import functools
import hashlib
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.errors import InputError
from kzoo.io.files import File, reading
from kzoo.io.images import pixels
from kzoo.io.notes import Notes
from kzoo.io.sources import list_files

Size = tuple[int, ...]  # (height, width), or (frames, height, width)

# With those that cannot be decoded, so that they are reported.
IMAGE_NAME = re.compile(r"(?i)\.(png|jpe?g|jfif|gif|bmp|webp|tiff?|hei[cf]|avif)$")
_MAX_BYTES = 256 << 20
_DECODED_TOGETHER = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Picture:
    """A decoded image or video clip.

    Attributes:
        place: Where it came from, such as its path, for messages.
        pixels: An image `[height, width, 3]` or a clip `[frames, height, width, 3]`, in uint8.
        fault: The error if it could not be read, and otherwise None. An unreadable image is black.
    """

    place: str
    pixels: np.ndarray
    fault: str | None = None

    def __str__(self) -> str:
        return self.place

    @property
    def digest(self) -> str:
        return hashlib.blake2b(np.ascontiguousarray(self.pixels).data, digest_size=16).hexdigest()


class _UnreadableError(Exception):
    """An error in one image, where an `InputError` would stop them all."""


def read_images(samples: Iterable[tuple[str, Any]], size: Size) -> Iterator[Picture]:
    """One for each `(place, content)`, in order.

    An image is a path, a file's bytes or an array. A clip is a folder, an array, or a list of images, and its frames
    are picked or repeated evenly.
    """
    samples = iter(samples)
    while group := list(islice(samples, _DECODED_TOGETHER)):
        frames: list[Any] = []
        for place, content in group:
            try:
                frames.append(_picked(frames_of(place, content, len(size) == 3), size))
            except _UnreadableError as error:
                frames.append(error)
        encoded = [x for row in frames if isinstance(row, list) for x in row if isinstance(x, bytes)]
        arrays = _decoder(size[-2:])(tf.constant(encoded)) if encoded else ()
        decoded = zip(*(x.numpy() for x in arrays), strict=True)
        yield from (_assembled(place, row, decoded, size) for (place, _), row in zip(group, frames, strict=True))


def own_size(place: str, content: Any, is_clip: bool) -> Size | None:
    """None if it is unreadable, or too large."""
    try:
        frames = frames_of(place, content, is_clip)
        first = _opened(frames[0])
        if isinstance(first, bytes):
            if pixels.pixel_count(first) > pixels.MAX_PIXELS:
                return None
            first = pixels.decode_image(tf.constant(first))
    except (_UnreadableError, tf.errors.InvalidArgumentError):
        return None
    return (len(frames), *first.shape[:2])[not is_clip :]


def is_one_image(array: np.ndarray, is_clip: bool) -> bool:
    """Whether its shape is that of one, grey or with channels last."""
    has_channels = array.ndim > 2 and array.shape[-1] in (1, 3, 4)
    return array.ndim == 2 + is_clip + has_channels


def on_one_scale(stack: np.ndarray) -> np.ndarray:
    """Floats that run to 255, as bytes. Seen alone, a nearly black one of them would seem to run to 1."""
    if stack.dtype.kind == "f" and stack.size and stack.min() >= -0.5 and pixels.MOST_FRACTION < stack.max() < 256:
        return np.clip(np.rint(stack), 0, 255).astype(np.uint8)
    return stack


def in_frame_order(files: Iterable[File]) -> list[File]:
    """2.png comes before 10.png."""
    return sorted(files, key=lambda file: [int(x) if x.isdecimal() else x for x in re.split(r"(\d+)", file.name)])


def frames_of(place: str, content: Any, is_clip: bool) -> Sequence[Any]:
    if isinstance(content, str | os.PathLike):
        content = _at_path(os.fspath(content), is_clip)
    if isinstance(content, File) and content.name.lower().endswith(".npy"):
        content = _saved_array(content)
    if isinstance(content, File | bytes):
        if is_clip:
            raise InputError(f"{place} is one image, and the model reads clips: folders of frames, or arrays.")
        return [content]
    if is_clip and isinstance(content, list | tuple) and content:
        return [x if isinstance(x, File | bytes) else frames_of(place, x, False)[0] for x in content]
    array = content.pixels if isinstance(content, Picture) else np.asarray(content)
    if array.dtype.kind not in "buif" or not array.size or not is_one_image(array, is_clip):
        form = "a clip: [frames, height, width]" if is_clip else "an image: [height, width]"
        raise InputError(
            f"{place} is {array.dtype} {list(array.shape)}, which is not {form}, with any 1, 3 or 4 channels last."
        )
    if array.dtype != np.uint8:
        if array.dtype.kind != "b" and not (array.min() >= -0.5 and array.max() < 256):
            raise InputError(f"{place} has pixels from {array.min():g} to {array.max():g}, not 0 to 255 or 0 to 1.")
        fractions = pixels.as_fractions(tf.constant(array[None], tf.int32 if array.dtype.kind in "ui" else tf.float32))
        array = np.clip(np.rint(255 * fractions.numpy()[0]), 0, 255).astype(np.uint8)
    array = array[..., None] if array.ndim == 2 + is_clip else array[..., :3]
    return list(array) if is_clip else [array]


def _at_path(path: str, is_clip: bool) -> File | list[File]:
    if not path.strip():
        raise _UnreadableError("no path")
    try:
        files = list_files([path], Notes())
    except InputError:
        raise _UnreadableError("no such file") from None
    if not files[0].found_under:
        return files[0]
    if not is_clip or not (frames := [file for file in files if IMAGE_NAME.search(file.name)]):
        raise _UnreadableError("a folder with no frames" if is_clip else "a folder")
    return in_frame_order(frames)


def _saved_array(file: File) -> np.ndarray:
    try:
        return np.load(io.BytesIO(_opened(file)), allow_pickle=False)
    except (ValueError, EOFError):
        raise _UnreadableError("not a whole array of numbers") from None


def _opened(frame: Any) -> Any:
    if not isinstance(frame, File):
        return frame
    if frame.size > _MAX_BYTES:
        raise InputError(f"{frame.path} is over the limit of {_MAX_BYTES >> 20} MiB. Shrink it, or leave it out.")
    try:
        with reading(frame.path), frame.open() as stream:
            return stream.read(_MAX_BYTES)
    except InputError:
        raise _UnreadableError("it cannot be opened") from None


def _picked(frames: Sequence[Any], size: Size) -> list[Any]:
    count = size[0] if len(size) == 3 else 1
    return [_opened(frames[at]) for at in np.rint(np.linspace(0, len(frames) - 1, count)).astype(int)]


@functools.cache
def _decoder(size: Size) -> Callable:
    spec = tf.TensorSpec([None], tf.string)
    return tf.function(lambda encoded: pixels.decode_images(encoded, size), input_signature=[spec], autograph=False)


def _assembled(place: str, frames: Any, decoded: Iterator[tuple[np.ndarray, int]], size: Size) -> Picture:
    if isinstance(frames, _UnreadableError):
        return Picture(place, np.zeros((*size, 3), np.uint8), str(frames))
    images, states = zip(*(next(decoded) if isinstance(x, bytes) else _fitted(x, size) for x in frames), strict=True)
    if pixels.TOO_LARGE in states:
        raise InputError(f"{place} is over the limit of {pixels.MAX_PIXELS:,} pixels. Shrink it, or leave it out.")
    error = "not a whole PNG, JPEG, GIF or BMP file" if pixels.UNREADABLE in states else None
    return Picture(place, np.reshape(images, (*size, 3)), error)


def _fitted(image: np.ndarray, size: Size) -> tuple[np.ndarray, int]:
    image = image if image.shape[:2] == size[-2:] else pixels.resized(image, size[-2:]).numpy()
    return np.broadcast_to(image, (*size[-2:], 3)), pixels.READ
