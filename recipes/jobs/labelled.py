"""A classifier's training and validation rows, as the flags name them."""

import collections
import dataclasses
import logging
from typing import Any

import numpy as np

from kzoo import InputError
from kzoo.data.mixtures import weighted_sources
from kzoo.data.splits import split_rows
from kzoo.io import Examples, read_examples
from kzoo.io.notes import listing
from recipes.cli.command import Options
from recipes.runs import setup

log = logging.getLogger("kzoo")


@dataclasses.dataclass
class Labelled:
    train: Examples
    valid: Examples
    row_weights: list[float] | None  # they give each source its share of the loss


def read_labelled(options: Options) -> Labelled:
    reading, shares = setup.read_options(options), setup.train_weights(options)
    sources = weighted_sources(options.train, shares)
    train = read_examples(options.train, reading, target="number" if options.task == "regress" else "auto")
    known: dict[str, Any] = {"target": train.target, "labels": train.labels or None, "paired": train.pairs is not None}
    parts = [read_examples(source, reading, **known) for source in sources] if shares else [train]
    train, source_of = _joined(parts), np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    if options.valid:
        valid = read_examples(options.valid, reading, **known)
    elif options.valid_share < 1:
        kept, held = split_rows(train, options.valid_share)
        train, valid, source_of = train.take(kept), train.take(held), source_of[kept]
    else:
        raise InputError(f"--valid_share must be below 1, not {options.valid_share}.")
    log.info("Rows: %s for training, %s for validation", f"{len(train):,}", f"{len(valid):,}")
    if train.target == "label":
        log.info("Labels: %s", listing([f"{k} ({n:,})" for k, n in collections.Counter(train.targets).most_common()]))
    weights = (np.array(shares)[source_of] / np.bincount(source_of)[source_of]).tolist() if shares else None
    return Labelled(train, valid, weights)


def _joined(parts: list[Examples]) -> Examples:
    names = ["texts", "targets", *(["pairs"] if parts[0].pairs is not None else [])]
    columns: dict[str, Any] = {name: [cell for part in parts for cell in getattr(part, name)] for name in names}
    return dataclasses.replace(parts[0], **columns)
