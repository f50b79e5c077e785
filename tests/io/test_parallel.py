import json

import pytest

from kzoo import InputError
from kzoo.io import ParallelText, ReadOptions

PAIRS = [("Hi.", "Hola."), ('She said "no", twice.', "Dijo\u2028que no."), ("Run!", "¡Corre!")]


def lines(rows):
    return "".join(f"{row}\n" for row in rows)


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", lines(map("\t".join, PAIRS))),
        ("a.tsv", "en\tes\n" + lines(map("\t".join, PAIRS))),
        ("a.tsv", "\ufeffEnglish\tSpanish\r\n\r\n" + "\r\n".join(map("\t".join, PAIRS))),
        ("a.tsv", "id\t Target\tSOURCE\n" + lines(f"{n}\t{b}\t{a}" for n, (a, b) in enumerate(PAIRS))),
        ("a.csv", "src;tgt\n" + lines('"{}";{}'.format(a.replace('"', '""'), b) for a, b in PAIRS)),
        ("a.json", json.dumps([{"id": "x1", "summary": b, "dialogue": a} for a, b in PAIRS])),
        ("a.jsonl", lines(json.dumps({"translation": {"en": a, "es": b}}) for a, b in PAIRS)),
    ],
)
def test_tables(tmp_path, name, text):
    assert list(ParallelText(write(tmp_path / name, text))) == PAIRS


@pytest.mark.parametrize("columns", [{"source_column": "ES"}, {"source_column": "2", "target_column": "en"}])
def test_flags_turn_the_direction(tmp_path, columns):
    path = write(tmp_path / "a.tsv", "en\tes\n" + lines(map("\t".join, PAIRS)))
    assert list(ParallelText(path, options=ReadOptions(**columns))) == [pair[::-1] for pair in PAIRS]


def test_aligned_files_skip_and_report_half_pairs(tmp_path, caplog):
    sides = [write(tmp_path / "a.en", "one\ttab\n\nthree\r\n\n\n"), write(tmp_path / "a.de", "eins\nzwei\ndrei")]
    assert list(ParallelText(*sides)) == [("one\ttab", "eins"), ("three", "drei")]
    assert "Skipped 1 row" in caplog.text and "line 2 (no source)" in caplog.text


def test_folders_pair_up_by_name_as_whole_texts_or_by_line(tmp_path):
    for name in ("1.txt", "2.txt"):
        write(tmp_path / "articles" / name, f"Title\n\nBody {name}\n")
        write(tmp_path / "summaries" / name, f"Short {name}")
        write(tmp_path / "german" / name, f"Titel\n\nText {name}\n")
    found = list(ParallelText(tmp_path / "articles", tmp_path / "summaries"))
    assert found == [(f"Title\n\nBody {n}.txt", f"Short {n}.txt") for n in (1, 2)]
    assert list(ParallelText(tmp_path / "articles", tmp_path / "german"))[:2] == [
        ("Title", "Titel"),
        ("Body 1.txt", "Text 1.txt"),
    ]
    write(tmp_path / "summaries" / "3.txt", "Alone")
    with pytest.raises(InputError, match=r"3\.txt has no match"):
        ParallelText(tmp_path / "articles", tmp_path / "summaries")


def test_faults(tmp_path):
    one, two = write(tmp_path / "a.en", "A cat sat.\nA dog ran off.\nBirds fly.\n"), write(tmp_path / "a.de", "x\ny\n")
    with pytest.raises(InputError, match=r"has 3.*has 2"):
        ParallelText(one, two)
    with pytest.raises(InputError, match="2 source files and 1 target"):
        ParallelText([one, one], two)
    with pytest.raises(InputError, match="--train_source"):
        ParallelText(one)
    with pytest.raises(InputError, match=r"--source_column.*en, de, fr"):
        ParallelText(write(tmp_path / "a.tsv", "en\tde\tfr\nA cat.\tEine Katze.\tUn chat.\n"))


@pytest.mark.parametrize(
    ("source", "target", "count"),
    [
        ("multi30k/train.en.gz", "multi30k/train.de.gz", 29_000),
        ("tatoeba-spa-eng/spa.txt.gz", None, 118_964),
        ("samsum/train.json.gz", None, 14_731),
        (*(f"bbc-news/bbc_news_summary.tar.gz/BBC News Summary/{x}" for x in ("News Articles", "Summaries")), 2012),
    ],
)
def test_public_sets_load(data_dir, source, target, count):
    options = ReadOptions(encoding_errors="replace" if "bbc" in source else "strict")
    assert len(list(ParallelText(data_dir / source, target and data_dir / target, options))) == count
