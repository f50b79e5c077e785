"""Counts a corpus's words in bounded memory."""

import re
from collections.abc import Iterable, Iterator

import tensorflow as tf

from kzoo.errors import InputError
from kzoo.tokenizers.bert_words import MARK, split_at_spaces, split_words

_BLOCK_CHARACTERS = 1 << 20


def count_words(texts: Iterable[str], lowercase: bool, max_characters: int) -> dict[str, int]:
    """The most frequent words, as many as fit in `max_characters`, without special tokens.

    The counts are exact while the distinct words fit in twice that. From then on the rarest are forgotten, as in lossy
    counting (Manku and Motwani 2002): a new word is ranked as if it had just missed the last cut, so that what comes
    late in the corpus can still displace what came early.
    """
    counts: dict[bytes, int] = {}
    head_starts: dict[bytes, int] = {}
    size = last_cut = 0
    for block in _blocks(texts):
        words, block_counts = _count_block(tf.constant([block.encode(errors="surrogatepass")]), lowercase)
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
    kept = _highest(counts, max_characters)
    return {word.decode(): counts[word] for word in kept if not word.startswith(MARK.encode())}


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


def _blocks(texts: Iterable[str]) -> Iterator[str]:
    """The texts, joined or cut into blocks of like size."""
    up_to_a_space = re.compile(rf".{{1,{_BLOCK_CHARACTERS}}}[^ \t\r\n]{{0,1000}}", re.DOTALL)
    parts: list[str] = []
    size = 0
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"A corpus is a path, or an iterable of strings, but this one holds {text!r:.60}.")
        for part in [text] if len(text) <= _BLOCK_CHARACTERS else (match[0] for match in up_to_a_space.finditer(text)):
            parts.append(part)
            size += len(part) + 1
            if size >= _BLOCK_CHARACTERS:
                yield " ".join(parts)
                parts, size = [], 0
    yield " ".join(parts)


@tf.function(autograph=False)
def _count_block(block: tf.Tensor, lowercase: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """The distinct words of one text [1], in the order met, and their counts."""
    # No word reaches over a space, so what lies between spaces is normalised only once, however often it occurs.
    chunks, _, chunk_counts = tf.unique_with_counts(split_at_spaces(block).values)
    words = split_words(chunks, lowercase)
    distinct, index = tf.unique(words.values)
    return distinct, tf.math.unsorted_segment_sum(
        tf.gather(chunk_counts, words.value_rowids()), index, tf.size(distinct)
    )
