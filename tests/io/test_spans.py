"""The readers of tagged sentences and of questions."""

import json

import pytest

from kzoo import InputError
from kzoo.io import ReadOptions, read_inputs, read_questions, read_tagged

WORDS, TAGS = [["#1", "Ann", "Lee"], ['"', "go"]], [["O", "B-PER", "I-PER"], ["O", "O"]]


def conllu(number, word, tag):
    return "\t".join([number, word, "_", tag, *"______"]) + "\n"


@pytest.mark.parametrize(
    "content",
    [
        '#1\tO\nAnn\tB-PER\nLee\tI-PER\n\n"\tO\ngo\tO\n',
        '\ufeff#1\tO\r\nAnn\tB-PER \r\nLee\tI-PER\t\r\n\t\r\n\r\n"\tO\r\ngo\to',
        '-DOCSTART- -X- O\n\n#1 CD O\nAnn  NNP B-PER\nLee NNP I-PER\n \n" P O\ngo VB O\n',
        '# id 7\tdomain=en\n#1 _ _ O\nAnn _ _ B-PER\nLee _ _ I-PER\n\n# id 8\n" _ _ O\ngo _ _ O\n',
        '#\turl\tdate\n1\t#1\tO\n2\tAnn\tB-PER\n3\tLee\tI-PER\n\n1\t"\tO\n2\tgo\tO\n',
        'Tag\tWord\nO\t#1\nB-PER\tAnn\nI-PER\tLee\n\nO\t"\nO\tgo\n',
        "# text = x\n"
        + conllu("1", "#1", "O")
        + conllu("2-3", "AnnLee", "_")
        + conllu("2", "Ann", "B-PER")
        + conllu("3", "Lee", "I-PER")
        + "\n"
        + conllu("1", '"', "O")
        + conllu("2", "go", "O"),
    ],
)
def test_the_forms_of_conll(content, tmp_path):
    (tmp_path / "a.conll").write_bytes(content.encode())
    found = read_tagged(tmp_path / "a.conll")
    assert (found.words, found.tags, found.labels) == (WORDS, TAGS, ["B-PER", "I-PER", "O"])


def test_a_malformed_sentence_is_skipped_and_columns_can_be_chosen(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("a DT O\nb NN O\n\nc VB O\nd\n\ne NN B-X\n")
    assert read_tagged(tmp_path / "a.txt", ReadOptions(label_column="2")).tags == [["DT", "NN"], ["NN"]]
    assert "line 5" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", "", {}, "no tagged sentences"),
        ("a.txt", "one\ntwo\n", {}, "line 1: a word needs a tag"),
        ("a.txt", "a O\nb O\n", {}, "1 different tags"),
        ("a.txt", "a O\nb B-X\n", {"labels": ["O", "B-Y"]}, "line 2.*'B-X'"),
        ("a.txt", "a O\nb B-X\n", {"options": ReadOptions(label_column="3")}, "from 1 to 2"),
        ("a.csv", "a,O\n", {}, "CoNLL's layout"),
    ],
)
def test_faults_of_conll(name, content, options, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_tagged(tmp_path / name, **options)


CONTEXT = " Ann met\r\nAnn."
QUESTIONS = [
    {
        "id": "a",
        "question": "Who? ",
        "answers": [{"text": "Ann", "answer_start": 9}, {"text": "met", "answer_start": 5}],
    },
    {"id": "b", "question": "Why?", "answers": []},
    {"id": "c", "question": "How?", "answers": [{"text": "Bob", "answer_start": 0}]},
]
SQUAD = {"version": "2", "data": [{"title": "t", "paragraphs": [{"context": CONTEXT, "qas": QUESTIONS}]}]}
FLAT = [
    row | {"Context": CONTEXT, "answers": {k: [x[k] for x in row["answers"]] for k in ("text", "answer_start")}}
    for row in QUESTIONS
]


@pytest.mark.parametrize(
    "content", [json.dumps(SQUAD), json.dumps(SQUAD, indent=2), json.dumps(FLAT), "\n".join(map(json.dumps, FLAT))]
)
def test_the_forms_of_squad(content, tmp_path, caplog):
    (tmp_path / "a.json").write_text(content, encoding="utf-8-sig")
    assert read_questions(tmp_path / "a.json").rows == [("Who?", CONTEXT, ("Ann", "met"), 10), ("Why?", CONTEXT, (), 0)]
    assert "question 3 (the answer is not in the context)" in caplog.text
    rows = read_inputs(tmp_path / "a.json", paired=True, keep_columns=["id"], strip=False)
    assert [(row.kept["id"], row.text, row.pair) for row in rows] == [
        (x["id"], x["question"], CONTEXT) for x in QUESTIONS
    ]


@pytest.mark.parametrize(
    ("content", "message"), [(json.dumps(SQUAD)[:-9], "not valid JSON"), ('[{"text": 1}]', "has no 'question'")]
)
def test_faults_of_squad(content, message, tmp_path):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(InputError, match=message):
        read_questions(tmp_path / "a.json")


@pytest.mark.slow
def test_the_public_sets(data_dir):
    tagged = read_tagged(data_dir / "wnut17/wnut17train.conll")
    assert (len(tagged), len(tagged.labels)) == (3394, 13)
    assert len(read_tagged(data_dir / "wnut17/emerging.dev.conll", labels=tagged.labels)) == 1009
    assert [len(read_questions(data_dir / x)) for x in ("squad-1.1/dev-v1.1.json.gz", "xquad/xquad.en.json")] == [
        10_570,
        1190,
    ]
