"""Public data sets load as published. The counts are those of their own documentation."""

import pytest

from kzoo.errors import InputError
from kzoo.io import Corpus, ReadOptions, read_examples

BBC = "bbc-news/bbc_news_summary.tar.gz"
LATIN_1 = ReadOptions(encoding="latin-1")


@pytest.mark.parametrize(
    ("source", "rows", "paired", "labels"),
    [
        ("sst2-glue/train.tsv.gz", 67_349, False, "0 1"),
        ("sst2-sentences/stsa.binary.train", 6_920, False, "0 1"),
        ("rte/train.tsv", 2_490, True, "entailment not_entailment"),
        ("mrpc/train.tsv", 3_668, True, "0 1"),
        ("sick/SICK_train.txt", 4_500, True, "CONTRADICTION ENTAILMENT NEUTRAL"),
        ("snli/*.dev", 9_842, True, "contradiction entailment neutral"),
        ("imdb/aclImdb_train.tar.gz/aclImdb/train", 25_000, False, "neg pos"),
        ("polarity-v2/movie_reviews_cv000-899.tar.gz", 1_800, False, "neg pos"),
    ],
)
def test_classification_needs_no_flags(data_dir, source, rows, paired, labels):
    examples = read_examples(data_dir / source)
    assert (len(examples), examples.pairs is not None, examples.labels) == (rows, paired, labels.split())


def test_sick_regression(data_dir):
    examples = read_examples(data_dir / "sick/SICK_trial.txt", target="number")
    assert (len(examples), examples.targets[2], min(examples.targets), max(examples.targets)) == (500, 3.8, 1, 5)


def test_bbc_news(data_dir):
    with pytest.raises(InputError, match=r"News Articles, .*Summaries"):
        read_examples(data_dir / BBC)
    articles = data_dir / BBC / "BBC News Summary/News Articles"
    with pytest.raises(InputError, match=r"sport/199\.txt, line \d+.*--encoding"):
        read_examples(articles)
    examples = read_examples(articles, ReadOptions(encoding_errors="replace"))
    assert [examples.targets.count(label) for label in examples.labels] == [458, 351, 379, 462, 362]


def test_corpora(data_dir):
    assert sum(1 for _ in Corpus(data_dir / "imdb-unsup")) == 19_974
    assert sum(1 for _ in Corpus(data_dir / "polarity-v2")) == 1_800
    assert sum(len(text.split()) for text in Corpus(data_dir / "wikitext-2/wiki.valid.tokens.gz")) == 213_886
    assert next(iter(Corpus(data_dir / "tinyshakespeare"))).startswith("First Citizen:\nBefore we proceed")


def test_gutenberg(data_dir):
    with pytest.raises(InputError, match=r"chesterton-ball\.txt, line \d+"):
        list(Corpus(data_dir / "gutenberg"))
    documents = list(Corpus(data_dir / "gutenberg", LATIN_1))
    assert documents[0] == "[Emma by Jane Austen 1816]"
    assert any(text.startswith("Call me Ishmael.") and "\n" in text and "\r" not in text for text in documents)
