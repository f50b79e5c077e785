"""The choice of header and columns: a file gives its right rows, or an error with the flags for each reading."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kzoo import InputError
from kzoo.io import Corpus, ParallelText, ReadOptions, read_examples, read_inputs, read_questions, read_tagged

TEXTS = [f"The {thing} left platform {n} a little late." for n, thing in enumerate(["train", "tram", "bus"] * 4)]
FRENCH = [f"Le convoi a quitté le quai {n} en retard." for n in range(12)]
LABELS = ["slow", "fine"] * 6
ROWS, PAIRS = list(zip(TEXTS, LABELS, strict=True)), list(zip(TEXTS, FRENCH, strict=True))


def table(rows, **dialect):
    csv.writer(out := io.StringIO(), lineterminator="\n", **dialect).writerows(rows)
    return out.getvalue()


def bare(rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def examples(path, **options):
    found = read_examples(path, ReadOptions(**options))
    return list(zip(found.texts, found.targets, strict=True))


def inputs(path, **options):
    return [row.text for row in read_inputs(path, ReadOptions(**options))]


def pairs(path, **options):
    return list(ParallelText(path, options=ReadOptions(**options)))


@pytest.mark.parametrize("name", ["a.tsv", "a.txt"])
@pytest.mark.parametrize("text", ["two\nlines", 'a "word"', "a\ttab"])
@pytest.mark.parametrize("rows_before", [0, 1200])
def test_a_tsv_that_a_program_quoted(write, name, text, rows_before):
    rows = [*ROWS * (rows_before // 12), (text, "slow"), *ROWS]
    assert examples(write(name, table([("text", "label"), *rows], delimiter="\t"))) == rows


@pytest.mark.parametrize("escape", ['""', '\\"'])
def test_a_tsv_from_r(write, escape):
    for rows in (ROWS, [('a "word"', "slow"), *ROWS]):
        content = bare([[f'"{x.replace(chr(34), escape)}"' for x in row] for row in [("text", "label"), *rows]])
        assert examples(write("a.tsv", content)) == rows


def test_a_tsv_from_excel_quotes_commas(write):
    assert examples(write("a.txt", bare([('"late, again"', "slow"), *ROWS]))) == [("late, again", "slow"), *ROWS]


@pytest.mark.parametrize("texts", [['"Stop"'], ['"open', 'shut"'], ['"a, b"', "c, d"], ['"a ""b"""', '"Go," I said']])
def test_other_quote_marks_in_a_tsv_are_text(write, texts):
    rows = [*ROWS, *((text, "slow") for text in texts)]
    assert examples(write("a.tsv", bare(rows))) == rows


@given(st.lists(st.text('ab ",\n', min_size=1).map(lambda text: f"x{text}x"), min_size=1, max_size=6))
def test_any_tsv_from_the_csv_module(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "quoted.tsv"
    path.write_text(table([("text", "label"), *((text, "a") for text in texts)], delimiter="\t"))
    assert inputs(path) == texts


@pytest.mark.parametrize("header", ["text,label_id,split", "text,mood,part", "text,mood_id,part", "text,classId,site"])
def test_splits_are_not_labels_and_ids_may_be(write, header):
    thirds = ["web", "app", "app"] if "site" in header else ["train", "train", "test"]
    path = write("a.csv", header + "\n" + table((text, n % 2, thirds[n % 3]) for n, text in enumerate(TEXTS)))
    assert [label for _, label in examples(path)] == ["0", "1"] * 6


def test_plausible_label_columns_each_get_their_flag(write):
    rows = [(text, n % 2, "abc"[n % 3]) for n, text in enumerate(TEXTS)]
    with pytest.raises(InputError, match="--label_column=site, or --label_column=mood_id"):
        examples(write("a.csv", "text,mood_id,site\n" + table(rows)))
    with pytest.raises(InputError, match="--label_column"):
        examples(write("a.csv", "text,split\n" + table(zip(TEXTS, ["train", "test"] * 6, strict=True))))
    numbered = [(text, n % 2, label) for n, (text, label) in enumerate(ROWS)]
    assert examples(write("a.csv", "text,class_id,class\n" + table(numbered))) == ROWS


@pytest.mark.parametrize("vector", [[1.0, 0.0, 0.0], [1, 0], [True, False], [0.25, 0.75], "[0, 1]", "[0. 1. 0.]"])
def test_vectors_are_not_labels(write, vector):
    with pytest.raises(InputError, match="list of 0s and 1s"):
        examples(write("a.jsonl", jsonl({"text": text, "labels": vector} for text in TEXTS)))


def test_objects_as_labels(write):
    flags = [{"text": text, "cats": {x: float(x == label) for x in LABELS}} for text, label in ROWS]
    assert examples(write("a.jsonl", jsonl(flags))) == ROWS
    for cell in ({"name": "slow"}, [{"name": "slow"}], "{'slow': True}"):
        with pytest.raises(InputError, match="column 'label' holds objects"):
            examples(write("a.jsonl", jsonl([{"text": "a", "label": cell}])))


@pytest.mark.parametrize("cell", ["['a', \"it's\"]", '["a", "it\'s"]', "['a' \"it's\"]", "('a', \"it's\")"])
def test_lists_spelled_in_a_cell(write, cell):
    path = write("a.csv", table([("text", "tags"), ("x", cell), ("y", "[]"), ("z", "[other]")]))
    assert examples(path) == [("x", ("a", "it's")), ("y", ()), ("z", ("[other]",))]


def test_a_model_whose_labels_are_spelled_lists_keeps_them(write):
    assert read_examples(write("a.csv", "text,label\nx,['a']\n"), labels=["['a']", "['b']"]).targets == ["['a']"]


def test_a_nearly_empty_column_is_no_rival(write):
    rows = [(label, text, "and then it rained" * (n == 3)) for n, (text, label) in enumerate(ROWS)]
    for header in ("c1,c2,\n", "c1,c2,Unnamed: 2\n", ""):
        assert examples(write("a.csv", header + table(rows))) == ROWS


@pytest.mark.parametrize("first", ["Passenger remarks", "What our passengers told us last spring"])
def test_a_phrase_above_sentences_is_settled_by_a_flag(write, first):
    path = write("a.csv", table(zip([first, *TEXTS])))
    with pytest.raises(InputError, match=r"line 1: .* is a header.*--text_column"):
        inputs(path)
    assert (inputs(path, text_column=first), inputs(path, text_column="1")) == (TEXTS, [first, *TEXTS])


def test_headers_of_parallel_text(write):
    for header in (("text_en", "text_fr"), ("English", "French"), ("source", "Traduction")):
        assert pairs(write("a.tsv", bare([header, *PAIRS]))) == PAIRS
    path = write("a.tsv", bare([("Anglais", "Français"), *PAIRS]))
    with pytest.raises(InputError, match=r"is a header.*--source_column"):
        pairs(path)
    assert pairs(path, source_column="anglais") == PAIRS
    words = [("pear", "poire"), ("plum", "prune"), ("fig", "figue"), ("lime", "citron vert")]
    assert pairs(write("a.tsv", bare(words))) == words


@pytest.mark.parametrize("names", [("Text", "Text"), ("Question", "Message"), ("Summary", "Résumé")])
@pytest.mark.parametrize("line", [2, 9])
def test_a_row_below_data_is_no_header(write, names, line):
    rows = [*PAIRS[: line - 1], names, *PAIRS[line - 1 :]]
    path = write("a.tsv", bare(rows))
    assert pairs(path, source_column="1", target_column="2") == rows
    if (line, names) == (2, ("Question", "Message")):
        with pytest.raises(InputError, match="line 2: cannot tell"):
            pairs(path)
    else:
        assert pairs(path) == rows


@pytest.mark.parametrize("indent", [None, 1])
def test_json_with_a_list_for_each_column(write, indent):
    by_row = {"text": dict(enumerate(TEXTS)), "label": dict(enumerate(LABELS))}
    for columns in ({"text": TEXTS, "label": LABELS}, by_row):
        path = write("a.json", json.dumps(columns, indent=indent))
        assert (examples(path), inputs(path)) == (ROWS, TEXTS)
    with pytest.raises(InputError, match="column 'remarks' holds lists"):
        inputs(write("a.json", json.dumps({"version": 1, "remarks": TEXTS}, indent=indent)))


@pytest.mark.parametrize("line", [3, 1203])
@pytest.mark.parametrize("read", [inputs, lambda path: list(Corpus(path))])
def test_a_text_under_another_key_is_not_taken_as_empty(write, line, read):
    records = [{"id": n, "body" if n == line else "text": TEXTS[n % 12]} for n in range(1, line + 9)]
    with pytest.raises(InputError, match=f"line {line} has its text under another key"):
        read(path := write("a.jsonl", jsonl(records)))
    assert inputs(path, text_column="text")[line - 1] == ""


def test_ankis_attribution_is_left_out(write):
    assert pairs(write("fra.txt", bare((*pair, f"CC-BY 2.0 (France) #{n}") for n, pair in enumerate(PAIRS)))) == PAIRS


def test_xml_is_refused(write):
    with pytest.raises(InputError, match="TMX"):
        pairs(write("a.xlf", '<?xml version="1.0"?>\n<xliff>\n\t<source>a</source>\t<target>b</target>\n</xliff>'))


@pytest.mark.parametrize("names", [("instruction", "input", "output"), ("Instruction", "context", "response")])
def test_an_instruction_and_its_input_are_one_source(write, names):
    rows = [("Translate.", text, french) for text, french in PAIRS] + [("Greet me.", "", "Salut.")]
    path = write("a.jsonl", jsonl(dict(zip(names, row, strict=True)) | {"source": "web"} for row in rows))
    expected = [(f"Translate.\n\n{text}", french) for text, french in PAIRS] + [("Greet me.", "Salut.")]
    assert pairs(path) == pairs(path, target_column=names[2]) == expected
    assert inputs(path) == [source for source, _ in expected]
    assert pairs(path, source_column=names[1]) == PAIRS
    with pytest.raises(InputError, match=f"--text_column={names[0]}, or --text_column={names[1]}"):
        Corpus(path)


CHATS = {
    "OpenAI": ("messages", "role", ["developer", "user", "assistant"], lambda x: {"content": [{"text": x}]}),
    "ShareGPT": ("conversations", "from", ["system", "human", "gpt"], lambda x: {"value": x}),
    "Gemini": ("contents", "role", ["system", "user", "model"], lambda x: {"parts": [{"text": x}]}),
}


@pytest.mark.parametrize("layout", CHATS)
def test_conversations(write, layout):
    column, key, roles, content = CHATS[layout]
    said = zip([*roles, *roles[1:]], ["Be brief.", *PAIRS[0], *PAIRS[1]], strict=True)
    turns = [{key: role} | content(text) for role, text in said]
    path = write("a.jsonl", jsonl({"note": text, column: turns} for text in TEXTS[:2]))
    assert pairs(path) == PAIRS[:2] * 2
    with pytest.raises(InputError, match=f"'{column}' holds conversations"):
        Corpus(path)
    assert list(Corpus(path, ReadOptions(text_column="note"))) == TEXTS[:2]


SENTENCES = [[("Ida", "B-PER"), ("left", "O"), ("Rome", "B-LOC")], [("It", "O"), ("rained", "O")]] * 2
WORDS = [(s, w, word, tag) for s, sentence in enumerate(SENTENCES) for w, (word, tag) in enumerate(sentence)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "sentence_id\tword\ttag\n" + bare((s, word, tag) for s, _, word, tag in WORDS)),
        ("a.tsv", "Entities\n\nsentence\tword\ttag\n" + bare((s, word, tag) for s, _, word, tag in WORDS)),
        ("a.tsv", '"id"\t"word"\t"tag"\n' + bare((s, f'"{word}"', f'"{tag}"') for s, _, word, tag in WORDS)),
        ("a.tsv", bare((f"s{s}", word, tag) for s, _, word, tag in WORDS)),
        ("a.txt", bare((w + 1, word, tag) for _, w, word, tag in WORDS)),
        ("a.csv", "Sentence #,Word,Tag\n" + table((f"Sentence: {s}" * (not w), *rest) for s, w, *rest in WORDS)),
        ("a.jsonl", jsonl({"id": 1, "tokens": [x for x, _ in s], "ner_tags": [x for _, x in s]} for s in SENTENCES)),
        ("a.txt", "\n".join(bare((word, "NN", "B-NP", tag) for word, tag in sentence) for sentence in SENTENCES)),
    ],
)
def test_where_tagged_sentences_end(write, name, content):
    found = read_tagged(write(name, content))
    assert [list(zip(*row, strict=True)) for row in zip(found.words, found.tags, strict=True)] == SENTENCES


def test_two_columns_of_tags_need_a_flag(write):
    path = write("a.txt", "\n".join(bare((word, tag, "O") for word, tag in sentence) for sentence in SENTENCES))
    with pytest.raises(InputError, match="--label_column=2, or --label_column=3"):
        read_tagged(path)
    assert read_tagged(path, ReadOptions(label_column="2")).tags[0] == ["B-PER", "O", "B-LOC"]


@pytest.mark.parametrize(
    "answers", ["0", ["0"], 0, [0], {"text": "0", "answer_start": 14}, {"text": 0}, {"text": [0]}, [{"text": 0}]]
)
def test_the_forms_of_an_answer(write, answers):
    record = {"question": "How many?", "context": "Of 10 we lost 0.", "answers": answers}
    assert read_questions(write("a.jsonl", jsonl([record]))).rows == [("How many?", "Of 10 we lost 0.", ("0",), 14)]


def test_the_readers_show_what_they_read(write, notes):
    path = write("a.csv", "id,text,label\n" + table((n, *row) for n, row in enumerate(ROWS)))
    read_examples(path)
    assert notes.messages == [
        f"{path}: text from column 'text'; target from column 'label'; unused: column 'id'.",
        f"{path}: 12 rows; it starts:\n  {TEXTS[0]!r} | 'slow'\n  {TEXTS[1]!r} | 'fine'",
    ]
    Corpus(write("a.txt", "one \x1b[0m\ntwo\nthree"))
    assert notes.messages[-1].endswith("it starts:\n  'one \\x1b[0m'\n  'two'")
    pairs(write("a.tsv", bare(PAIRS)))
    assert notes.messages[-1].endswith(f"{TEXTS[1]!r} | {FRENCH[1]!r}")


def test_several_labels_and_copied_columns_are_shown_plainly(write, notes):
    tags = ["late, rude", "", "late", "rude"] * 3
    path = write("a.csv", "id,text,tags\n" + table(zip(range(12), TEXTS, tags, strict=True)))
    read_examples(path, ReadOptions(label_separator=","), target="labels")
    assert notes.messages[-1].endswith(f"{TEXTS[0]!r} | ['late', 'rude']\n  {TEXTS[1]!r} | []")
    list(read_inputs(path, keep_columns=["id"]))
    assert notes.messages[-1] == f"{path}: text from column 'text'; copying column 'id'; unused: column 'tags'."
