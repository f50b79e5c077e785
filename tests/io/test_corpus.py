import json
import os
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from kzoo.errors import InputError
from kzoo.io import Corpus, ReadOptions
from kzoo.io.text.corpus import MAX_JOINED

DOCUMENTS = ["The first one, with a comma.", "A second \x85 one \u2028 here.", 'Third "one" at the café.']


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_document_a_line(write, end, mark):
    assert list(Corpus(write("a.txt", mark + end.join(DOCUMENTS)))) == DOCUMENTS


def test_blank_lines_between_documents(write, notes):
    corpus = Corpus(write("a.txt", "\r\nwrapped \r\nprose\r\n \r\n\r\nsecond\r\none"))
    assert list(corpus) == list(corpus) == ["wrapped\nprose", "second\none"]
    assert notes.text.count("--documents=paragraphs") == 1


def test_stray_blank_lines_do_not_join_documents(write):
    documents = [f"document {number}" for number in range(50)]
    assert list(Corpus(write("a.txt", "\n".join([*documents[:20], "", *documents[20:], "", ""])))) == documents


@pytest.mark.parametrize(
    ("kind", "expected"), [("lines", ["a", "b", "c"]), ("paragraphs", ["a\nb", "c"]), ("files", ["a\nb\n\nc"])]
)
def test_documents_flag(write, kind, expected):
    assert list(Corpus(write("a.txt", "a\nb\n\nc\n"), ReadOptions(documents=kind))) == expected


def test_many_small_files_are_a_document_each(write, tmp_path):
    for number in range(30):
        write(f"{number:02}.txt", f"title {number}\n\nbody\n")
    assert list(Corpus(tmp_path)) == [f"title {number}\n\nbody" for number in range(30)]


@pytest.mark.parametrize("kind", ["auto", "paragraphs", "files"])
def test_no_giant_documents_and_nothing_dropped(write, kind):
    text = "a\n\n" * 600 + "\n".join(f"line {number}" for number in range(40_000))
    documents = list(Corpus(write("a.txt", text), ReadOptions(documents=kind)))
    assert max(map(len, documents)) < MAX_JOINED + 20
    assert " ".join(documents).split() == text.split()


@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz", "shard-0"])
def test_json_lines(write, name):
    content = "\n".join(json.dumps({"url": "u", "text": text}, ensure_ascii=False) for text in DOCUMENTS)
    assert list(Corpus(write(name, content))) == DOCUMENTS


def test_other_tables(write, tmp_path):
    assert list(Corpus(write("a.json", json.dumps(DOCUMENTS)))) == DOCUMENTS
    assert list(Corpus(write("a.csv", "text\none, two\nthree, four\n"))) == ["one, two", "three, four"]
    for column in (DOCUMENTS, [text.encode() for text in DOCUMENTS]):
        pyarrow.parquet.write_table(pyarrow.table({"id": [1, 2, 3], "story": column}), tmp_path / "a.parquet")
        assert list(Corpus(tmp_path / "a.parquet")) == DOCUMENTS


def test_text_column_leaves_plain_text_whole(write):
    sources = [write("a.txt", "id\ttext\n1\tin a table\n"), write("b.txt", "The plain text\nThe end\n")]
    assert list(Corpus(sources, ReadOptions(text_column="text"))) == ["in a table", "The plain text", "The end"]


def test_tfrecord_shards(tmp_path):
    import tensorflow as tf

    for shard, compression in enumerate(["", "GZIP", ""]):
        with tf.io.TFRecordWriter(f"{tmp_path}/c.tfrecord-0000{shard}-of-00003", compression) as writer:
            example = tf.train.Example()
            example.features.feature["text"].bytes_list.value.append(DOCUMENTS[shard].encode())
            example.features.feature["id"].int64_list.value.append(shard)
            writer.write(example.SerializeToString())
    assert list(Corpus(tmp_path)) == DOCUMENTS
    first = tmp_path / "c.tfrecord-00000-of-00003"
    first.write_bytes(first.read_bytes()[:-6])
    with pytest.raises(InputError, match="record 1 is cut off"):
        Corpus(tmp_path)


def test_bad_rows_are_reported_once(write, notes):
    corpus = Corpus(write("a.jsonl", '{"text": "a"}\n{"text": \n{"text": null, "id": 1}\n\n{"text": "b\\ud83d"}\n'))
    assert list(corpus) == list(corpus) == ["a", "b\ufffd"]
    (warning,) = [record.message for record in notes.records if record.levelname == "WARNING"]
    assert "Skipped 2 rows" in warning and "line 2 (not valid JSON)" in warning and "line 3 (no text)" in warning


@pytest.mark.parametrize(("name", "content"), [("a.txt", " \n\n"), ("a.json", "[]"), ("a.csv", "text\n"), ("a.gz", "")])
def test_empty(write, name, content):
    with pytest.raises(InputError, match="is empty"):
        Corpus(write(name, content))


def test_fingerprint_follows_content_and_options(write):
    path = write("a.txt", "one\ntwo\n")
    before = Corpus(path).fingerprint()
    assert Corpus(write("elsewhere/b.txt", "one\ntwo\n"), ReadOptions(label_separator="|")).fingerprint() == before
    assert Corpus(path, ReadOptions(documents="files")).fingerprint() != before
    assert Corpus(path, ReadOptions(encoding="latin-1")).fingerprint() != before
    times = os.stat(path)
    os.utime(write("a.txt", "one\ntwa\n"), ns=(times.st_atime_ns, times.st_mtime_ns))
    assert Corpus(path).fingerprint() != before


def test_size_and_progress(write):
    text = "\n".join(f"line {number} {'x' * 50}" for number in range(10_000))
    paths = [write("a.txt", text), write("b.txt.gz", text)]
    corpus = Corpus(paths)
    assert corpus.size_bytes == sum(Path(path).stat().st_size for path in paths)
    assert corpus.share_read == 0
    for _ in range(2):
        shares = [corpus.share_read for _ in corpus]
        assert shares == sorted(shares) and 0 < shares[0] < 0.3 and 0.4 < shares[5000] < 0.7
        assert corpus.share_read == 1
