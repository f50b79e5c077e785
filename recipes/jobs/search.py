"""Indexes documents, and answers a stream of queries."""

import itertools
import logging
import sys
from collections.abc import Iterator
from typing import Any

import kzoo
from kzoo import InputError
from kzoo.io import ReadOptions, read_inputs
from kzoo.tasks import Embedder, Retriever
from kzoo_lite.streaming import json_line
from recipes.cli import console
from recipes.jobs.loading import embedding_arguments, load_for_text
from recipes.options.search import SearchOptions
from recipes.runs.checks import at_most_one, comma_list, ignore, read_options

log = logging.getLogger("kzoo")

_QUERIES_AT_ONCE = 256


def run(options: SearchOptions) -> None:
    if not (options.corpus or options.index):
        raise InputError("Give --corpus to index documents, or --index to search a saved index.")
    at_most_one(query=options.query, input=options.input)
    embedder, _ = load_for_text(options.saved, options.command)
    if not isinstance(embedder, Embedder):
        raise InputError(f"{options.saved.model} is a {type(embedder).__name__}. Train an embedder on it first.")
    embedding_arguments(options.embedding, embedder, options.saved.model)
    retriever = _retriever(embedder, options)
    if options.corpus and options.index:
        retriever.save(options.index)
        console.say(f"The index is in {options.index}")
        if not (options.query or options.input):
            return
    is_typed = not (options.query or options.input) and sys.stdin.isatty()
    if is_typed:
        console.say("Type a query and press Enter. Ctrl-D ends.")
    queries = _queries(options)
    while group := list(itertools.islice(queries, 1 if is_typed else _QUERIES_AT_ONCE)):
        found = retriever.search(group, options.count, candidates=options.candidates)
        for query, results in zip(group, found, strict=True):
            print(json_line({"query": query, "results": results}), flush=True)


def _retriever(embedder: Embedder, options: SearchOptions) -> Retriever:
    shared: dict[str, Any] = {"precision": options.precision, "batch_size": options.batch_size}
    shared["reranker"] = kzoo.load(options.reranker) if options.reranker else None
    if not options.corpus:
        ignore(options.command, ["keep_columns", "approximate", "text_column"], "is for indexing a --corpus")
        return Retriever.load(options.index or "", embedder, **shared)
    keep = comma_list(options.keep_columns)
    rows = list(read_inputs(options.corpus, read_options(options.reading), keep_columns=keep))
    kept = [row for row in rows if row.text]
    log.info("Indexing %s documents%s", f"{len(kept):,}", f", of {len(rows):,} rows" * (len(kept) < len(rows)))
    documents, metadata = [row.text for row in kept], [row.kept for row in kept] if keep else None
    return Retriever(embedder, documents=documents, metadata=metadata, approximate=options.approximate, **shared)


def _queries(options: SearchOptions) -> Iterator[str]:
    if options.query:
        return iter(options.query)
    reading = ReadOptions(options.reading.encoding, options.reading.encoding_errors)
    return (row.text for row in read_inputs(options.input, reading))
