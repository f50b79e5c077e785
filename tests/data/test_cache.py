import collections
import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import kzoo
from kzoo.data import cache as cache_module
from kzoo.data.cache import tokenize_corpus
from kzoo.io import Corpus, ReadOptions
from tests import toys


def stored_documents(cache):
    ids = np.concatenate([np.fromfile(f"{cache.prefix}{n}", cache.dtype) for n in range(len(cache.shard_sizes))])
    opens, closes = (np.flatnonzero(ids == mark) for mark in cache.marks)
    return [tuple(ids[start + 1 : end].tolist()) for start, end in zip(opens, closes, strict=True)]


def test_it_holds_every_document_in_order(corpus_file, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "_BATCH_CHARACTERS", 500)
    cache, held = tokenize_corpus(Corpus(corpus_file), tokenizer, tmp_path)
    expected = tokenizer.encode(toys.documents(300))
    assert held is None and stored_documents(cache) == list(map(tuple, expected))
    assert cache.counts == np.bincount(np.concatenate(expected), minlength=tokenizer.vocab_size).tolist()


def test_it_is_reused_until_the_text_or_the_tokenizer_changes(tokenizer, tmp_path, monkeypatch):
    builds, build = [], cache_module._build_documents
    monkeypatch.setattr(cache_module, "_build_documents", lambda *args: builds.append(1) or build(*args))
    path = tmp_path / "a.txt"

    def tokens(text, tokenizer):
        path.write_text(text)
        os.utime(path, (0, 0))
        return stored_documents(tokenize_corpus(Corpus(path), tokenizer, tmp_path / "cache")[0]), len(builds)

    assert tokens("cat", tokenizer) == tokens("cat", tokenizer) == ([(5,)], 1)
    assert tokens("dog", tokenizer) == ([(6,)], 2)
    assert tokens("dog", kzoo.tokenizers.WordPiece([*toys.SPECIALS, "dog"])) == ([(5,)], 3)


@pytest.mark.parametrize("name", ["train-0", "index.json"])
def test_a_cut_off_cache_is_rebuilt(name, corpus_file, tokenizer, tmp_path):
    cache = tokenize_corpus(Corpus(corpus_file), tokenizer, tmp_path)[0]
    expected = stored_documents(cache)
    os.truncate(Path(cache.prefix).parent / name, 10)
    assert stored_documents(tokenize_corpus(Corpus(corpus_file), tokenizer, tmp_path)[0]) == expected


def test_a_full_disk_leaves_no_cache_and_a_killed_build_is_cleared(corpus_file, tokenizer, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        tokenize_corpus(Corpus(corpus_file), tokenizer, tmp_path)
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]

    folder = Path(tokenize_corpus(Corpus(corpus_file), tokenizer, tmp_path)[0].prefix).parent
    (folder / "index.json").unlink()
    folder.rename(f"{folder}.partial")  # what a kill leaves
    assert tokenize_corpus(Corpus(corpus_file), tokenizer, tmp_path)[0].documents == 300
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == [folder]


def test_two_runs_at_once_share_one_cache(corpus_file, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(
            lambda _: tokenize_corpus(Corpus(corpus_file), toys.make_tokenizer(), tmp_path)[0], "ab"
        )
    assert first == second and len(stored_documents(first)) == 300


@pytest.mark.parametrize("most", [100, 10**6])
def test_whole_documents_are_held_out_with_their_duplicates(most, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "HELD_OUT_TOKENS", most)
    texts = toys.documents(200) * 2
    (tmp_path / "a.txt").write_text("\n".join(texts))
    caches = tokenize_corpus(Corpus(tmp_path / "a.txt"), tokenizer, tmp_path, hold_out=True)
    train, held = map(stored_documents, caches)
    assert held and not set(train) & set(held)
    assert collections.Counter(train + held) == collections.Counter(map(tuple, tokenizer.encode(texts)))
    assert caches[1].tokens <= min(most, 0.05 * sum(cache.tokens for cache in caches))


def test_a_cache_from_other_readers_is_rebuilt_under_the_same_key(tokenizer, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("the cat\nthe dog")
    with monkeypatch.context() as earlier:
        earlier.setattr("kzoo.data.cache._READERS", 1)
        earlier.setattr(Corpus, "__iter__", lambda _: iter(["the cat"]))
        stale, _ = tokenize_corpus(Corpus(tmp_path / "a.txt"), tokenizer, tmp_path)
    fresh, _ = tokenize_corpus(Corpus(tmp_path / "a.txt"), tokenizer, tmp_path)
    assert (stale.documents, fresh.documents, fresh.fingerprint) == (1, 2, stale.fingerprint)


@pytest.mark.parametrize(
    ("text", "documents", "message"),
    [
        ("the cat", "lines", "single document.*--valid, or break the text"),
        ("the cat", "files", "single document.*--valid, or break the text"),
        ("the cat\nthe dog", "files", "single document.*--valid, or pass --documents=lines"),
        ("\u200b", "auto", "empty"),
    ],
)
def test_too_little_text_is_refused(text, documents, message, tokenizer, tmp_path):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(kzoo.InputError, match=message):
        tokenize_corpus(
            Corpus(tmp_path / "a.txt", ReadOptions(documents=documents)), tokenizer, tmp_path, hold_out=True
        )
