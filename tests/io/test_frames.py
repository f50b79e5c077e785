"""A DataFrame, or a dictionary of columns, gives the same result as the file that it was read from."""

import numpy as np
import pandas as pd
import pytest

import kzoo
from kzoo import InputError
from kzoo.io import Corpus, ParallelText, ReadOptions, read_examples, read_inputs, read_questions, read_tagged

CSV = "ticket_id,text,label\n1,the cat sat,0\n2,,1\n3,a dog ran,\n4,the dog sat,1\n5,a cat ran,10\n"
FORMS = {
    "floats with NaN": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "categorical": lambda frame: frame.astype("category"),
    "None": lambda frame: frame.astype(object).where(frame.notna(), None),
    "another index": lambda frame: frame.set_axis(list("edcba")),
    "lists": lambda frame: frame.to_dict("list"),
    "dictionaries": lambda frame: frame.to_dict(),
    "arrays": lambda frame: {name: column.to_numpy() for name, column in frame.items()},
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_as_the_file(write, notes, form):
    frame = FORMS[form](pd.read_csv(path := write("a.csv", CSV)))
    assert read_examples(frame) == read_examples(path)
    assert "the table, row 2 (no text); the table, row 3 (no label)" in notes.text
    assert read_examples(frame, target="number") == read_examples(path, target="number")
    assert list(Corpus(frame)) == list(Corpus(path))
    assert [row.text for row in read_inputs(frame)] == [row.text for row in read_inputs(path)]


def test_booleans_and_lists_as_labels(write):
    for labels in ([True, False], [["a", "b"], []], [np.array(["a", "b"]), np.array(["b"])]):
        frame = pd.DataFrame({"text": ["x", "y"], "label": labels})
        assert read_examples(frame) == read_examples(write("a.csv", frame.to_csv(index=False)))


def test_pairs_tags_and_questions():
    frame = pd.DataFrame({"en": ["Yes.", None, "No."], "fr": ["Oui.", "Si.", "Non."]})
    assert list(ParallelText(frame, options=ReadOptions(source_column="fr"))) == [("Oui.", "Yes."), ("Non.", "No.")]
    assert ParallelText(frame).fingerprint() == ParallelText(frame.copy()).fingerprint()
    assert ParallelText(frame).fingerprint() != ParallelText(frame[1:]).fingerprint()
    by_word = pd.DataFrame({"sentence": [7, 7, 8], "word": ["Ida", "left", "Go"], "tag": ["B-PER", "O", "O"]})
    by_sentence = {"tokens": [["Ida", "left"], ["Go"]], "tags": [["B-PER", "O"], ["O"]]}
    assert read_tagged(by_word) == read_tagged(by_sentence)
    assert read_tagged(by_word).words == by_sentence["tokens"]
    answers = {"text": np.array(["Ida"], object), "answer_start": np.array([8])}
    questions = pd.DataFrame({"question": ["Who?"], "context": ["Ida met Ida"], "answers": [answers]})
    assert read_questions(questions).rows == [("Who?", "Ida met Ida", ("Ida",), 8)]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"text": ["a", "b"], "label": [1]}, "'text' has 2, 'label' has 1"),
        ({"text": "a", "label": 1}, "a list of cells for each column"),
        (pd.Series(["a", "b"]), "Give a DataFrame"),
        ({}, "no columns"),
        (pd.DataFrame({"text": [], "label": []}), "no usable rows"),
    ],
)
def test_what_is_no_table(table, message):
    with pytest.raises(InputError, match=message):
        read_examples(table)


def test_the_pipelines_take_a_frame(write, tmp_path):
    frame = pd.read_csv(path := write("a.csv", CSV))
    tokenizer = kzoo.tokenizers.Words.train(frame["text"].dropna(), 20)
    ours, theirs = (next(iter(kzoo.data.classification(x, tokenizer, training=False))) for x in (frame, path))
    assert np.array_equal(ours[0]["token_ids"], theirs[0]["token_ids"]) and list(ours[1]) == [0, 1, 2]
    pairs, options = (
        {"a": ["the cat"], "b": ["a dog"], "c": ["a cat sat"]},
        ReadOptions(source_column="a", target_column="c"),
    )
    data = kzoo.data.translation(pairs, tokenizer, weights=[1], options=options, cache_dir=tmp_path)
    assert data.metadata.shapes == ((1, 3, 4),)
