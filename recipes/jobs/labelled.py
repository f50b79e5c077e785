"""A fine-tuning job's training and validation rows, as the flags name them."""

import collections
import dataclasses
import logging
from typing import Any

import numpy as np

from kzoo import InputError
from kzoo.data.mixtures import weighted_sources
from kzoo.data.splits import split_rows
from kzoo.io.notes import listing
from recipes.cli.command import Options
from recipes.jobs.heads import Head
from recipes.runs import setup

log = logging.getLogger("kzoo")


@dataclasses.dataclass
class Labelled:
    train: Any  # `Examples`, `Tagged` or `Questions`
    valid: Any
    row_weights: list[float] | None  # they give each source its share of the loss


def read_labelled(options: Options, head: Head) -> Labelled:
    shares = setup.train_weights(options)
    sources, train = weighted_sources(options.train, shares), head.read(options.train)
    parts = [head.read(source, train) for source in sources] if shares else [train]
    train, source_of = _joined(parts), np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    if options.valid:
        setup.ignore(options, ["valid_share"], "is for when there is no --valid")
        valid = head.read(options.valid, train, validates=True)
    elif options.valid_share < 1:
        kept, held = split_rows(head.for_splitting(train), options.valid_share)
        train, valid, source_of = train.take(kept), train.take(held), source_of[kept]
    else:
        raise InputError(f"--valid_share must be below 1, not {options.valid_share}.")
    log.info("Rows: %s for training, %s for validation", f"{len(train):,}", f"{len(valid):,}")
    if getattr(train, "target", None) == "label":
        log.info("Labels: %s", listing([f"{k} ({n:,})" for k, n in collections.Counter(train.targets).most_common()]))
    weights = (np.array(shares)[source_of] / np.bincount(source_of)[source_of]).tolist() if shares else None
    return Labelled(train, valid, weights)


def columns_of(rows: Any) -> dict[str, list[Any]]:
    """The fields that have an entry for each row."""
    return {name: value for name, value in vars(rows).items() if isinstance(value, list) and name != "labels"}


def _joined(parts: list[Any]) -> Any:
    columns = {name: [cell for part in parts for cell in getattr(part, name)] for name in columns_of(parts[0])}
    return dataclasses.replace(parts[0], **columns)
