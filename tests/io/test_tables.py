"""However a table was saved, it gives the same examples."""

import json
import sys
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from kzoo.errors import InputError
from kzoo.io import ReadOptions, read_examples

TEXTS = ["a fine film", "far too long", "loved it all", "such a bore"]
LABELS = ["pos", "neg", "pos", "neg"]
ROWS = list(zip(TEXTS, LABELS, strict=True))
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def body(pattern, end="\n"):
    return end.join(pattern.format(text=text, label=label, n=n) for n, (text, label) in enumerate(ROWS)) + end


def read(path, **options):
    examples = read_examples(path, ReadOptions(**options))
    return list(zip(examples.texts, examples.targets, strict=True))


SAVED = {
    "clean.csv": "text,label\n" + body("{text},{label}"),
    "gzipped.csv.gz": "text,label\n" + body("{text},{label}"),
    "mark_crlf.CSV": "\ufefftext,label\r\n" + body("{text},{label}", "\r\n"),
    "cr_no_last_newline.csv": "text,label\r" + body("{text},{label}", "\r")[:-1],
    "semicolons.csv": "text;label\n" + body("{text};{label}"),
    "tabs.csv": "text\tlabel\n" + body('"{text}"\t{label}'),
    "sep_line.csv": "sep=|\ntext|label\n" + body("{text}|{label}"),
    "title.csv": "Reviews, spring\n\ntext,label\n" + body("{text},{label}"),
    "padded_title.csv": "Reviews;;\n;;\nid;text;label\n" + body("{n};{text};{label}"),
    "empty_rows.csv": "\ntext,label\n" + body("{text},{label}", "\n,\n \n"),
    "header_spelling.csv": " Label , TEXT \n" + body('{label} , "{text}"'),
    "space_after_quotes.csv": "text,label\n" + body('"{text}" ,{label}'),
    "spaced_no_header.csv": body("{text}, {label}"),
    "label_id.csv": "text,class_id\n" + body("{text},{label}"),
    "pandas_index.csv": ",text,label\n" + body("{n},{text},{label}"),
    "trailing_cells.csv": "text,label,remark\n" + body("{text},{label}", "\n") + ",,,,\n",
    "unusual_names.csv": "Nr;Meinung;Klasse\n" + body("{n};{text};{label}"),
    "no_header.csv": body("{label},{text}"),
    "no_header.tsv": body("{text}\t{label}"),
    "repeated_header.tsv": "text\tlabel\n" + body("{text}\t{label}") + "\ufefftext\tlabel\n",
    "tabs.txt": "sentence\tlabel\n" + body("{text}\t{label}"),
    "commas.txt": "text,label\n" + body("{text},{label}"),
    "label_text.train": body("{label} {text}"),
    "rows.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "key_case.jsonl": "\n".join(map(json.dumps, RECORDS)).replace('"text"', '"Text "', 1),
}


@pytest.mark.parametrize("name", SAVED)
def test_same_result_as_a_clean_file(write, notes, name):
    assert read(write(name, SAVED[name])) == ROWS
    assert "text from column" in notes.text and "Skipped" not in notes.text


def test_csv_quotes(write):
    path = write("a.csv", 'text,label\r\n"one,\r\n\r\n""two""",a\r\n5" disk,b\r\n')
    assert read(path) == [('one,\n\n"two"', "a"), ('5" disk', "b")]


def test_tsv_quotes_are_text(write):
    assert read(write("a.tsv", 'text\tlabel\n"open\ta\n"shut"\tb\n')) == [('"open', "a"), ('"shut"', "b")]


def test_a_stray_quote_costs_one_row(write, notes):
    path = write("a.csv", 'text,label\n"open,a\nsecond,b\n"third, quoted",a\n"last,b\nfifth,b\n')
    assert read(path) == [("second", "b"), ("third, quoted", "a"), ("fifth", "b")]
    assert "Skipped 2 rows" in notes.text and "line 2 (" in notes.text and "line 5 (" in notes.text


def test_long_cells(write):
    assert read(write("a.csv", f"text,label\n{'x' * 200_000},a\ny,b\n"))[0] == ("x" * 200_000, "a")


def test_a_label_that_is_a_usual_column_name_is_no_header(write):
    rows = [("how so", "question"), ("I liked it", "comment"), ("why is that", "question")]
    assert read(write("a.tsv", "".join(f"{text}\t{label}\n" for text, label in rows))) == rows


def test_an_unclear_header_is_settled_by_name_or_number(write):
    path = write("a.csv", "apple,fruit\nleek,vegetable\ncod,fish\n")
    with pytest.raises(InputError, match=r"whether the row 'apple, fruit' is a header.*--text_column"):
        read(path)
    assert read(path, text_column="1") == [("apple", "fruit"), ("leek", "vegetable"), ("cod", "fish")]
    assert read(path, text_column="Apple") == [("leek", "vegetable"), ("cod", "fish")]


def test_toss_ups_name_their_flag(write):
    path = write("a.csv", "lead,story,mood,topic_name\n" + body("{text},not {text},{label},x{label}"))
    with pytest.raises(InputError, match=r"--text_column.*lead, story, mood, topic_name"):
        read(path)
    with pytest.raises(InputError, match="--label_column"):
        read(path, text_column="lead")
    assert read(path, text_column="lead", label_column="MOOD") == ROWS


def test_missing_and_repeated_columns(write):
    with pytest.raises(InputError, match=r"no column 'body'.*--text_column.*text, label"):
        read(write("a.csv", SAVED["clean.csv"]), text_column="body")
    with pytest.raises(InputError, match="columns 2, 3 are all called 'label'"):
        read(write("a.csv", "text,label,label\na,b,c\n"), label_column="label")


def test_label_text_lines(write):
    assert read(write("a", "0 well, no\n1 yes, sure\n")) == [("well, no", "0"), ("yes, sure", "1")]
    assert read(write("a", "__label__a __label__b one\n__label__b two\n"))[0] == ("one", ("__label__a", "__label__b"))
    assert read(write("a", "pos fine, text\nneg bad\npos good\nneg dull\n"))[0] == ("fine, text", "pos")
    prose = write("a", "\n".join(TEXTS))
    with pytest.raises(InputError, match=r"found no labels.*--label_column=1"):
        read(prose)
    assert read(prose, label_column="1")[1] == ("too long", "far")


def test_json_arrays_longer_than_a_block(write, notes):
    records = [{"text": f"text {n} ]" * 5, "label": n % 2} for n in range(3000)]
    content = json.dumps([*records, 7], indent=1)
    assert read(write("a.json", content)) == [(record["text"], str(record["label"])) for record in records]
    assert "line 12002 (not a JSON object)" in notes.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"text": "a", "label": 1},\n', "the JSON is cut off"),
        ('[\n{"text": "a", "label": 1},\n{"text": "b', "line 3: the JSON is cut off"),
        ('[\n{"text": "a", "label": 1},\n{text: 2}\n]', "line 3: not valid JSON"),
        ('["a", "b"]\n["c", "d"]\n', "line 2: more follows"),
        ('{"data": [{"text": "a", "label": 1}]}', "column 'data' holds nested objects"),
        ("text,label\n", "line 1: not valid JSON"),
    ],
)
def test_bad_json(write, content, message):
    with pytest.raises(InputError, match=message):
        read(write("a.json", content))


def test_parquet(write, tmp_path):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), path, row_group_size=3)
    assert read(path) == read(write("a.tgz", {"a.parquet": path.read_bytes()})) == ROWS
    assert read(write("a.parquet.gz", path.read_bytes())) == ROWS


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_workbooks(tmp_path):
    table = [["Reviews"], [], ["Text", "Label"], *ROWS[:3], [], [*ROWS[3], "check this one"]]
    assert read(workbook(tmp_path / "a.xlsx", cover=[["Read me"]], data=table, blank=[])) == ROWS
    path = workbook(tmp_path / "b.xlsx", train=table, dev=[["text", "label"], [1984, 0], ["b", 1]])
    assert read(path, sheet="Dev") == [("1984", "0"), ("b", "1")]
    for sheet in (None, "test"):
        with pytest.raises(InputError, match="--sheet to one of: train, dev"):
            read(path, sheet=sheet)


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet"])
@pytest.mark.parametrize("content", ["", "text,label\n" * 9])
def test_damaged_binary_tables(write, name, content):
    with pytest.raises(InputError, match=f"{name} is not a whole"):
        read(write(name, content))


@pytest.mark.parametrize(("name", "module"), [("a.xlsx", "openpyxl"), ("a.parquet", "pyarrow")])
def test_missing_extra(write, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r"kzoo\[tables\]"):
        read(write(name, "x"))


def test_folder_per_class(write, tmp_path):
    members = {f"set/train/{label}/{n}.txt": text + "\r\n" for n, (text, label) in enumerate(ROWS)}
    members |= {"set/README": "about", "set/train/urls.txt": "http"}
    for name, content in members.items():
        write(name, content)
    archive, train = write("x.tar.gz", members), tmp_path / "set/train"
    for source in (train, archive, f"{archive}/set/train", f"{train}/*/*.txt", f"{train}/pos,{train}/neg"):
        assert sorted(read(source)) == sorted(ROWS)
    assert sorted(read(train, text_column="text")) == sorted(ROWS)
    assert read_examples(train / "pos", labels=["neg", "pos"]).targets == ["pos", "pos"]
    write("set/test/pos/1.txt", "more")
    with pytest.raises(InputError, match=r"Name one of: .*set/test, .*set/train"):
        read(tmp_path / "set")


def test_folders_that_are_not_several_classes(write, tmp_path):
    for n in range(20):
        write(f"one/pos/{n}.txt", f"{n} stars")
    for source in ("one", "one/pos"):
        with pytest.raises(InputError, match="one class only, 'pos'"):
            read(tmp_path / source)
    write("splits/train/a.txt", "0 a"), write("splits/dev/a.txt", "1 b")
    with pytest.raises(InputError, match="splits, not classes"):
        read(tmp_path / "splits")


def test_a_file_per_column(write, tmp_path):
    texts = write("x.dev", "\n".join(TEXTS).replace("fine", "fi\x85\u2028ne"))
    labels = write("y.dev.gz", "\r\n".join(LABELS) + "\n\n")
    assert read([labels, texts]) == read(tmp_path) == [("a fi\x85\u2028ne film", "pos"), *ROWS[1:]]
    write("z.dev", "\n".join(TEXTS))
    assert read_examples(tmp_path).pairs == TEXTS
    for name in ("z", "z.dev", str(tmp_path / "z.dev")):
        assert read(tmp_path, text_column=name) == ROWS
    Path(texts).write_text("one line only\n")
    with pytest.raises(InputError, match=r"x\.dev has 1, .*z\.dev has 4"):
        read(tmp_path)
