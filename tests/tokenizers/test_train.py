"""Learning a vocabulary."""

import itertools
import os
import random
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kzoo.errors import InputError
from kzoo.io import Corpus
from kzoo.tokenizers import WordPiece, learning, wordpiece
from kzoo.tokenizers.learning import learn_pieces

TEXTS = random.__doc__.splitlines() + subprocess.__doc__.splitlines()


def tokens_of(tokenizer):
    return tokenizer.get_config()["vocabulary"]


def merge_by_recounting(counts, alphabet):
    """Byte-pair encoding as Sennrich et al. (2016) state it, run until every word is one piece."""
    pieces = list(alphabet)
    words = {word: [word[0], *("##" + character for character in word[1:])] for word in counts}
    while True:
        pairs = Counter()
        for word, parts in words.items():
            for left, right in itertools.pairwise(parts):
                pairs[pieces.index(left), pieces.index(right)] += counts[word]
        if not pairs:
            return pieces
        left, right = (pieces[id] for id in min(pairs, key=lambda pair: (-pairs[pair], pair)))
        pieces.append(left + right[2:])
        for parts in words.values():
            for at in range(len(parts)):
                if parts[at : at + 2] == [left, right]:
                    parts[at : at + 2] = [pieces[-1]]


@settings(max_examples=200)
@given(st.dictionaries(st.text("abя", min_size=1, max_size=9), st.integers(1, 4), min_size=1, max_size=12))
def test_merges_match_the_plain_algorithm(counts):
    pieces = learn_pieces(counts, 1000)
    assert pieces == merge_by_recounting(counts, [piece for piece in pieces if len(piece.removeprefix("##")) == 1])
    assert len(set(pieces)) == len(pieces)


def test_size_order_and_coverage():
    tokenizer = WordPiece.train(iter(TEXTS), vocab_size=300)
    assert tokenizer.vocab_size == 300
    assert tokenizer.special_ids == (0, 1, 2, 3, 4)
    assert tokenizer.unknown_id not in tokenizer.encode(" ".join(TEXTS))


def test_a_small_corpus_gives_fewer_tokens():
    assert tokens_of(WordPiece.train(["Àb, [MASK] ab " + "z" * 101]))[5:] == ["a", "b", "##b", ",", "ab"]
    assert tokens_of(WordPiece.train(["Àb"], lowercase=False))[5:] == ["b", "##b", "À", "Àb"]


def test_a_small_vocabulary_drops_the_rarest_characters():
    texts = [f"{letter} " * count for count, letter in enumerate("abcdefghijklmnop", 1)]
    assert "".join(tokens_of(WordPiece.train(texts, vocab_size=16))[5:]) == "ponmlkjihgf"


def test_pieces_fit_the_op():
    word = "".join(map(chr, range(0xA000, 0xA064)))  # 100 letters of 3 bytes
    tokenizer = WordPiece.train([word])
    assert tokenizer.decode(tokenizer.encode(word)) == word


@pytest.mark.parametrize(
    ("corpus", "size", "message"),
    [([], 99, "no words"), ([" [SEP]"], 99, "no words"), (["a", 1], 99, "holds 1"), (["a"], 5, "at least 16")],
)
def test_refusals(corpus, size, message):
    with pytest.raises(InputError, match=message):
        WordPiece.train(corpus, size)


@pytest.mark.slow
def test_files_and_another_process_give_the_same_vocabulary(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(TEXTS))
    expected = WordPiece.train(TEXTS, 400).fingerprint()
    assert WordPiece.train(tmp_path / "text.txt", 400).fingerprint() == expected
    assert WordPiece.train(Corpus(str(tmp_path / "text.txt")), 400).fingerprint() == expected

    code = "import sys; from kzoo.tokenizers import WordPiece; print(WordPiece.train(sys.argv[1], 400).fingerprint())"
    output = subprocess.check_output(
        [sys.executable, "-c", code, tmp_path / "*.txt"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": "1", "TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"},
        text=True,
    )
    assert output.strip() == expected


def count(texts, lowercase, max_characters):
    counts = learning.count_words(texts, lambda block: wordpiece.count_block(block, lowercase), max_characters)
    return {word.decode(): number for word, number in counts.items()}


def test_words_are_counted_as_bert_splits_them(monkeypatch):
    monkeypatch.setattr(learning, "_BLOCK_CHARACTERS", 50)
    texts = [*TEXTS, "\n".join(TEXTS)]  # ASCII, in texts both shorter and longer than a block
    expected = Counter(re.findall(r"[a-z0-9]+|\S", " ".join(texts).lower()))
    assert count(texts, True, 10_000) == expected

    texts = ["Café cafe\xa0東京 zero\u200bwidth ΟΔΟΣ"]
    assert count(texts, True, 100) == Counter(["cafe", "cafe", "東", "京", "zerowidth", "οδοσ"])
    assert count(texts, False, 100) == Counter(["Café", "cafe", "東", "京", "zerowidth", "ΟΔΟΣ"])


def test_bounded_counts_keep_frequent_words_even_if_they_come_late(monkeypatch):
    monkeypatch.setattr(learning, "_BLOCK_CHARACTERS", 200)
    early = [f"early{n}" for n in range(20)] * 8
    late = [f"late rare{n} " + "rare".join(f"{n}x{m} " for m in range(25)) for n in range(100)]
    counts = count(["the"] * 500 + early + late + ["the"], True, max_characters=100)
    assert sum(map(len, counts)) <= 100
    assert counts["the"] == 501
    assert 80 <= counts["late"] <= 100
