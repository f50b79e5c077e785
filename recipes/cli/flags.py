"""Flags that mean the same in every recipe."""

import importlib.util
import math
import runpy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from absl import flags
from absl.flags import Flag


def _read_choices() -> dict[str, Any]:
    """The contents of `kzoo.choices`. Importing it would import the whole package, and TensorFlow with it."""
    package: Any = importlib.util.find_spec("kzoo")
    return runpy.run_path(str(Path(package.origin).with_name("choices.py")))


_CHOICES = _read_choices()


def text(name: str, help: str, default: str | None = None) -> Flag:
    return Flag(flags.ArgumentParser(), flags.ArgumentSerializer(), name, default, help)


def whole(name: str, help: str, default: int | None = None, least: int = 1) -> Flag:
    return Flag(flags.IntegerParser(least, 2**31 - 1), flags.ArgumentSerializer(), name, default, help)


def number(name: str, help: str, default: float | None = None, allow_zero: bool = False) -> Flag:
    return Flag(_NumberParser(allow_zero), flags.ArgumentSerializer(), name, default, help)


def repeated(name: str, help: str) -> Flag:
    return flags.MultiFlag(flags.ArgumentParser(), flags.ArgumentSerializer(), name, [], help)


def switch(name: str, help: str) -> Flag:
    return flags.BooleanFlag(name, False, help)


def choice(name: str, choices: str | Iterable[str], help: str, default: str | None = None) -> Flag:
    return flags.EnumFlag(name, default, help, choices.split() if isinstance(choices, str) else list(choices))


class _NumberParser(flags.FloatParser):
    def __init__(self, allow_zero: bool) -> None:
        super().__init__(lower_bound=0)
        self._allow_zero = allow_zero

    def parse(self, argument: Any) -> float:
        value = super().parse(argument)
        if not math.isfinite(value) or not (value or self._allow_zero):
            raise ValueError("it must be a finite number above 0")
        return value


def model(help: str) -> Flag:
    return text("model", f"{help}: a model folder, or a name on huggingface.co, with @revision if you like.")


def imports() -> Flag:
    return text(
        "imports", "Modules to import first, with commas between, which register a task or a model of your own."
    )


def model_settings() -> list[Flag]:
    """Those that `predict`, `evaluate` and `export` may change."""
    return [
        whole("seq_len", "The most tokens that the model reads at once. By default, the model's.", least=5),
        switch("can_abstain", "Let a SQuAD 2.0 model answer that a context holds no answer."),
        imports(),
        source_prefix(),
        whole("windows", "Read a long text in up to this many windows. By default, the model's."),
        turns(),
    ]


def source_prefix() -> Flag:
    return text("source_prefix", "Goes before each source, as 'translate English to German: ' does for T5.")


def reading(tables: bool = True, text_column: bool = True) -> list[Flag]:
    """The fields of `kzoo.io.ReadOptions`."""
    table_flags = [
        text("pair_column", "The column of a pair's second text."),
        text("label_column", "The column to predict, or several columns of 0 and 1, with commas between."),
        text("label_separator", "Splits a cell into several labels."),
    ]
    return [
        text("encoding", "The files' encoding, such as cp1252 or utf-16.", "utf-8"),
        text("encoding_errors", "What to do with bytes that do not decode: strict, replace or ignore.", "strict"),
        *([text("text_column", "The column of the text, by name or number.")] if text_column else []),
        *(table_flags if tables else []),
        text("sheet", "The sheet of an .xlsx file."),
    ]


def parallel_files() -> list[Flag]:
    return [
        text("train_source", "Instead of a --train table: line-aligned files, or a folder of texts."),
        text("train_target", "The files that go with --train_source, in the same order."),
        text("valid_source", "The same, for validation."),
        text("valid_target", "The files that go with --valid_source."),
    ]


def parallel_columns() -> list[Flag]:
    return [
        text("source_column", "The column of parallel text's source, by name or number."),
        text("target_column", "The column of its target."),
    ]


def turns() -> Flag:
    return whole("turns", "In dialogues, how many turns make a reply's source. By default, the model's, or 1.")


def decoding() -> list[Flag]:
    """Fields of `kzoo.decoding.Options`, for a generative model. What is not given is as the model has it."""
    return [
        whole("max_new_tokens", "Generate at most this many tokens for each input."),
        whole("min_new_tokens", "Generate at least this many.", least=0),
        whole("beams", "Search with this many beams; 1 is greedy."),
        whole("n_best", "Give this many of the beams, under `hypotheses`."),
        number("length_penalty", "Higher makes beam search prefer longer texts.", allow_zero=True),
        number(
            "length_offset",
            "The penalty is a power of the length plus this: 5 is Wu's, 0 Transformers'.",
            allow_zero=True,
        ),
        choice("stopping", _CHOICES["STOPPING"], "When beam search ends; the later choices are sooner."),
        number("temperature", "Sample, at this temperature; 0 is greedy.", allow_zero=True),
        whole("top_k", "Sample among this many of the likeliest tokens."),
        number("top_p", "Sample among the likeliest tokens, up to this fraction of the probability."),
        number("repetition_penalty", "Above 1, makes tokens that the text already has less likely."),
        whole("no_repeat_ngram", "Let no run of this many tokens occur twice.", least=0),
        whole("seed", "Makes sampling give the same every time.", least=0),
    ]


def corpus() -> list[Flag]:
    return [
        choice("documents", "auto lines paragraphs files", "What counts as a document in plain text.", "auto"),
    ]


def cache() -> Flag:
    return text("cache_dir", "Where vocabularies, tokens and compiled code are kept. By default, ~/.cache/kzoo.")


def precision(default: str) -> Flag:
    help = "auto takes bfloat16 where the hardware has it natively."
    return choice("precision", _CHOICES["PRECISIONS"], help, default)


def new_model(presets: str, tokenizers: str) -> list[Flag]:
    return [
        text("preset", f"The architecture and size: {presets}. docs/presets.md has them all."),
        text("tokenizer", tokenizers),
        whole("vocab_size", "The size of a learned vocabulary. By default, the preset's."),
        text("embeddings", "Start the tokens' vectors from a GloVe or word2vec text file, or from a model's table."),
    ]


def _learned(family: str) -> str:
    default, *others, last = _CHOICES["learned_tokenizers"](family)
    return f"{', '.join([f'{default} (the default)', *others])} or {last}"


def new_encoder(more_presets: str = "") -> list[Flag]:
    return [
        *new_model(
            "modern-mini (the default), -tiny to -large; bert-tiny to -large; plain-mini, whose parts --set can swap; "
            f"longformer-mini and others for long texts{more_presets}",
            f"{_learned('encoders')}, to learn one; or a model folder, a hub name or a vocab.txt to reuse.",
        ),
        switch("cased", "Keep case and accents, in a learned vocabulary or a vocab.txt."),
    ]


def new_generator(presets: str) -> list[Flag]:
    return [
        *new_model(
            presets,
            f"{_learned('generators')}, to learn one; or a model folder or a hub name.",
        ),
        model("What to go on from, instead of a --preset"),
    ]


def training(batches: str = "Default: 32 examples.") -> list[Flag]:
    return [
        text("train", "Files, folders or globs to train on, with commas between."),
        text("train_weights", "Each --train source's fraction of the training, with commas between."),
        text("valid", "The same, for validation. By default, some of --train is held out."),
        text("output_dir", "The run's folder, which becomes the model. By default, one in runs/."),
        switch("overwrite", "Start afresh. Only the files that an earlier run wrote in --output_dir are removed."),
        repeated("set", "key=value, for any field of the model's config. Repeat it for several."),
        imports(),
        whole("steps", "Train for this many steps. Give one of --steps, --epochs and --minutes."),
        number("epochs", "Train for this many passes over the data."),
        number("minutes", "Train for about this long."),
        whole("batch_size", f"Examples in a step, over all devices. {batches}"),
        whole("batch_tokens", "Instead of --batch_size: as many examples as hold this many tokens."),
        whole(
            "seq_len", "Tokens in a sequence. By default 128, or a kzoo model's own; 384 for --task=answer.", least=5
        ),
        choice("optimizer", _CHOICES["OPTIMIZER_CHOICES"], "By default, the best for the job."),
        number("learning_rate", "The peak learning rate. By default, one tuned for the model and the optimizer."),
        choice(
            "schedule",
            _CHOICES["SCHEDULES"],
            "The learning rate's course after warm-up.",
        ),
        number("warmup", "The warm-up: a fraction of the run if below 1, else steps.", allow_zero=True),
        number("dropout", "The rate of all the model's dropout.", allow_zero=True),
        whole("seed", "Fixes the initialization, the order of the data, masks and dropout.", 0, least=0),
        whole("valid_every", "Steps between validations."),
        whole("checkpoint_every", "Steps between checkpoints. By default, about two minutes."),
        whole("accumulate", "Work through each batch in this many parts, to save memory.", 1),
        switch("recompute", "Compute activations twice instead of keeping them, to save memory."),
        switch("profile", "Record a few steps for TensorBoard's profiler."),
        precision("auto"),
        choice("strategy", _CHOICES["STRATEGIES"], "auto looks at TF_CONFIG and the GPUs.", "auto"),
        whole("cpu_replicas", "Split the CPU into this many mirrored devices.", 1),
        text("tpu", "The TPU's name, with --strategy=tpu."),
        number("worker_timeout", "Seconds to wait for other workers before giving up.", 600),
        cache(),
    ]


def classifying() -> list[Flag]:
    return [
        choice(
            "task",
            "classify regress tag answer",
            "Predict labels, a number, a tag for each word, or a span.",
            "classify",
        ),
        choice("pooling", "backbone attention", "The backbone's own (the default), or attention from a learned query."),
        text("class_weights", "balanced, or a list such as spam=5,ham=1."),
        whole(
            "windows", "Read a long text in up to this many windows of --seq_len. Default: 1, or 16 to tag or answer."
        ),
        number("layer_decay", "Each block's learning rate is this times that of the one above it.", 1.0),
        text("best_metric", "Keep the weights that are best by this. Default: f1, or pearson for regression."),
        whole("patience", "Stop after this many validations with no new best; 0 never stops.", 5, least=0),
        whole("seeds", "Train this many times, report the mean and spread, and keep the best model.", 1),
        number("valid_share", "The fraction of --train held out when there is no --valid.", 0.1),
    ]
