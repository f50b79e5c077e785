"""Architectures and their presets, by name."""

from typing import Any

from kzoo.errors import InputError
from kzoo.models import bert, modern_bert
from kzoo.models.encoder import Encoder, EncoderConfig

ARCHITECTURES: dict[str, type[Encoder]] = {kind.architecture: kind for kind in (bert.Bert, modern_bert.ModernBert)}
_PRESETS: dict[str, EncoderConfig] = {**modern_bert.PRESETS, **bert.PRESETS}


def preset_names() -> list[str]:
    return list(_PRESETS)


def preset_config(name: str, **overrides: Any) -> EncoderConfig:
    """A preset's config, with any of its fields changed."""
    if name not in _PRESETS:
        raise InputError(f"There is no preset {name!r}. Choose from {', '.join(_PRESETS)}.")
    return _PRESETS[name].replace(**overrides)


def from_config(config: EncoderConfig) -> Encoder:
    return next(kind for kind in ARCHITECTURES.values() if type(config) is kind.config_class)(config)


def from_preset(name: str, **overrides: Any) -> Encoder:
    """A backbone with random weights: `from_preset("bert-mini", vocab_size=8192)`."""
    return from_config(preset_config(name, **overrides))
