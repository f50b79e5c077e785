"""Trains a sequence-to-sequence model, from raw parallel text to a model folder."""

import logging
import math
import shlex
from typing import Any

from kzoo.io.text.parallel import Pair
from kzoo.tasks import Seq2Seq
from kzoo.training import Averaging, Checkpoint
from kzoo.training.cluster import is_chief
from kzoo.training.scores import rank
from kzoo.training.text_scores import score_translations, sources_and_references
from recipes.cli import console
from recipes.cli.command import Options
from recipes.jobs.parallel_text import BATCH_TOKENS, translation_material
from recipes.jobs.pictures import captioning_material, own_sizes, take_preset_for_images
from recipes.runs import folder, setup, training
from recipes.runs.budget import Budget
from recipes.runs.memory import require_room
from recipes.runs.origin import generators, origin_of
from recipes.runs.validation import Validation

log = logging.getLogger("kzoo")

_DEFAULT_EPOCHS = 10
_SHORT_STEPS, _SHORT_MINUTES = 200, 3  # such a run does not repay compiling for each shape of batch
_DECODING = {"beams": 4, "length_penalty": 0.6}
_PAIRS_ON_THE_WAY = 500
_CAPTION = "On the way, validation translates up to 500 pairs, greedily. The final scores are for all, as in predict."


def run(options: Options) -> None:
    strategy = setup.strategy_for(options)
    take_preset_for_images(options, "captioner-tiny")
    origin = origin_of(
        options, generators(Seq2Seq, "transformer-tiny", prefix_space=True), **own_sizes(options, "caption")
    )
    if not options.prepare_only:
        rows = options.batch_size and setup.batch_size(options, origin.seq_len, strategy)
        folder.check_early(options)
        require_room(origin, options, rows or (options.batch_tokens or BATCH_TOKENS) // origin.seq_len, strategy)
    if options.source_prefix is None:
        options.source_prefix = origin.saved.get("source_prefix", "")
    is_text = origin.config.reads == "text"
    pairs = (translation_material if is_text else captioning_material)(options, origin)
    if options.prepare_only:
        return
    data, settings = pairs.data, {**pairs.settings, "valid": setup.digest(pairs.valid), **origin.settings()}
    settings |= training.optimizer_settings(options)
    decoding = origin.saved.get("decoding", origin.config.training_defaults().get("decoding", _DECODING))
    if origin.config.published and not decoding.get("temperature"):
        decoding = {"beams": _DECODING["beams"]} | decoding
    own = {"seq_len": origin.seq_len, "decoding": decoding, "source_prefix": options.source_prefix}
    own["turns"] = options.turns or (1 if pairs.are_dialogues else None)
    with strategy.scope():
        model = origin.make_task(lambda x: Seq2Seq(x, pairs.tokenizer, **own), options.seed, keep_head=True)

    with folder.claim(options, settings, strategy, pairs.tokenizer) as path:
        is_short = (options.steps or math.inf) <= _SHORT_STEPS or (options.minutes or math.inf) <= _SHORT_MINUTES
        training.compile_task(model, options, options.seed, jit_compile=False if is_short and is_text else "auto")
        if not is_short and (shapes := len(data.metadata.shapes or ())) > 1:
            log.info("The first steps are slow: each of the %d shapes of batch is compiled when it first comes", shapes)
        metric, epoch = options.best_metric, data.steps_per_epoch
        budget = Budget(options, epoch, (origin.epochs or _DEFAULT_EPOCHS) * epoch, len(pairs.valid) / 10)
        sample = pairs.valid[:: math.ceil(len(pairs.valid) / _PAIRS_ON_THE_WAY)]

        def score(_: int | None) -> dict[str, Any]:
            scores, examples = _score(model, sample, options, beams=1)
            log.info("Step %s, samples:\n%s", f"{model.run.step:,}", "\n".join(examples[:2]))
            return scores

        def interval(steps: int) -> int:
            return options.valid_every or max(50, math.ceil(steps / 10))

        validation = Validation(score, budget, interval, metric, metric == "loss", options.patience)
        averaging = Averaging(model.backbone.config.averaged_checkpoints)
        checkpoint = training.fit(model, data, options, path, budget, validation, averaging, caption=_CAPTION)
        with console.working(f"Translating the {len(pairs.valid):,} validation pairs"):
            results, examples = _keep_the_best(model, checkpoint, averaging, pairs.valid, options)
        report = (
            f"Validation: BLEU {results['bleu']:.2f}, chrF {results['chrf']:.2f}, ROUGE-L {results['rougeL']:.2f}, "
            f"exact match {results['exact_match']:.3f}, loss {results['loss']:.3f}, "
            f"perplexity {results['perplexity']:,.2f}, on {results['rows']:,} pairs, with {results['weights']}\n"
            f"sacreBLEU: {results['signature']}\n\n"
        )
        training.publish(model, options, path, results, report + "\n\n".join(examples))
    if is_chief(strategy):
        example = "new_texts.txt" if is_text else "new_images"
        print(f"\nNext:\n  python -m recipes.predict --model={shlex.quote(path)} --input={example}")


def _keep_the_best(
    model: Any, checkpoint: Checkpoint, averaging: Averaging, valid: list[Pair], options: Options
) -> tuple[dict[str, Any], list[str]]:
    """Leaves the model with the better of the best checkpoint and the average of the last ones."""
    step = checkpoint.best_step if checkpoint.restore_best() else model.run.step
    weights, (scores, examples) = model.get_weights(), _score(model, valid, options)
    results = {"step": step, "weights": f"the weights of step {step:,}", **scores}
    if len(averaging.steps) > 1 and averaging.apply():
        averaged, its_examples = _score(model, valid, options)
        metric, first, last = options.best_metric, averaging.steps[0], averaging.steps[-1]
        log.info("%s: %.4g at the best step, %.4g with averaged weights", metric, scores[metric], averaged[metric])
        before, after = (rank(x[metric], x["loss"], metric == "loss") for x in (scores, averaged))
        if after > before:
            name = f"the mean of {len(averaging.steps)} checkpoints from step {first:,} to {last:,}"
            return {"step": last, "weights": name, **averaged}, its_examples
        model.set_weights(weights)
    return results, examples


def _score(model: Any, pairs: list[Pair], options: Options, **decoding: Any) -> tuple[dict[str, Any], list[str]]:
    """The scores, and a few of the translations."""
    sources, references = sources_and_references(pairs)
    translations = model.generate(sources, **decoding)
    rows = 32 * model.distribute_strategy.num_replicas_in_sync
    scores = model.score_batches(model.scoring_batches(pairs, rows, bool(options.tpu)))
    examples = [
        "  source:    {}\n  model:     {}\n  reference: {}".format(*map(_one_line, texts))
        for texts in zip(sources[:3], translations, (own[0] for own in references), strict=False)
    ]
    return scores | score_translations(translations, references), examples


def _one_line(text: Any) -> str:
    line = console.one_line(str(text))
    return line if len(line) <= 200 else line[:200] + "..."
