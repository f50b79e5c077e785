"""`explain` and `prune`."""

import json
from pathlib import Path

import numpy as np
import pytest

import kzoo
from tests import toys

QUICK = ["--ranking_steps=3", "--output_dir=small"]


@pytest.fixture
def classifier(tokenizer, tmp_path):
    model = kzoo.tasks.Classifier(toys.backbone("bert-mini", heads=4), tokenizer, ["neg", "pos"], paired=False)
    kzoo.save(model, tmp_path / "model")
    return "--model=model"


def assert_as_evaluated(scores, recipe, *flags):
    expected = json.loads(recipe("evaluate", *flags, "--precision=float32").stdout)
    numbers = {name: value for name, value in scores.items() if isinstance(value, float)}
    assert len(numbers) > 1 and numbers == pytest.approx({name: expected[name] for name in numbers}, rel=1e-4)


@pytest.mark.slow
def test_explain(recipe, classifier, table_file):
    flags = [f"--data={table_file}", "--rows=6", "--text=" + "good " * 20, "--max_tokens=9", "--arrays=a.npz"]
    done = recipe("explain", classifier, *flags)
    assert "report.html" in done.stdout and "13 tokens are left out" in done.stderr
    assert "Token identifiability" in Path("report.html").read_text()
    assert np.load("a.npz")["encoder.0.weights"].shape == (4, 9, 9)


def test_faults_in_the_flags(recipe, classifier, table_file):
    assert "--text" in recipe("explain", classifier, status=2).stderr
    assert ".html" in recipe("explain", classifier, "--text=good", f"--output={table_file}", status=2).stderr
    assert "one text" in recipe("explain", classifier, "--text=good", "--pair=bad", status=2).stderr
    assert "--valid" in recipe("prune", classifier, f"--train={table_file}", status=2).stderr
    assert "at most 6" in recipe("prune", classifier, "--remove=0.9", status=2).stderr
    assert "such as 0.4" in recipe("prune", classifier, "--remove=40", status=2).stderr
    assert "would replace" in recipe("prune", classifier, "--output_dir=model", status=2).stderr


@pytest.mark.slow
def test_a_pruned_classifier_learns_resumes_and_exports(recipe, classifier, table_file):
    flags = [classifier, f"--train={table_file}", f"--valid={table_file}", *QUICK, "--learning_rate=0.02"]
    assert "Heads: 5 of 8" in recipe("prune", *flags, "--steps=60").stdout
    results, ranking = (json.loads(Path(f"small/{name}.json").read_text()) for name in ("results", "pruning"))
    assert results["accuracy"] > 0.95 > results["before"]["accuracy"] and Path("small/pruning.png").exists()
    assert list(ranking["scores_by_heads_kept"]) == ["8", "6", "5", "3", "2"]
    assert set(kzoo.load("small").backbone.config.removed_heads.split()) == set(ranking["order"][:3])
    assert_as_evaluated(results["before"], recipe, classifier, f"--data={table_file}")
    again = recipe("prune", *flags, "--steps=60")
    assert (
        "Ranking" not in again.stderr and json.loads(Path("small/results.json").read_text())["loss"] == results["loss"]
    )
    assert "differs in: remove" in recipe("prune", *flags, "--remove=0.2", status=2).stderr
    recipe("export", "--model=small", "--output_dir=served")  # which checks its answers against the model's


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "metric", "more"),
    [("llama", "loss", ["--steps=2", "--method=gradient"]), ("embedder", "cosine", ["--steps=2"]), ("t5", "bleu", [])],
)
def test_pruning_other_kinds(recipe, tokenizer, monkeypatch, name, metric, more):
    monkeypatch.setattr("recipes.jobs.prune._CURVE", [0])  # each point traces a model
    if name == "embedder":
        model = kzoo.tasks.Embedder(toys.backbone(layers=1), tokenizer)
    else:
        model = toys.generator(name, layers=1, max_length=40, **({"decoder_layers": 1} if name == "t5" else {}))
    kzoo.save(model, "model")
    Path("a.txt").write_text("".join(f"{text}\n" for text, _ in toys.reviews(12)))
    sides = ["_source", "_target"] if name == "t5" else [""]
    files = [f"--{part}{side}=a.txt" for part in ("train", "valid") for side in sides]
    assert f"Validation {metric}" in recipe("prune", "--model=model", *files, *QUICK, *more, "--batch_size=4").stdout
    small = kzoo.load("small")
    assert small.count_params() < model.count_params() and small.settings() == model.settings()
    before = json.loads(Path("small/results.json").read_text())["before"]
    if name == "embedder":
        assert before["cosine"] == pytest.approx(1)
    else:
        assert_as_evaluated(before, recipe, "--model=model", "--data=a.txt", *["--reference=a.txt"] * (name == "t5"))
