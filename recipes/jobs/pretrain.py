"""Masked-LM pretraining, from raw text to a model folder."""

import itertools
import logging
import shlex
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

import kzoo
from kzoo import InputError
from kzoo.data.cache import TokenCache, default_cache_dir, tokenize_corpus
from kzoo.data.masked_lm import TRAINING_MASK_RATE, VALIDATION_MASK_RATE, weighted_sources
from kzoo.io import Corpus
from kzoo.io.writing import is_local
from kzoo.tasks import MaskedLM
from kzoo.tokenizers import Tokenizer
from kzoo.training.cluster import is_chief
from recipes.cli import console
from recipes.cli.command import Options
from recipes.jobs.docstrings import docstring_corpus
from recipes.jobs.scoring import score_masked_lm
from recipes.runs import folder, setup, training
from recipes.runs.budget import Budget
from recipes.runs.validation import Validation

log = logging.getLogger("kzoo")

_DEFAULT_EPOCHS = 3
# Three minutes go further in small steps, over a small vocabulary.
_DEMO_MINUTES, _DEMO_BATCH_SIZE, _DEMO_VOCAB_SIZE = 3.0, 16, 4096


def run(options: Options) -> None:
    strategy = tf.distribute.get_strategy() if options.prepare_only else setup.strategy_for(options)
    is_demo, cache_dir = options.train is None, options.cache_dir or default_cache_dir()
    if options.tpu and not options.prepare_only and is_local(cache_dir):
        raise InputError("A TPU's hosts read the cache themselves: give a --cache_dir in a bucket.")
    origin = setup.origin_of(options, **({"vocab_size": _DEMO_VOCAB_SIZE} if is_demo and not options.model else {}))
    rows = setup.batch_size(options, origin.seq_len, strategy, _DEMO_BATCH_SIZE if is_demo else 32)
    if not options.prepare_only:
        folder.check_early(options)
        setup.require_fit(origin, options, rows, strategy)
    if is_demo:
        log.info("With no --train, the text is the docstrings of the installed packages.")
        options.train, options.documents = docstring_corpus(cache_dir), "lines"
        options.minutes = options.minutes or (None if options.steps or options.epochs else _DEMO_MINUTES)

    weights = setup.train_weights(options)
    tokenizer, train, valid = _prepare(options, origin, weights)
    if options.prepare_only:
        print(f"{sum(cache.tokens for cache in train):,} tokens are ready in {cache_dir}")
        return

    masking = {name: getattr(options, name) for name in ("mask_rate", "whole_word", "next_sentence")}
    shape = {"seq_len": origin.seq_len, "batch_size": rows}
    data = kzoo.data.masked_lm(train, tokenizer, weights=weights, seed=options.seed, **shape, **masking)
    held_out = kzoo.data.masked_lm(valid, tokenizer, training=False, next_sentence=options.next_sentence, **shape)
    settings = {
        "train": [cache.fingerprint for cache in train],
        "valid": [cache.fingerprint for cache in valid],
        "train_weights": weights,
        **origin.settings(),
        **shape,
        **masking,
        **training.optimizer_settings(options),
    }
    with strategy.scope():
        model = origin.make_task(
            lambda backbone: MaskedLM(backbone, tokenizer, seq_len=origin.seq_len, next_sentence=options.next_sentence),
            options.seed,
            keep_head=origin.saved.get("task", {}).get("kind") == MaskedLM.kind,
        )

    def score(steps_between: int | None) -> dict[str, Any]:
        # On the way, a sample that costs a few percent of the training before it.
        return score_masked_lm(model, held_out.take(steps_between // 10 + 1) if steps_between else held_out)

    with folder.claim(options, settings, strategy) as path:
        training.compile_task(model, options, options.seed)
        baseline = unigram_loss(data.facts["token_counts"], held_out.facts["token_counts"], tokenizer)
        budget = Budget(options, data.steps_per_epoch, _DEFAULT_EPOCHS * data.steps_per_epoch, len(held_out) / 3)
        validation = Validation(score, budget, lambda steps: options.valid_every or max(10, -(-steps // 10)))
        rates = options.mask_rate or TRAINING_MASK_RATE, VALIDATION_MASK_RATE
        caption = "Training masks {:.0%} of the tokens and validation {:.0%}. More masks are harder to fill.".format(
            *rates
        )
        training.fit(model, data, options, path, budget, validation, baseline=baseline, caption=caption)
        results = {"step": model.run.step, **(validation.last or score(None)), "unigram_loss": baseline}
        training.publish(model, options, path, results, _report(results, model, held_out))
    if is_chief(strategy):
        print(
            "\nNext, fill a mask of your own, or fine-tune on a table of texts and labels:\n"
            f"  echo 'This is [MASK] first model.' | python -m recipes.predict --model={shlex.quote(path)}\n"
            f"  python -m recipes.bert_finetune --model={shlex.quote(path)} --train=labelled.csv"
        )


def _prepare(
    options: Options, origin: setup.Origin, weights: list[float] | None
) -> tuple[Tokenizer, list[TokenCache], list[TokenCache]]:
    reading = setup.read_options(options)
    corpora = [Corpus(source, reading) for source in weighted_sources(options.train, weights)]
    valid_corpus = options.valid and Corpus(options.valid, reading)
    with console.watching("counting words", lambda: float(np.mean([corpus.share_read for corpus in corpora]))):
        fingerprint = None if origin.tokenizer else setup.digest([corpus.fingerprint() for corpus in corpora])
        tokenizer = setup.learn_tokenizer(origin, options, itertools.chain(*corpora), fingerprint)

    def tokenize(corpus: Corpus, hold_out: bool = False) -> tuple[TokenCache, Any]:
        with console.watching("tokenizing", lambda: corpus.share_read):
            return tokenize_corpus(corpus, tokenizer, options.cache_dir, hold_out=hold_out)

    train, valid = map(list, zip(*(tokenize(corpus, hold_out=not valid_corpus) for corpus in corpora), strict=True))
    valid = [tokenize(valid_corpus)[0]] if valid_corpus else valid
    log.info("Training text: %s", _describe(train, tokenizer))
    log.info("%s text: %s", "Validation" if valid_corpus else "Held-out", _describe(valid, tokenizer))
    return tokenizer, train, valid


def _describe(caches: list[TokenCache], tokenizer: Tokenizer) -> str:
    counts = np.sum([cache.counts for cache in caches], axis=0)
    tokens, words = counts.sum(), counts[~tokenizer.continues_word].sum()
    return (
        f"{sum(cache.documents for cache in caches):,} documents, {tokens:,} tokens, "
        f"{tokens / words:.2f} pieces per word, {counts[tokenizer.unknown_id] / tokens:.3%} unknown"
    )


def unigram_loss(train_counts: np.ndarray, valid_counts: np.ndarray, tokenizer: Tokenizer) -> float:
    """The loss of guessing each token by its frequency in training, plus one."""
    train, valid = (np.delete(counts, tokenizer.special_ids) for counts in (train_counts + 1, valid_counts))
    return float(-(valid * np.log(train / train.sum())).sum() / max(1, valid.sum()))


def _report(results: dict[str, Any], model: Any, held_out: tf.data.Dataset) -> str:
    lines = [
        f"Held-out loss: {results['loss']:.3f} (unigram baseline: {results['unigram_loss']:.3f}), "
        f"with {results['accuracy']:.1%} of masks right, after {results['step']:,} steps"
    ]
    if "next_sentence_accuracy" in results:
        lines.append(f"Next-sentence accuracy: {results['next_sentence_accuracy']:.1%}")
    for passage, word in itertools.islice(_passages(held_out, model.tokenizer), 4):
        if masks := model.infer([passage])[0]["masks"]:
            guesses = ", ".join(f"{guess['token']} {guess['score']:.0%}" for guess in masks[0][:3])
            lines += ["", f"  {passage}", f"    guesses: {guesses}; the text has: {word}"]
    return "\n".join(lines)


def _passages(held_out: tf.data.Dataset, tokenizer: Tokenizer) -> Iterable[tuple[str, str]]:
    """Short stretches of held-out text with one whole word masked, and that word."""
    for inputs, targets, weights in held_out.unbatch().take(100).as_numpy_iterator():
        targets, weights = (x["tokens"] if isinstance(x, dict) else x for x in (targets, weights))
        ids, positions = inputs["token_ids"].copy(), inputs["mask_positions"][weights > 0]
        ids[positions] = targets[weights > 0]
        for at in positions:
            word = tokenizer.id_to_token(ids[at])
            if word.isalpha() and not tokenizer.continues_word[ids[at + 1]]:
                before = itertools.takewhile(lambda id: id not in tokenizer.special_ids, ids[:at][::-1][:9])
                after = itertools.takewhile(lambda id: id not in tokenizer.special_ids, ids[at + 1 :][:7])
                passage = [*reversed(list(before)), tokenizer.mask_id, *after]
                while tokenizer.continues_word[passage[0]]:
                    del passage[0]
                yield tokenizer.decode(passage), word
                break
