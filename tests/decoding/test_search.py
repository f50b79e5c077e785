"""Search on a toy model, against plain Python."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from kzoo import InputError
from kzoo.decoding import Options, search
from kzoo.decoding.beams import Beams, best_extensions
from kzoo.decoding.options import settle

SIZE, END, STATES = 4, 0, 101


class Toy:
    """The next token depends on the whole text, through a hash that only a well-kept state gets right."""

    rows = 0

    def __init__(self, seed=0, end_bias=0.0):
        logits = 1.5 * np.random.default_rng(seed).normal(size=(STATES, SIZE)) + end_bias * (np.arange(SIZE) == END)
        self.table, self.steps = tf.nn.log_softmax(logits.astype("float32")).numpy(), 0

    def log_probs(self, text):
        return self.table[self.hash(text)]

    def hash(self, text):
        state = 0
        for index, token in enumerate(text):
            state = (7 * state + token + index + 1) % STATES
        return state

    def score(self, prompt, new, length_penalty=0.0):
        total = sum(self.log_probs([*prompt, *new[:at]])[token] for at, token in enumerate(new))
        return total / ((5 + len(new)) / 6) ** length_penalty

    def step(self, ids, index, state, context):
        self.steps, self.rows = self.steps + 1, self.rows + (ids.shape[0] or 0)
        state = (7 * state + ids + index + 1) % STATES
        return tf.gather(self.table, state), state

    def search(self, prompts, **options):
        state = tf.constant([self.hash(prompt) for prompt in prompts], tf.int32)
        ragged = tf.ragged.constant(prompts, tf.int32, ragged_rank=1)

        def prefill(inputs, max_length):
            return tf.gather(self.table, inputs), {}, inputs

        found = search(prefill, self.step, state, ragged, Options(**options), end_id=END)
        texts = [[[t for t in text if t >= 0] for text in row] for row in found["token_ids"].numpy().tolist()]
        assert found["lengths"].numpy().tolist() == [[len(text) for text in row] for row in texts]
        return texts, found["scores"].numpy()

    def greedy(self, prompt, limit, change=lambda log_probs, text: log_probs):
        text = list(prompt)
        while len(text) < len(prompt) + limit and (token := int(np.argmax(change(self.log_probs(text), text)))) != END:
            text.append(token)
        return text[len(prompt) :]


PROMPTS = [[1], [2, 3, 1], [], [3, 3]]
SEEDS = st.integers(0, 1000)
few = settings(max_examples=10)


@pytest.mark.slow
@few
@given(SEEDS)
def test_greedy_takes_the_likeliest_token_up_to_each_rows_limit(seed):
    toy, limits = Toy(seed, -1), [6, 2, 9, 1]
    texts, scores = toy.search(PROMPTS, max_new_tokens=limits)
    for prompt, limit, (text,), (score,) in zip(PROMPTS, limits, texts, scores, strict=True):
        assert text == toy.greedy(prompt, limit)
        assert score == pytest.approx(toy.score(prompt, [*text, END][:limit]), abs=1e-4)


@pytest.mark.slow
@few
@given(SEEDS)
def test_one_beam_is_greedy(seed):
    toy = Toy(seed, -1)
    greedy = toy.search(PROMPTS, max_new_tokens=6)
    with pytest.MonkeyPatch.context() as patch:  # one beam would never reach the code for beams
        patch.setitem(search.__globals__, "Sampling", lambda options, limits, _, end: Beams(options, limits, end))
        beam = toy.search(PROMPTS, max_new_tokens=6, beams=1)
    assert beam[0] == greedy[0]
    np.testing.assert_allclose(beam[1], greedy[1], atol=1e-5)


@pytest.mark.slow
@few
@given(SEEDS, st.sampled_from([0.0, 0.6, 3.0]))
def test_a_wide_beam_finds_what_exhaustive_search_does(seed, length_penalty):
    toy, limit = Toy(seed), 4
    texts, scores = toy.search(
        PROMPTS, max_new_tokens=limit, beams=SIZE**limit, n_best=5, length_penalty=length_penalty
    )
    every = [(*text, END)[:limit] for n in range(limit + 1) for text in itertools.product(range(1, SIZE), repeat=n)]
    for prompt, found, found_scores in zip(PROMPTS, texts, scores, strict=True):
        by_text = {tuple(t for t in text if t != END): toy.score(prompt, text, length_penalty) for text in every}
        np.testing.assert_allclose(found_scores, sorted(by_text.values())[::-1][:5], atol=1e-4)
        np.testing.assert_allclose(found_scores, [by_text[tuple(text)] for text in found], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"beams": 3, "n_best": 2, "length_penalty": [0.0, 2.0, 0.6, 1.0], "repetition_penalty": [1.0, 3.0, 2.0, 1.5]},
        {"temperature": [1.0, 2.0, 0.5, 1.0], "top_k": [1, 3, 4, 2], "top_p": [1, 0.9, 0.5, 1], "seed": [4, 3, 2, 1]},
    ],
)
def test_a_row_gives_the_same_alone_as_in_a_batch(options):
    toy, options = Toy(1, -2), options | {"max_new_tokens": [9, 3, 12, 7], "no_repeat_ngram": 3}
    texts, scores = toy.search(PROMPTS, **options)
    for row, prompt in enumerate(PROMPTS):
        alone = toy.search([prompt], **{k: v[row] if isinstance(v, list) else v for k, v in options.items()})
        assert alone[0] == [texts[row]]
        np.testing.assert_allclose(alone[1][0], scores[row], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"temperature": 1.0}, {"temperature": 0.5}, {"top_k": 2}, {"top_p": 0.8, "temperature": 2.0}]
)
def test_sampled_frequencies_match_the_distribution(options):
    toy, rows = Toy(3), 3000

    def distribution(text):
        p = np.exp(toy.log_probs(text) / options.get("temperature", 1))
        p, order = p / p.sum(), np.argsort(-p)
        p[order[options.get("top_k", SIZE) :]] = 0
        p[order[np.cumsum(p[order]) - p[order] >= options.get("top_p", 2)]] = 0
        return p / p.sum()

    run = tf.function(
        lambda: search(
            lambda state, _: (tf.gather(toy.table, state), {}, state),
            toy.step,
            tf.fill([rows], toy.hash([2])),
            tf.RaggedTensor.from_tensor(tf.fill([rows, 1], 2)),
            Options(max_new_tokens=2, seed=tf.range(rows), **options),
            end_id=END,
        )["token_ids"][:, 0],
        autograph=False,
    )
    found, expected = np.zeros((SIZE, SIZE)), np.zeros((SIZE, SIZE))
    np.add.at(found, tuple(np.maximum(run().numpy(), END).T), 1 / rows)
    for first, p in enumerate(distribution([2])):
        expected[first] = p * (np.arange(SIZE) == END if first == END else distribution([2, first]))
    assert np.all(np.abs(found - expected) <= 4 * np.sqrt(expected * (1 - expected) / rows) + 1e-9)


@pytest.mark.slow
@few
@given(SEEDS, st.integers(1, 3))
def test_penalties_follow_their_definitions(seed, n):
    def change(log_probs, text):
        runs = {tuple(text[at : at + n]) for at in range(len(text) - n + 1)}
        banned = [(*text[len(text) - n + 1 :], token) in runs for token in range(SIZE)]
        return np.where(banned, -np.inf, log_probs * np.where(np.isin(range(SIZE), text), 1.7, 1))

    toy = Toy(seed, -6)
    texts, _ = toy.search(PROMPTS, max_new_tokens=12, no_repeat_ngram=n, repetition_penalty=1.7)
    assert texts == [[toy.greedy(prompt, 12, change)] for prompt in PROMPTS]


def test_beams_repeat_no_ngram():
    texts, _ = Toy(0, -20).search([[1, 2]], max_new_tokens=7, beams=3, n_best=3, no_repeat_ngram=2)
    for text in texts[0]:
        pairs = list(itertools.pairwise([1, 2, *text]))
        assert len(text) > 4 and len(set(pairs)) == len(pairs)


@pytest.mark.parametrize("beams", [1, 3])
def test_the_loop_stops_when_every_row_has_ended(beams):
    toy = Toy(0, 3)
    toy.search(PROMPTS, max_new_tokens=1000, beams=beams)
    assert toy.steps < 10


@given(SEEDS, st.integers(2, 700), st.integers(1, 4))
def test_the_best_extensions_are_those_of_a_full_sort(seed, size, beams):
    random = np.random.default_rng(seed)
    scores, log_probs = (random.integers(-400, 0, shape).astype("float32") for shape in ((2, beams), (2 * beams, size)))
    totals = (scores.reshape(-1, 1) + log_probs).reshape(2, -1)
    best = np.argsort(-totals, kind="stable")[:, : 2 * beams]
    expected = np.take_along_axis(totals, best, 1), best // size, best % size
    np.testing.assert_array_equal(best_extensions(scores, log_probs, 2 * beams), expected)


@pytest.mark.parametrize("beams", [1, 2])
def test_rows_that_have_ended_take_no_more_steps(beams):
    toy = Toy(0, -50)
    toy.search(PROMPTS, max_new_tokens=[2, 9, 3, 5], beams=beams)
    assert toy.rows == beams * (1 + 8 + 2 + 4)


def test_given_options_replace_stored_ones_of_another_kind():
    assert settle({"beams": 4, "length_penalty": 1}, {"top_k": 5}) == {"length_penalty": 1, "top_k": 5}
    assert settle({"temperature": 0.7}, {"beams": 2, "top_p": None}) == {"beams": 2}
    assert settle({"top_k": 5}, {"temperature": 0}) == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature must be a number of 0 or more"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_p": 1.5}, "from 0 to 1"),
        ({"beams": 2.5}, "whole number"),
        ({"max_new_tokens": 0}, "max_new_tokens must be"),
        ({"beams": 2, "top_k": 3}, "does not sample"),
        ({"n_best": 2}, "as many beams"),
        ({"num_beams": 2}, "no decoding option num_beams.*beams"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        settle({}, options)
