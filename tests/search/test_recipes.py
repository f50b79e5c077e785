"""`embedder_train`, `evaluate` and `search`, as the guide to search runs them."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import kzoo
import kzoo_lite
from recipes.jobs import pruning_data
from recipes.options.common import ReadingOptions
from tests import toys
from tests.processes import ROOT, run_recipe
from tests.recipes.conftest import recipe  # noqa: F401
from tests.search.test_search import DOCUMENTS, FIXTURES, write_beir
from tests.search.test_training import embedder, triples


@pytest.fixture
def run(recipe):  # noqa: F811
    pairs = triples(60)
    rows = "".join(f"{query},{passage}\n" for query, passage in zip(pairs.queries, pairs.passages, strict=True))
    for name in ("pairs.csv", "held_out.csv"):
        Path(name).write_text("query,passage\n" + rows)
    Path("documents.csv").write_text("id,text\n" + "".join(f"d{at},{x}\n" for at, x in enumerate(DOCUMENTS)))
    model = embedder()
    kzoo.save(kzoo.tasks.MaskedLM(model.backbone, model.tokenizer), "encoder")
    return recipe


@pytest.mark.slow
def test_the_guide(run):
    kzoo.save(embedder(), "base")
    kzoo.save(kzoo.tasks.Classifier(toys.backbone("bert-tiny", layers=1), toys.make_tokenizer()), "reranker")
    guide = (ROOT / "docs/guides/search.md").read_text()
    guide = guide.replace("sentence-transformers/all-MiniLM-L6-v2", "base")
    guide = guide.replace("cross-encoder/ms-marco-MiniLM-L6-v2", "reranker")
    outputs = []
    for line in "".join(re.findall(r"(?s)```bash\n(.*?)```", guide)).replace("\\\n", " ").splitlines():
        name, *flags = shlex.split(line.partition("python -m recipes.")[2])
        outputs.append(run(name, *flags, *["--learning_rate=0.01"] * (name == "embedder_train")).stdout)
    before, report, after, _, found, reranked = outputs
    assert json.loads(after)["ndcg_at_10"] > json.loads(before)["ndcg_at_10"] and "before training" in report
    assert json.loads(found)["results"][0].keys() == {"id", "index", "document", "score"}
    assert "cosine" in json.loads(reranked)["results"][0]
    exec(re.findall(r"(?s)```python\n(.*?)```", guide)[0], {})


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "trained_on", "kept"), [([], 128, 200), (["--seq_len=150"], 150, 150)])
def test_training_on_the_start_of_each_text_leaves_an_embedder_its_length(run, flags, trained_on, kept):
    backbone = toys.backbone("bert-tiny", layers=1, max_length=256)
    kzoo.save(kzoo.tasks.Embedder(backbone, toys.make_tokenizer(), seq_len=200), "base")
    Path("long.csv").write_text("query,passage\n" + "".join(f"cat {at},{'cat ' * 160}{at}\n" for at in range(4)))
    data = "--train=long.csv", "--valid=pairs.csv"
    done = run("embedder_train", "--model=base", *data, "--steps=1", "--output_dir=run", *flags)
    assert f"longer than {trained_on} tokens" in done.stderr
    assert kzoo.load("run").seq_len == kept


@pytest.mark.slow
def test_a_run_with_every_feature_resumes_to_the_same_weights(run):
    write_beir(Path("set"))
    flags = ["--model=encoder", "--train=set", "--valid=set", "--batch_size=4", "--accumulate=2", "--lora_rank=2"]
    flags += ["--mine_negatives=1", "--matryoshka=4,8", "--query_prefix=good ", "--steps=4", "--checkpoint_every=2"]
    assert "cut to 4" in run("embedder_train", *flags, "--output_dir=run").stdout
    *_, last = later = sorted(Path("run/checkpoints").glob("step-*[34]"))
    expected = toys.weights_of(kzoo.load(last))
    for checkpoint in later:
        shutil.rmtree(checkpoint)
    assert "Resuming from step 2" in run("embedder_train", *flags, "--output_dir=run").stderr
    toys.assert_same_weights(toys.weights_of(model := kzoo.load(last)), expected)
    assert (model.query_prefix, model.default_role, tuple(model.matryoshka)) == ("good ", "query", (4, 8))
    assert json.loads(run("evaluate", "--model=run", "--data=set", "--dimensions=4").stdout)["passages"] == 30
    trained = kzoo.load("run")
    trained.dimensions = 4
    expected = trained.score_data(kzoo.io.read_beir("set", split="dev"))
    assert json.loads(Path("run/results.json").read_text())["dimensions"]["4"] == pytest.approx(expected)


@pytest.mark.slow
def test_two_workers_give_the_weights_of_one(run):
    flags = [
        "--model=encoder",
        "--train=pairs.csv",
        "--batch_size=8",
        "--steps=4",
        "--dropout=0",
        "--precision=float32",
    ]
    flags += ["--valid_every=4", "--learning_rate=0.003"]
    run("embedder_train", *flags, "--output_dir=one")
    done = run_recipe("launch", "--workers=2", "--", "embedder_train", *flags, f"--output_dir={Path('two').resolve()}")
    assert done.returncode == 0, done.stderr
    toys.assert_same_weights(*(toys.weights_of(kzoo.load(name)) for name in ("two", "one")), atol=1e-4)


def test_bad_flags_are_refused_early(run):
    for flags, message in [
        (["--train=pairs.csv"], "Give --model"),
        (["--model=encoder"], "Give --train"),
        (["--model=encoder", "--train=pairs.csv", "--matryoshka=4,99"], "cannot be cut to 99"),
        (["--model=encoder", "--train=pairs.csv", "--best_metric=spearman"], "without scores"),
    ]:
        assert message in run("embedder_train", *flags, status=2).stderr
    assert "no index" in run("search", f"--model={FIXTURES / 'index_1/model'}", "--index=none", status=2).stderr


def test_a_batch_whose_cosines_cannot_fit_is_refused_whatever_accumulate_is(run, monkeypatch):
    Path("many.csv").write_text("query,passage\n" + "".join(f"cat {at},milk {at}\n" for at in range(5000)))
    real = os.sysconf
    monkeypatch.setattr(
        os, "sysconf", lambda name: 2**27 // real("SC_PAGE_SIZE") if "PHYS" in str(name) else real(name)
    )
    flags = "--model=encoder", "--train=many.csv", "--batch_size=4096", "--accumulate=512"
    assert "queries with its 4,096 passages" in run("embedder_train", *flags, status=2).stderr


def test_search_takes_a_litert_export(run):
    folder = FIXTURES / "lite_2/embedder"
    found = json.loads(run("search", f"--model={folder}", "--corpus=documents.csv", "--query=a film").stdout)
    encode = kzoo_lite.load(folder).encode
    cosines = np.sort(encode(DOCUMENTS, "passage") @ encode("a film", "query"))[::-1]
    np.testing.assert_allclose([result["score"] for result in found["results"]], cosines[:3], atol=1e-5)


def test_pruning_reads_the_texts_with_the_prefix_that_gave_their_targets(run):
    model = kzoo.load(FIXTURES / "format_2/tasks/embedder/model")
    data = pruning_data._on_own_vectors(model, ["documents.csv"] * 2, ReadingOptions(), 4, 0)
    inputs, targets, _ = next(iter(data.batches))
    np.testing.assert_allclose(model(inputs), targets, atol=1e-5)
