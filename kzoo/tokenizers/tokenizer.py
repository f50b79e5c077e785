"""What every kind of tokenizer shares."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, overload

import keras
import numpy as np
import tensorflow as tf

from kzoo.errors import InputError
from kzoo.tokenizers.packing import pack_rows
from kzoo.tokenizers.text_ops import as_valid_utf8
from kzoo.tokenizers.vocabulary import Vocabulary

_ENCODE_BATCH = 1024

# No Python branch here depends on a tensor's value, so AutoGraph would only slow tracing down.
_no_autograph = tf.autograph.experimental.do_not_convert


class Tokenizer(keras.layers.Layer):
    """Turns text into ids, in Python or in a graph. A layer with no weights.

    A kind of tokenizer sets `kind` and its special ids, and implements the methods that raise `NotImplementedError`.
    """

    kind: ClassVar[str]
    _kinds: ClassVar[dict[str, type["Tokenizer"]]] = {}

    pad_id: int
    start_id: int
    end_id: int
    unknown_id: int | None = None
    mask_id: int | None = None
    prefix_space = False  # whether a text's first word is spelled with a space before it, like the others

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "kind" in vars(cls):
            Tokenizer._kinds[cls.kind] = cls

    def __init__(self, vocabulary: Sequence[str], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._vocabulary = Vocabulary(vocabulary)
        self.supports_jit = False  # XLA has no strings
        self.built = True

    @property
    def vocab_size(self) -> int:
        return len(self._vocabulary.tokens)

    @property
    def special_ids(self) -> tuple[int, ...]:
        ids = self.pad_id, self.unknown_id, self.start_id, self.end_id, self.mask_id
        return tuple(id for id in dict.fromkeys(ids) if id is not None)

    def spellings(self) -> list[bytes]:
        """The bytes that each id stands for in generated text, where a special token stands for none."""
        special = set(self.special_ids)
        return [b"" if id in special else self._spell(id) for id in range(self.vocab_size)]

    @property
    def continues_word(self) -> np.ndarray:
        """For each id, whether its token goes on with the word before it: bool [vocab_size]."""
        return np.array([not spelling[:1].isspace() for spelling in self.spellings()])

    def token_to_id(self, token: str) -> int:
        return self._vocabulary.id_of(token)

    def id_to_token(self, id: int) -> str:
        return self._vocabulary.token_of(int(id))

    @_no_autograph
    def __call__(self, texts: Any, **kwargs: Any) -> Any:
        # Keras takes only tensors by position.
        return super().__call__(texts if isinstance(texts, keras.KerasTensor) else _as_strings(texts), **kwargs)

    def call(self, texts: tf.Tensor) -> tf.RaggedTensor | tf.Tensor:
        """Strings [batch] to ragged int32 ids [batch, None], with no special tokens added. A scalar gives [None]."""
        ids = self._tokenize(tf.reshape(texts, [-1]))
        return ids.values if texts.shape.rank == 0 else ids

    def compute_output_spec(self, texts: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor((*texts.shape[:1], None), "int32", ragged=bool(texts.shape))

    @overload
    def encode(self, texts: str | bytes) -> list[int]: ...  # type: ignore[overload-overlap]
    @overload
    def encode(self, texts: Iterable[str | bytes]) -> list[list[int]]: ...
    def encode(self, texts: Any) -> Any:
        """A list of ids for each text, with no special tokens added. One string gives one list."""
        if tf.is_tensor(texts):
            texts = texts.numpy()
        if _is_one(texts):
            return self.encode([texts])[0]
        rows: list[list[int]] = []
        remaining = iter(texts)
        while batch := list(itertools.islice(remaining, _ENCODE_BATCH)):
            rows += self._encode_batch(batch)
        return rows

    def decode(self, ids: Any) -> Any:
        """A string for each row of ids, with special tokens spelled out. One row, or `[]`, gives one string."""
        if isinstance(ids, tf.RaggedTensor):
            return [self.decode(row) for row in ids.to_list()]
        if tf.is_tensor(ids):
            ids = ids.numpy()
        if np.ndim(ids[:1]) > 1:
            return [self.decode(row) for row in ids]
        text = b"".join(self._spell(int(id)) for id in ids).decode(errors="replace")
        return text.removeprefix(" ") if self.prefix_space else text

    @_no_autograph
    def detokenize(self, ids: tf.RaggedTensor, continuing: bool = False) -> tf.Tensor:
        """Ids [batch, None] to valid UTF-8 [batch], in the graph, leaving out special tokens and ids out of range.

        Text that is `continuing` another keeps its first space.
        """
        table, values = tf.constant([*self.spellings(), b""]), tf.cast(ids.values, tf.int32)
        pieces = tf.gather(table, tf.where((values >= 0) & (values < self.vocab_size), values, self.vocab_size))
        texts = as_valid_utf8(tf.strings.unsorted_segment_join(pieces, ids.value_rowids(), ids.nrows()))
        return tf.strings.regex_replace(texts, "^ ", "") if self.prefix_space and not continuing else texts

    @_no_autograph
    def pack(self, text: Any, pair: Any = None, *, seq_len: int | tf.Tensor) -> dict[str, tf.Tensor]:
        """An encoder's inputs, each [batch, seq_len], for texts or pairs of texts. A scalar gives [seq_len]."""
        text = _as_strings(text)
        pair_ids = None if pair is None else self._tokenize(tf.reshape(_as_strings(pair), [-1]))
        packed = self.pack_ids(self._tokenize(tf.reshape(text, [-1])), pair_ids, seq_len=seq_len)
        return {key: value[0] for key, value in packed.items()} if text.shape.rank == 0 else packed

    @_no_autograph
    def pack_ids(
        self, ids: tf.RaggedTensor, pair_ids: tf.RaggedTensor | None = None, *, seq_len: int | tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """`token_ids`, `padding_mask` and `segment_ids` for `[CLS] a [SEP] b [SEP]`, cutting the longer text first."""
        if pair_ids is not None and not ids.shape[:1].is_compatible_with(pair_ids.shape[:1]):
            raise InputError(f"Each text needs one pair, but there are {ids.shape[0]} and {pair_ids.shape[0]}.")
        return pack_rows(ids, pair_ids, seq_len, start_id=self.start_id, end_id=self.end_id, pad_id=self.pad_id)

    def settings(self) -> dict[str, Any]:
        """The kind and its options, as JSON."""
        raise NotImplementedError

    def assets(self) -> dict[str, bytes]:
        """The tokenizer's files in a model folder, by name."""
        raise NotImplementedError

    @staticmethod
    def from_assets(settings: Mapping[str, Any], assets: Mapping[str, bytes]) -> "Tokenizer":
        """Rebuilds a tokenizer of any kind from its `settings()` and `assets()`."""
        kind = settings.get("kind") if isinstance(settings, Mapping) else None
        if not isinstance(kind, str) or kind not in Tokenizer._kinds:
            raise InputError(
                f"The tokenizer's settings {settings!r:.200} name no kind that this version of kzoo has. "
                f"Its kinds are: {', '.join(Tokenizer._kinds)}."
            )
        return Tokenizer._kinds[kind]._from_assets(settings, assets)

    def fingerprint(self) -> str:
        """A hash of the settings and the vocabulary, to key caches of ids by."""
        files = {name: hashlib.sha256(content).hexdigest() for name, content in self.assets().items()}
        return hashlib.sha256(json.dumps([self.settings(), files], sort_keys=True).encode()).hexdigest()

    @classmethod
    def _from_assets(cls, settings: Mapping[str, Any], assets: Mapping[str, bytes]) -> "Tokenizer":
        raise NotImplementedError

    @classmethod
    def _require_stored(
        cls, settings: Mapping[str, Any], names: list[str], assets: Mapping[str, bytes], files: list[str]
    ) -> None:
        if set(settings) != {"kind", *names}:
            expected = " and ".join(["kind", *names])
            raise InputError(f"A {cls.__name__} tokenizer's settings are {expected}, not {', '.join(settings)}.")
        if missing := [name for name in files if name not in assets]:
            raise InputError(f"The tokenizer's file {missing[0]} is missing.")

    def _tokenize(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """Strings [batch] to int32 ids [batch, None]."""
        raise NotImplementedError

    def _spell(self, id: int) -> bytes:
        return self.id_to_token(id).encode()

    @functools.cached_property
    def _encode_batch(self) -> Callable[[list[str | bytes]], list[list[int]]]:
        # In a closure, since a tf.function that is an attribute would be written into every SavedModel.
        tokenize = tf.function(self._tokenize, input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
        return lambda texts: tokenize(_as_strings(texts)).to_list()


def _as_strings(texts: Any) -> tf.Tensor:
    """A string tensor of shape [], [batch] or [batch, 1], which is how Keras often holds a column."""
    if not tf.is_tensor(texts):
        rows = texts[:, 0] if isinstance(texts, np.ndarray) and texts.shape[1:] == (1,) else texts
        return tf.constant(_as_bytes(texts) if _is_one(texts) else [_as_bytes(text) for text in rows], tf.string)
    if texts.dtype != tf.string or (texts.shape.rank and texts.shape.as_list()[1:] not in ([], [1])):
        raise InputError(f"A tokenizer takes strings of shape [] or [batch], not {texts.dtype.name} {texts.shape}.")
    return texts


def _is_one(texts: Any) -> bool:
    return isinstance(texts, str | bytes) or not isinstance(texts, Iterable)


def _as_bytes(text: Any) -> bytes:
    if not isinstance(text, str | bytes):
        raise InputError(f"A tokenizer takes strings, not {text!r:.60}.")
    # A lone surrogate becomes invalid UTF-8, which no row fails on.
    return text.encode(errors="surrogatepass") if isinstance(text, str) else text
