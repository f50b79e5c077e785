"""The recipes on models in Transformers' format."""

import json
from pathlib import Path

import pytest

import kzoo
from tests import toys

FIXTURES = Path(__file__).parent.parent / "fixtures" / "huggingface"
QUICKLY = ["--steps=60", "--learning_rate=0.02", "--dropout=0", "--valid_every=60", "--output_dir=run"]


@pytest.mark.slow
def test_an_answerer_is_fine_tuned_on_rows_of_any_length(recipe):
    def paragraph(animal, food, filler):
        context = f"{'the film was good . ' * filler}the {animal} eats {food} ."
        answers = [{"text": food, "answer_start": context.index(food)}]
        return {"context": context, "qas": [{"id": context, "question": f"the {animal} eats", "answers": answers}]}

    paragraphs = [paragraph(*pair, filler) for pair in toys.ANIMALS.items() for filler in range(3)]
    Path("squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    flags = ["--task=answer", "--train=squad.json", "--valid=squad.json", *QUICKLY, "--steps=150", "--valid_every=150"]
    recipe("bert_finetune", f"--model={FIXTURES}/distilbert", *flags)
    assert json.loads(recipe("evaluate", "--model=run", "--data=squad.json").stdout)["exact_match"] == 1


@pytest.mark.slow
def test_a_tagger_is_fine_tuned_scored_and_asked(recipe):
    lines = (
        f"{word}\t{'B-PET' if word in ('cat', 'dog') else 'O'}\n" + "\n" * (word == ".")
        for text in toys.documents(20)
        for word in text.split()
    )
    Path("train.conll").write_text("".join(lines))
    done = recipe(
        "bert_finetune",
        f"--model={FIXTURES}/distilbert",
        "--task=tag",
        "--train=train.conll",
        "--valid=train.conll",
        *QUICKLY,
        "--steps=200",
        "--valid_every=200",
    )
    assert "fresh head" in done.stderr and "PET" in done.stdout
    assert json.loads(recipe("evaluate", "--model=run", "--data=train.conll").stdout)["f1"] == 1
    Path("in.txt").write_text("  the DOG eats bones .\n\n")
    first, second = map(json.loads, recipe("predict", "--model=run", "--input=in.txt").stdout.splitlines())
    assert [(span["text"], span["start"]) for span in first["spans"]] == [("DOG", 6)] and second == {"spans": []}


@pytest.mark.slow
def test_an_answerer_is_fine_tuned_scored_and_asked(recipe):
    contexts = [("the " * number + f"{food} eats", food) for number in range(10) for food in ("milk", "grass")]
    rows = [{"question": "a cat", "context": context, "answers": [{"text": food}]} for context, food in contexts]
    Path("train.json").write_text(json.dumps(rows))
    done = recipe(
        "bert_finetune", f"--model={FIXTURES}/distilbert_answerer", "--task=answer", "--train=train.json", *QUICKLY
    )
    scores = json.loads(recipe("evaluate", "--model=run", "--data=train.json").stdout)
    assert "fresh head" not in done.stderr and scores["exact_match"] == scores["f1"] == 1 and scores["loss"] < 0.5
    assert (
        json.loads(recipe("predict", "--model=run", "--input=train.json").stdout.splitlines()[1])["answer"] == "grass"
    )


@pytest.mark.slow
def test_pretraining_goes_on_with_new_words_and_goes_back(recipe, corpus_file):
    flags = [
        f"--model={FIXTURES}/roberta",
        f"--train={corpus_file}",
        "--add_words=3",
        "--seq_len=16",
        "--set=max_length=16",
    ]
    done = recipe("bert_pretrain", *flags, *QUICKLY)
    results = json.loads(Path("run/results.json").read_text())
    assert results["loss"] < results["starting_loss"] - 1 and "Adding 3 words" in done.stderr and "AdamW" in done.stderr
    assert "This is <mask> first" in done.stdout
    recipe("export", "--model=run", "--format=huggingface", "--output_dir=out")
    assert kzoo.load("out").tokenizer.vocab_size == 283 and "--add_words=3" in Path("out/README.md").read_text()


@pytest.mark.slow
def test_a_translator_is_fine_tuned_with_its_prefix(recipe):
    Path("pairs.tsv").write_text(
        "".join(f"{a} eats {b}\t{b[::-1]} ß\n" for a in toys.ANIMALS for b in ("milk", "seeds"))
    )
    flags = [f"--model={FIXTURES}/marian", "--train=pairs.tsv", "--valid=pairs.tsv", "--source_prefix=>>de<< "]
    recipe("translator_train", *flags, *QUICKLY, "--set=averaged_checkpoints=1", "--steps=100", "--valid_every=100")
    results = json.loads(Path("run/results.json").read_text())
    assert (
        results["chrf"] == 100 and json.loads(Path("run/config.json").read_text())["task"]["source_prefix"] == ">>de<< "
    )


def test_class_numbers_stand_for_a_published_models_labels(recipe):
    Path("test.tsv").write_text("text\tlabel\na cat\t2\nthe dog\t0\n")
    done = recipe("evaluate", f"--model={FIXTURES}/bert_sharded_half", "--data=test.tsv")
    assert "2 is maybe" in done.stderr and json.loads(done.stdout)["by_class"]["maybe"]["rows"] == 1


def test_flags_that_do_not_apply_are_refused(recipe, pretraining):
    assert "--add_words needs a --model" in recipe("bert_pretrain", *pretraining, "--add_words=2", status=2).stderr
    assert "--windows does not apply" in recipe("predict", f"--model={FIXTURES}/gpt2", "--windows=2", status=2).stderr
    assert "cannot train" in recipe("bert_pretrain", f"--model={FIXTURES}/t5", pretraining[0], status=2).stderr


@pytest.mark.slow
def test_an_export_prints_its_commands_and_counts_its_versions(recipe):
    Path("saved_models/a/4").mkdir(parents=True)
    Path("rows.csv").write_text("question,context\na cat,the cat eats milk\n")
    done = recipe(
        "export", f"--model={FIXTURES}/distilbert_answerer", "--output_dir=saved_models/a", "--examples=rows.csv"
    )
    for words in (
        "Version 5",
        "0 of 1 differ",
        f"--model_config_file={Path.cwd()}/saved_models/models.config",
        "/v1/models/a:predict",
    ):
        assert words in done.stdout
    assert '{"instances": [{"question": "a cat", "context": "the cat eats milk"}]}' in done.stdout
    flags = [f"--model={FIXTURES}/gpt2", "--output_dir=out"]
    assert "--int8 is for a SavedModel" in recipe("export", *flags, "--format=huggingface", "--int8", status=2).stderr
