"""What the jobs that train on raw text share, from the flags to token caches."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.data.cache import TokenCache, default_cache_dir, tokenize_corpus, tokenize_stream
from kzoo.data.mixtures import weighted_sources
from kzoo.io import Corpus
from kzoo.tokenizers import Tokenizer
from recipes.cli import console
from recipes.cli.command import Options
from recipes.jobs.docstrings import docstring_corpus
from recipes.runs import folder, setup, training
from recipes.runs.budget import Budget
from recipes.runs.memory import require_room
from recipes.runs.origin import Family, Origin, origin_of
from recipes.runs.validation import Validation
from recipes.runs.vocabulary import learn_tokenizer, warn_of_unknown_tokens

log = logging.getLogger("kzoo")

_DEFAULT_EPOCHS = 3
# Three minutes go further in small steps, over a small vocabulary.
_DEMO_MINUTES, _DEMO_BATCH_SIZE, _DEMO_VOCAB_SIZE = 3.0, 16, 4096


@dataclasses.dataclass
class RawText:
    strategy: tf.distribute.Strategy
    origin: Origin
    tokenizer: Tokenizer
    train: list[TokenCache]
    valid: list[TokenCache]
    weights: list[float] | None
    shape: dict[str, Any]  # `seq_len` and `batch_size`

    def settings(self, options: Options) -> dict[str, Any]:
        """What must stay the same for a run to resume."""
        return {
            "train": [cache.fingerprint for cache in self.train],
            "valid": [cache.fingerprint for cache in self.valid],
            "train_weights": self.weights,
            **self.origin.settings(),
            **self.shape,
            **training.optimizer_settings(options),
        }


def prepare(options: Options, family: Family, as_stream: bool = False) -> RawText | None:
    """Checks the flags, and tokenizes the text. Returns None if that is all that was asked for."""
    strategy = setup.strategy_for(options)
    is_demo, cache_dir = options.train is None, options.cache_dir or default_cache_dir()
    origin = origin_of(options, family, **({"vocab_size": _DEMO_VOCAB_SIZE} if is_demo and not options.model else {}))
    batch_size = setup.batch_size(options, origin.seq_len, strategy, _DEMO_BATCH_SIZE if is_demo else 32)
    if not options.prepare_only:
        folder.check_early(options)
        require_room(origin, options, batch_size, strategy)
    if is_demo:
        log.info("With no --train, the text is the docstrings of the installed packages.")
        options.train, options.documents = docstring_corpus(cache_dir), "lines"
        options.minutes = options.minutes or (None if options.steps or options.epochs else _DEMO_MINUTES)

    weights = setup.train_weights(options)
    tokenizer, train, valid = _tokenize(options, origin, weights, as_stream)
    if options.prepare_only:
        print(f"{sum(cache.tokens for cache in train):,} tokens are ready in {cache_dir}")
        return None
    shape = {"seq_len": origin.seq_len, "batch_size": batch_size}
    return RawText(strategy, origin, tokenizer, train, valid, weights, shape)


def plan(options: Options, data: tf.data.Dataset, held_out: tf.data.Dataset, score: Any) -> tuple[Budget, Validation]:
    """`score` takes batches: on the way a sample that costs a few percent of the training, and at the end all."""
    budget = Budget(options, data.steps_per_epoch, _DEFAULT_EPOCHS * data.steps_per_epoch, len(held_out) / 3)

    def score_some(steps_between: int | None) -> Any:
        if not steps_between:
            log.info("Scoring all the held-out text. Any scores so far were of a sample, so they may differ.")
        return score(held_out.take(steps_between // 10 + 1) if steps_between else held_out)

    return budget, Validation(score_some, budget, lambda steps: options.valid_every or max(10, -(-steps // 10)))


def _tokenize(
    options: Options, origin: Origin, weights: list[float] | None, as_stream: bool
) -> tuple[Tokenizer, list[TokenCache], list[TokenCache]]:
    reading = setup.read_options(options)
    corpora = [Corpus(source, reading, verbatim=as_stream) for source in weighted_sources(options.train, weights)]
    valid_corpus = options.valid and Corpus(options.valid, reading, verbatim=as_stream)
    with console.watching("counting words", lambda: float(np.mean([corpus.share_read for corpus in corpora]))):
        fingerprint = None if origin.tokenizer else setup.digest([corpus.fingerprint() for corpus in corpora])
        tokenizer = learn_tokenizer(origin, options, itertools.chain(*corpora), fingerprint)
        if getattr(options, "add_words", None):
            tokenizer = origin.add_words(itertools.chain(*corpora), options.add_words)

    def tokenize(corpus: Corpus, hold_out: bool = False) -> tuple[TokenCache, Any]:
        with console.watching("tokenizing", lambda: corpus.share_read):
            build = tokenize_stream if as_stream else tokenize_corpus
            return build(corpus, tokenizer, options.cache_dir, hold_out=hold_out)

    train, valid = map(list, zip(*(tokenize(corpus, hold_out=not valid_corpus) for corpus in corpora), strict=True))
    valid = [tokenize(valid_corpus)[0]] if valid_corpus else valid
    log.info("Training text: %s", _describe(train, tokenizer))
    log.info("%s text: %s", "Validation" if valid_corpus else "Held-out", _describe(valid, tokenizer))
    warn_of_unknown_tokens(tokenizer, {"training text": itertools.chain(*corpora)}, train)
    return tokenizer, train, valid


def _describe(caches: list[TokenCache], tokenizer: Tokenizer) -> str:
    counts = np.sum([cache.counts for cache in caches], axis=0)
    tokens, words = counts.sum(), max(1, counts[~tokenizer.continues_word].sum())
    unknown = 0 if tokenizer.unknown_id is None else counts[tokenizer.unknown_id]
    text_bytes = sum(cache.text_bytes for cache in caches)
    size = f"{text_bytes / tokens:.2f} bytes per token" if text_bytes else f"{tokens / words:.2f} pieces per word"
    documents = sum(cache.documents for cache in caches)
    return f"{documents:,} document{'s' * (documents != 1)}, {tokens:,} tokens, {size}, {unknown / tokens:.3%} unknown"


def unigram_loss(train_counts: np.ndarray, valid_counts: np.ndarray, unscored: Sequence[int] = ()) -> float:
    """The loss of guessing each token by its frequency in training, plus one."""
    train, valid = (np.delete(counts, list(unscored)) for counts in (train_counts + 1, valid_counts))
    return float(-(valid * np.log(train / train.sum())).sum() / max(1, valid.sum()))
