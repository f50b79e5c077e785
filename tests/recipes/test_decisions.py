import csv
import datetime
import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from sklearn import metrics

import kzoo
from recipes.runs.checks import numbers_by_label
from tests import toys
from tests.processes import ROOT
from tests.tasks.test_decisions import TEXTS, classifier, probabilities_of

TINY_BERT = ROOT / "tests/fixtures/huggingface/bert"
OPENED = datetime.datetime(2024, 3, 1, 9, 30)


def write_sheet(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell in (cell for row in book.active.rows for cell in row if cell.data_type == "f"):
        cell.data_type = "s"
    book.save(path)


def tickets(count):
    """One tag is rare, and some tickets have two or none."""
    for at, (text, verdict) in enumerate(toys.reviews(count)):
        tags = ["praise"] * (verdict == "pos") + ["pets"] * (at % 5 == 0)
        yield at, OPENED, text + " cat" * (at % 5 == 0), ", ".join(tags)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    kzoo.save(classifier(["neg", "pos"], paired=False), path := tmp_path_factory.mktemp("decisions"))
    return path


@pytest.mark.slow
def test_the_guide_to_tickets(recipe):
    write_sheet("tickets.xlsx", [("Ticket", "Opened", "Message", "Tags"), *tickets(40)])
    write_sheet("test.xlsx", [("Ticket", "Opened", "Message", "Tags"), *(rows := list(tickets(20)))])
    write_sheet("new.xlsx", [("Ticket", "Opened", "Message"), *(row[:3] for row in rows), (99, OPENED, "=1+1")])
    script = "".join(re.findall(r"(?s)```bash\n(.*?)```", (ROOT / "docs/guides/tickets.md").read_text()))
    script = script.replace("google/bert_uncased_L-2_H-128_A-2", f"{TINY_BERT} --steps=2 --precision=float32")
    commands = [
        shlex.split(line.removeprefix("python -m recipes.")) for line in script.replace("\\\n", "").splitlines()
    ]
    trained, scored, *_ = (recipe(*command) for command in commands[:3])
    thresholds = kzoo.load("runs/tickets").decisions["thresholds"]
    assert list(thresholds) == ["pets", "praise"] and re.search(r"pr_auc +threshold", trained.stdout)

    header, *answers = openpyxl.load_workbook("sorted.xlsx", data_only=True).active.values
    assert header == ("Ticket", "Opened", "Message", "labels", "probability_pets", "probability_praise")
    assert answers.pop()[:3] == (99, OPENED, "=1+1")
    chosen = np.array([row[4:] for row in answers]) > list(thresholds.values())
    assert [row[3] or "" for row in answers] == [", ".join(np.compress(row, list(thresholds))) for row in chosen]
    true = [[label in row[3] for label in thresholds] for row in rows]
    assert json.loads(scored.stdout)["f1"] == pytest.approx(metrics.f1_score(true, chosen, average="macro"))
    for command in commands[3:]:
        recipe(*command)

    assert "give --label_separator" in recipe("evaluate", "--model=runs/tickets", "--data=test.xlsx", status=2).stderr
    assert "positive_weights" in recipe(*commands[0], "--positive_weights=3", status=2).stderr


@pytest.mark.slow
@pytest.mark.usefixtures("recipe")
def test_the_references_example():
    rows = [f"{text},{tags.replace(', ', ';')}\n" for *_, text, tags in tickets(30)]
    Path("tickets.csv").write_text("text,labels\n" + "".join(rows))
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/decisions.md").read_text())
    exec(code.replace("google/bert_uncased_L-2_H-128_A-2", str(TINY_BERT)), names := {})
    header, *lines = Path("answers.csv").read_text("utf-8-sig").splitlines()
    assert header == "text,labels,probability_pets,probability_praise" and len(lines) == len(names["valid"])


@pytest.mark.slow
def test_training_stores_its_own_decisions_and_not_those_of_the_model(recipe, table_file):
    kzoo.save(classifier(["neg", "pos"], decisions={"thresholds": 0.9, "tuned": True}), "tuned")
    flags = ["--model=tuned", f"--train={table_file}", "--steps=1", "--precision=float32", "--output_dir=again"]
    done = recipe("bert_finetune", *flags, "--calibrate", "--min_confidence=0.55")
    results = json.loads(Path("again/results.json").read_text())
    assert kzoo.load("again").decisions == results["decisions"]
    assert list(results["decisions"]) == ["min_confidence", "temperature"]
    assert results["loss"] < results["before_decisions"]["loss"] and "inherit the thresholds" in done.stderr
    assert re.search(rf"0.55 \(this model\) +{results['coverage']:.3f}", done.stdout)

    done = recipe("bert_finetune", *flags, "--threshold=NEG=0.2")  # the run is finished, so this only decides anew
    assert kzoo.load("again").decisions == {"thresholds": {"neg": 0.2}} and "validation:" not in done.stderr
    assert "positive_weights" not in Path("again/run.json").read_text()


@pytest.mark.slow
def test_predict_evaluate_and_an_export_follow_the_same_flags(recipe, saved):
    true = np.array(["pos" if "good" in text else "neg" for text in TEXTS])
    Path("t.csv").write_text("text,label\n" + "".join(f"{x},{y}\n" for x, y in zip(TEXTS, true, strict=True)))
    positive = probabilities_of(kzoo.load(saved).infer(TEXTS))[:, 1]
    threshold = np.sort(positive)[20:22].mean()
    predicted = np.where(positive > threshold, "pos", "neg")
    confidences = np.where(positive > threshold, positive, 1 - positive)
    answers = confidences >= (least := np.sort(confidences)[9:11].mean())
    flags = [f"--threshold={threshold}", f"--min_confidence={least}"]

    recipe("export", f"--model={saved}", "--format=litert", "--output_dir=lite", *flags)
    for model in ([f"--model={saved}", *flags], ["--model=lite"]):
        recipe("predict", *model, "--input=t.csv", "--output=out.csv")
        rows = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
        assert [(x["input_label"], x["label"]) for x in rows] == list(
            zip(true, np.where(answers, predicted, ""), strict=True)
        )
        scores = json.loads(recipe("evaluate", *model, "--data=t.csv").stdout)
        assert scores["accuracy"] == np.mean(predicted == true) and scores["coverage"] == answers.mean()
        assert scores["selective_accuracy"] == np.mean((predicted == true)[answers])
        assert scores["roc_auc"] == pytest.approx(metrics.roc_auc_score(true, positive), abs=2e-3)
    assert '"label": null' not in recipe("predict", "--model=lite", "--input=t.csv", "--min_confidence=0").stdout


def test_the_output_never_replaces_an_input(recipe, saved, monkeypatch):
    Path("in").mkdir()
    Path("in/a.csv").write_text("text\ngood\n")
    Path("link.csv").symlink_to("in/a.csv")
    for source, output in [("in/a.csv", "./in/../in/a.csv"), ("in/*.csv", "in/a.csv"), ("in", "link.csv")]:
        done = recipe("predict", f"--model={saved}", f"--input={source}", f"--output={output}", status=2)
        assert "that this command reads" in done.stderr
    with open("in/a.csv") as redirected:
        monkeypatch.setattr(sys, "stdin", redirected)
        recipe("predict", f"--model={saved}", "--output=in/a.csv", status=2)
    assert Path("in/a.csv").read_text() == "text\ngood\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--threshold=1.5"], "from 0 to 1"),
        (["--threshold=0,3"], "takes a probability"),
        (["--threshold=spam=0.3"], "no label 'spam'"),
        (["--threshold=0.3", "--tune_thresholds"], "do not go together"),
        (["--positive_weights=balanced"], "--class_weights"),
        (["--task=regress", "--label_column=id", "--calibrate"], "--calibrate is for --task=classify"),
    ],
)
def test_bad_flags_are_refused_before_training(flags, message, recipe, saved, table_file):
    assert message in recipe("bert_finetune", f"--model={saved}", f"--train={table_file}", *flags, status=2).stderr
    assert not Path("runs").exists()


def test_a_forgotten_label_separator_is_pointed_out(recipe, saved):
    write_sheet("tickets.xlsx", [("Ticket", "Opened", "Message", "Tags"), *tickets(40)])
    done = recipe("bert_finetune", f"--model={saved}", "--train=tickets.xlsx", "--tune_thresholds", status=2)
    assert "'praise, pets' is read as one label" in done.stderr and "--label_separator=','" in done.stderr


def test_a_list_of_numbers_by_label_may_have_commas_and_equals_signs_in_its_labels():
    assert numbers_by_label("flag", "a, b=0.1,c=2", "") == {"a, b": 0.1, "c": 2}
    assert numbers_by_label("flag", "<=50K=1,>50K=3", "") == {"<=50K": 1, ">50K": 3}
    for text in ("a=", "a=0,3", "a=1,b", "a"):
        with pytest.raises(kzoo.InputError, match="--flag takes"):
            numbers_by_label("flag", text, "numbers")


@pytest.mark.slow
def test_predict_takes_an_embedders_prefixes_role_and_dimensions(recipe, saved):
    kzoo.save(model := kzoo.tasks.Embedder(classifier().backbone, toys.make_tokenizer()), "embedder")
    Path("in.txt").write_text("good\n")
    flags = ["--input=in.txt", "--query_prefix=cat ", "--passage_prefix=dog ", "--dimensions=4"]
    for role, text in ([], "cat good"), (["--role=passage"], "dog good"):
        found = json.loads(recipe("predict", "--model=embedder", *flags, *role).stdout)["embedding"]
        np.testing.assert_allclose(found, model.encode(text, dimensions=4), atol=1e-5)
    for flag in ("--query_prefix=a", "--role=query"):
        assert "Classifier" in recipe("predict", f"--model={saved}", "--input=in.txt", flag, status=2).stderr
