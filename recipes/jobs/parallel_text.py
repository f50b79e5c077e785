"""A translator's training and validation pairs, as the flags name them."""

import dataclasses
import logging
from typing import Any

import kzoo
from kzoo import InputError
from kzoo.data.mixtures import weighted_sources
from kzoo.data.parallel_cache import held_out_pairs, tokenize_pairs
from kzoo.io.text.parallel import ParallelText
from kzoo.tokenizers import Tokenizer
from recipes.cli.command import Options
from recipes.runs import setup
from recipes.runs.origin import Origin
from recipes.runs.vocabulary import learn_tokenizer, warn_of_unknown_tokens

log = logging.getLogger("kzoo")

BATCH_TOKENS = 2048


@dataclasses.dataclass
class Material:
    """What a sequence-to-sequence model is trained on."""

    tokenizer: Tokenizer
    data: Any  # the training batches
    valid: list[Any]  # pairs of a source and a target
    settings: dict[str, Any]  # what must stay the same for a run to resume
    are_dialogues: bool = False


def translation_material(options: Options, origin: Origin) -> Material:
    texts, valid_texts = open_parallel(options, "train", setup.train_weights(options)), open_parallel(options, "valid")
    if not texts:
        raise InputError("Give --train, or --train_source and --train_target. See --help.")
    valid = list(valid_texts[0]) if valid_texts else [pair for text in texts for pair in held_out_pairs(text)]
    sides = (side for text in texts for pair in text for side in pair)
    fingerprint = None if origin.tokenizer else setup.digest([text.fingerprint() for text in texts])
    tokenizer = learn_tokenizer(origin, options, sides, fingerprint)
    train = [
        tokenize_pairs(text, tokenizer, options.cache_dir, () if valid_texts else valid, options.source_prefix)
        for text in texts
    ]
    log.info(
        "Pairs: %s for training, of %s tokens; %s %s",
        f"{sum(cache.documents for cache in train) // 2:,}",
        f"{sum(cache.tokens for cache in train):,}",
        f"{len(valid):,}",
        "for validation" if valid_texts else "held out",
    )
    sources = (options.source_prefix + source for text in texts for source, _ in text)
    targets = (target for text in texts for _, target in text)
    warn_of_unknown_tokens(tokenizer, {"sources": sources, "targets": targets}, train)
    if options.prepare_only:
        print(f"{sum(cache.tokens for cache in train):,} tokens are ready")
        return Material(tokenizer, None, valid, {})
    are_dialogues = any(text.turns for text in texts)
    if are_dialogues and not any(flag.startswith("--max_ratio") for flag in options.typed):
        options.max_ratio = 0.0  # a reply's length does not follow from what it answers
    chosen = {name: getattr(options, name) for name in ("max_ratio", "source_prefix", "batch_size")}
    chosen |= {"weights": setup.train_weights(options), "batch_tokens": options.batch_tokens or BATCH_TOKENS}
    data = kzoo.data.translation(
        train, tokenizer, seq_len=origin.seq_len, fixed_shapes=bool(options.tpu), seed=options.seed, **chosen
    )
    shapes = ", ".join(f"{rows} x ({source} + {target})" for rows, source, target in data.metadata.shapes)
    log.info("Batches: %s an epoch, as rows x (source + target tokens): %s", f"{data.steps_per_epoch:,}", shapes)
    return Material(tokenizer, data, valid, {"train": [cache.fingerprint for cache in train], **chosen}, are_dialogues)


def open_parallel(options: Options, part: str, weights: list[float] | None = None) -> list[ParallelText]:
    table, source, target = (getattr(options, part + suffix) for suffix in ("", "_source", "_target"))
    reading = setup.read_options(options)
    if not (source or target):
        return [ParallelText(entry, options=reading) for entry in weighted_sources(table, weights)] if table else []
    setup.at_most_one(options, part, f"{part}_source")
    setup.require(options, f"{part}_source", f"{part}_target")
    sides = zip(weighted_sources(source, weights), weighted_sources(target, weights), strict=True)
    return [ParallelText(*pair, reading) for pair in sides]
