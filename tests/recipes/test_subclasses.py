"""A model of a registered subclass goes on training as that subclass, with its head."""

import numpy as np
import pytest

import kzoo
from kzoo.tasks import registry
from recipes.cli import command, flags
from recipes.jobs.heads import head_class
from recipes.options.training import ClassifyOptions
from recipes.runs.origin import encoders, origin_of
from tests import toys


@pytest.fixture(autouse=True)
def own_registry():
    before = set(registry.TASKS)
    yield
    for kind in set(registry.TASKS) - before:
        del registry.TASKS[kind]


def origin_for(model, task, path):
    kzoo.save(model, path)
    values = command.parse("bert_finetune", "", flags.definitions(ClassifyOptions), [f"--model={path}"])
    options = flags.fill(ClassifyOptions, values)
    return options, origin_of(encoders(task, cased=False), options.origin, options.data.reading, options.command)


def test_a_classifier_keeps_its_class_its_settings_and_its_head(tokenizer, tmp_path):
    @kzoo.tasks.register
    class Sentiment(kzoo.tasks.Classifier):
        def __init__(self, backbone, tokenizer, gamma=2.0):
            super().__init__(backbone, tokenizer, ["pos", "neg"], seq_len=12)
            self.gamma = gamma

    saved = Sentiment(toys.backbone(layers=1), tokenizer, gamma=3.0)
    options, origin = origin_for(saved, kzoo.tasks.Classifier, tmp_path / "model")
    head = head_class("classify")(options.head, options.data.reading)
    train = kzoo.io.Examples(["good", "bad"], None, ["pos", "neg"], "label", ["neg", "pos"])
    arguments, keep_head = head.settings(train, origin.saved)
    assert origin.is_same_task and keep_head and origin.seq_len == 12
    model = origin.make_task(arguments, 1, keep_head)
    assert type(model) is Sentiment and model.gamma == 3.0 and model.labels == ["pos", "neg"]
    for found, expected in zip(model.get_weights(), saved.get_weights(), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_masked_lm_takes_new_words_and_a_new_length(tokenizer, tmp_path):
    @kzoo.tasks.register
    class OwnMaskedLM(kzoo.tasks.MaskedLM):
        pass

    saved = OwnMaskedLM(toys.backbone(layers=1), tokenizer)
    _, origin = origin_for(saved, kzoo.tasks.MaskedLM, tmp_path / "model")
    origin, grown = origin.with_words(["playing cats"] * 20, 1)
    model = origin.make_task({"seq_len": 20, "next_sentence": False}, 1, origin.is_same_task)
    assert type(model) is OwnMaskedLM and model.seq_len == 20
    assert model.tokenizer.vocab_size == grown.vocab_size == tokenizer.vocab_size + 1
