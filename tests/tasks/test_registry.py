"""Tasks that are written outside kzoo."""

import importlib
import json
import re
import sys

import keras
import pytest

import kzoo
from kzoo.serving.session import Served
from kzoo.tasks import Classifier, registry
from recipes import evaluate, export
from tests import toys
from tests.processes import ROOT


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    before = dict(registry.TASKS)
    yield
    registry.TASKS.clear()
    registry.TASKS.update(before)
    sys.modules.pop("ratings", None)


@pytest.mark.slow
def test_the_documented_task_trains_loads_scores_and_exports(tokenizer, tmp_path, monkeypatch, capsys):
    definition, training = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/adding_a_task.md").read_text())
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "ratings.py").write_text(definition)
    rows = [(text, 5 if label == "pos" else 1) for text, label in toys.reviews(64)]
    (tmp_path / "train.csv").write_text("text,label\n" + "".join(f"{text},{stars}\n" for text, stars in rows))
    kzoo.save(kzoo.tasks.MaskedLM(toys.backbone(layers=1), tokenizer), "runs/bert")
    names = {}
    exec(
        training.replace("compile()", "compile(learning_rate=0.05)").replace("epochs=3", "epochs=15, verbose=0"), names
    )
    expected = names["model"].infer(["a good film", "a bad film"])
    assert expected[0]["rating"] > 4 and expected[1]["rating"] < 2

    del registry.TASKS["rater"], sys.modules["ratings"]
    with pytest.raises(kzoo.InputError, match=r"no task 'rater'.*import the code that registers it"):
        kzoo.load("runs/rater")
    capsys.readouterr()
    assert evaluate.main(["--imports=ratings", "--model=runs/rater", "--data=train.csv"]) == 0
    scores, loaded = json.loads(capsys.readouterr().out), kzoo.load("runs/rater")
    assert type(loaded) is importlib.import_module("ratings").Rater
    errors = [abs(x["rating"] - stars) for x, (_, stars) in zip(loaded.infer([x for x, _ in rows]), rows, strict=True)]
    assert scores["rows"] == 64 and scores["mae"] == pytest.approx(sum(errors) / 64, abs=1e-4)

    assert export.main(["--imports=ratings", "--model=runs/rater", "--output_dir=saved_models/rater"]) == 0
    served = Served("saved_models/rater/1")(text=["a good film", "a bad film"])
    assert served["rating"].tolist() == pytest.approx([x["rating"] for x in expected], abs=1e-4)
    assert kzoo.analysis.integrated_gradients(loaded, "a good film").scores.argmax() == 2


class Fixed(Classifier):
    def __init__(self, backbone, tokenizer=None, *, margin=0.1, **kwargs):
        super().__init__(backbone, tokenizer, ["neg", "pos"], **kwargs)
        self.margin = margin


class Passing(Classifier):
    def __init__(self, *args, margin=0.1, **kwargs):
        super().__init__(*args, **kwargs)
        self.margin = margin


@pytest.mark.parametrize(("task", "labels"), [(Fixed, []), (Passing, [["neg", "pos"]])])
def test_a_subclass_loads_as_itself_with_all_its_settings(task, labels, tokenizer, table_file, tmp_path):
    model = kzoo.tasks.register(task)(toys.backbone(layers=1), tokenizer, *labels, margin=0.5, pooling="attention")
    model.seq_len, model.paired = 9, False  # as `fit` would
    assert model.kind == task.__name__.lower()
    assert model._check(kzoo.data.classification(table_file, tokenizer))  # its base class's data suits it
    kzoo.save(model, tmp_path / "folder")
    model.save(tmp_path / "model.keras")
    for loaded in (kzoo.load(tmp_path / "folder"), keras.saving.load_model(tmp_path / "model.keras")):
        assert type(loaded) is task
        assert (loaded.margin, loaded.labels, loaded.seq_len, loaded.paired) == (0.5, ["neg", "pos"], 9, False)
        toys.assert_same_weights(toys.weights_of(loaded), toys.weights_of(model))


def test_a_subclass_that_is_not_registered_is_saved_with_a_warning(tokenizer, tmp_path, caplog):
    kzoo.save(type("Unlisted", (Classifier,), {})(toys.backbone(layers=1), tokenizer, ["a", "b"]), tmp_path)
    assert "Unlisted is not registered" in caplog.text and type(kzoo.load(tmp_path)) is Classifier


def test_a_name_or_a_kind_that_is_taken_is_refused():
    for name, members in (("Classifier", {"kind": "mine"}), ("Mine", {"kind": "tagger"})):
        with pytest.raises(kzoo.InputError, match="of its own"):
            kzoo.tasks.register(type(name, (Classifier,), members))
    with pytest.raises(kzoo.InputError, match="takes a subclass"):
        kzoo.tasks.register(keras.Model)
