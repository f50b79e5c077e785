"""Counts a corpus's words in bounded memory."""

import os
import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import tensorflow as tf

from kzoo.errors import InputError
from kzoo.io import Corpus

_BLOCK_CHARACTERS = 1 << 20

Texts = str | os.PathLike[str] | Iterable[str]
BlockCounter = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]  # texts -> distinct words, in order, and counts


def texts_of(corpus: Texts, verbatim: bool = False) -> Iterator[str]:
    for text in Corpus(os.fspath(corpus), verbatim=verbatim) if isinstance(corpus, str | os.PathLike) else corpus:
        if not isinstance(text, str):
            raise InputError(f"A corpus is a path, or an iterable of strings, but this one holds {text!r:.60}.")
        yield text


def require_vocab_size(vocab_size: int, least: int) -> None:
    if not isinstance(vocab_size, int | np.integer) or vocab_size < least:
        raise InputError(f"vocab_size must be a whole number of at least {least}, not {vocab_size!r}.")


def characters_needed(vocab_size: int) -> int:
    """How much of the list of distinct words it takes to learn a vocabulary from."""
    return max(750_000, 50 * vocab_size)


def count_words(texts: Iterable[str], count_block: BlockCounter, max_characters: int) -> dict[bytes, int]:
    """The most frequent words, as many as fit in `max_characters`.

    The counts are exact while the distinct words fit in twice that. From then on the rarest are forgotten, as in lossy
    counting (Manku and Motwani 2002): a new word is ranked as if it had just missed the last cut, so that what comes
    late in the corpus can still displace what came early.
    """
    counts: dict[bytes, int] = {}
    head_starts: dict[bytes, int] = {}
    size = last_cut = 0
    for block in _blocks(texts):
        words, block_counts = count_block(tf.constant([text.encode(errors="surrogatepass") for text in block]))
        for word, count in zip(words.numpy().tolist(), block_counts.numpy().tolist(), strict=True):
            if word in counts:
                counts[word] += count
            else:
                counts[word], head_starts[word] = count, last_cut
                size += _characters(word)
        if size > 2 * max_characters:
            ranks = {word: count + head_starts[word] for word, count in counts.items()}
            kept = _highest(ranks, max_characters)
            last_cut = ranks[kept[-1]]
            counts = {word: counts[word] for word in kept}
            head_starts = {word: head_starts[word] for word in kept}
            size = sum(map(_characters, kept))
    return {word: counts[word] for word in _highest(counts, max_characters)}


def _characters(word: bytes) -> int:
    return len(word.decode())


def _highest(ranks: dict[bytes, int], max_characters: int) -> list[bytes]:
    """The words of highest rank that fit. Ties go to the word that was met first."""
    words = sorted(ranks, key=ranks.__getitem__, reverse=True)
    for index, word in enumerate(words):
        max_characters -= _characters(word)
        if max_characters < 0:
            return words[:index]
    return words


def _blocks(texts: Iterable[str]) -> Iterator[list[str]]:
    """The texts, grouped or cut into blocks of like size."""
    up_to_a_space = re.compile(rf".{{1,{_BLOCK_CHARACTERS}}}[^ \t\r\n]{{0,1000}}", re.DOTALL)
    parts: list[str] = []
    size = 0
    for text in texts:
        for part in [text] if len(text) <= _BLOCK_CHARACTERS else (match[0] for match in up_to_a_space.finditer(text)):
            parts.append(part)
            size += len(part) + 1
            if size >= _BLOCK_CHARACTERS:
                yield parts
                parts, size = [], 0
    if parts:
        yield parts
