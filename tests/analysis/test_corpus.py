"""Token identifiability and head roles."""

import numpy as np
import pytest

import kzoo
from kzoo import analysis
from kzoo.analysis.identifiability import identify
from kzoo.io import Parse
from tests import toys


@pytest.mark.slow
@pytest.mark.parametrize("mapping", ["linear", "mlp"])
def test_a_turned_input_is_identified_and_noise_is_not(mapping):
    random = np.random.default_rng(0)
    turn, inputs = np.linalg.qr(random.normal(size=(12, 12)))[0], random.normal(size=(300, 10, 12))
    states = [np.stack([x, 3 * x @ turn + 1, random.normal(size=x.shape)]) for x in inputs]
    for rates in identify(states, mapping).values():
        assert rates[0] > 0.99 and 0.05 < rates[1] < 0.15  # one of ten, by chance
    assert identify(states, "none")["cosine"][0] < 0.3


def test_cosine_sees_through_a_change_of_length_and_l2_does_not():
    inputs = np.random.default_rng(0).normal(size=(50, 10, 12))
    rates = identify([np.stack([x, x / 100]) for x in inputs], "none")
    assert rates["cosine"] == 1 and rates["l2"] < 0.2


@pytest.fixture(scope="module")
def neighbourly():
    """Untrained, so its heads look 1 before, 1 after, 2 before and 2 after."""
    backbone = toys.backbone(layers=1, width=128, heads=4, neighbour_prior=40.0, init_std=1e-4)
    return kzoo.tasks.MaskedLM(backbone, toys.make_tokenizer())


def test_positional_heads(neighbourly):
    roles = analysis.head_roles(neighbourly, [" ".join(toys.documents(5, seed)) for seed in range(3)])
    assert [(str(x.head), x.offset, x.roles) for x in roles] == [
        (f"encoder.0.{number}", offset, ["positional"]) for number, offset in enumerate((-1, 1, -2, 2))
    ]
    assert all(x.confidence > 0.9 and abs(x.rare_share - x.rare_chance) < 0.05 for x in roles)


@pytest.mark.slow
def test_rare_and_syntactic_heads():
    """In this model, head 0 always looks at a food, and head 1 at "eats"."""
    tokenizer, foods = toys.make_tokenizer(), list(toys.ANIMALS.values())
    model = kzoo.tasks.MaskedLM(toys.backbone("bert-mini", layers=1, init_std=1e-4), tokenizer)
    table, attention = np.zeros((tokenizer.vocab_size, 16), "float32"), model.backbone.blocks[0].attention
    table[:, 3] = 1
    table[[tokenizer.token_to_id(food) for food in foods], 0] = table[tokenizer.token_to_id("eats"), 8] = 5
    model.backbone.token_embedding.embeddings.assign(table)
    attention.key.kernel.assign(np.eye(16))
    attention.query.bias.assign(9.0 * np.isin(np.arange(16), [0, 8]))

    parses = []
    for at in range(30):  # the subject stands 1, 2 or 3 words before its verb, and "playing" is two tokens
        between = ["playing", "very"][: at % 3]
        verb = 2 + len(between)
        words = ["the", "cat", *between, "eats", foods[at % 5], "the", "."]
        relations = ["det", "nsubj", *["dep"] * len(between), "root", "obj", "dep", "punct"]
        parses.append(Parse(words, [-1 if x == "root" else verb for x in relations], relations))
    rare, syntactic = analysis.head_roles(model, [" ".join(x.words) for x in parses], parses=parses)
    assert rare.roles == ["rare"] and rare.rare_share == 1 and rare.relations["obj>dependent"] == (1, 1, 30)
    assert syntactic.roles == ["syntactic"] and syntactic.relations["nsubj>governor"] == (1, 1 / 3, 30)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_survey_of_a_model_that_writes(make, name):
    model, texts = make(name), [text[:12] for text, _ in toys.reviews(12)]
    parse = Parse(["a", "cat", "eats"], [1, 2, -1], ["det", "nsubj", "root"])
    survey = analysis.survey_corpus(model, texts, parses=[parse], attributed=1)
    assert survey.correlations.shape == (len(survey.lengths), 8) and len(survey.roles) == 8
    assert survey.correlations[0].mean() > survey.correlations[-1].mean()
    np.testing.assert_allclose(survey.identifiability["l2"], analysis.token_identifiability(model, texts)["l2"])
    if name == "llama":  # a subject cannot see the verb after it
        assert {role.relations["nsubj>governor"].accuracy for role in survey.roles} == {0}
