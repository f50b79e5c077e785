"""Tiny models and made-up text."""

import io

import numpy as np
from PIL import Image

import kzoo
from kzoo.training.weights import get_arrays, named_weights

ANIMALS = {"cat": "milk", "dog": "bones", "cow": "grass", "bird": "seeds", "frog": "flies"}
FILLER = ["the", "a", "film", "was", "plot", "and", "it", "very", "eats"]
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
VOCABULARY = [*SPECIALS, *ANIMALS, *ANIMALS.values(), *FILLER, "good", "bad", ".", "play", "##ing", "##s"]
TINY = {"layers": 2, "width": 16, "heads": 2, "inner_width": 24, "vocab_size": len(VOCABULARY)}
TINY_RECURRENT = {"embedding_width": 12, "attention_width": 10, "word_dropout": 0.0, "max_sentences": 4}
TINY_FLAGS = ["--set=layers=1", "--set=width=32", "--set=heads=4", "--set=inner_width=32"]
NO_DROPOUT = {"dropout": 0.0, "attention_dropout": 0.0}


def make_tokenizer():
    return kzoo.tokenizers.WordPiece(VOCABULARY)


def backbone(preset="modern-mini", **overrides):
    fields = vars(kzoo.models.preset_config(preset))
    tiny = {name: value for name, value in (TINY | NO_DROPOUT | TINY_RECURRENT).items() if name in fields}
    return kzoo.models.from_preset(preset, **tiny | overrides)


TRANSFORMERS = {
    "gpt2": ("gpt2", {}),
    "llama": ("gpt-nano", {"heads": 4}),
    "llama-options": ("gpt-nano", {"tied_embeddings": False, "attention_bias": False}),
    "transformer": ("transformer-base", {}),
    "transformer-tiny": ("transformer-tiny", {}),
    "t5": ("t5-small", {"decoder_layers": 2, "head_width": 4, "gated": True, "buckets": 4, "max_distance": 4}),
    "marian": ("marian-base", {"decoder_layers": 2}),
    "bart": ("bart-base", {"decoder_layers": 2}),
}
RECURRENT = {
    "lstm-lm": ("lstm-lm", {}),
    "sutskever": ("sutskever", {}),
    "bahdanau": ("bahdanau", {"layers": 1}),
    "luong": ("luong", {"window": "predicted", "radius": 2}),
    "luong-options": (
        "luong",
        {"window": "monotonic", "radius": 1, "score": "additive", "input_feeding": False, "layers": 1},
    ),
    "pointer-generator": ("pointer-generator", {"layers": 1}),
    "hran": ("hran", {"boundary_ids": "9", "max_turns": 2, "layers": 1}),
}
COMPOSED = {"xl": ("xl-nano", {"radius": 3, "layers": 1}), "switch": ("switch-nano", {"experts": 2, "layers": 1})}
GENERATIVE = TRANSFORMERS | RECURRENT | COMPOSED


_SMALL = {"image_height": 8, "image_width": 12, "patch_size": 4, "layers": 1}
SEEING = {
    "vit": ("vit-tiny", _SMALL),
    "vivit": ("vivit-tiny", _SMALL | {"frames": 4}),
    "perceiver": ("perceiver-tiny", _SMALL | {"latents": 3}),
    "vectors": ("vectors-tiny", {"features": 3, "layers": 1, "positions": "none"}),
    "captioner": ("captioner-tiny", _SMALL),
}


def seer(name, **overrides):
    """A task on a backbone that reads no text, and three inputs for it."""
    preset, settings = SEEING[name]
    if name == "captioner":
        tokenizer = kzoo.tokenizers.Characters("abcdef ")
        own = backbone(preset, vocab_size=tokenizer.vocab_size, **settings | overrides)
        model = kzoo.tasks.Seq2Seq(own, tokenizer, seq_len=8)
    else:
        model = kzoo.tasks.Classifier(backbone(preset, **settings | overrides), labels=["a", "b"], dropout=0.0)
    model.set_weights([0.4 * normal(*weight.shape) for weight in model.weights])
    if name == "vectors":
        return model, normal(3, 5, 3)
    return model, np.random.randint(256, size=(3, *model.backbone.config.size, 3), dtype=np.uint8)


def encoded(pixels, form="PNG", **settings):
    """By Pillow, which kzoo does not use."""
    Image.fromarray(np.asarray(pixels, np.uint8)).save(file := io.BytesIO(), form, **settings)
    return file.getvalue()


def generator(name, **overrides):
    preset, settings = GENERATIVE[name]
    task = kzoo.tasks.CausalLM if preset.startswith(("gpt", "lstm", "xl", "switch")) else kzoo.tasks.Seq2Seq
    tokenizer = kzoo.tokenizers.Characters(" .abcdefghiklmnoprstuwy")
    return task(backbone(preset, vocab_size=tokenizer.vocab_size, **settings | overrides), tokenizer)


def documents(count, seed=0):
    """Each animal has its own food, so a masked one follows from the other."""
    random = np.random.default_rng(seed)

    def sentence():
        animal = random.choice(list(ANIMALS))
        return f"the {random.choice(['playing ', 'plays ', ''])}{animal} eats {ANIMALS[animal]} ."

    return [" ".join(sentence() for _ in range(random.integers(1, 9))) for _ in range(count)]


def reviews(count, seed=0):
    random = np.random.default_rng(seed)
    rows = []
    for index in range(count):
        words = [*random.choice(FILLER, random.integers(3, 7)), ["bad", "good"][index % 2]]
        rows.append((" ".join(random.permutation(words)), ["neg", "pos"][index % 2]))
    return rows


def masked_batch(rows=8, length=12, slots=4, seed=0):
    """The rows have uneven numbers of tokens to score: the first half far more than the second."""
    random = np.random.default_rng(seed)
    inputs = {
        "token_ids": random.integers(5, len(VOCABULARY), (rows, length), dtype="int32"),
        "mask_positions": random.integers(0, length, (rows, slots), dtype="int32"),
    }
    used = np.arange(slots) < np.linspace(slots, 0.5, rows)[:, None]
    return inputs, random.integers(5, len(VOCABULARY), (rows, slots), dtype="int32"), used.astype("float32")


def weights_of(model):
    return get_arrays(named_weights(model))


def assert_same_weights(actual, expected, atol=0.0):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=0, atol=atol, err_msg=name)


def normal(*shape):
    return np.random.normal(size=shape).astype("float32")


def randomised(layer, *args):
    """The layer, built for these inputs, with weights large enough to show any mistake."""
    layer(*args)
    for weight in layer.trainable_weights:
        weight.assign(0.4 * normal(*weight.shape))
    return layer
