"""Images and clips with their labels or their captions, read into memory at the size that a model takes."""

import statistics
from collections.abc import Iterator, Sequence
from itertools import islice, tee
from typing import Literal

from kzoo.errors import InputError
from kzoo.io.images.decoding import Picture, Size, own_size, read_images
from kzoo.io.images.samples import Sample, Sampler
from kzoo.io.images.stacks import Part
from kzoo.io.notes import Notes, Skipped, show_start
from kzoo.io.options import DEFAULT_OPTIONS, ReadOptions
from kzoo.io.sources import Source, describe
from kzoo.io.tables.examples import Examples, RawExample, settled_examples
from kzoo.io.tables.inputs import InputRow, malformed
from kzoo.io.tables.table import as_text

_MEASURED = 25


def read_labelled_pictures(
    source: Source,
    size: Size,
    options: ReadOptions = DEFAULT_OPTIONS,
    *,
    target: Literal["auto", "label", "labels", "number"] = "auto",
    labels: Sequence[str] | None = None,
    part: Part = "train",
) -> Examples:
    """Reads labelled images or video clips into memory. An unreadable one is skipped with a warning.

    Args:
        source: A folder with a subfolder for each class; IDX, `.npy` or `.npz` files; or a table of paths and labels.
        size: The backbone's `config.size`, to which each image is stretched: `(height, width)`, or `(frames, height,
            width)` for clips.
        options: How to read a table.
        target: "label" for one class in each example, "labels" for several, or "number" for regression. "auto" chooses
            between the first two.
        labels: The labels of the training set or of the model. Any other label raises an `InputError`.
        part: Which files to read of a set such as MNIST's `train-*` and `t10k-*`: "train", "valid" or "test". The last
            two stand in for each other.

    Returns:
        `Examples` whose `texts` are `Picture`s.

    Example:
        examples = kzoo.io.read_labelled_pictures("photos", size=(224, 224))
        examples.texts[0].pixels.shape, examples.targets[0]  # (224, 224, 3) and "cat"
    """
    samples = Sampler(options, len(size) == 3, "number" if target == "number" else "label", part)(source)
    rows = [
        RawExample(sample.place, [None if error else image], sample.cell, error)
        for sample, image, error in _decoded(samples, size)
    ]
    return settled_examples(rows, source, options, target, labels)


def read_captions(source: Source, size: Size, options: ReadOptions = DEFAULT_OPTIONS) -> list[tuple[Picture, str]]:
    """Reads images and their captions into memory. An unreadable image is skipped with a warning.

    Args:
        source: A table of images' paths and their captions. A cell may hold a list of captions. A relative path counts
            from the table's folder.
        size: The backbone's `config.size`, `(height, width)`, to which each image is stretched.
        options: How to read the table. `source_column` and `target_column` name its two columns.

    Returns:
        An `(image, caption)` pair for each caption.

    Example:
        image, caption = kzoo.io.read_captions("captions.csv", size=(224, 224))[0]
    """
    pairs, skipped = [], Skipped()
    seen: dict[str, Picture] = {}  # so that an image with several captions is held once
    for sample, image, error in _decoded(Sampler(options, False, "caption")(source), size):
        captions = list(filter(None, map(as_text, sample.cell if isinstance(sample.cell, list) else [sample.cell])))
        if error or not captions:
            skipped.add(sample.place, error or "no caption")
        else:
            pairs += [(seen.setdefault(image.digest, image), caption) for caption in captions]
    if not pairs:
        raise InputError(f"{describe(source)} has no usable rows. {skipped}".strip())
    skipped.report()
    show_start(describe(source), pairs, len(pairs))
    return pairs


def image_inputs(source: Source | None, size: Size, options: ReadOptions, keep: Sequence[str]) -> Iterator[InputRow]:
    """`read_inputs` for images or clips. Each row keeps its `input`, since nothing else matches it to its file."""
    samples = Sampler(options, len(size) == 3, None, "test", keep)(source)
    # Standard input may be typed, so it is not read ahead.
    groups = zip(samples) if source is None else [samples]
    for sample, image, _ in (row for group in groups for row in _decoded(iter(group), size)):
        if sample.error:
            raise malformed(sample.place, sample.error)
        yield InputRow(image, None, (sample.kept or {}) | {"input": sample.place})  # type: ignore[arg-type]


def usual_size(source: Source, options: ReadOptions, is_clip: bool, wanted: str) -> Size | None:
    """The median of the first few images' own sizes."""
    samples = islice(Sampler(options, is_clip, wanted, notes=Notes(is_silent=True))(source), _MEASURED)
    sizes = list(filter(None, (own_size(sample.place, sample.content, is_clip) for sample in samples)))
    return tuple(map(statistics.median_low, zip(*sizes, strict=True))) or None


def _decoded(samples: Iterator[Sample], size: Size) -> Iterator[tuple[Sample, Picture, str | None]]:
    samples, ahead = tee(samples)
    for sample, image in zip(samples, read_images((sample[:2] for sample in ahead), size), strict=True):
        yield sample, image, sample.error or image.fault
