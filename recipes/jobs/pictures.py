"""What the training jobs add for images: finding that the data are such, and a size that suits them."""

import logging
from typing import Any

import kzoo
from kzoo.data.splits import split_rows
from kzoo.io import Examples, read_captions
from kzoo.io.images.labelled import usual_size
from kzoo.io.images.samples import holds_images
from recipes.cli.command import Options
from recipes.jobs.parallel_text import Material
from recipes.runs import setup
from recipes.runs.origin import Origin
from recipes.runs.vocabulary import learn_tokenizer, warn_of_unknown_tokens

log = logging.getLogger("kzoo")

_LONGEST_SIDE, _MOST_FRAMES = 64, 16  # that a small preset takes from the data
_HELD_OUT_FRACTION, _MOST_HELD_OUT = 0.05, 1000


def take_preset_for_images(options: Options, preset: str) -> None:
    """Chooses `preset` if the data are images, unless the flags name a model."""
    is_open = not (getattr(options, "preset", True) or getattr(options, "model", None))
    if (
        is_open
        and getattr(options, "task", None) not in ("tag", "answer")
        and options.train
        and holds_images(options.train, setup.read_options(options))
    ):
        log.info("The data are images, so the preset is %s", preset)
        options.preset = preset


def own_sizes(options: Options, wanted: str) -> dict[str, int]:
    """The settings with which a small preset takes the images at about their own size. `--set` overrides them."""
    if not options.train or getattr(options, "preset", None) not in kzoo.models.preset_names(reads=("images", "clips")):
        return {}
    config: Any = kzoo.models.preset_config(options.preset)
    is_clip, given = config.reads == "clips", setup.settings_of(options)
    size = max(config.size[-2:]) <= _LONGEST_SIDE and usual_size(
        options.train, setup.read_options(options), is_clip, wanted
    )
    if not size:
        return {}

    def unit(name: str) -> int:
        return int(given[name]) if given.get(name, "").isdecimal() and int(given[name]) else getattr(config, name)

    sizes, scale = {}, min(1.0, _LONGEST_SIDE / max(size[-2:]))
    if not given.keys() & {"image_height", "image_width"}:
        sides, patch = [round(side * scale) for side in size[-2:]], unit("patch_size")
        patch += patch % 2 * ("patch_size" not in given and any(side % patch for side in sides))
        sizes = {
            "image_height": _multiple(sides[0], patch),
            "image_width": _multiple(sides[1], patch),
            "patch_size": patch,
        }
    return sizes | ({"frames": _multiple(min(size[0], _MOST_FRAMES), unit("tubelet_frames"))} if is_clip else {})


def size_of(origin: Origin) -> tuple[int, ...] | None:
    """The size of the images or clips that the model reads, or None if it reads text."""
    if size := getattr(origin.config, "size", None):
        frames = f"{size[0]} frames of " * (len(size) == 3)
        log.info("The %s are stretched to %s%d x %d pixels (height x width)", origin.config.reads, frames, *size[-2:])
    return size


def _multiple(size: int, unit: int) -> int:
    return max(1, round(size / unit)) * unit


def captioning_material(options: Options, origin: Origin) -> Material:
    setup.require(options, "train")
    setup.ignore(options, ["train_weights"], "is not for a captioner")
    size, reading = size_of(origin) or (), setup.read_options(options)
    train = read_captions(options.train, size, reading)
    if options.valid:
        valid = read_captions(options.valid, size, reading)
    else:
        rows = Examples([image for image, _ in train], None, [0.0] * len(train), "number", [])
        parts = split_rows(rows, min(_HELD_OUT_FRACTION, _MOST_HELD_OUT / len(train)))
        train, valid = ([train[row] for row in part] for part in parts)
    log.info("Captions: %s for training, %s for validation", f"{len(train):,}", f"{len(valid):,}")
    tokenizer = learn_tokenizer(origin, options, [caption for _, caption in train])
    warn_of_unknown_tokens(tokenizer, {"targets": (caption for _, caption in train)})
    chosen = {"seq_len": origin.seq_len, "batch_size": options.batch_size}
    data = kzoo.data.captioning(train, tokenizer, size, fixed_shapes=bool(options.tpu), seed=options.seed, **chosen)
    return Material(tokenizer, data, valid, {"train": setup.digest(train), **chosen})
