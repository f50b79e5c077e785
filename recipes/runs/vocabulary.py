"""Learns a new model's tokenizer, or finds it in the cache."""

import json
import logging
import os
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

import kzoo
from kzoo.data.cache import default_cache_dir
from kzoo.io.storage.writing import make_folder, read_file, write_files
from kzoo.tokenizers import ByteLevelBPE, Characters, SentencePiece, Tokenizer, WordPiece
from recipes.cli.command import Options
from recipes.runs.origin import Origin
from recipes.runs.setup import digest

log = logging.getLogger("kzoo")

_LEARNERS: dict[str, Any] = {
    kind.kind: kind for kind in (WordPiece, ByteLevelBPE, SentencePiece, Characters, kzoo.tokenizers.Words)
}


def learn_tokenizer(
    origin: Origin, options: Options, texts: Iterable[str], fingerprint: str | None = None
) -> Tokenizer:
    """Gives `origin` a tokenizer if it has none. With the texts' `fingerprint`, the vocabulary is cached."""
    if origin.tokenizer is not None:
        return origin.tokenizer
    kind = options.tokenizer or next(iter(origin.family.tokenizers))
    size, settings = origin.config.vocab_size, origin.family.tokenizers[kind]
    folder = options.cache_dir or default_cache_dir()
    name = f"vocab-{digest([fingerprint, kind, size, settings])[:24]}.json"
    if fingerprint and tf.io.gfile.exists(os.path.join(folder, name)):
        tokenizer = _LEARNERS[kind].from_config(json.loads(read_file(os.path.join(folder, name))))
    else:
        what = {"characters": "characters", "words": f"up to {size:,} words"}.get(kind, f"{size:,} pieces")
        log.info("Learning a vocabulary of %s", what)
        tokenizer = _LEARNERS[kind].train(texts, size, **settings)
        if tokenizer.vocab_size < size and kind != "characters":
            log.info("The text has enough for %s", f"{tokenizer.vocab_size:,}")
        if fingerprint:
            make_folder(folder)
            write_files(folder, {name: json.dumps(tokenizer.get_config()).encode()})
    origin.tokenizer, origin.config = tokenizer, origin.config.replace(vocab_size=tokenizer.vocab_size)
    return tokenizer
