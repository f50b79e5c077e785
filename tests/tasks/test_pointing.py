"""Tagging and answering. The model's logits are replaced by a table, so that the right spans are known."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics as seqeval

import kzoo
from kzoo.data.windows import slide
from kzoo.io import Questions, Tagged
from kzoo.io.text.squad import Question
from kzoo.io.text.tags import meanings, spans_of
from kzoo.training.scores import answer_scores, tag_scores
from tests import toys

LABELS = ["O", "B-PET", "I-PET", "E-PET", "S-PET", "B-FOOD", "I-FOOD"]
TAG_OF = dict(zip(["the", "cat", "dog", "cow", "bird", "milk", "bones"], LABELS, strict=True))


def by_token(model, logits):
    """`logits` are by token, and zeros for the others."""
    table = np.array([logits.get(token, [0] * model.logits.units) for token in toys.VOCABULARY], "float32")
    model.call = lambda inputs, training=False: tf.gather(table, inputs["token_ids"])
    return model


@pytest.fixture(scope="module")
def tagger(tokenizer):
    model = kzoo.tasks.Tagger(toys.backbone(layers=1), tokenizer, LABELS, seq_len=8)
    return by_token(
        model, {word: 9 * np.eye(7)[LABELS.index(tag)] for word, tag in TAG_OF.items()} | {"##s": 9 * np.eye(7)[5]}
    )


@pytest.mark.slow
@given(st.lists(st.lists(st.sampled_from([*TAG_OF, "cats", "Dög"]), max_size=25), min_size=1, max_size=4))
def test_spans_are_seqevals_across_windows(tagger, sentences):
    tags = [[TAG_OF[{"cats": "cat", "Dög": "dog"}.get(word, word)] for word in words] for words in sentences]
    assert tagger.tag(sentences) == tags
    texts = [" " + "  ".join(words) for words in sentences]
    for text, words, row, result in zip(texts, sentences, tags, tagger.infer(texts), strict=True):
        expected = [
            (kind, "  ".join(words[first : last + 1]))
            for kind, first, last in seqeval.sequence_labeling.get_entities(row)
        ]
        assert [(span["label"], text[span["start"] : span["end"]]) for span in result["spans"]] == expected
        assert [span["text"] for span in result["spans"]] == [words for _, words in expected]


def test_a_word_with_no_token_or_past_the_last_window_is_outside(tagger, caplog):
    tags = tagger.tag([["\u200b", "cat", "\u200b"], ["milk"] * 100])
    assert tags == [["O", "B-PET", "O"], ["B-FOOD"] * 66 + ["O"] * 34] and "16 windows of 8 tokens" in caplog.text


@given(st.lists(st.lists(st.tuples(*[st.sampled_from(LABELS)] * 2), min_size=1, max_size=8), min_size=1, max_size=5))
def test_entity_scores_are_seqevals(sentences):
    true, found = ([[pair[side] for pair in row] for row in sentences] for side in (0, 1))
    scores = tag_scores(true, [np.eye(7)[[LABELS.index(tag) for tag in row]] for row in found], LABELS)
    for name in ("precision", "recall", "f1"):
        assert scores[name] == pytest.approx(getattr(seqeval, f"{name}_score")(true, found, zero_division=0))


def test_plain_tags_join_only_beside_an_outside():
    for labels, count in ((["NOUN", "VERB"], 2), (["NOUN", "O"], 1)):
        assert len(spans_of([meanings(labels)["NOUN"]] * 2)) == count


def test_bare_prefixes_are_one_kind():
    tags = meanings(["B", "I", "O"])
    assert spans_of([tags[x] for x in "BIIOBB"]) == {("span", 0, 2), ("span", 4, 4), ("span", 5, 5)}


def test_further_tokens_of_a_word_go_on_with_its_tag(tokenizer):
    rows = Tagged([["the", "playing", "cat.", "cats"]], [["O", "B-PET", "I-PET", "S-PET"]], LABELS)
    _, targets, _ = next(iter(kzoo.data.tagging(rows, tokenizer)))
    assert targets.numpy().tolist() == [[-1, 0, 1, 2, 2, 2, 4, -1, -1]]


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9)), min_size=1, max_size=3), st.integers(5, 20))
def test_each_token_is_owned_by_one_window(tokenizer, sizes, seq_len):
    texts, questions = ([" ".join([word] * row[side]) for row in sizes] for side, word in enumerate(["cat", "dog"]))
    windows = slide(tokenizer, texts, questions, seq_len, 99)
    ids, rows, starts, owns = (
        np.asarray(x) for x in (windows.inputs["token_ids"], windows.rows, windows.starts, windows.owns)
    )
    assert ids.shape[1] <= seq_len and ((ids == tokenizer.token_to_id("cat")) == (windows.ends > starts).numpy()).all()
    for row, (size, _) in enumerate(sizes):
        assert starts[rows == row][owns[rows == row]].tolist() == list(range(0, 4 * size, 4))


@pytest.mark.slow
def test_the_best_span_is_found_in_any_window(tokenizer):
    model = kzoo.tasks.SpanAnswerer(toys.backbone(layers=1), tokenizer, seq_len=16, max_answer_tokens=4)
    by_token(model, {"cat": [5, -9], "milk": [-9, 4], "dog": [3, 3], "[CLS]": [4, 4]})
    contexts = ["the " * 40 + "Cat  eats MILK .", "milk cat a a a milk é dog", "", "a dog " + "a " * 30]
    results = model.infer(["cat milk"] * 4, contexts)
    assert [row["answer"] for row in results] == ["Cat  eats MILK", "dog", "", "dog"]
    assert all(
        context[row["start"] : row["end"]] == row["answer"] for context, row in zip(contexts, results, strict=True)
    )
    first, last = np.exp([4, -9, 5, 0, 0, 0, -9, 0, 3]), np.exp([4, 4, -9, 0, 0, 0, 4, 0, 3])
    assert results[1]["score"] == pytest.approx(first[-1] / first.sum() * last[-1] / last.sum(), rel=1e-4)
    model.can_abstain = True
    assert [row["answer"] for row in model.infer(["cat milk"] * 2, contexts[:2])] == ["Cat  eats MILK", ""]


def test_only_a_window_that_holds_all_of_an_answer_points_at_it(tokenizer):
    context = "a " * 7 + "playing cat" + " a" * 9
    rows = Questions([Question("dog", context, ("playing cat",), 14), Question("dog", "a cat", (), 0)])
    data = kzoo.data.answering(rows, tokenizer, seq_len=12, training=False)
    inputs, targets, _ = next(data.as_numpy_iterator())
    pointed = [
        tokenizer.decode(ids[first : last + 1]) for ids, (first, last) in zip(inputs["token_ids"], targets, strict=True)
    ]
    assert pointed == ["[CLS]", "playing cat", "[CLS]", "[CLS]", "[CLS]"] and data.facts["can_abstain"]


def test_squads_scores_by_hand():
    scores = answer_scores(["The  Cat!", "a red red dog", "", "x"], [["cat", "kitten"], ["red fox"], [], []])
    assert scores == {"exact_match": 0.5, "f1": pytest.approx((1 + 2 / 5 + 1 + 0) / 4)}


@pytest.mark.slow
def test_an_embedder_learns_target_vectors(tokenizer):
    model, targets = kzoo.tasks.Embedder(toys.backbone(layers=1), tokenizer), np.eye(16, dtype="float32")[:2]
    model.compile("adamw", learning_rate=0.03, jit_compile=False)
    model.fit(tokenizer.pack(["cat", "the dog"], seq_len=6), targets, epochs=40, verbose=0)
    np.testing.assert_allclose([row["embedding"] for row in model.infer(["cat", "the dog"])], targets, atol=0.1)


def test_added_words_start_from_the_mean_of_their_pieces(tokenizer):
    model = toys.randomised(kzoo.tasks.MaskedLM(toys.backbone(layers=1), tokenizer), np.array([[2, 3]]))
    grown = kzoo.add_words(model, ["a Playing playing playing cats cats cows dogs dogs xyz xyz"], 2)
    assert grown.tokenizer.tokens[-2:] == ("playing", "cats") and grown.tokenizer.encode("PLAYING") == [30]
    old, new, pieces = toys.weights_of(model), toys.weights_of(grown), tokenizer.encode("playing")
    for name, array in old.items():
        np.testing.assert_array_equal(new[name][: len(array)], array)
    for name in ("output_bias", "backbone.token_embedding.embeddings"):
        np.testing.assert_allclose(new[name][30], old[name][pieces].mean(axis=0))
