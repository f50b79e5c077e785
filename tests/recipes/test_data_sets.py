"""The public data sets, unedited, through the recipes."""

import json
from pathlib import Path

import pytest

from tests.toys import TINY_FLAGS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "valid", "flags", "rows"),
    [
        ("mrpc/train.tsv", "mrpc/dev.tsv", [], 408),
        ("sick/SICK_train.txt", "sick/SICK_trial.txt", ["--task=regress"], 500),
        ("polarity-v2/movie_reviews_cv000-899.tar.gz", None, ["--windows=2"], 180),
    ],
)
def test_labelled_sets_train(train, valid, flags, rows, recipe, data_dir):
    sources = [f"--train={data_dir / train}", *([f"--valid={data_dir / valid}"] if valid else [])]
    recipe("classifier_train", *sources, *flags, *TINY_FLAGS, "--vocab_size=500", "--steps=1", "--output_dir=run")
    assert json.loads(Path("run/results.json").read_text())["rows"] == rows


@pytest.mark.slow
def test_the_default_recipe_leaves_the_unigram_plateau_on_real_text(recipe, data_dir):
    small = ["--preset=modern-tiny", "--set=layers=1", "--vocab_size=1000", "--seq_len=32", "--precision=float32"]
    recipe("bert_pretrain", f"--train={data_dir}/gutenberg/austen-emma.txt", *small, "--steps=300", "--output_dir=run")
    results = json.loads(Path("run/results.json").read_text())
    assert results["loss"] < results["unigram_loss"] - 1
