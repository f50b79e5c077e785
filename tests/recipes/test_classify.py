import json
from pathlib import Path

import numpy as np
import pytest

import kzoo
from tests import toys

QUICK = ["--learning_rate=0.01", "--precision=float32", "--batch_size=16"]


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def answers(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture(scope="module")
def classifier(table_file, tmp_path_factory):
    from recipes import classifier_train

    path = tmp_path_factory.mktemp("classifier")
    flags = [f"--train={table_file}", *toys.TINY_FLAGS, *QUICK, "--steps=300", "--patience=3", "--valid_every=10"]
    # One label is wrong, so the validation loss turns upward once the model is sure.
    rows = [*toys.reviews(12), next((text, "neg") for text, label in toys.reviews(12) if label == "pos")]
    valid = tmp_path_factory.mktemp("valid") / "valid.tsv"
    valid.write_text("text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows))
    assert classifier_train.main([*flags, f"--valid={valid}", "--seq_len=12", f"--output_dir={path}"]) == 0
    return path


@pytest.mark.slow
def test_it_stops_early_keeps_the_best_and_stays_stopped(recipe, classifier):
    rows = [json.loads(line) for line in (classifier / "metrics.jsonl").read_text().splitlines()]
    best, first = max(rows, key=lambda row: (row["val_f1"], -row["val_loss"])), results(classifier)
    assert first["step"] == best["step"] == rows[-1]["step"] - 30
    assert first["loss"] == best["val_loss"] and first["confusion_matrix"] == [[6, 1], [0, 6]]
    done = recipe("classifier_train", f"--flagfile={classifier}/flags.txt")
    assert results(classifier) == first and "validation:" not in done.stderr
    assert all(word in done.stdout for word in ("accuracy", "matthews", "precision", "recall", "Confusion matrix"))


@pytest.mark.slow
def test_predict_keeps_rows_in_order_and_reports_cuts(recipe, classifier):
    Path("in.csv").write_text('id,text,label\n1,good,x\n2,,y\n"\u2028",bad ' + "the " * 20 + ",z\n")
    done = recipe("predict", f"--model={classifier}", "--input=in.csv", "--keep_columns=id,label")
    rows = answers(done)
    assert [(row["id"], row["input_label"]) for row in rows] == [("1", "x"), ("2", "y"), ("\u2028", "z")]
    assert rows[0]["label"] == "pos" and "1 of 3 texts are longer than 12 tokens" in done.stderr


@pytest.mark.slow
def test_evaluate_takes_a_table_or_aligned_files(recipe, classifier, table_file):
    texts, labels = zip(*toys.reviews(120), strict=True)
    Path("a.txt").write_text("\n".join(texts))
    Path("b.txt").write_text("\n".join(labels).upper())
    [table] = answers(recipe("evaluate", f"--model={classifier}", f"--data={table_file}"))
    assert answers(recipe("evaluate", f"--model={classifier}", "--data=a.txt", "--reference=b.txt")) == [table]
    predicted = [result["label"] for result in kzoo.load(classifier).infer(texts)]
    assert table["accuracy"] == np.mean(np.array(predicted) == labels) > 0.9


@pytest.mark.slow
def test_fine_tuning_with_seeds_frozen_blocks_and_class_weights(recipe, pretrained):
    animals = list(toys.ANIMALS)
    Path("t.tsv").write_text(
        "text\tlabel\n" + "".join(f"the {a} {n}\t{'NA' if a == 'cat' else 0}\n" for a in animals for n in range(12))
    )
    flags = [
        "--freeze=0",
        "--layer_decay=0.8",
        "--class_weights=balanced",
        "--best_metric=loss",
        "--steps=40",
        "--seeds=2",
    ]
    done = recipe("bert_finetune", f"--model={pretrained}", "--train=t.tsv", *QUICK, *flags)
    found, model = results("runs/bert_finetune"), kzoo.load("runs/bert_finetune")
    losses = found["seeds"]["loss"]
    assert found["loss"] == min(losses["values"]) < max(losses["values"])
    assert losses["std"] == pytest.approx(np.std(losses["values"], ddof=1)) and "±" in done.stdout
    assert [row["label"] for row in model.infer(["the cat", "the dog"])] == ["NA", "0"] and "fresh head" in done.stderr
    before, after = toys.weights_of(kzoo.load(pretrained).backbone), toys.weights_of(model.backbone)
    assert [name for name in before if np.array_equal(before[name], after[name])] == [
        "token_embedding.embeddings",
        "embedding_norm.scale",
    ]


@pytest.mark.slow
def test_fine_tuning_a_classifier_keeps_its_head(recipe, classifier, table_file):
    done = recipe("bert_finetune", f"--model={classifier}", f"--train={table_file}", "--steps=1", "--cpu_replicas=2")
    assert "fresh head" not in done.stderr and results("runs/bert_finetune")["accuracy"] == 1


@pytest.mark.slow
def test_train_weights_decide_between_sources_that_disagree(recipe):
    Path("few.csv").write_text("text,label\n" + "a film,yes\n" * 4)
    Path("many.csv").write_text("text,label\n" + "a film,no\n" * 12)
    flags = ["--train=many.csv,few.csv", "--train_weights=1,3", "--valid=few.csv", "--steps=60", "--valid_every=60"]
    recipe("classifier_train", *flags, *toys.TINY_FLAGS, *QUICK, "--dropout=0")
    assert kzoo.load("runs/classifier_train").infer("a film")[0]["probabilities"]["yes"] == pytest.approx(
        0.75, abs=0.03
    )


@pytest.mark.slow
def test_regression_on_pairs(recipe):
    rows = [f"{text};a film;{'4,5' if label == 'pos' else 1}\n" for text, label in toys.reviews(100)]
    Path("t.csv").write_text("sentence1;sentence2;score\n" + "".join(rows))
    done = recipe(
        "classifier_train",
        "--train=t.csv",
        "--task=regress",
        *toys.TINY_FLAGS,
        *QUICK,
        "--steps=100",
        "--best_metric=mse",
    )
    assert results("runs/classifier_train")["pearson"] > 0.9 and "spearman" in done.stdout
    Path("in.txt").write_text("the film was very good\ta film\n")
    [row] = answers(recipe("predict", "--model=runs/classifier_train", "--input=in.txt"))
    assert row["score"] == pytest.approx(4.5, abs=0.7)


@pytest.mark.slow
def test_several_labels_over_windows(recipe):
    rows = [
        {"text": f"{n} the film was {a} and {b}", "labels": sorted({a, b})}
        for a in ("cat", "dog")
        for b in ("cat", "cow")
        for n in range(10)
    ]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe("classifier_train", "--train=t.jsonl", *toys.TINY_FLAGS, *QUICK, "--steps=100", "--seq_len=6", "--windows=2")
    assert results("runs/classifier_train")["micro_f1"] == 1
    assert kzoo.load("runs/classifier_train").infer("3 the film was dog and cow")[0]["labels"] == ["cow", "dog"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--valid=other.csv"], "meh"),
        (["--train=other.csv"], "meh"),
        (["--label_column=stars"], "id, text, label"),
        (["--best_metric=pearson"], "matthews"),
        (["--class_weights=pos"], "spam=5"),
        (["--class_weights=maybe=2"], "maybe"),
        (["--freeze=9"], "1 blocks"),
        (["--layer_decay=2"], "layer_decay"),
        (["--set=width=64"], "misshapen"),
        (["--model="], "Give --model"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(flags, message, recipe, pretrained, table_file):
    Path("other.csv").write_text("text,label\na film,meh\na plot,meh\n")
    assert message in recipe("bert_finetune", f"--model={pretrained}", f"--train={table_file}", *flags, status=2).stderr
    assert not Path("runs").exists()
