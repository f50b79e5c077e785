"""Exports a saved model."""

import itertools
import os
import re

import tensorflow as tf

import kzoo
from kzoo import InputError
from kzoo.io.storage.writing import list_folder, read_file
from kzoo.serving import versions
from recipes.cli.command import Options
from recipes.jobs.rows import input_rows
from recipes.runs import files, setup

_MOST_EXAMPLES = 256
_FOR_SERVING = ("int8", "xla", "seq_len", "max_new_tokens")


def run(options: Options) -> None:
    setup.require(options, "model", "output_dir")
    (_for_transformers if options.format == "huggingface" else _for_serving)(options)


def _for_serving(options: Options) -> None:
    if options.overwrite:
        raise InputError("--overwrite is for --format=huggingface. A SavedModel is always a new version.")
    versions.base_folder(options.output_dir)
    model, examples = setup.load_model(options), None
    if options.examples:
        rows = itertools.islice(input_rows(model, options.examples, setup.read_options(options)), _MOST_EXAMPLES)
        examples = [row.text if row.pair is None else (row.text, row.pair) for row in rows]
    settings = {name: getattr(options, name) for name in ("precision", *_FOR_SERVING)}
    print(kzoo.export(model, options.output_dir, examples=examples, **settings))


def _for_transformers(options: Options) -> None:
    given = [name for name in (*_FOR_SERVING, "examples") if getattr(options, name)]
    if given := given + ["precision"] * (options.precision != "float32"):
        raise InputError(f"--{given[0]} is for a SavedModel, not for --format=huggingface.")
    files.refuse_inputs(options, (os.path.join(options.output_dir, name) for name in list_folder(options.output_dir)))
    model, about = setup.load_model(options), _history(options.model)
    kzoo.formats.to_huggingface(model, options.output_dir, overwrite=options.overwrite, about=about)
    print(f"The model is in {options.output_dir}. Its {files.CARD} shows how to open it in Transformers.")


def _history(path: str) -> str:
    """The command and the results from a run's own model card."""
    if not all(tf.io.gfile.exists(os.path.join(path, name)) for name in (files.SETTINGS, files.CARD)):
        return ""
    card = read_file(os.path.join(path, files.CARD)).decode(errors="replace")
    return "".join(re.findall(r"(?ms)^## (?:Training|Results).*?(?=^## )", card))
