"""The tables of `kzoo.choices` agree with the classes that they name."""

import inspect

import kzoo
from kzoo.choices import OPTIMIZER_CHOICES, TOKENIZER_CHOICES, learned_tokenizers
from kzoo.training.optimizers import OPTIMIZERS


def test_the_table_has_every_tokenizer_and_only_options_that_it_takes():
    assert {"Tokenizer", *(choice.class_name for choice in TOKENIZER_CHOICES.values())} == set(kzoo.tokenizers.__all__)
    for kind, choice in TOKENIZER_CHOICES.items():
        tokenizer = getattr(kzoo.tokenizers, choice.class_name)
        assert tokenizer.kind == kind and bool(choice.learned_for) == ("train" in vars(tokenizer))
        if choice.learned_for:
            assert list(inspect.signature(tokenizer.train).parameters) == ["corpus", "vocab_size", *choice.options]


def test_the_table_has_every_optimizer():
    exported = {x for x in vars(kzoo.training).values() if inspect.isclass(x) and hasattr(x, "update_step")}
    assert set(OPTIMIZERS.values()) == exported and list(OPTIMIZERS) == list(OPTIMIZER_CHOICES)


def test_each_family_keeps_its_default_and_the_settings_that_name_cached_vocabularies():
    cased, spaced = {"lowercase": False}, {"prefix_space": True}
    assert list(learned_tokenizers("encoders", **cased).items()) == [("wordpiece", cased), ("words", cased)]
    expected = [("bpe", spaced), ("sentencepiece", spaced), ("characters", {}), ("words", {})]
    assert list(learned_tokenizers("generators", **spaced).items()) == expected
