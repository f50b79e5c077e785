"""Answers a stream of inputs."""

import contextlib
import dataclasses
import itertools
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from kzoo import InputError
from kzoo.io import InputRow, ReadOptions
from kzoo.io.storage.manifest import refuse_to_replace
from kzoo.io.tables.inputs import EVERY_COLUMN
from kzoo.io.tables.results import Row, as_line, checked_extension, write_rows
from kzoo.io.text.conversations import holds_conversations, read_conversations_to_answer
from kzoo.tasks import CausalLM
from kzoo_lite.chat import NO_TEMPLATE
from recipes.cli import console
from recipes.cli.flags import with_values
from recipes.jobs.decisions import decide
from recipes.jobs.loading import decoding_arguments, embedding_arguments, load_for_text, read_model_inputs
from recipes.options.common import Inputs
from recipes.options.inference import PredictOptions
from recipes.runs import files
from recipes.runs.checks import at_most_one, comma_list, read_options

log = logging.getLogger("kzoo")

_SORTED_TOGETHER = 1024  # examples


def run(options: PredictOptions) -> None:
    if options.output:
        _check_output(options.output, options)
    model, ignored = load_for_text(options.saved, options.command, "images", "clips")
    decide(model, options.decisions)
    reading, arguments = with_values(options.reading, ignored), decoding_arguments(options.decoding, model)
    arguments |= embedding_arguments(options.embedding, model, options.saved.model)
    at_most_one(source_column=reading.source_column, text_column=reading.text_column)
    reading = dataclasses.replace(reading, text_column=reading.text_column or reading.source_column)
    keep = comma_list(options.keep_columns)
    groups = _answered(model, _inputs(model, options, read_options(reading), keep), options, arguments)
    if options.output:
        count = write_rows(options.output, itertools.chain.from_iterable(groups), reading.label_separator or ", ")
        print(f"Wrote {count:,} row{'s' * (count != 1)} to {options.output}")
        return
    for group in groups:
        print("\n".join(itertools.starmap(as_line, group)), flush=True)


def _check_output(path: str, options: PredictOptions) -> None:
    checked_extension(path)
    files.refuse_inputs(Inputs(model=options.saved.model, data=options.input), [path])
    with contextlib.suppress(OSError):  # the file is new, or standard input is no file
        is_redirected = options.input is None and os.path.samestat(os.fstat(sys.stdin.fileno()), os.stat(path))
        refuse_to_replace([path] * is_redirected, "that this command reads")


def _answered(
    model: Any, rows: Iterator[InputRow], options: PredictOptions, arguments: dict[str, Any]
) -> Iterator[list[Row]]:
    """Each row's copied cells and its result, a group at a time. `arguments` are further ones of `infer`."""
    is_typed = options.input is None and sys.stdin.isatty()
    if is_typed:
        console.say(
            f"Type a {'text' if model.backbone.config.reads == 'text' else 'path'} and press Enter. Ctrl-D ends."
        )
    total = 0
    while group := list(itertools.islice(rows, 1 if is_typed else max(_SORTED_TOGETHER, options.batch_size))):
        texts, pairs = [row.text for row in group], None if group[0].pair is None else [row.pair for row in group]
        if model.generates and is_typed:
            arguments["on_text"] = lambda text: print(text, end="", file=sys.stderr, flush=True)
        if options.decoding.seed is not None:  # a prompt that comes again gets another sample
            arguments["seed"] = options.decoding.seed + total
        results = model.infer(texts, pairs, batch_size=options.batch_size, precision=options.precision, **arguments)
        if "on_text" in arguments:
            console.say("")
        yield [(row.cells or row.kept, result) for row, result in zip(group, results, strict=True)]
        total += len(group)


def _with_texts(row: InputRow) -> InputRow:
    """A plain line has no columns but its text."""
    texts = {"text": row.text} | ({} if row.pair is None else {"text_pair": row.pair})
    return row if row.kept else dataclasses.replace(row, kept=texts)


def _inputs(model: Any, options: PredictOptions, reading: ReadOptions, keep: list[str]) -> Iterator[InputRow]:
    """For a chat model, a row's `text` may be a conversation."""
    can_chat = isinstance(model, CausalLM) and bool(model.tokenizer and model.tokenizer.chat_template)
    is_asked = options.chat or options.system is not None
    if is_asked and not can_chat:
        raise InputError(NO_TEMPLATE)
    system = [] if options.system is None else [{"role": "system", "content": options.system}]

    def conversation(messages: list[Any], tools: Any = None) -> Any:
        messages = messages or [{"role": "user", "content": ""}]  # a blank row gets an answer too, to keep the order
        return {"messages": messages if messages[0]["role"] == "system" else system + messages, "tools": tools}

    if can_chat and options.input and holds_conversations(options.input, reading, needs_reply=False):
        found = read_conversations_to_answer(options.input, reading, keep)
        return (InputRow(conversation(row.messages, row.tools), None, row.kept or {}) for row in found)
    if options.output and not keep and model.backbone.config.reads == "text":
        keep = [EVERY_COLUMN]
    rows = read_model_inputs(model, options.input, reading, keep)
    rows = map(_with_texts, rows) if EVERY_COLUMN in keep else rows
    if is_asked:
        return (dataclasses.replace(row, text=conversation([{"role": "user", "content": row.text}])) for row in rows)
    if can_chat:
        log.info("The model continues each text. To have it reply to them as messages, pass --chat.")
    return rows
