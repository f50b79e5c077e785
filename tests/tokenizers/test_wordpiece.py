"""The Python interface, files and bad input."""

import json

import numpy as np
import pytest
import tensorflow as tf

from kzoo.errors import InputError
from kzoo.tokenizers import Tokenizer, WordPiece


def test_ids_and_tokens(tokenizer, vocabulary):
    assert tokenizer.vocab_size == len(vocabulary)
    assert [tokenizer.id_to_token(id) for id in tokenizer.special_ids] == ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    assert tokenizer.token_to_id("cat") == vocabulary.index("cat")
    assert tokenizer.continues_word[tokenizer.encode("playing # cats")].tolist() == [False, True, False, False, True]


def test_encode_and_decode(tokenizer, vocabulary):
    ids = [vocabulary.index(token) for token in ["the", "[MASK]", "play", "##ing", "!"]]
    assert tokenizer.encode("The [MASK] playing!") == ids
    assert tokenizer.encode(iter(["", "cat"] * 1000)) == [[], [vocabulary.index("cat")]] * 1000
    assert tokenizer.encode([]) == []
    for form in (list, np.array, tf.constant):
        assert tokenizer.encode(form(["The [MASK] playing!"])) == [ids]
        assert tokenizer.decode(form(ids)) == "the [MASK] playing !"
        assert tokenizer.decode(form([ids])) == ["the [MASK] playing !"]
    assert tokenizer.decode([[], ids[:1]]) == tokenizer.decode(tokenizer(["", "the"])) == ["", "the"]


def test_pack_shapes(tokenizer):
    batch, one = tokenizer.pack(["the cat"], ["a"], seq_len=8), tokenizer.pack("the cat", "a", seq_len=8)
    assert tokenizer.decode(one["token_ids"]) == "[CLS] the cat [SEP] a [SEP] [PAD] [PAD]"
    assert {key: value.dtype for key, value in one.items()} == {
        "token_ids": tf.int32,
        "padding_mask": tf.bool,
        "segment_ids": tf.int32,
    }
    for key, value in tokenizer.pack([], [], seq_len=8).items():
        assert value.shape == (0, 8)
        np.testing.assert_array_equal(batch[key], one[key][None])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda tokenizer: tokenizer.token_to_id("dog"), "no token 'dog'"),
        (lambda tokenizer: tokenizer.decode([-1]), "no id -1"),
        (lambda tokenizer: tokenizer.id_to_token(tokenizer.vocab_size), "no id"),
        (lambda tokenizer: tokenizer.encode(["a", None]), "not None"),
        (lambda tokenizer: tokenizer.encode(float("nan")), "not nan"),
        (lambda tokenizer: tokenizer(tf.constant([1])), "not int32"),
        (lambda tokenizer: tokenizer(tf.constant([["a", "b"]])), "shape"),
        (lambda tokenizer: tokenizer.pack(["a"], ["b"], seq_len=2), "at least 3"),
        (lambda tokenizer: tokenizer.pack(["a", "b"], ["c"], seq_len=8), "2 and 1"),
        (lambda tokenizer: WordPiece("vocab.txt"), "list of tokens"),
        (lambda tokenizer: WordPiece(["[PAD]", "[UNK]", "[SEP]"]), r"lacks \[CLS\], \[MASK\]"),
        (lambda tokenizer: WordPiece([*tokenizer.get_config()["vocabulary"], "a\nb"]), "line break"),
        (lambda tokenizer: WordPiece([*tokenizer.get_config()["vocabulary"], "a" * 256]), "255 bytes"),
    ],
)
def test_misuse(tokenizer, misuse, message):
    with pytest.raises(InputError, match=message):
        misuse(tokenizer)


def test_odd_entries_keep_their_ids(vocabulary):
    odd = [
        *vocabulary,
        "",
        "##",
        "\u2028",
        "\x01mask",
        f"\x01{len(vocabulary)}",
        "two words",
        "x" * 255,
        "cat",
        "[SEP]",
        "dog",
        "",
    ]
    tokenizer = WordPiece(odd)
    for each in (tokenizer, Tokenizer.from_assets(tokenizer.settings(), tokenizer.assets())):
        assert each.vocab_size == len(odd)
        assert each.encode("cat [SEP] dog [MASK]") == [len(odd) - 4, len(odd) - 3, len(odd) - 2, odd.index("[MASK]")]


@pytest.mark.parametrize(("start", "between", "end"), [("", "\n", ""), ("\ufeff", "\r\n", "\r\n"), ("", " \r", "\r\r")])
def test_files_as_saved(tokenizer, vocabulary, start, between, end):
    with tf.io.gfile.GFile("ram://tokenizers/vocab.txt", "wb") as file:
        file.write((start + between.join(vocabulary) + end).encode())
    assert WordPiece.from_file("ram://tokenizers/vocab.txt").fingerprint() == tokenizer.fingerprint()


def test_bad_files(tmp_path, vocabulary):
    (tmp_path / "wide.txt").write_text("\n".join(vocabulary), encoding="utf-16")
    (tmp_path / "empty.txt").touch()
    for name, message in [("wide.txt", "not UTF-8"), ("empty.txt", "lacks"), ("none.txt", "Cannot read")]:
        with pytest.raises(InputError, match=message) as error:
            WordPiece.from_file(tmp_path / name)
        assert name in str(error.value)
    with pytest.raises(InputError, match="Cannot read"):
        WordPiece.from_file(tmp_path)


def test_assets_and_fingerprint(tokenizer, vocabulary):
    cased = WordPiece(vocabulary, lowercase=False)
    assert cased.settings() == {"kind": "wordpiece", "lowercase": False}
    copy = Tokenizer.from_assets(json.loads(json.dumps(cased.settings())), cased.assets())
    assert copy.encode("Cat cat") == [cased.unknown_id, cased.token_to_id("cat")]
    assert copy.fingerprint() == cased.fingerprint()
    assert len({each.fingerprint() for each in (tokenizer, cased, WordPiece(vocabulary[::-1]))}) == 3


def test_damaged_assets(tokenizer):
    settings, assets = tokenizer.settings(), tokenizer.assets()
    for *damaged, message in [
        (None, assets, "no kind"),
        ({"kind": "morse"}, assets, "morse.*wordpiece"),
        ({"kind": "wordpiece"}, assets, "lowercase"),
        ({**settings, "lowercase": "no"}, assets, "true or false"),
        ({**settings, "stem": True}, assets, "stem"),
        (settings, {}, "vocab.txt is missing"),
        (settings, {"vocab.txt": assets["vocab.txt"][:20]}, "vocab.txt.*lacks"),
    ]:
        with pytest.raises(InputError, match=message):
            Tokenizer.from_assets(*damaged)
