"""What the training jobs add for pictures: finding that the data are such, and a size that suits them."""

import logging
from typing import Any

import kzoo
from kzoo import InputError
from kzoo.data.splits import split_rows
from kzoo.io import Examples, read_captions
from kzoo.io.labelled_pictures import usual_size
from kzoo.io.samples import holds_images
from recipes.cli.command import Options
from recipes.jobs.parallel_text import Material
from recipes.runs import setup
from recipes.runs.origin import Origin, learn_tokenizer

log = logging.getLogger("kzoo")

_LONGEST_SIDE, _MOST_FRAMES = 64, 16  # that a small preset takes from the data
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 1000


def take_preset_for_images(options: Options, preset: str) -> None:
    """Unless the flags name a model."""
    is_open = not (getattr(options, "preset", True) or getattr(options, "model", None))
    if is_open and options.train and holds_images(options.train, setup.read_options(options)):
        log.info("The data are images, so the preset is %s", preset)
        options.preset = preset


def suit_size(origin: Origin, options: Options, wanted: str) -> None:
    """A new small model takes the pictures' own size, but for what `--set` gives."""
    config: Any = origin.config
    given, is_clip = {setting.partition("=")[0].strip() for setting in options.set}, config.reads == "clips"
    is_free = not origin.stored and max(config.size[-2:]) <= _LONGEST_SIDE
    if is_free and (size := usual_size(options.train, setup.read_options(options), is_clip, wanted)):
        changes, scale = {}, min(1.0, _LONGEST_SIDE / max(size[-2:]))
        if not given & {"image_height", "image_width"}:
            sides, patch = [round(side * scale) for side in size[-2:]], config.patch_size
            patch += patch % 2 * ("patch_size" not in given and any(side % patch for side in sides))
            height, width = (_multiple(side, patch) for side in sides)
            changes = {"image_height": height, "image_width": width, "patch_size": patch}
        if is_clip and "frames" not in given:
            changes["frames"] = _multiple(min(size[0], _MOST_FRAMES), config.tubelet_frames)
        origin.config = config = config.replace(**changes)
    frames = f"{config.frames} frames of " if is_clip else ""
    log.info("The %s are stretched to %s%d x %d pixels (height x width)", config.reads, frames, *config.size[-2:])


def _multiple(size: int, unit: int) -> int:
    return max(1, round(size / unit)) * unit


def captioning_material(options: Options, origin: Origin) -> Material:
    for name in ("train_source", "train_target", "valid_source", "train_weights", "source_prefix", "batch_tokens"):
        if getattr(options, name):
            raise InputError(f"--{name} is for text. A captioner takes --train, a table of paths and captions.")
    setup.require(options, "train")
    suit_size(origin, options, "caption")
    size, reading = origin.config.size, setup.read_options(options)  # type: ignore[attr-defined]
    train = read_captions(options.train, size, reading)
    if options.valid:
        valid = read_captions(options.valid, size, reading)
    else:
        rows = Examples([picture for picture, _ in train], None, [0.0] * len(train), "number", [])
        parts = split_rows(rows, min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(train)))
        train, valid = ([train[row] for row in part] for part in parts)
    log.info("Captions: %s for training, %s for validation", f"{len(train):,}", f"{len(valid):,}")
    tokenizer = learn_tokenizer(origin, options, [caption for _, caption in train])
    chosen = {"seq_len": origin.seq_len, "batch_size": options.batch_size}
    data = kzoo.data.captioning(train, tokenizer, size, fixed_shapes=bool(options.tpu), seed=options.seed, **chosen)
    return Material(tokenizer, data, valid, {"train": setup.digest(train), **chosen})
