import pytest

from kzoo.errors import InputError
from kzoo.io import Examples, ReadOptions, read_examples


def tsv(targets, name="label"):
    return f"text\t{name}\n" + "".join(f"row {n}\t{target}\n" for n, target in enumerate(targets))


def test_labels_stay_as_typed(write):
    typed = ["NA", "None", "0", "007", "nan", "1.50"]
    examples = read_examples(write("a.tsv", tsv(typed)))
    assert (examples.targets, examples.labels, examples.target) == (typed, sorted(typed), "label")


def test_case_spaces_and_composition_do_not_part_labels(write):
    examples = read_examples(write("a.tsv", tsv(["POS", " Pos", "Pos ", "né", "ne\u0301"])))
    assert examples.targets == ["Pos", "Pos", "Pos", "né", "né"]


def test_a_json_number_is_the_label_with_that_spelling(write):
    content = "".join(f'{{"text": "a", "label": {label}}}\n' for label in ["0", '"0"', "1.50", "true"])
    assert read_examples(write("a.jsonl", content)).targets == ["0", "0", "1.50", "true"]


def test_known_labels(write):
    examples = read_examples(write("a.tsv", tsv(["POS ", "pos"])), labels=["Pos", "Neg"])
    assert (examples.targets, examples.labels) == (["Pos", "Pos"], ["Pos", "Neg"])
    with pytest.raises(InputError, match=r"line 3: training never saw the label 'meh'.*Pos, Neg"):
        read_examples(write("a.tsv", tsv(["pos", "meh"])), labels=["Pos", "Neg"])


def test_one_class_only(write):
    with pytest.raises(InputError, match="one class only, 'pos'"):
        read_examples(write("a.tsv", tsv(["pos", "POS"])))


def test_bad_rows_are_skipped_and_reported(write, notes):
    path = write("a.csv", 'text,label\n"two\nlines",a\n,a\nx,y,z\nno label,\nshort\nfine,b\n')
    assert read_examples(path).texts == ["two\nlines", "fine"]
    (warning,) = [record.message for record in notes.records if record.levelname == "WARNING"]
    assert warning == (
        f"Skipped 4 rows: {path}, line 4 (no text); {path}, line 5 (3 cells where 2 are expected); "
        f"{path}, line 6 (no label); {path}, line 7 (no label)."
    )


@pytest.mark.parametrize("content", ["", "text,label\n", "text,label\n,a\n"])
def test_no_usable_rows(write, content):
    with pytest.raises(InputError, match="no usable rows"):
        read_examples(write("a.csv", content))


def test_regression(write, notes):
    examples = read_examples(write("a.tsv", tsv(["1,5", "NaN", "-2e1", "", "inf", "3,125", "n/a"])), target="number")
    assert (examples.targets, examples.labels, examples.target) == ([1.5, -20, 3.125], [], "number")
    assert "Skipped 4 rows" in notes.text
    assert read_examples(write("a.csv", "a b c;1,5\nd e f;2,25\n"), target="number").targets == [1.5, 2.25]


@pytest.mark.parametrize("number", ["1,234", "1.234,5", "1,234.5", "1 234"])
def test_thousands_separators_are_not_guessed(write, number):
    with pytest.raises(InputError, match=r"line 3.*thousands separator"):
        read_examples(write("a.tsv", tsv(["12", number])), target="number")


def test_a_continuous_column_is_not_classes(write):
    with pytest.raises(InputError, match="--task=regress"):
        read_examples(write("a.tsv", tsv([n / 7 for n in range(30)], "score")))
    assert len(read_examples(write("a.tsv", tsv([n % 10 / 2 for n in range(50)]))).labels) == 10


def test_several_labels_a_row(write):
    expected = Examples(["x", "y", "z"], None, [("a", "b"), (), ("b",)], "labels", ["a", "b"])
    separated = write("a.csv", "text,tags\nx,a| b|B\ny,\nz,b\n")
    assert read_examples(separated, ReadOptions(label_separator="|")) == expected
    lists = '{"text": "x", "labels": ["a", "b"]}\n{"text": "y", "labels": []}\n{"text": "z", "labels": "b"}'
    assert read_examples(write("a.jsonl", lists)) == expected
    columns = write("a.csv", "text,a,b\nx,1,1\ny,0,\nz,0,TRUE\n")
    assert read_examples(columns, ReadOptions(label_column="a,b")) == expected
    with pytest.raises(InputError, match="line 1 has several labels"):
        read_examples(write("a.jsonl", lists), target="label")
    with pytest.raises(InputError, match="line 2: column 'b' holds '2'"):
        read_examples(write("a.csv", "text,a,b\nx,1,2\n"), ReadOptions(label_column="a,b"))
    with pytest.raises(InputError, match="list of 0s and 1s"):
        read_examples(write("a.jsonl", '{"text": "x", "labels": [0, 1, 0]}'))


def test_pairs(write):
    pairs = write("pairs.csv", "label,hypothesis,premise\na,h1,p1\nb,h2,p2\n")
    single = write("single.tsv", tsv("ab"))
    examples = read_examples(pairs)
    assert (examples.texts, examples.pairs) == (["p1", "p2"], ["h1", "h2"])
    assert read_examples(pairs, ReadOptions(text_column="hypothesis"), paired=True).pairs == ["p1", "p2"]
    assert read_examples(pairs, ReadOptions(text_column="premise"), paired=False).pairs is None
    with pytest.raises(InputError, match="--text_column"):
        read_examples(pairs, paired=False)
    for source, paired in ((single, True), ([pairs, single], None)):
        with pytest.raises(InputError, match=r"single\.tsv.*--pair_column"):
            read_examples(source, paired=paired)


def test_take():
    examples = Examples(["a", "b", "c"], ["A", "B", "C"], ["x", "y", "x"], "label", ["x", "y"])
    assert examples.take([2, 0]) == Examples(["c", "a"], ["C", "A"], ["x", "x"], "label", ["x", "y"])


@pytest.mark.parametrize("labels", [list(map(str, range(12))), ["-2", "-1", "0.5", "10"], ["10", "2", "other"]])
def test_labels_that_are_all_numbers_are_in_numeric_order(write, labels):
    assert read_examples(write("a.tsv", tsv(labels[::-1] * 3))).labels == labels
