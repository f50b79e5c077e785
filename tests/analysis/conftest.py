import pytest

import kzoo
from tests import toys

ENCODERS = {"bert": ("bert-mini", {}), "modern": ("modern-mini", {"global_every": 2, "local_radius": 5})}


def with_large_weights(model):
    model.set_weights([0.4 * toys.normal(*weight.shape) for weight in model.weights])
    return model


@pytest.fixture
def make():
    """A tiny task of any Transformer, with four heads of width 4 and weights large enough to show any mistake."""

    def make(name, **overrides):
        if name in toys.TRANSFORMERS:
            return with_large_weights(toys.generator(name, **{"heads": 4} | overrides))
        preset, settings = ENCODERS[name]
        backbone = toys.backbone(preset, **{"heads": 4} | settings | overrides)
        return with_large_weights(kzoo.tasks.Classifier(backbone, toys.make_tokenizer(), ["neg", "pos"]))

    return make
