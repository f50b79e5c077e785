"""Reading pairs and BEIR's folders, the scores of a ranking, mining, and the retriever."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import pytrec_eval
from hypothesis import given, settings
from hypothesis import strategies as st

import kzoo
from kzoo import InputError
from kzoo.io import Examples, ReadOptions, TextPairs, read_beir, read_pairs
from kzoo.tasks import Classifier, Retriever
from kzoo.training.retrieval_scores import retrieval_scores
from tests import toys
from tests.search.test_training import embedder, triples, unit

FIXTURES = Path(__file__).parent.parent / "fixtures"
QUERIES = ["Where is the station?", "What do cats drink?", "Who eats the bones?"]
PASSAGES = ["It is by the river.", "They like milk, mostly.", "The dog eats them."]
NEGATIVES = ["It rains all day.", "Birds like seeds.", "Cows eat the grass."]
DOCUMENTS = [f"{animal} eats {food} {word}" for animal, food in toys.ANIMALS.items() for word in toys.FILLER[:6]]


@pytest.fixture(scope="module")
def model():
    return embedder(query_prefix="good ", passage_prefix="bad ")


def tsv(path, *columns):
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in zip(*columns, strict=True)))
    return path


@pytest.mark.parametrize(
    "names",
    [
        ("query", "passage", "negative"),
        ("Anchor", "Positive", "negative_1"),
        ("question", "answer", "hard_negatives"),
        ("summary", "dialogue", "neg"),
    ],
)
def test_usual_names_are_found_in_any_order(names, tmp_path):
    columns = [[name, *texts] for name, texts in zip(names, (QUERIES, PASSAGES, NEGATIVES), strict=True)]
    file = tsv(tmp_path / "a.tsv", ["id", 1, 2, 3], *columns[::-1], ["year", 1999, 2004, 2001])
    assert read_pairs(file) == TextPairs(QUERIES, PASSAGES, NEGATIVES)


def test_other_forms_of_pairs(tmp_path, caplog):
    assert read_pairs(tsv(tmp_path / "a.tsv", QUERIES, PASSAGES, NEGATIVES)) == TextPairs(QUERIES, PASSAGES, NEGATIVES)
    aligned = [tsv(tmp_path / "a.en", QUERIES), tsv(tmp_path / "a.de", PASSAGES)]
    assert read_pairs(aligned) == read_pairs({"en": QUERIES, "de": PASSAGES}) == TextPairs(QUERIES, PASSAGES)
    rows = [
        {"query": "q 1", "pos": ["a", "b"], "neg": ["c", "a", {"title": "T", "text": "d"}]},
        {"query": "q 2", "pos": [], "neg": ["c"]},
    ]
    (file := tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with caplog.at_level(logging.WARNING, "kzoo"):
        assert read_pairs(file) == TextPairs(["q 1"] * 2, ["a", "b"], [("c", "T d")] * 2)
    assert "line 2 (no passage)" in caplog.text
    table = {"x": QUERIES, "y": PASSAGES, "z": NEGATIVES}
    named = read_pairs(table, ReadOptions(text_column="z", pair_column="x"), negative_columns=["y"])
    assert named == TextPairs(NEGATIVES, QUERIES, PASSAGES)


def test_scores_are_never_dropped_or_guessed():
    scored = {"query": QUERIES, "passage": PASSAGES, "score": [0.5, 3, 1]}
    assert read_pairs(scored) == Examples(QUERIES, PASSAGES, [0.5, 3, 1], "number", [])
    assert read_pairs(scored, ReadOptions(source_column="query")) == TextPairs(QUERIES, PASSAGES)
    for table, message in [
        ({"premise": QUERIES, "hypothesis": PASSAGES, "label": ["yes", "no", "yes"]}, "not numbers"),
        ({"question": QUERIES, "context": PASSAGES, "answer": NEGATIVES}, "--pair_column=context, or"),
        ({"x": QUERIES, "y": PASSAGES, "z": NEGATIVES}, "--text_column=x --pair_column=y"),
        ({"text": QUERIES}, "one column"),
    ]:
        with pytest.raises(InputError, match=message):
            read_pairs(table)


def trec_scores(qrels, run):
    names = {"recall_1": "recall_at_1", "recall_10": "recall_at_10", "recall_100": "recall_at_100"}
    names |= {"ndcg_cut_10": "ndcg_at_10"}
    found = pytrec_eval.RelevanceEvaluator(qrels, {"recall.1,10,100", "ndcg_cut.10"}).evaluate(run)
    top = {query: dict(sorted(own.items(), key=lambda x: -x[1])[:10]) for query, own in run.items()}
    ranks = pytrec_eval.RelevanceEvaluator(qrels, {"recip_rank"}).evaluate(top)
    scores = {ours: np.mean([own[theirs] for own in found.values()]) for theirs, ours in names.items()}
    return scores | {"mrr_at_10": np.mean([own["recip_rank"] for own in ranks.values()])}


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.integers(1, 150), st.integers(0, 10**6))
def test_the_scores_are_those_of_trec_eval(queries, passages, seed):
    random = np.random.default_rng(seed)
    rankings = [random.permutation(passages).tolist() for _ in range(queries)]
    relevance = [
        {int(at): int(random.integers(-1, 4)) for at in random.integers(0, passages, 20)} | {0: 2} for _ in rankings
    ]
    qrels = {str(query): {str(at): grade for at, grade in own.items()} for query, own in enumerate(relevance)}
    run = {str(query): {str(at): -float(rank) for rank, at in enumerate(own)} for query, own in enumerate(rankings)}
    assert retrieval_scores(rankings, relevance) == pytest.approx(trec_scores(qrels, run))


def write_beir(folder):
    (folder / "qrels").mkdir(parents=True)
    corpus = [{"_id": f"d{at}", "title": x[:3], "text": x[4:], "metadata": {}} for at, x in enumerate(DOCUMENTS)]
    queries = [{"_id": str(at), "text": text} for at, text in enumerate(toys.ANIMALS)]
    for name, rows in (("corpus", corpus), ("queries", queries)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    qrels = {str(at): {f"d{6 * at}": 2, f"d{6 * at + 1}": 1, "d29": 0} for at in range(4)}
    lines = "".join(f"{query}\t{key}\t{grade}\r\n" for query, own in qrels.items() for key, grade in own.items())
    for split in ("train", "dev", "test"):
        (folder / f"qrels/{split}.tsv").write_text("query-id\tcorpus-id\tscore\r\n" + lines)
    return corpus, queries, qrels


def test_a_beir_folder_is_scored_as_trec_eval_scores_it(model, tmp_path):
    corpus, queries, qrels = write_beir(tmp_path / "set")
    passages = model.encode([f"bad {row['title']} {row['text'].strip()}" for row in corpus])
    cosines = model.encode([f"good {row['text']}" for row in queries]) @ passages.T
    run = {key: {f"d{at}": float(x) for at, x in enumerate(cosines[int(key)])} for key in qrels}
    expected = trec_scores(qrels, run) | {"rows": 4, "passages": 30}
    assert model.score_data(model.read_data(tmp_path / "set")) == pytest.approx(expected)
    archive = shutil.make_archive(tmp_path / "all", "gztar", tmp_path, "set")
    assert read_beir(f"{archive}/set") == read_beir(tmp_path / "set/qrels/dev.tsv") == read_beir(tmp_path / "set")
    assert len(pairs := read_beir(tmp_path / "set").pairs()) == 8 and len(pairs.negatives[0]) == 1
    for text in ("0 0 d1 2\n\n", "Grades\n\nscore;corpus-id;query-id;note\n2;d1;0;x\n"):
        (tmp_path / "set/qrels/dev.tsv").write_text(text)
        assert read_beir(tmp_path / "set", split="dev").relevance == [{1: 2}]
    with pytest.raises(InputError, match=r"one qrels/other\.tsv"):
        read_beir(tmp_path / "set", split="other")
    (tmp_path / "set/queries.jsonl").unlink()
    with pytest.raises(InputError, match=r"no queries\.jsonl"):
        read_beir(tmp_path / "set")


def test_encode(model):
    texts = ["cat", "the dog eats"]
    vectors = model.encode(texts, "query")
    assert vectors.dtype == np.float32 and model.encode([]).shape == (0, 16) and model.encode("cat").shape == (16,)
    np.testing.assert_allclose(vectors, model.encode(["good " + text for text in texts]), atol=1e-6)
    np.testing.assert_allclose(vectors, [x["embedding"] for x in model.infer(texts, role="query")], atol=1e-6)
    np.testing.assert_allclose(model.encode(texts, "query", dimensions=4), unit(vectors[:, :4]), atol=1e-6)


def test_mined_negatives_are_the_nearest_below_the_margin(model):
    pairs = triples()
    mined = model.mine_negatives(pairs, 2, passages=DOCUMENTS, margin=0.01)
    texts = list({*pairs.passages, *DOCUMENTS, *(text for own in pairs.negatives for text in own)})
    cosines = model.encode(pairs.queries, "query") @ model.encode(texts, "passage").T
    for query, earlier, found, own in zip(pairs.queries, pairs.negatives, mined.negatives, cosines, strict=True):
        cosine = dict(zip(texts, own, strict=True))
        limit = 0.99 * min(cosine[x] for other, x in zip(pairs.queries, pairs.passages, strict=True) if other == query)
        allowed = sorted((x for x in texts if cosine[x] <= limit and x not in earlier), key=cosine.get, reverse=True)
        assert found == (*earlier, *allowed[:2])
    assert sum(map(len, mined.negatives)) > sum(map(len, pairs.negatives)) + 20


@pytest.mark.parametrize("approximate", [False, True])
def test_documents_are_found_and_their_index_is_saved(model, approximate, tmp_path):
    metadata = [{"id": f"d{at}", "score": at} for at in range(len(DOCUMENTS))]
    retriever = Retriever(model, DOCUMENTS, metadata=metadata, approximate=approximate)
    found = retriever.search(["cat", "dog bones"], 4)
    for own, cosines in zip(
        found, model.encode(["good cat", "good dog bones"]) @ model.encode(DOCUMENTS, "passage").T, strict=True
    ):
        np.testing.assert_allclose([x["score"] for x in own], np.sort(cosines)[:-5:-1], atol=1e-3)
        for result in own:
            at = result["index"]
            expected = {"id": f"d{at}", "input_score": at, "index": at, "document": DOCUMENTS[at]}
            assert result == expected | {"score": pytest.approx(cosines[at], abs=1e-3)}
    assert retriever.search([]) == [] and len(retriever.search("cat", 100)) == 30
    Retriever(model, ["cat"], approximate=not approximate).save(tmp_path)
    retriever.save(tmp_path)
    assert len(list(tmp_path.glob("vectors.*"))) == 1
    assert Retriever.load(tmp_path, model).search(["cat", "dog bones"], 4) == found


def test_an_index_refuses_another_model_damage_and_users_files(model, tmp_path, monkeypatch):
    (retriever := Retriever(model, DOCUMENTS)).save(tmp_path / "index")
    with monkeypatch.context() as patch, pytest.raises(InputError, match="another model"):
        patch.setattr(model, "passage_prefix", "good " * 9)
        Retriever.load(tmp_path / "index", model)
    (tmp_path / "index/entries.json").write_text("[]")
    with pytest.raises(InputError, match=r"entries\.json is missing or damaged"):
        Retriever.load(tmp_path / "index", model)
    with pytest.raises(InputError, match="in the way"):
        retriever.save(tmp_path / "index")


def test_long_documents_are_reported_when_indexed_and_not_when_loaded(model, tmp_path, caplog):
    Retriever(model, [*DOCUMENTS[:8], "cat " * 200]).save(tmp_path)
    assert "1 of 9 texts are longer" in caplog.text
    caplog.clear()
    Retriever.load(tmp_path, model)
    assert not caplog.records


def test_the_stored_indexes_open():
    stored = kzoo.load(FIXTURES / "index_1/model")
    for name in ("exact", "approximate"):
        (best,) = Retriever.load(FIXTURES / "index_1" / name, stored).search(DOCUMENTS[7], 1)
        assert best["document"] == DOCUMENTS[7] and best["id"] == 7


def test_a_reranker_orders_the_nearest_documents(model):
    reranker = Classifier(toys.backbone("bert-tiny", layers=1, init_std=0.5), model.tokenizer)
    nearest = Retriever(model, DOCUMENTS).search("cat", 8)
    scores = [x["score"] for x in reranker.infer([("cat", x["document"]) for x in nearest])]
    found = Retriever(model, DOCUMENTS, reranker=reranker).search("cat", 3, candidates=8)
    assert [(x["index"], x["cosine"]) for x in found] == [
        (nearest[at]["index"], nearest[at]["score"]) for at in np.argsort(scores)[:-4:-1]
    ]


def test_many_questions_with_one_answer_hide_no_other(model):
    found = Retriever(model, [(text, "same") for text in DOCUMENTS] + [("it", "other")]).search(DOCUMENTS[0], 2)
    assert [x["answer"] for x in found] == ["same", "other"]
