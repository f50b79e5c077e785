"""Finding a model's family."""

from kzoo.errors import InputError
from kzoo.formats.huggingface import encoders, generators, vision
from kzoo.formats.huggingface.family import Family
from kzoo.models import BackboneConfig, T5Config

_FAMILIES = *encoders.FAMILIES, *generators.FAMILIES, vision.VIT


def family_named(model_type: str) -> Family:
    names = {name: family for family in _FAMILIES for name in family.model_types}
    if model_type not in names:
        raise InputError(f"kzoo does not implement the model_type {model_type!r}. It has: {', '.join(names)}")
    return names[model_type]


def family_of(config: BackboneConfig) -> Family | None:
    if isinstance(config, T5Config) and config.gated:
        return generators.GATED_T5
    return next((family for family in _FAMILIES if family.config_class is type(config)), None)
