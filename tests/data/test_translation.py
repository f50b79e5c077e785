import collections
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kzoo
from kzoo.data.parallel_cache import held_out_pairs, tokenize_pairs
from kzoo.data.translation import choose_buckets
from kzoo.io import ParallelText
from kzoo.tokenizers import Characters

TOKENIZER = Characters("abcdefgxy")
RANDOM = np.random.default_rng(0)
WORDS = ["".join(RANDOM.choice(list("abcdefg"), RANDOM.integers(4, 26))) for _ in range(240)]
PAIRS = [(word, word[::-1] + "y") for word in WORDS]
BAD = [("a" * 40, "b" * 40), ("a" * 25, "b"), ("a", "b" * 25)]


def table(path, pairs):
    path.write_text("source\ttarget\n" + "".join(f"{source}\t{target}\n" for source, target in pairs))
    return str(path)


def pairs_in(batch):
    inputs, targets, weights = batch
    np.testing.assert_array_equal(inputs["decoder_token_ids"][:, 1:], targets[:, :-1])
    assert set(inputs["decoder_token_ids"][:, 0]) == {TOKENIZER.start_id}
    for source, mask, target, weight in zip(
        inputs["encoder_token_ids"], inputs["encoder_padding_mask"], targets, weights, strict=True
    ):
        if weight.any():
            assert source[mask][-1] == target[weight > 0][-1] == TOKENIZER.end_id
            yield TOKENIZER.decode(source[mask][:-1]), TOKENIZER.decode(target[weight > 0][:-1])


@pytest.mark.slow
def test_batches_are_few_shapes_of_good_pairs_and_can_be_sought(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("kzoo.data.cache.SHARD_TOKENS", 1024)
    data = kzoo.data.translation(table(tmp_path / "a.tsv", PAIRS + BAD), TOKENIZER, seq_len=32, batch_tokens=160)
    assert "Left out 3 of 243 pairs: 1 longer than 32 tokens (--seq_len), and 2 with mismatched" in caplog.text
    batches = list(data.take(5 * data.steps_per_epoch).as_numpy_iterator())
    counts = collections.Counter(pair for batch in batches for pair in pairs_in(batch))
    assert counts.keys() == set(PAIRS) and set(counts.values()) <= {4, 5, 6}
    shapes = {(*batch[0]["encoder_token_ids"].shape, batch[1].shape[1]) for batch in batches}
    assert shapes == set(data.facts["shapes"]) and 1 < len(shapes) <= 6
    assert max(rows * max(widths) for rows, *widths in shapes) <= 160
    for found, expected in zip(data.from_step(57).take(9).as_numpy_iterator(), batches[57:66], strict=True):
        assert list(pairs_in(found)) == list(pairs_in(expected))


@pytest.mark.slow
def test_sources_get_their_shares_in_one_shape(tmp_path):
    paths = [table(tmp_path / "a.tsv", PAIRS), table(tmp_path / "b.tsv", [("xx", "yy")] * 9)]
    data = kzoo.data.translation(paths, TOKENIZER, batch_size=4, weights=[1, 3], fixed_shapes=True)
    assert data.element_spec[1].shape == (4, 27)
    found = [pair for batch in data.take(100).as_numpy_iterator() for pair in pairs_in(batch)]
    assert found.count(("xx", "yy")) == 300


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_scoring_takes_every_pair_once_and_cuts_long_ones(tmp_path, fixed_shapes):
    path = table(tmp_path / "a.tsv", PAIRS + BAD)
    data = kzoo.data.translation(path, TOKENIZER, seq_len=32, training=False, fixed_shapes=fixed_shapes)
    found = [pair for batch in data.as_numpy_iterator() for pair in pairs_in(batch)]
    assert sorted(found) == sorted((source[:31], target[:31]) for source, target in PAIRS + BAD)


def test_no_held_out_source_is_trained_on(tmp_path):
    text = ParallelText(table(tmp_path / "a.tsv", PAIRS + [(source.upper(), "x") for source, _ in PAIRS]))
    held = held_out_pairs(text)
    assert len(held) == 48 and len({source.lower() for source, _ in held}) == 24
    assert tokenize_pairs(text, TOKENIZER, held=held).documents == 2 * (480 - 48)


@given(st.dictionaries(st.integers(2, 60), st.integers(50, 500), min_size=1, max_size=7))
def test_no_other_limits_as_many_leave_less_padding(counts):
    lengths = np.array([[size, size, count] for size, count in counts.items()])
    limits = choose_buckets(lengths, 1, most=3).limits.tolist()

    def padded(limits):
        return sum(count * min(limit for limit in limits if limit >= size) for size, count in counts.items())

    others = itertools.combinations(counts, len(limits) - 1)
    assert padded(limits) == min(padded([*other, max(counts)]) for other in others)


def test_nothing_left_is_refused(tmp_path):
    with pytest.raises(kzoo.InputError, match="--seq_len"):
        kzoo.data.translation(table(tmp_path / "a.tsv", BAD), TOKENIZER, seq_len=8)
