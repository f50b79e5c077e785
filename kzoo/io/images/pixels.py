"""From an image's bytes, or from any array of pixels, to RGB of a given size. It all runs in a TensorFlow graph."""

from typing import Any

import tensorflow as tf

Tensor = Any

MAX_PIXELS = 2**26
MOST_FRACTION = 2  # floats past this are taken to run to 255
READ, UNREADABLE, TOO_LARGE = range(3)

# The EXIF entry for the orientation, up to its value, in each byte order.
_ORIENTATIONS = b"\x01\x12\0\x03\0\0\0\x01\0", b"\x12\x01\x03\0\x01\0\0\0"
_EXIF_BYTES = 4096


def as_fractions(pixels: Tensor) -> Tensor:
    """Rows of pixels as float32 from 0 to 1. Whole numbers run to 255, as do the floats of a row that passes 2."""
    values = tf.cast(pixels, tf.float32)
    if pixels.dtype.is_integer:
        return values / 255
    most = tf.reduce_max(values, list(range(1, values.shape.rank)), keepdims=True)
    return tf.where(most > MOST_FRACTION, values / 255, values)


def resized(pixels: Tensor, size: tuple[int, ...]) -> Tensor:
    """[..., height, width, C] from 0 to 255, stretched to `size` as Pillow's bilinear filter does it, in uint8."""
    return tf.saturate_cast(tf.round(tf.image.resize(pixels, size, antialias=True)), tf.uint8)


def decode_images(encoded: Tensor, size: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Files' bytes [B] -> pixels [B, height, width, 3], and for each `READ`, `UNREADABLE` or `TOO_LARGE`.

    No row fails the others: `tf.data` is the one place in a graph where an error can be passed over.
    """

    def decode(row: Tensor, content: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fits = pixel_count(content) <= MAX_PIXELS
        image = tf.cond(fits, lambda: resized(decode_image(content), size), lambda: tf.zeros([*size, 3], tf.uint8))
        return row, tf.ensure_shape(image, [*size, 3]), tf.where(fits, READ, TOO_LARGE)

    def keep(found: tuple[Tensor, ...], new: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(
            tf.tensor_scatter_nd_update(old, new[0][:, None], x) for old, x in zip(found, new[1:], strict=True)
        )

    rows, options = tf.size(encoded, tf.int64), tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    decoded = tf.data.Dataset.from_tensor_slices((tf.range(rows), encoded)).map(decode).ignore_errors()
    blank = tf.zeros([rows, *size, 3], tf.uint8), tf.fill([rows], UNREADABLE)
    pixels, states = decoded.batch(tf.maximum(rows, 1)).with_options(options).reduce(blank, keep)
    return tf.ensure_shape(pixels, [None, *size, 3]), tf.ensure_shape(states, [None])


def decode_image(content: Tensor) -> Tensor:
    """RGB, the right way up. Of an animation, the first frame."""
    image = tf.cond(
        tf.io.is_jpeg(content),
        lambda: tf.io.decode_jpeg(content, channels=3, dct_method="INTEGER_ACCURATE"),  # as other libraries do
        lambda: tf.io.decode_image(content, channels=3, expand_animations=False),
    )
    turn = _orientation(content)
    image = tf.cond(turn >= 5, lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
    for axis, turns in enumerate(([3, 4, 7, 8], [2, 3, 6, 7])):
        image = tf.cond(tf.reduce_any(turn == turns), lambda x=image, at=axis: tf.reverse(x, [at]), lambda x=image: x)
    return image


def pixel_count(content: Tensor) -> Tensor:
    """From the header alone, since a few bytes can claim any size. A file of any other format is an error."""
    header = tf.cast(tf.io.decode_raw(content, tf.uint8, fixed_length=26), tf.float64)

    def area(start: int, scales: list[int]) -> Tensor:
        sides = tf.reduce_sum(tf.reshape(header[start : start + 2 * len(scales)], [2, -1]) * scales, axis=1)
        return tf.reduce_prod(tf.minimum(sides, 2**32 - sides))  # a BMP's height may be negative

    rising = [1, 2**8, 2**16, 2**24]
    areas = {b"\x89P": area(16, rising[::-1]), b"GI": area(6, rising[:2]), b"BM": area(18, rising)}
    matches = tf.strings.substr(content, 0, 2) == list(areas)
    return tf.cond(
        tf.reduce_any(matches),
        lambda: tf.reduce_sum(tf.where(matches, list(areas.values()), 0)),
        lambda: tf.reduce_prod(tf.cast(tf.image.extract_jpeg_shape(content)[:2], tf.float64)),
    )


def _orientation(content: Tensor) -> Tensor:
    """From 1 to 8. A phone stores a photograph as its sensor saw it, with this to say how it was held."""
    start, found = tf.io.decode_raw(content, tf.uint8, fixed_length=_EXIF_BYTES), []
    for entry in _ORIENTATIONS:
        follows = [start[at : at - len(entry)] == byte for at, byte in enumerate(entry)]
        found.append(tf.boolean_mask(start[len(entry) :], tf.reduce_all(follows, axis=0)))
    return tf.where(tf.io.is_jpeg(content), tf.cast(tf.concat([*found, [1]], 0)[0], tf.int32), 1)
