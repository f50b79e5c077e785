"""Masked-LM pretraining, from raw text to a model folder."""

import itertools
import logging
import shlex
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

import kzoo
from kzoo.data.masked_lm import TRAINING_MASK_RATE, VALIDATION_MASK_RATE
from kzoo.tasks import MaskedLM
from kzoo.training.cluster import is_chief
from recipes.cli.command import Options
from recipes.jobs import raw_text
from recipes.runs import folder, training
from recipes.runs.origin import encoders

log = logging.getLogger("kzoo")


def run(options: Options) -> None:
    if (text := raw_text.prepare(options, encoders(MaskedLM, options))) is None:
        return
    tokenizer: Any = text.tokenizer
    origin, paired = text.origin, options.next_sentence
    if origin.config.published:
        options.mask_rate = options.mask_rate or VALIDATION_MASK_RATE  # as it was most likely trained
    masking = {name: getattr(options, name) for name in ("mask_rate", "whole_word", "next_sentence")}
    data = kzoo.data.masked_lm(text.train, tokenizer, weights=text.weights, seed=options.seed, **text.shape, **masking)
    held_out = kzoo.data.masked_lm(text.valid, tokenizer, training=False, next_sentence=paired, **text.shape)
    with text.strategy.scope():
        model = origin.make_task(
            lambda backbone: MaskedLM(backbone, tokenizer, seq_len=origin.seq_len, next_sentence=paired),
            options.seed,
            keep_head=origin.saved.get("kind") == MaskedLM.kind,
        )

    with folder.claim(options, text.settings(options) | masking, text.strategy, text.tokenizer) as path:
        training.compile_task(model, options, options.seed)
        counts = data.metadata.token_counts, held_out.metadata.token_counts
        baseline = raw_text.unigram_loss(*counts, tokenizer.special_ids)
        budget, validation = raw_text.plan(options, data, held_out, lambda batches: model.score_batches(batches))
        rate, before = options.mask_rate or TRAINING_MASK_RATE, {}
        caption = f"Training masks {rate:.0%} of the tokens and validation {VALIDATION_MASK_RATE:.0%}. More are harder."
        caption *= rate != VALIDATION_MASK_RATE
        caption += " Only training has dropout, which raises its loss." * bool(origin.config.dropout)
        if options.model:
            log.info("Scoring the model as it is, on the held-out text")
            before["starting_loss"] = model.score_batches(held_out)["loss"]
        picture = {"baseline": baseline, "caption": caption.strip(), "ends_on_all": lambda: model.run.is_over}
        training.fit(model, data, options, path, budget, validation, **picture)
        scores = validation.last or model.score_batches(held_out)
        results = {"step": model.run.step, **scores, **before, "unigram_loss": baseline}
        training.publish(model, options, path, results, _report(results, model, held_out))
    if is_chief(text.strategy):
        print(
            "\nNext, fill a mask of your own, or fine-tune on a table of texts and labels:\n"
            f"  echo 'This is {tokenizer.readable(tokenizer.mask_id)} first model.' | "
            f"python -m recipes.predict --model={shlex.quote(path)}\n"
            f"  python -m recipes.bert_finetune --model={shlex.quote(path)} --train=labelled.csv"
        )


def _report(results: dict[str, Any], model: Any, held_out: tf.data.Dataset) -> str:
    lines = [
        f"Held-out loss: {results['loss']:.3f} (unigram baseline: {results['unigram_loss']:.3f}), "
        f"with {results['accuracy']:.1%} of masks right, after {results['step']:,} steps"
    ]
    if "starting_loss" in results:
        lines.append(f"Before this run it was {results['starting_loss']:.3f}")
    if "next_sentence_accuracy" in results:
        lines.append(f"Next-sentence accuracy: {results['next_sentence_accuracy']:.1%}")
    for passage, word in itertools.islice(_passages(held_out, model.tokenizer), 4):
        if masks := model.infer([passage])[0]["masks"]:
            guesses = ", ".join(f"{guess['token']} {guess['score']:.0%}" for guess in masks[0][:3])
            lines += ["", f"  {passage}", f"    guesses: {guesses}; the text has: {word}"]
    return "\n".join(lines)


def _passages(held_out: tf.data.Dataset, tokenizer: Any) -> Iterable[tuple[str, str]]:
    """Short stretches of held-out text with one whole word masked, and that word."""
    for inputs, targets, weights in held_out.unbatch().take(100).as_numpy_iterator():
        targets, weights = (x["tokens"] if isinstance(x, dict) else x for x in (targets, weights))
        ids, positions = inputs["token_ids"].copy(), inputs["mask_positions"][weights > 0]
        ids[positions] = targets[weights > 0]
        for at in positions:
            word = tokenizer.readable(ids[at])
            if word.isalpha() and not tokenizer.continues_word[ids[at]] and not tokenizer.continues_word[ids[at + 1]]:
                before = itertools.takewhile(lambda id: id not in tokenizer.special_ids, ids[:at][::-1][:9])
                after = itertools.takewhile(lambda id: id not in tokenizer.special_ids, ids[at + 1 :][:7])
                passage = itertools.dropwhile(tokenizer.continues_word.__getitem__, reversed(list(before)))
                parts = [*passage], [tokenizer.mask_id], [*after]
                yield " ".join(tokenizer.decode(part).strip() for part in parts if part), word
                break
