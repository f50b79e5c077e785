"""Trains an embedder on pairs, triples or scored pairs."""

import dataclasses
import logging
import math
import shlex
from typing import Any

import numpy as np

import kzoo
from kzoo import InputError
from kzoo.data.retrieval import BATCH_SIZE
from kzoo.io import Examples, ParallelText, RetrievalSet, TextPairs, read_beir, read_pairs
from kzoo.io.text.beir import is_beir
from kzoo.models.config import require_memory
from kzoo.tasks import Embedder
from kzoo.tasks.ranking import scores_by_size
from kzoo.tasks.task import DEFAULT_SEQ_LEN
from kzoo.training.cluster import is_chief
from recipes.options.search import EmbedderOptions, NegativesOptions, VectorOptions
from recipes.runs import batches, devices, folder, training
from recipes.runs.budget import Budget
from recipes.runs.checks import at_most_one, check_sizes, comma_list, ignore, number_list, read_options, require
from recipes.runs.folder import digest
from recipes.runs.origin import Origin, encoders, origin_of
from recipes.runs.validation import Validation
from recipes.runs.vocabulary import warn_of_unknown_tokens, with_tokenizer

log = logging.getLogger("kzoo")

Pairs = TextPairs | Examples
Scores = dict[str, Any]

_LEAST_STEPS, _MOST_EPOCHS = 75, 10  # a small set is repeated to reach those steps
_MOST_HELD_OUT = 1000
_VALIDATIONS = 4
_SHORT_STEPS, _SHORT_MINUTES = 30, 1  # such a run does not repay compiling the step for packed batches
_DROPOUT = 0.1
_BYTES_PER_COSINE = 12  # the loss holds at least the logits, their probabilities and their gradients


def run(options: EmbedderOptions) -> None:
    command, negatives = options.command, options.negatives
    check_sizes(options.budget, options.batches)
    if not (options.origin.model or options.origin.preset):
        require(command, model=None)
    strategy = devices.strategy_for(options.devices)
    origin = origin_of(
        encoders(Embedder, options.origin.cased), options.origin, options.data.reading, command, _DROPOUT
    )
    if origin.config.reads != "text":
        raise InputError(f"embedder_train trains on pairs of texts, and this model reads {origin.config.reads}.")
    seq_len = origin.seq_len
    if origin.is_same_task and not options.origin.seq_len:
        # Long texts are costly to train on, but an embedder that then read less of each document would search worse.
        seq_len = min(origin.saved.get("seq_len", seq_len), origin.config.max_length)
        origin = dataclasses.replace(origin, seq_len=min(seq_len, DEFAULT_SEQ_LEN))
    size = batches.batch_size(options.batches, options.step, options.folder, origin.seq_len, strategy, BATCH_SIZE)
    folder.check_early(options.folder)

    # Data
    train, valid = _read(options)
    metric = _metric(options, valid)
    texts = _texts(train)
    origin, tokenizer = with_tokenizer(origin, texts)
    warn_of_unknown_tokens(tokenizer, {"training texts": texts})
    examples, passages = min(size, len(train)), _passages_of_one(train, negatives)
    devices.require_room(origin, examples * (1 + passages), options.step, options.devices, strategy)
    require_memory(
        _BYTES_PER_COSINE * examples**2 * passages,
        f"Comparing each of a batch's {examples:,} queries with its {examples * passages:,} passages",
        "--accumulate does not divide that part. Lower --batch_size.",
    )

    # Model
    arguments = _arguments(options.vectors, origin, seq_len)
    with strategy.scope():
        model = origin.make_task(arguments, options.seed, keep_head=origin.is_same_task)
    training.compile_task(model, options.optimizer, options.step, options.seed)
    settings = {"train": digest(vars(train)), "valid": digest(vars(valid)), "batch_size": size, "embedder": arguments}
    settings |= dataclasses.asdict(negatives) | origin.settings()
    settings |= training.optimizer_settings(options.optimizer, options.seed)

    with folder.claim(options.folder, settings, strategy, tokenizer) as path:
        # Fit. A run that resumes has its first weights until then, so it scores and mines as it did at the start.
        log.info("Scoring the model as it is before training")
        before = model.score_data(valid)
        data = _batches(model, train, size, origin.seq_len, options)
        epoch = data.steps_per_epoch
        steps = epoch * min(_MOST_EPOCHS, math.ceil(_LEAST_STEPS / epoch))
        budget = Budget(options.budget, epoch, steps, len(valid) / size / 3)
        every = options.monitoring.valid_every
        validation = Validation(
            lambda _: model.score_data(valid),
            budget,
            lambda steps: every or max(math.ceil(steps / _VALIDATIONS), math.ceil(3 * len(valid) / size)),
            metric,
            False,
            options.patience,
        )
        checkpoint = training.fit(model, data, options.monitoring, path, budget, validation)

        # Save
        step = checkpoint.best_step if checkpoint.restore_best() else model.run.step
        after = validation.last if validation.last and step == model.run.step else model.score_data(valid)
        cut = _scores_by_size(model, valid)
        if after[metric] < before[metric]:
            log.warning("Training lowered %s. Try a lower --learning_rate, or more pairs.", metric)
        results = {"step": step, **after, "before": before} | ({"dimensions": cut} if cut else {})
        training.save(model, command, path, results, _report(before, after, cut, step))
    if is_chief(strategy):
        print(f"\nNext:\n  python -m recipes.search --model={shlex.quote(path)} --corpus=documents.txt --query='...'")


def _read(options: EmbedderOptions) -> tuple[Pairs, Pairs | RetrievalSet]:
    data, reading = options.data, read_options(options.data.reading)
    columns = comma_list(options.negatives.negative_column)

    def read(part: str, table: str | None, source: str | None, target: str | None) -> Any:
        at_most_one(**{part: table, f"{part}_source": source or target})
        if source or target:
            queries, passages = require(options.command, **{f"{part}_source": source, f"{part}_target": target})
            return TextPairs.from_rows(ParallelText(queries, passages, reading))
        if table and is_beir(table):
            return read_beir(table, reading, split="train" if part == "train" else "dev")
        return table and read_pairs(table, reading, negative_columns=columns)

    require(options.command, train=data.train or data.train_source or data.train_target)
    train = read("train", data.train, data.train_source, data.train_target)
    train = train.pairs() if isinstance(train, RetrievalSet) else train
    if options.negatives.mine_negatives and isinstance(train, Examples):
        raise InputError("--mine_negatives is for pairs of a query and its passage, and these pairs have scores.")
    if valid := read("valid", data.valid, data.valid_source, data.valid_target):
        ignore(options.command, ["valid_share"], "is for when there is no --valid")
    else:
        train, valid = _split(train, options.valid_share)
    log.info("Examples: %s for training, %s for validation", f"{len(train):,}", f"{len(valid):,}")
    return train, valid


def _split(pairs: Pairs, fraction: float) -> tuple[Pairs, Pairs]:
    """All the examples of a query stay on one side."""
    if fraction >= 1:
        raise InputError(f"--valid_share must be below 1, not {fraction}.")
    queries = [" ".join(x.casefold().split()) for x in (pairs.texts if isinstance(pairs, Examples) else pairs.queries)]
    distinct = list(dict.fromkeys(queries))
    count = min(max(2, round(fraction * len(distinct))), _MOST_HELD_OUT)
    if len(distinct) - count < 2:
        raise InputError("There are too few distinct queries to hold any out for validation. Give --valid.")
    held = {distinct[at] for at in np.random.default_rng(0).permutation(len(distinct))[:count]}
    train, valid = ([at for at, query in enumerate(queries) if (query in held) == side] for side in (False, True))
    return pairs.take(train), pairs.take(valid)


def _texts(pairs: Pairs) -> list[str]:
    if isinstance(pairs, Examples):
        return pairs.texts + (pairs.pairs or [])
    return [*pairs.queries, *pairs.passages, *(text for own in pairs.negatives for text in own)]


def _passages_of_one(pairs: Pairs, options: NegativesOptions) -> int:
    """A batch has room for this many in each example, with its negatives."""
    given = 0 if isinstance(pairs, Examples) else min(max(map(len, pairs.negatives)), options.max_negatives)
    return 1 + given + (options.mine_negatives or 0)


def _metric(options: EmbedderOptions, valid: Pairs | RetrievalSet) -> str:
    has_scores = isinstance(valid, Examples)
    metric = options.best_metric or ("spearman" if has_scores else "ndcg_at_10")
    if (metric in ("spearman", "pearson")) != has_scores:
        raise InputError(
            f"--best_metric={metric} does not apply to pairs {'with' if has_scores else 'without'} scores."
        )
    return metric


def _arguments(options: VectorOptions, origin: Origin, seq_len: int) -> dict[str, Any]:
    """The embedder's settings. The loss compares cosines, so the trained model always normalizes."""
    saved = {name: x for name, x in origin.saved.items() if origin.is_same_task and name not in ("kind", "attributes")}
    given = {name: value for name, value in dataclasses.asdict(options).items() if value is not None}
    if options.matryoshka is not None:
        given["matryoshka"] = number_list("matryoshka", options.matryoshka, int, "64,128")
    if options.query_prefix or options.passage_prefix:  # a text with no prefix would be unlike any in training
        given["default_role"] = saved.get("default_role") or "query"
    return saved | given | {"seq_len": seq_len, "normalize": True}


def _batches(model: Embedder, train: Pairs, size: int, seq_len: int, options: EmbedderOptions) -> Any:
    most, mined = options.negatives.max_negatives, options.negatives.mine_negatives or 0
    if mined and isinstance(train, TextPairs):
        log.info("Mining hard negatives among the training passages")
        given = dataclasses.replace(train, negatives=[own[:most] for own in train.negatives])
        train = model.mine_negatives(given, mined, margin=options.negatives.mining_margin)
    data = kzoo.data.retrieval(
        train,
        model._text_tokenizer,
        query_prefix=model.query_prefix,
        passage_prefix=model.passage_prefix,
        max_negatives=most + mined,
        seq_len=seq_len,
        batch_size=size,
        fixed_shapes=bool(options.devices.tpu),
        seed=options.seed,
    ).with_metadata(seq_len=model.seq_len)  # which fit gives to the model
    return data.unpacked() if options.budget.is_within(_SHORT_STEPS, _SHORT_MINUTES) else data


def _scores_by_size(model: Embedder, valid: Any) -> dict[str, Scores]:
    """A Matryoshka size may be above `dimensions`, so the vectors are embedded whole."""
    dimensions, model.dimensions = model.dimensions, None
    try:
        found = scores_by_size(model._unit_vectors, valid, sorted(model.matryoshka, reverse=True))
    finally:
        model.dimensions = dimensions
    return {str(size): scores for size, scores in found.items()}


def _report(before: Scores, after: Scores, cut: dict[str, Scores], step: int | None) -> str:
    names = [name for name, value in after.items() if isinstance(value, float) and name != "loss"]
    rows = {"before training": before, f"after step {step:,}": after} | {f"cut to {k}": x for k, x in cut.items()}
    width = max(map(len, rows))
    what = f"queries among {after['passages']:,} passages" if "passages" in after else "pairs"
    lines = [f"Validation, on {after['rows']:,} {what}:", " " * width + "".join(f"{x:>15}" for x in names)]
    lines += [f"{label:<{width}}" + "".join(f"{own[x]:>15.4f}" for x in names) for label, own in rows.items()]
    return "\n".join(lines)
