"""GPT-2's tokenizer."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
import tensorflow as tf
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

from kzoo.errors import InputError
from kzoo.tokenizers.learning import learn_merges
from kzoo.tokenizers.text_ops import as_valid_utf8, graph_model, sentencepiece_ids, split_at
from kzoo.tokenizers.tokenizer import Tokenizer
from kzoo.tokenizers.word_counts import Texts, characters_needed, count_words, require_vocab_size, texts_of

END = "<|endoftext|>"
_VOCABULARY_FILE, _MERGES_FILE = "vocab.json", "merges.txt"

# GPT-2 writes each byte as a visible character.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_CODES = [byte if byte in _VISIBLE else 256 + _HIDDEN.index(byte) for byte in range(256)]
_BYTES = {chr(code): byte for byte, code in enumerate(_CODES)}

_CUT = b"\xff"  # no valid UTF-8 holds it, and no pattern matches it
_SPACE = r"\t-\r\x{85}\pZ"
_WORD = rf"{re.escape(END)}|'s|'t|'re|'ve|'m|'ll|'d| ?\pL+| ?\pN+| ?[^{_SPACE}\pL\pN]+|[{_SPACE}]+"


@keras.saving.register_keras_serializable(package="kzoo")
class ByteLevelBPE(Tokenizer):
    """Splits text into words as GPT-2 does, and merges each word's bytes. It covers any text.

    Args:
        vocabulary: the tokens in the order of their ids, spelled as in a vocab.json, with `<|endoftext|>`.
        merges: the lines of a merges.txt, such as "Ġ t", in the order learned.
        prefix_space: puts a space before each text, so that its first word gets the tokens that it has elsewhere.
    """

    kind = "bpe"

    def __init__(
        self, vocabulary: Sequence[str], merges: Sequence[str], prefix_space: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(vocabulary, **kwargs)
        self.prefix_space, self._merges = bool(prefix_space), "\n".join(merges)
        needed = [END, *_BYTES, *(merge.replace(" ", "") for merge in merges)]
        if missing := [token for token in needed if token not in self._vocabulary.ids]:
            raise InputError(f"The vocabulary lacks {missing[0]!r}. It needs {END}, each byte and each merge.")
        if foreign := [token for token in self._vocabulary.tokens if not token or set(token) - _BYTES.keys()]:
            raise InputError(f"The token {foreign[0]!r:.60} is not spelled in GPT-2's characters for bytes.")
        self.start_id = self.end_id = self.pad_id = self.token_to_id(END)

    @classmethod
    def train(cls, corpus: Texts, vocab_size: int = 8192, prefix_space: bool = False) -> Self:
        """Learns merges, the same ones every time. `corpus` is as for `WordPiece.train`."""
        require_vocab_size(vocab_size, 257)
        texts = texts_of(corpus, verbatim=True)
        counts = count_words(texts, lambda block: _count_block(block, prefix_space), characters_needed(vocab_size))
        counts.pop(END.encode(), None)
        if not counts:
            raise InputError("The corpus has no words to learn a vocabulary from.")
        merges = [[_written(part) for part in merge] for merge in learn_merges(counts, vocab_size - 257)]
        return cls([*_BYTES, *map("".join, merges), END], [" ".join(merge) for merge in merges], prefix_space)

    def settings(self) -> dict[str, Any]:
        return {"kind": self.kind, "prefix_space": self.prefix_space}

    def assets(self) -> dict[str, bytes]:
        return {
            _VOCABULARY_FILE: json.dumps(self._vocabulary.ids, ensure_ascii=False).encode(),
            _MERGES_FILE: "".join(f"{line}\n" for line in ["#version: 0.2", *self._merges.splitlines()]).encode(),
        }

    def get_config(self) -> dict[str, Any]:
        own = {"vocabulary": list(self._vocabulary.tokens), "merges": self._merges.splitlines()}
        return {**super().get_config(), **own, "prefix_space": self.prefix_space}

    @classmethod
    def _from_assets(cls, settings: Mapping[str, Any], assets: Mapping[str, bytes]) -> Self:
        cls._require_stored(settings, ["prefix_space"], assets, [_VOCABULARY_FILE, _MERGES_FILE])
        ids, lines = json.loads(assets[_VOCABULARY_FILE]), assets[_MERGES_FILE].decode("utf-8-sig").splitlines()
        if sorted(ids.values()) != list(range(len(ids))):
            raise InputError(f"The ids in {_VOCABULARY_FILE} must count from 0, with none left out.")
        merges = [line for line in lines if line and not line.startswith("#version")]
        return cls(sorted(ids, key=ids.get), merges, settings["prefix_space"])

    def _tokenize(self, texts: tf.Tensor) -> tf.RaggedTensor:
        words = _split_words(texts, self.prefix_space)
        distinct, index = tf.unique(words.values)
        raw = tf.strings.unicode_decode(distinct, "ISO-8859-1")
        written = tf.raw_ops.UnicodeEncode(
            input_values=tf.gather(_CODES, raw.values), input_splits=raw.row_splits, output_encoding="UTF-8"
        )
        pieces = tf.gather(sentencepiece_ids(self._merger, written), index)  # [words, None]
        row_splits = tf.gather(pieces.row_splits, words.row_splits)
        return tf.RaggedTensor.from_row_splits(pieces.values, row_splits, validate=False)

    def _spell(self, id: int) -> bytes:
        return bytes(map(_BYTES.__getitem__, self.id_to_token(id)))

    @functools.cached_property
    def _merger(self) -> bytes:
        """The merges as a SentencePiece model, whose op runs them in n log n time.

        It ranks a pair by the token that it makes. That is the same as by the pair, since learning makes each
        token from one pair only.
        """
        ranks = {merge.replace(" ", ""): rank for rank, merge in enumerate(self._merges.splitlines())}
        model, types = ModelProto(), ModelProto.SentencePiece
        model.trainer_spec.model_type = TrainerSpec.BPE
        model.normalizer_spec.add_dummy_prefix = False
        for token in self._vocabulary.tokens:
            if token in ranks or token in _BYTES:
                model.pieces.add(piece=token, score=-ranks.get(token, 0))
            elif token == END:
                model.pieces.add(piece=token, type=types.USER_DEFINED)
            else:  # no text leads to it
                model.pieces.add(piece=f"unused {token}", type=types.CONTROL)
        model.pieces.add(piece="never unknown", type=types.UNKNOWN)
        return graph_model(model)


def _written(piece: bytes) -> str:
    return "".join(chr(_CODES[byte]) for byte in piece)


def _split_words(texts: tf.Tensor, prefix_space: bool) -> tf.RaggedTensor:
    texts = as_valid_utf8(texts)
    if prefix_space:
        texts = tf.where(texts == "", texts, " " + texts)
    texts = tf.strings.regex_replace(texts, re.escape(END), _CUT + rb"\0" + _CUT)
    # GPT-2's pattern looks ahead to leave a run's last space to the next word. RE2 cannot, so that is cut first.
    texts = tf.strings.regex_replace(texts, f"[{_SPACE}][^{_SPACE}]", _CUT + rb"\0")
    return split_at(tf.strings.regex_replace(texts, _WORD, rb"\0" + _CUT), _CUT)


@tf.function(autograph=False, reduce_retracing=True)
def _count_block(texts: tf.Tensor, prefix_space: bool) -> tuple[tf.Tensor, tf.Tensor]:
    words, _, counts = tf.unique_with_counts(_split_words(texts, prefix_space).values)
    return words, counts
