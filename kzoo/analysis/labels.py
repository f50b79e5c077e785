"""Tokens as a reader should see them."""

import codecs
import unicodedata
from typing import Any, NamedTuple

from kzoo.analysis.reading import Reading

_PART = "·"  # a token that ends inside a character, which the next one then shows
_SIGNS = {" ": "␣", "\n": "↵", "\t": "⇥"}


class Labels(NamedTuple):
    pieces: list[str]  # with no marks for spaces or for the inside of a word
    starts_word: list[bool]
    is_special: list[bool]
    direction: str  # "ltr" or "rtl", by most of its letters


def label_tokens(tokenizer: Any, reading: Reading) -> dict[str, Labels]:
    spellings = tokenizer.spellings()
    spellings += [*[b""] * (reading.first_copy - len(spellings)), *reading.source_words]
    rows = {stack: reading.shown(stack) for stack in reading.ids}
    rows |= {} if reading.written is None else {"written": reading.written}
    return {name: _label(tokenizer, spellings, ids.tolist()) for name, ids in rows.items()}


def _label(tokenizer: Any, spellings: list[bytes], ids: list[int]) -> Labels:
    decoder, specials = codecs.getincrementaldecoder("utf-8")("replace"), set(tokenizer.special_ids)
    is_special = [id in specials for id in ids]
    texts = [
        f" {tokenizer.id_to_token(id)}" if special else decoder.decode(spellings[id])
        for id, special in zip(ids, is_special, strict=True)
    ]
    after_break = [True, *(special or text.isspace() for text, special in zip(texts, is_special, strict=True))]
    starts_word = [text[:1].isspace() or after for text, after in zip(texts, after_break, strict=False)]
    pieces = [_shown(text, spellings[id]) for text, id in zip(texts, ids, strict=True)]
    letters = "".join(text for text, special in zip(texts, is_special, strict=True) if not special)
    kinds = [unicodedata.bidirectional(letter) for letter in letters]
    direction = "rtl" if kinds.count("R") + kinds.count("AL") > kinds.count("L") else "ltr"
    return Labels(pieces, starts_word, is_special, direction)


def _shown(text: str, spelling: bytes) -> str:
    """What cannot be seen gets a sign or its code, and so cannot reorder the page's text."""
    bare = text.removeprefix(" ") or (" " if spelling == b" " else _PART)
    return "".join(_SIGNS.get(x) or (x if x.isprintable() else f"‹{ord(x):X}›") for x in bare)
