"""Initializes a model's token embeddings from word vectors, or from another model's embeddings."""

import logging
import os
from typing import Any

import numpy as np

from kzoo.errors import InputError
from kzoo.formats.huggingface.repository import is_hub_name
from kzoo.formats.loading import load, open_model
from kzoo.io import ReadOptions, read_vectors
from kzoo.io.options import DEFAULT_OPTIONS
from kzoo.io.storage.writing import exists, is_folder
from kzoo.models.recurrent.backbone import RecurrentConfig
from kzoo.tasks import Task
from kzoo.tasks.quantization import require_float
from kzoo.training.weights import assign

log = logging.getLogger("kzoo")

_FILE_ENDINGS = (".txt", ".vec", ".gz", ".zst", ".zip", ".bin")


def start_embeddings(model: Task, source: str | os.PathLike, options: ReadOptions = DEFAULT_OPTIONS) -> int:
    """Initializes a model's token embeddings in place, from pretrained word vectors or from another model.

    Tokens that `source` lacks keep their random vectors, scaled to the same size as the others. Vectors that are longer
    than the model's embeddings are reduced to their principal components, and shorter ones fill the first features.

    Args:
        model: A task with a tokenizer.
        source: A GloVe or word2vec text file, in which a missing word is looked for in any letter case. Or a model as
            for `kzoo.load`, for which a word's vector is the mean of its pieces' vectors.
        options: The file's encoding.

    Returns:
        The number of tokens that got a vector.

    Example:
        tokenizer = kzoo.tokenizers.Words.train("corpus.txt", lowercase=True)
        backbone = kzoo.models.from_preset("bilstm-attention", vocab_size=tokenizer.vocab_size)
        model = kzoo.tasks.Classifier(backbone, tokenizer, labels=["neg", "pos"])
        kzoo.start_embeddings(model, "glove.txt")
    """
    if not isinstance(model, Task) or model.tokenizer is None:
        raise InputError("Embeddings are matched by their words, so this needs a task that has a tokenizer.")
    require_float(model, "given other embeddings")
    source, tokenizer, weight = os.fspath(source), model.tokenizer, model.backbone.token_embedding.embeddings
    found = _from_model(tokenizer, source) if _is_model(source) else _from_file(tokenizer, source, options)
    if not found:
        raise InputError(f"{source} has a vector for none of the vocabulary's words.")
    table, vectors = weight.numpy(), np.stack(list(found.values()))
    if vectors.shape[1] > table.shape[1]:
        log.info("Reducing the vectors from %d features to %d", vectors.shape[1], table.shape[1])
        vectors = vectors - vectors.mean(axis=0) * (len(vectors) > 1)
        vectors = vectors @ np.linalg.eigh(vectors.T @ vectors).eigenvectors[:, : -table.shape[1] - 1 : -1]
    table *= np.sqrt(np.mean(vectors**2) / (np.mean(table**2) or 1))
    table[list(found), : vectors.shape[1]] = vectors
    assign(weight, table)
    log.info("Embeddings: %s of %s tokens start from %s", f"{len(found):,}", f"{tokenizer.vocab_size:,}", source)
    return len(found)


def vector_size_of(source: str, options: ReadOptions) -> int:
    if not _is_model(source):
        return len(next(read_vectors(source, options))[1])
    config = open_model(source).config
    return config.embedding_width if isinstance(config, RecurrentConfig) else config.width


def _is_model(source: str) -> bool:
    if exists(source):
        return is_folder(source)
    return is_hub_name(source) and not source.endswith(_FILE_ENDINGS)


def _whole_words(tokenizer: Any) -> dict[int, str]:
    ids = set(np.flatnonzero(~tokenizer.continues_word).tolist()) - set(tokenizer.special_ids)
    return {id: word for id in sorted(ids) if (word := tokenizer.readable(id))}


def _from_file(tokenizer: Any, source: str, options: ReadOptions) -> dict[int, np.ndarray]:
    words = _whole_words(tokenizer)
    lowered = {word.lower() for word in words.values()}
    exact: dict[str, np.ndarray] = {}
    any_case: dict[str, np.ndarray] = {}
    for word, vector in read_vectors(source, options, lambda word: word.lower() in lowered):
        exact.setdefault(word, vector)  # the commonest come first
        any_case.setdefault(word.lower(), vector)
    return {id: exact.get(word, any_case[word.lower()]) for id, word in words.items() if word.lower() in any_case}


def _from_model(tokenizer: Any, source: str) -> dict[int, np.ndarray]:
    other: Any = load(source)
    if other.tokenizer is None:
        raise InputError(f"{source} has no tokenizer, so its table's words are unknown.")
    table, words = other.backbone.token_embedding.embeddings.numpy(), _whole_words(tokenizer)
    if other.tokenizer.tokens == tokenizer.tokens:
        return dict(enumerate(table[: tokenizer.vocab_size]))
    space = "" if other.tokenizer.prefix_space else " "
    pieces = zip(words, other.tokenizer.encode([space + word for word in words.values()]), strict=True)
    return {id: table[ids].mean(axis=0) for id, ids in pieces if ids and other.tokenizer.unknown_id not in ids}
