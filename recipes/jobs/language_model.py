"""Trains a language model, from raw text to a model folder."""

import logging
import shlex
import textwrap
from typing import Any

import numpy as np
import tensorflow as tf

import kzoo
from kzoo.tasks import CausalLM
from kzoo.training.cluster import is_chief
from recipes.cli.command import Options
from recipes.jobs import raw_text
from recipes.runs import folder, training
from recipes.runs.origin import generators

log = logging.getLogger("kzoo")

_SAMPLE_BYTES = 200


def run(options: Options) -> None:
    if (
        text := raw_text.prepare(options, generators(CausalLM, "gpt-nano", prefix_space=False), as_stream=True)
    ) is None:
        return
    origin, tokenizer = text.origin, text.tokenizer
    own: dict[str, Any] = {"seq_len": origin.seq_len, "decoding": origin.saved.get("decoding")}
    with text.strategy.scope():
        model: Any = origin.make_task(lambda x: CausalLM(x, tokenizer, **own), options.seed, keep_head=True)
    shape = text.shape | {"in_order": bool(model.carried_size)}
    data = kzoo.data.causal_lm(text.train, tokenizer, weights=text.weights, seed=options.seed, **shape)
    held_out = kzoo.data.causal_lm(text.valid, tokenizer, training=False, **shape)
    bytes_per_token = held_out.metadata.bytes_per_token
    prompt = _opening(held_out, tokenizer) if options.prompt is None else options.prompt

    def sample() -> str:
        length = max(1, round(_SAMPLE_BYTES / bytes_per_token))
        new = model.generate(prompt, length, temperature=0.8, seed=options.seed)
        return textwrap.indent(_printable(prompt + new), "  | ", lambda _: True)

    def score(batches: tf.data.Dataset) -> dict[str, Any]:
        if not model.run.is_over and is_chief(text.strategy):
            log.info("Step %s, sample:\n%s", f"{model.run.step:,}", sample())
        return model.score_batches(batches)

    with folder.claim(options, text.settings(options), text.strategy, text.tokenizer) as path:
        training.compile_task(model, options, options.seed)
        baseline = raw_text.unigram_loss(data.metadata.token_counts, held_out.metadata.token_counts)
        budget, validation = raw_text.plan(options, data, held_out, score)
        training.fit(
            model, data, options, path, budget, validation, baseline=baseline, ends_on_all=lambda: model.run.is_over
        )
        scores = validation.last or model.score_batches(held_out)
        results = {"step": model.run.step, **scores, "unigram_loss": baseline}
        report = (
            f"Held-out loss: {scores['loss']:.3f} (unigram baseline: {baseline:.3f}), perplexity "
            f"{scores['perplexity']:,.2f}, {scores['bits_per_byte']:.3f} bits per byte, after {model.run.step:,} steps"
            f"\n\n{sample()}"
        )
        training.publish(model, options, path, results, report)
    if is_chief(text.strategy):
        print(f"\nNext, type at it:\n  python -m recipes.predict --model={shlex.quote(path)} --temperature=0.8")


def _opening(held_out: tf.data.Dataset, tokenizer: Any) -> str:
    """Two or three whole words of held-out text."""
    ids = next(iter(held_out))[0]["token_ids"].numpy()
    text = tokenizer.decode(max((row[row != tokenizer.end_id] for row in ids), key=np.size)[:24])
    return " ".join(text.split()[1:-1][:3])


def _printable(text: str) -> str:
    """A young model writes control codes too, which a terminal would obey."""
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)
