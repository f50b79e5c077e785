"""Search with an embedder."""

import io
import json
import logging
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, overload

import numpy as np

from kzoo.errors import InputError, require_positive
from kzoo.io.notes import messages_held
from kzoo.io.storage.manifest import Manifest
from kzoo.io.storage.writing import json_bytes, read_if_present
from kzoo.io.tables.table import plain
from kzoo.tasks.classifier import Classifier
from kzoo.tasks.embedder import Embedder
from kzoo.training.retrieval_scores import highest, similarities

log = logging.getLogger("kzoo")

Result = dict[str, Any]

_FORMAT_VERSION = 1
_SETTINGS, _ENTRIES, _VECTORS, _GRAPH = "index.json", "entries.json", "vectors.npy", "vectors.usearch"
_PROBES = 8  # entries whose vectors show whether an embedder is the one that made an index
_SAME_MODEL = 0.99  # the least cosine between its vectors and the stored ones, which int8 reaches
_CANDIDATES = 30
_RELEVANT = {"1", "label1", "true", "yes", "pos", "positive", "relevant"}  # labels that plainly mean a match
_LEAST_EXPANSION = 128  # how many nodes an approximate search keeps in view


class Retriever:
    """Finds the documents that are nearest to a query, or the answers whose questions are.

    Args:
        embedder: turns the texts into vectors. Documents get its passage prefix, and all questions its query prefix.
        pairs: `(question, answer)` for each entry, such as `kzoo.io.ParallelText` gives; or plain documents.
        precision: as for `Embedder.infer`.
        documents: plain texts, in place of `pairs`.
        metadata: a dictionary for each entry, such as its id, which is copied into its results.
        approximate: searches a graph (HNSW, from the extra `search`) in place of every vector. That is far faster
            among a million entries, and misses a few.
        reranker: a cross-encoder, which is a `Classifier` of pairs. It puts the nearest entries in their final order.
        batch_size: the texts that a model computes at once.

    Example:
        embedder = kzoo.load("sentence-transformers/all-MiniLM-L6-v2")
        retriever = kzoo.tasks.Retriever(embedder, documents=["Dogs eat bones.", "Cats sleep all day."])
        retriever.search("What do dogs eat?", count=1)  # [{"index": 0, "document": "Dogs eat bones.", "score": ...}]
        retriever.save("indexes/pets")
        retriever = kzoo.tasks.Retriever.load("indexes/pets", embedder)
    """

    def __init__(
        self,
        embedder: Embedder,
        pairs: Iterable[tuple[str, str]] | Iterable[str] | None = None,
        precision: str = "float32",
        *,
        documents: Iterable[str] | None = None,
        metadata: Iterable[Mapping[str, Any]] | None = None,
        approximate: bool = False,
        reranker: Classifier | None = None,
        batch_size: int = 32,
    ) -> None:
        given = pairs if documents is None else documents
        if given is None or isinstance(given, str) or (pairs is not None and documents is not None):
            raise InputError("A Retriever takes a list of documents, or a list of (question, answer), but not both.")
        self._set_up(embedder, list(given), metadata, precision, reranker, batch_size)
        index = _usearch() if approximate else None  # a missing extra shows before the long work
        self._vectors: Any = self._embed_entries(self._texts)
        self._graph: Any = None
        if index is not None:
            self._graph = index(ndim=self._vectors.shape[1], metric="cos", dtype="f16")
            self._graph.add(np.arange(len(self._texts)), self._vectors)
            self._vectors = None  # the graph has its own copy

    def _set_up(
        self, embedder: Any, entries: list[Any], metadata: Any, precision: str, reranker: Any, batch_size: int
    ) -> None:
        if not isinstance(embedder, Embedder):
            raise InputError(f"Retrieval needs an Embedder, not a {type(embedder).__name__}.")
        if not entries:
            raise InputError("There are no documents, and no questions and answers, to search.")
        if reranker is not None and not (isinstance(reranker, Classifier) and len(reranker.labels or ()) <= 2):
            raise InputError("A reranker is a Classifier of pairs that gives one number, or has two labels.")
        if reranker is not None and reranker.labels and plain(label := reranker.labels[-1]) not in _RELEVANT:
            log.warning("The reranker puts first the documents to which it gives its last label, %r.", label)
        are_documents = all(isinstance(entry, str) for entry in entries)
        if not are_documents and any(np.shape(x) != (2,) for x in entries):
            raise InputError("The entries must all be strings, or all be (question, answer).")
        self.embedder, self.reranker = embedder, reranker
        self.documents: list[Any] = entries if are_documents else []
        self.pairs: list[Any] = [] if are_documents else entries
        self.metadata = None if metadata is None else [dict(own) for own in metadata]
        if self.metadata is not None and len(self.metadata) != len(entries):
            raise InputError(f"There are {len(entries):,} entries, and metadata for {len(self.metadata):,}.")
        self._texts = self.documents or [question for question, _ in self.pairs]
        self._options: dict[str, Any] = {"precision": precision, "batch_size": batch_size}

    def _embed_entries(self, texts: Sequence[str]) -> np.ndarray:
        return self.embedder._unit_vectors(texts, "passage" if self.documents else "query", **self._options)

    @overload
    def search(self, text: str, count: int = 3, *, candidates: int = _CANDIDATES) -> list[Result]: ...  # type: ignore[overload-overlap]

    @overload
    def search(self, text: Iterable[str], count: int = 3, *, candidates: int = _CANDIDATES) -> list[list[Result]]: ...

    def search(self, text: Any, count: int = 3, *, candidates: int = _CANDIDATES) -> Any:
        """The best results for a query, in order; or a list of those for each of several queries.

        A document's result has its `index`, the `document` and the cosine as its `score`. For pairs, it has a different
        `answer` each time, with its nearest `question`. A reranker gives the `score`, and adds the `cosine`.

        Args:
            text: a query, or several.
            count: the most results for each.
            candidates: how many of the nearest entries a reranker reads.
        """
        require_positive(count=count, candidates=candidates)
        queries: list[Any] = [text] if isinstance(text, str | bytes) else list(text)
        vectors = self.embedder._unit_vectors(queries, "query", **self._options)
        wanted = count if self.reranker is None else max(count, candidates)
        found = self._nearest(vectors, wanted)
        if self.pairs:
            found = [self._with_different_answers(*both, wanted) for both in zip(vectors, found, strict=True)]
        results = [[self._result(at, cosine) for at, cosine in own] for own in found]
        if self.reranker is not None:
            results = _reranked(self.reranker, queries, results, self._options)
        results = [own[:count] for own in results]
        return results[0] if isinstance(text, str | bytes) else results

    def _nearest(self, vectors: np.ndarray, count: int) -> list[list[tuple[int, float]]]:
        """The indices and the cosines of each vector's nearest entries."""
        if self._graph is None:
            rows = similarities(vectors, self._vectors)
            return [[(at, float(own[at])) for at in highest(own, count).tolist()] for own in rows]
        self._graph.expansion_search = max(_LEAST_EXPANSION, 2 * count)
        matches = (self._graph.search(vector, min(count, len(self._texts))) for vector in vectors)
        return [list(zip(own.keys.tolist(), (1 - own.distances).tolist(), strict=True)) for own in matches]

    def _with_different_answers(self, vector: np.ndarray, found: list[Any], count: int) -> list[tuple[int, float]]:
        asked = count
        while True:
            first: dict[str, tuple[int, float]] = {}
            for at, cosine in found:
                first.setdefault(self.pairs[at][1], (at, cosine))
            if len(first) >= count or asked >= len(self.pairs):
                return list(first.values())[:count]
            found = self._nearest(vector[None], asked := 4 * asked)[0]

    def _result(self, at: int, cosine: float) -> Result:
        if self.documents:
            result = {"index": at, "document": self.documents[at], "score": cosine}
        else:
            result = {"answer": self.pairs[at][1], "question": self.pairs[at][0], "score": cosine}
        kept = self.metadata[at].items() if self.metadata else ()
        return {f"input_{name}" if name in (*result, "cosine") else name: value for name, value in kept} | result

    def save(self, path: str | os.PathLike) -> None:
        """Writes the entries and their vectors, but not the models, into a folder. It replaces only an earlier index.

        Args:
            path: the folder.
        """
        try:
            entries = json.dumps({"entries": self.documents or list(map(list, self.pairs)), "metadata": self.metadata})
        except TypeError as error:
            raise InputError(f"The index cannot be saved, since its metadata is not JSON: {error}.") from None
        if self._graph is None:
            np.save(vectors := io.BytesIO(), self._vectors)
        files = {_VECTORS: vectors.getvalue()} if self._graph is None else {_GRAPH: bytes(self._graph.save())}
        files[_ENTRIES] = entries.encode()
        checksums = {name: zlib.crc32(data) for name, data in files.items()}
        manifest = Manifest(os.fspath(path), "index")
        manifest.write(files | {_SETTINGS: json_bytes({"format_version": _FORMAT_VERSION, "files": checksums})})
        manifest.remove({_VECTORS, _GRAPH} - files.keys())

    @classmethod
    def load(
        cls,
        path: str | os.PathLike,
        embedder: Embedder,
        precision: str = "float32",
        *,
        reranker: Classifier | None = None,
        batch_size: int = 32,
    ) -> Self:
        """Opens a saved index. It refuses an embedder that gives other vectors than the one that made it.

        Args:
            path: the folder.
            embedder: the model that made the index, or a quantized copy of it.
            precision: as for the constructor.
            reranker: as for the constructor.
            batch_size: as for the constructor.
        """
        files, retriever = _read_index(os.fspath(path)), cls.__new__(cls)
        stored = json.loads(files[_ENTRIES])
        entries = [entry if isinstance(entry, str) else tuple(entry) for entry in stored["entries"]]
        retriever._set_up(embedder, entries, stored["metadata"], precision, reranker, batch_size)
        retriever._graph = _usearch().restore(files[_GRAPH]) if _GRAPH in files else None
        retriever._vectors = np.load(io.BytesIO(files[_VECTORS])) if _VECTORS in files else None
        probes = np.unique(np.linspace(0, len(entries) - 1, _PROBES, dtype=int))
        theirs = retriever._vectors[probes] if retriever._graph is None else np.array(retriever._graph.get(probes))
        with messages_held():  # a count of the long texts among these few would seem to be about the queries
            ours = retriever._embed_entries([retriever._texts[at] for at in probes])
        if ours.shape != theirs.shape or not (ours * theirs).sum(axis=1).min() >= _SAME_MODEL:
            raise InputError(
                f"The index in {path} was made by another model, or with other prefixes, dimensions or seq_len. Give "
                "that model, or index the documents again."
            )
        return retriever


def _reranked(model: Classifier, queries: list[str], results: list[list[Result]], options: Any) -> list[list[Result]]:
    """A classifier with labels scores a pair by the probability of its last one."""
    rows = zip(queries, results, strict=True)
    pairs = [(query, result.get("document", result.get("answer"))) for query, own in rows for result in own]
    answers = model.infer(pairs, **options) if pairs else []
    scores = iter(x["probabilities"][model.labels[-1]] if model.labels else x["score"] for x in answers)
    rescored = [[result | {"score": next(scores), "cosine": result["score"]} for result in own] for own in results]
    return [sorted(own, key=lambda result: -result["score"]) for own in rescored]


def _usearch() -> Any:
    try:
        from usearch.index import Index
    except ImportError:
        raise InputError('An approximate index needs usearch. Install the extra: pip install ".[search]"') from None
    return Index


def _read_index(path: str) -> dict[str, bytes]:
    if (text := read_if_present(os.path.join(path, _SETTINGS))) is None:
        raise InputError(f"There is no index in {path}: it has no {_SETTINGS}.")
    try:
        settings = json.loads(text)
        version, checksums = int(settings["format_version"]), dict(settings["files"])
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{os.path.join(path, _SETTINGS)} is damaged. Index the documents again.") from None
    if version > _FORMAT_VERSION:
        raise InputError(f"{path} has format_version {version}, and this kzoo reads {_FORMAT_VERSION}. Upgrade kzoo.")
    files = {}
    for name in (_ENTRIES, _GRAPH if _GRAPH in checksums else _VECTORS):
        if (data := read_if_present(os.path.join(path, name))) is None or zlib.crc32(data) != checksums.get(name):
            raise InputError(
                f"{os.path.join(path, name)} is missing or damaged. Copy it, or index the documents again."
            )
        files[name] = data
    return files
