import keras
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import kzoo
from kzoo.tokenizers import Tokenizer, Words

TEXT = "Tom's well-known café (No. 7) costs $3.50, okay?\nYes: 東京。"
WORDS = Words.train([TEXT, "a a a b b"])


def test_it_splits_words_from_marks_and_puts_them_back():
    tokens = [WORDS.id_to_token(id) for id in WORDS.encode(TEXT)]
    assert "|".join(tokens) == "Tom's|well-known|café|(|No|.|7|)|costs|$|3.50|,|okay|?|\n|Yes|:|東|京|。"
    assert WORDS.decode(WORDS.encode(TEXT)) == TEXT.replace(": ", ":")
    assert WORDS.detokenize(WORDS([TEXT])).numpy()[0].decode() == TEXT.replace(": ", ":")
    assert WORDS.encode("Tom\u2019s\u00a0a\r\n\t<mask> zebra") == [
        *WORDS.encode("Tom's a\n"),
        WORDS.mask_id,
        WORDS.unknown_id,
    ]


def test_it_keeps_the_commonest_words_and_may_lower_their_case():
    words = Words.train(["b É a é A a c"], 8, lowercase=True)
    assert words.tokens[5:] == ("\n", "a", "é") and words.encode("É c") == [7, words.unknown_id]


def test_it_is_stored_and_knows_where_its_tokens_stand():
    stored = Tokenizer.from_assets(WORDS.settings(), WORDS.assets())
    rebuilt = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(WORDS))
    assert stored.fingerprint() == rebuilt.fingerprint() == WORDS.fingerprint()
    text = " cafe\u0301,  zebra 東"
    assert WORDS.encode(text)[0] == WORDS.token_to_id("café")
    _, starts, ends = (x.to_list()[0] for x in WORDS.locate([text]))
    assert [text[start:end] for start, end in zip(starts, ends, strict=True)] == ["cafe\u0301", ",", "zebra", "東"]


ROWS = st.lists(st.sampled_from(["a", "b", "x", "yy", "é", "1"]), max_size=6)
COPYING = tf.function(WORDS.for_copying, input_signature=[tf.TensorSpec([None], tf.string)] * 2)


@pytest.mark.slow
@given(st.lists(st.tuples(ROWS, ROWS), min_size=1, max_size=3))
def test_words_outside_the_vocabulary_are_numbered_by_their_rows_own_source(pairs):
    sources, targets = ([" ".join(pair[side]) for pair in pairs] for side in (0, 1))

    def number(word, source):
        if word in "ab":
            return WORDS.token_to_id(word)
        return WORDS.vocab_size + source.index(word) if word in source else WORDS.unknown_id

    found = COPYING(tf.constant(sources), tf.constant(targets))
    for side in (0, 1):
        assert found[side].to_list() == [[number(word, pair[0]) for word in pair[side]] for pair in pairs]
    assert [text.decode() for text in WORDS.detokenize(found[0], sources=sources).numpy()] == sources


@given(st.binary(max_size=20) | st.text(max_size=20))
def test_any_text_gives_ids_in_the_vocabulary(text):
    assert all(0 <= id < WORDS.vocab_size for id in WORDS.encode(text))


@pytest.mark.parametrize(
    ("make", "message"),
    [(lambda: Words(["a", "a"]), "twice"), (lambda: Words("ab"), "list"), (lambda: Words.train([" \n"]), "no words")],
)
def test_bad_vocabularies_are_refused(make, message):
    with pytest.raises(kzoo.InputError, match=message):
        make()
