"""Which pairs are trained on, and in which few shapes of batch. `lengths` is as `count_lengths` gives it."""

import logging
from typing import NamedTuple

import numpy as np

from kzoo.errors import InputError

log = logging.getLogger("kzoo")

MOST_BUCKETS = 6
_BATCHES_PER_BUCKET = 10  # with fewer, a shape does not repay its compilation
_LEAST_SAVING = 0.02


class Buckets(NamedTuple):
    ratio: float  # the usual length of a source over its target's
    limits: np.ndarray  # each bucket's greatest size

    def of(self, lengths: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.limits, _sizes(lengths, self.ratio))


def filter_lengths(lengths: np.ndarray, seq_len: int, max_ratio: float | None) -> np.ndarray:
    """Those of the pairs that fit, and whose sides are not out of proportion. Reports how many are not."""
    source, target, counts = lengths.T
    is_long = np.maximum(source, target) > seq_len
    # Two more tokens on each side keep very short pairs from looking mismatched.
    proportions = (source + 2) / (target + 2)
    usual = np.quantile(proportions, 0.5, weights=counts, method="inverted_cdf")
    is_mismatched = ~is_long & (np.abs(np.log(proportions / usual)) > np.log(max_ratio or np.inf))
    long, mismatched = counts[is_long].sum(), counts[is_mismatched].sum()
    if long == counts.sum() - mismatched:
        raise InputError(f"No pair is left to train on: {long:,} are longer than {seq_len} tokens. Raise --seq_len.")
    if long or mismatched:
        log.warning(
            f"Left out {long + mismatched:,} of {counts.sum():,} pairs: {long:,} longer than {seq_len} tokens "
            f"(--seq_len), and {mismatched:,} with mismatched lengths (--max_ratio)."
        )
    return lengths[~is_long & ~is_mismatched]


def choose_buckets(lengths: np.ndarray, batch_tokens: int, most: int = MOST_BUCKETS) -> Buckets:
    """The limits that leave the least padding, by dynamic programming."""
    ratio = float((lengths[:, 0] @ lengths[:, 2]) / (lengths[:, 1] @ lengths[:, 2]))
    sizes, index = np.unique(_sizes(lengths, ratio), return_inverse=True)
    up_to = np.cumsum(np.bincount(index, lengths[:, 2]))
    # cost[n] is the least padded size of all pairs up to sizes[n], with the buckets that end at limits[n].
    cost, limits = up_to * sizes, [[size] for size in sizes]
    for _ in range(1, min(most, int(cost[-1] * max(1, ratio) / (batch_tokens * _BATCHES_PER_BUCKET)))):
        totals = cost + (up_to[:, None] - up_to) * sizes[:, None]  # [last, the one before]
        totals[np.triu_indices(len(sizes), 1)] = np.inf
        if totals[-1].min() > (1 - _LEAST_SAVING) * cost[-1]:
            break
        cost, before = totals.min(axis=1), totals.argmin(axis=1)
        limits = [sorted({*limits[at], size}) for at, size in zip(before, sizes, strict=True)]
    return Buckets(ratio, np.array(limits[-1]))


def _sizes(lengths: np.ndarray, ratio: float) -> np.ndarray:
    """How long a target would be, at the least, in a batch of the usual proportions that holds the pair."""
    return np.maximum(np.ceil(lengths[:, 0] / ratio).astype(int), lengths[:, 1])
