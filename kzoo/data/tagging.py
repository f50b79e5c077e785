"""Batches for tagging words, from CoNLL's columns."""

from collections.abc import Sequence

import numpy as np

from kzoo.data.classification import report_cut
from kzoo.data.dataset import Dataset, Metadata
from kzoo.data.windows import DEFAULT_WINDOWS, check_lengths, slide_all, window_batches
from kzoo.errors import InputError, require_positive
from kzoo.io import ReadOptions, Source, Tagged, read_tagged
from kzoo.io.text.tags import inside, meanings
from kzoo.tokenizers import Tokenizer

_UNSCORED = -1


def tagging(
    data: Source | Tagged,
    tokenizer: Tokenizer,
    *,
    labels: Sequence[str] | None = None,
    seq_len: int = 128,
    windows: int = DEFAULT_WINDOWS,
    batch_size: int = 32,
    training: bool = True,
    row_weights: Sequence[float] | None = None,
    fixed_shapes: bool = False,
    seed: int = 0,
    options: ReadOptions | None = None,
) -> Dataset:
    """One pass over tagged sentences, each in up to `windows` overlapping windows.

    A word's first token has the word's tag, and its other tokens have the matching inside tag. So a tagger also works
    where raw text splits into other words than the data's. The other arguments are as for `classification`.
    """
    require_positive(batch_size=batch_size)
    check_lengths(seq_len, windows)
    if not isinstance(data, Tagged):
        data = read_tagged(data, options or ReadOptions(), labels=labels)
    labels = list(labels or data.labels)
    if unknown := sorted({tag for tags in data.tags for tag in tags} - set(labels)):
        raise InputError(f"The data has tags that the model lacks: {unknown}. The model's are {labels}.")
    found = slide_all(tokenizer, data.texts, None, seq_len, windows)
    report_cut(int(found.is_cut.sum()), len(data), seq_len, windows)

    number = {label: at for at, label in enumerate(labels)}
    further = {
        label: _UNSCORED
        if tag.closes and inside(label, labels) != label
        else number.get(inside(label, labels), _UNSCORED)
        for label, tag in meanings(labels).items()
    }
    targets = np.full(found.starts.shape, _UNSCORED, np.int32)
    for window, row in enumerate(found.rows):
        firsts, last_word = word_starts(data.words[row]), None
        for position in np.flatnonzero(found.ends[window] > found.starts[window]):
            word = np.searchsorted(firsts, found.ends[window, position]) - 1
            is_first = word != last_word and (last_word is not None or found.starts[window, position] <= firsts[word])
            targets[window, position], last_word = (number if is_first else further)[data.tags[row][word]], word

    weights = np.ones(len(data), np.float32) if row_weights is None else np.asarray(row_weights, np.float32)
    batching = {"batch_size": batch_size, "training": training, "fixed_shapes": fixed_shapes, "seed": seed}
    metadata = Metadata("tagger", seq_len=seq_len, windows=windows, labels=tuple(labels))
    return window_batches(found, targets, weights, metadata, targets_by_token=True, **batching)


def word_starts(words: Sequence[str]) -> np.ndarray:
    """Where each word starts once they are joined by spaces, and where one more would."""
    return np.cumsum([0, *(len(word) + 1 for word in words)])
