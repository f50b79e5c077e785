"""What the standard library writes, the readers read back."""

import csv
import json
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from kzoo.errors import InputError
from kzoo.io import Corpus, ReadOptions, read_examples, read_inputs


def texts(without=""):
    awkward = [character for character in "\",;\t\n '\\[]{}\x85\u2028" if character not in without]
    others = st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff")
    return st.text(st.sampled_from(awkward) | others, max_size=20).map(str.strip)


def rows(without=""):
    return st.lists(st.tuples(texts(without).filter(bool), st.sampled_from(LABELS)), min_size=1, max_size=8)


LABELS = ["NA", "0", "very good"]
ENDS = st.sampled_from(["\n", "\r\n", "\r"])


def read_back(name, write):
    with tempfile.TemporaryDirectory() as folder:
        with open(Path(folder, name), "w", encoding="utf-8", newline="") as file:
            write(file)
        examples = read_examples(Path(folder, name), labels=LABELS)
    return list(zip(examples.texts, examples.targets, strict=True))


@given(rows(), st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_csv(rows, delimiter, quoting):
    table = [("text", "label"), *rows]
    assert read_back("a.csv", lambda f: csv.writer(f, delimiter=delimiter, quoting=quoting).writerows(table)) == rows


@given(rows(without="\t\n"), ENDS)
def test_tsv(rows, end):
    rows = [('"Go," I said', "0"), *rows]  # With no such quote mark, the file could be one that pandas quoted.
    assert read_back("a.tsv", lambda file: file.write(end.join(map("\t".join, [("text", "label"), *rows])))) == rows


@given(rows(), st.sampled_from([None, 2]), st.booleans())
def test_json(rows, indent, escaped):
    records = [{"label": label, "text": text} for text, label in rows]
    assert read_back("a.json", lambda file: json.dump(records, file, indent=indent, ensure_ascii=escaped)) == rows
    lines = [json.dumps(record, ensure_ascii=escaped) + "\n" for record in records]
    assert read_back("a.jsonl", lambda file: file.writelines(lines)) == rows


@given(st.lists(texts(without="\n"), max_size=8).filter(any), ENDS, st.sampled_from(["utf-8", "utf-16"]))
def test_lines(lines, end, encoding):
    options = ReadOptions(encoding=encoding, documents="lines")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.txt")
        path.write_bytes("".join(line + end for line in lines).encode(encoding))
        assert [row.text for row in read_inputs(path, options)] == lines
        assert list(Corpus(path, options)) == [line for line in lines if line]


PIECES = st.sampled_from([*'",;\t\n\n []{}:1a\0', "text", "label", "sep=", '"text"', "null", "1.5"])


@given(st.lists(PIECES, max_size=30).map("".join), st.sampled_from(["csv", "tsv", "json", "txt"]))
def test_any_text_is_read_or_refused_clearly(content, extension):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"a.{extension}")
        path.write_text(content)
        for read in (Corpus, lambda path: read_examples(path).texts, lambda path: [r.text for r in read_inputs(path)]):
            try:
                assert all(isinstance(text, str) for text in read(path))
            except InputError as error:
                assert str(path) in str(error)
