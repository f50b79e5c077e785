"""Batches of images or clips, with labels or with captions. The pixels are held in memory."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from kzoo.data.batching import by_length, no_autograph
from kzoo.data.classification import targets_and_weights
from kzoo.data.dataset import Dataset, Metadata
from kzoo.data.seq2seq_inputs import decoder_inputs, with_end, with_start
from kzoo.errors import InputError, require_positive
from kzoo.io import Examples, Picture, ReadOptions, Source, read_captions, read_labelled_pictures
from kzoo.tokenizers import Tokenizer

log = logging.getLogger("kzoo")


@no_autograph
def picture_classification(
    data: Source | Examples,
    size: tuple[int, ...],
    *,
    labels: Sequence[str] | None = None,
    target: Literal["auto", "label", "labels", "number"] = "auto",
    batch_size: int = 128,
    training: bool = True,
    class_weights: Mapping[str, float] | Literal["balanced"] | None = None,
    row_weights: Sequence[float] | None = None,
    fixed_shapes: bool = False,
    seed: int = 0,
    options: ReadOptions | None = None,
) -> Dataset:
    """`classification` for images or clips, which are stretched to `size`, the model's `config.size`.

    `data` is whatever `kzoo.io.read_labelled_pictures` reads or returns.
    """
    require_positive(batch_size=batch_size)
    labels = None if labels is None else [str(label) for label in labels]
    if not isinstance(data, Examples):
        reading = options or ReadOptions()
        part: Any = "train" if training else "valid"
        data = read_labelled_pictures(data, size, reading, target=target, labels=labels, part=part)
    metadata, weights = targets_and_weights(data, labels, class_weights, row_weights)
    key, pixels = "clips" if len(size) == 3 else "images", _stacked(data.texts, size)

    def take(index: tf.Tensor) -> tuple[Any, Any]:
        return {key: tf.gather(pixels, index)}, tf.gather(metadata.targets, index)

    lengths = np.ones(len(data), np.int32)
    metadata = dataclasses.replace(metadata, reads=key)
    return by_length(
        take, weights, lengths, metadata, batch_size=batch_size, training=training, fixed_shapes=fixed_shapes, seed=seed
    )


@no_autograph
def captioning(
    data: Source | Sequence[tuple[Picture, str]],
    tokenizer: Tokenizer,
    size: tuple[int, ...],
    *,
    seq_len: int = 128,
    batch_size: int = 64,
    training: bool = True,
    fixed_shapes: bool = False,
    seed: int = 0,
    options: ReadOptions | None = None,
) -> Dataset:
    """One pass over images, stretched to `size`, and their captions, cut at `seq_len` and padded to the longest.

    `data` is whatever `kzoo.io.read_captions` reads or returns.
    """
    require_positive(batch_size=batch_size, seq_len=seq_len)
    is_read = isinstance(data, list | tuple) and all(isinstance(row, tuple) for row in data)
    pairs: Any = data if is_read else read_captions(data, size, options or ReadOptions())  # type: ignore[arg-type]
    images = {image: at for at, image in enumerate(dict.fromkeys(image for image, _ in pairs))}
    pixels, image_of = _stacked(list(images), size), np.array([images[image] for image, _ in pairs])
    ids = with_start(tokenizer.for_targets()([caption for _, caption in pairs]), tokenizer)
    lengths = ids.row_lengths().numpy() + 1
    if training and (cut := np.sum(lengths > seq_len)):
        log.warning(f"{cut:,} of {len(pairs):,} captions are longer than {seq_len} tokens, and are cut (--seq_len).")
    targets, mask = with_end(ids, tokenizer, int(min(lengths.max(), seq_len)))

    def take(index: tf.Tensor) -> tuple[Any, Any]:
        inputs = {"images": tf.gather(pixels, tf.gather(image_of, index))}
        return inputs | decoder_inputs(tf.gather(targets, index), tokenizer), tf.gather(targets, index)

    weights = mask.numpy().astype(np.float32)
    return by_length(
        take,
        weights,
        np.ones_like(lengths),
        Metadata("seq2seq", reads="images", seq_len=seq_len),
        batch_size=batch_size,
        training=training,
        fixed_shapes=fixed_shapes,
        seed=seed,
    )


def _stacked(images: Sequence[Any], size: tuple[int, ...]) -> tf.Tensor:
    """Returns a tensor, since an array would be copied into each graph that reads it."""
    if not all(isinstance(x, Picture) and x.pixels.shape[:-1] == tuple(size) for x in images):
        raise InputError(f"These examples are not images of {list(size)}. Read them at that size.")
    with tf.device("/CPU:0"):
        return tf.constant(np.stack([image.pixels for image in images]))
