"""Writes the attention report."""

import itertools
import logging
import os
from typing import Any

import tensorflow as tf

from kzoo import InputError, analysis
from kzoo.analysis.reading import require_heads
from kzoo.analysis.report import require_replaceable
from kzoo.io import read_parses
from kzoo.io.text.dialogues import last_turns
from kzoo.tasks import Seq2Seq
from recipes.cli.command import Options
from recipes.jobs.rows import input_rows
from recipes.runs import files, setup

log = logging.getLogger("kzoo")


def run(options: Options) -> None:
    setup.require(options, "model")
    if options.text is None and not (options.data or options.parses):
        raise InputError("Give --text, or --data. See python -m recipes.explain --help.")
    _check_output(options.output, "output", (".html", ".htm"))
    if options.arrays:
        _check_output(options.arrays, "arrays", (".npz",))
    files.refuse_inputs(options, filter(os.path.exists, [options.output, options.arrays or ""]))
    parses = read_parses(options.parses, setup.read_options(options))[: options.rows] if options.parses else []
    model = setup.load_for_text(options)
    if options.data or parses:
        require_heads(model, "A study of a corpus (--data, --parses)")
    rows = _read(model, options) if options.data else [(" ".join(parse.words), None) for parse in parses]
    text, pair = (options.text, options.pair) if options.text is not None else rows[0]
    text = last_turns(text, model.turns) if isinstance(model, Seq2Seq) and model.turns else text
    settings = {name: getattr(options, name) for name in ("max_tokens", "probes", "label", "seed")}
    log.info("Explaining the text")
    report = analysis.explain(model, text, pair, steps=options.gradient_steps, **settings)
    if report.left_out:
        log.warning("The text is cut, and %s tokens are left out (--max_tokens, --seq_len).", f"{report.left_out:,}")
    if rows:
        texts: list[Any] = [row[0] if row[1] is None else row for row in rows]
        report.survey = analysis.survey_corpus(model, texts, parses=parses, mapping=options.mapping, seed=options.seed)
    report.save(options.output)
    print(f"The report is in {options.output}")
    if options.arrays:
        report.save(options.arrays)
        print(f"Its arrays are in {options.arrays}")


def _check_output(path: str, flag: str, endings: tuple[str, ...]) -> None:
    if os.path.splitext(path)[1] not in endings or tf.io.gfile.isdir(path):
        raise InputError(f"--{flag} must name a file that ends in {endings[0]}, not {path!r}.")
    require_replaceable(path)


def _read(model: Any, options: Options) -> list[tuple[str, str | None]]:
    filled = (row for row in input_rows(model, options.data, setup.read_options(options)) if row.text.strip())
    if not (rows := [(row.text, row.pair) for row in itertools.islice(filled, options.rows)]):
        raise InputError(f"{options.data} has no text.")
    return rows
