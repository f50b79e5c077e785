"""Published tokenizers, against Transformers' ids and the `tokenizers` library."""

import functools
import json
import unicodedata
from pathlib import Path

import pytest
import sentencepiece
import tensorflow as tf
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kzoo.formats import load_tokenizer
from kzoo.formats.huggingface.tokenizer_writing import write_tokenizer
from kzoo.tasks.new_words import most_useful_words
from kzoo.tokenizers import WordPiece
from tests import toys
from tests.tokenizers.test_exactness import CASES, is_settled

FIXTURES = Path(__file__).parent.parent / "fixtures" / "huggingface"
TRICKY = ["<s>", "</s>", "<mask>", "[MASK]", "<extra_id_0>", "<|im_end|>", "<|endoftext|>", "|||IP_ADDRESS|||", "▁"]
TRICKY += [
    " ",
    "  ",
    "    ",
    "\n",
    "\t",
    "\x00",
    "\x04",
    "\x85",
    "\xa0",
    "\u200b",
    "the",
    " cat",
    "'s",
    "0000",
    "....",
    "東",
    "ﬁ",
    "🙂",
]
CHARACTERS = st.characters(codec="utf-8").filter(lambda c: unicodedata.category(c) != "Cn")
TEXTS = st.lists(st.sampled_from(TRICKY) | CHARACTERS, max_size=12).map("".join)

opened = functools.cache(load_tokenizer)


def peer_of(description):
    peer = tokenizers.Tokenizer.from_str(json.dumps(description)).compile()
    return lambda text: list(peer.encode(text, add_special_tokens=False).ids)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES["ids"])
def test_the_published_ids(hub, name):
    assert opened(name)(tf.constant(CASES["texts"])).to_list() == CASES["ids"][name]


def stands_alone(character):
    """The library normalises a character with its marks in a way of its own, and can lose some."""
    is_jamo = "HANGUL J" in unicodedata.name(character, "") or "HANGUL CHO" in unicodedata.name(character, "")
    joins = unicodedata.category(character)[0] == "M" or unicodedata.category(character) == "Cf" or is_jamo
    return character == "\u200b" or not (
        joins or unicodedata.combining(unicodedata.normalize("NFKC", character)[0]) or character in "ำຳ🏻🏼🏽🏾🏿"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "FacebookAI/roberta-base",
        "answerdotai/ModernBERT-base",
        "FacebookAI/xlm-roberta-base",
        "google-t5/t5-small",
    ],
)
def test_arbitrary_text(hub, name):
    ours, peer = opened(name), peer_of(json.loads(hub(name, "tokenizer.json").read_text()))

    @settings(max_examples=60)
    @given(st.lists(TEXTS, min_size=1, max_size=8))
    @example([ours.decode([id]) for id in range(0, ours.vocab_size, 97)])
    def check(texts):
        texts = ["".join(filter(stands_alone, text)) for text in texts] if ours.kind == "unigram" else texts
        assert ours.encode(texts) == [peer(text) for text in texts]

    check()


@pytest.mark.slow
def test_marks_are_composed_as_by_sentencepiece_which_t5_was_trained_with(hub):
    texts = ["Vie\u0323\u0302t", "cafe\u0301", "ª\u0301", "a\xa0\u0301", "ｶﾞ", "नमस्ते दुनिया"]
    peer = sentencepiece.SentencePieceProcessor(str(hub("google-t5/t5-small", "spiece.model")))
    assert opened("google-t5/t5-small").encode(texts) == peer.encode(texts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("google-t5/t5-small", ["spiece.model"]),
        ("FacebookAI/xlm-roberta-base", ["sentencepiece.bpe.model"]),
        ("FacebookAI/roberta-base", ["vocab.json", "merges.txt"]),
    ],
)
def test_older_files_give_the_same_ids(hub, name, files, tmp_path):
    for file in ("config.json", *files):
        (tmp_path / file).symlink_to(hub(name, file))
    older = load_tokenizer(tmp_path)
    assert older.encode(CASES["texts"]) == CASES["ids"][name]
    assert (older.special_ids, older.pair_markers) == (opened(name).special_ids, opened(name).pair_markers)


def with_options(name, added=(), **options):
    """A fixture's tokenizer, with what few published ones have."""
    tokenizer = opened(FIXTURES / name)
    config = tokenizer.get_config() | options
    config["vocabulary"] = [*tokenizer.tokens, *(entry["token"] for entry in added)]
    if added:
        own = config.get("conventions", {}).get("added") or [{"token": token} for token in toys.SPECIALS]
        config["conventions"] = config.get("conventions", {}) | {"added": [*own, *added]}
    return type(tokenizer).from_config(config)


ADDED = [
    {"token": "[E1]", "rstrip": True},
    {"token": "Co-vid", "special": False, "normalized": True},
    {"token": "<x>", "lstrip": True},
]
UNUSUAL = {
    "wordpiece": lambda: with_options("bert", ADDED, strip_accents=False),
    "bpe": lambda: with_options("roberta", ADDED, compose=True, space_after_added=True),
    "digits": lambda: with_options("gpt2", split_digits=True),
    "unigram": lambda: with_options("xlm_classifier", ADDED),
}
WORDS = [
    "[E1]",
    "[e1]",
    "CO-VID",
    "Co-vid",
    "<x>",
    "[MASK]",
    "e\u0301",
    "É",
    "e",
    "12",
    "cats",
    " birds",
    " seedsplay",
    " ",
    "  ",
    "\n",
    ",",
    "東",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_options_and_added_words_are_the_librarys_too(name):
    ours = UNUSUAL[name]()
    words = most_useful_words(ours, ["so the birds birds seedsplay seedsplay catsing catsing"], 9)
    ours = ours.with_words(words)
    assert [ours.encode(" " + ours.decode(word).strip()) for word in words] == [
        [id] for id in range(ours.vocab_size - len(words), ours.vocab_size)
    ]
    peer = peer_of(write_tokenizer(ours, "A", False, 8)["tokenizer.json"])

    @given(st.lists(st.lists(st.sampled_from(WORDS), max_size=8).map("".join), min_size=1, max_size=8))
    def check(texts):
        assert ours.encode(texts) == [peer(text) for text in texts]

    check()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wordpiece", "bpe", "unigram"])
def test_tokens_are_located_in_order_and_cover_the_text(name):
    tokenizer = UNUSUAL[name]()
    locate = tf.function(tokenizer.locate, input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)

    @given(
        st.lists(st.lists(st.sampled_from(WORDS) | CHARACTERS.filter(is_settled), max_size=8).map("".join), max_size=4)
    )
    @example([])
    def check(texts):
        ids, starts, ends = (x.to_list() for x in locate(tf.constant(texts, tf.string)))
        assert ids == tokenizer.encode(texts)
        for text, row_starts, row_ends in zip(texts, starts, ends, strict=True):
            assert row_ends == sorted(row_ends) and all(
                0 <= a <= b <= len(text) for a, b in zip(row_starts, row_ends, strict=True)
            )
            covered = {at for a, b in zip(row_starts, row_ends, strict=True) for at in range(a, b)}
            assert covered >= {at for at, character in enumerate(text) if character.isalnum()}

    check()


def test_places_are_the_characters_of_the_users_own_text():
    text, tokenizer = "  Thé 東cats,\xa0playing\u200b.", WordPiece(toys.VOCABULARY)
    _, starts, ends = tokenizer.locate([text])
    pieces = [text[a:b] for a, b in zip(starts[0].numpy(), ends[0].numpy(), strict=True)]
    assert pieces == ["Thé", "東", "cat", "s", ",", "playing\u200b", "playing\u200b", "."]
