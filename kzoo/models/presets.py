"""Architectures and their presets, by name."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from kzoo.errors import InputError
from kzoo.layers import part
from kzoo.models.backbone import Backbone, BackboneConfig
from kzoo.models.composed.parts import PartsConfig

Kind = TypeVar("Kind", bound=type[Backbone])

ARCHITECTURES: dict[str, type[Backbone]] = {}
_PRESETS: dict[str, BackboneConfig] = {}
_PARTS = {"attention", "positions", "norm", "norm_first", "feed_forward", "wiring"}


def register(presets: Mapping[str, BackboneConfig]) -> Callable[[Kind], Kind]:
    """Decorates a backbone's class, so that `from_preset`, `kzoo.load` and `.keras` files know it.

    Of `presets`, it takes those that are of its `config_class`.
    """

    def add(kind: Kind) -> Kind:
        own = {name: config for name, config in presets.items() if type(config) is kind.config_class}
        rivals = [architecture_of(_PRESETS[name]) for name in own if name in _PRESETS]
        rivals += [
            x
            for x in ARCHITECTURES.values()
            if x.architecture == kind.architecture or x.config_class is kind.config_class
        ]
        rivals += [x for x in ARCHITECTURES.values() if x.__name__ == kind.__name__]
        # A notebook may define its class again.
        if taken := [x for x in rivals if (x.__module__, x.architecture) != (kind.__module__, kind.architecture)]:
            raise InputError(
                f"{kind.__name__} needs a name, an architecture, a config_class and presets of its own, but shares "
                f"one with {taken[0].__module__}.{taken[0].__name__}."
            )
        ARCHITECTURES[kind.architecture] = part.register(kind)
        for name in [name for name, config in _PRESETS.items() if any(type(config) is x.config_class for x in rivals)]:
            del _PRESETS[name]
        _PRESETS.update(own)
        return kind

    return add


def preset_names(kind: type[Backbone] = Backbone, reads: Collection[str] | None = None) -> list[str]:
    """Those of all backbones; or of one kind, such as `Encoder`, that read one of `reads`, such as `["text"]`."""
    suited = (name for name, config in _PRESETS.items() if reads is None or config.reads in reads)
    return [name for name in suited if issubclass(architecture_of(_PRESETS[name]), kind)]


def preset_config(name: str, **overrides: Any) -> BackboneConfig:
    """A preset's config, with any of its fields changed."""
    if name not in _PRESETS:
        raise InputError(f"There is no preset {name!r}. Choose from {', '.join(_PRESETS)}.")
    try:
        return _PRESETS[name].replace(**overrides)
    except InputError as error:
        if isinstance(_PRESETS[name], PartsConfig) or not overrides.keys() & _PARTS:
            raise
        raise InputError(f"{error} The presets plain-mini and plain-nano can swap every part.") from None


def architecture_of(config: BackboneConfig) -> type[Backbone]:
    return next(kind for kind in ARCHITECTURES.values() if type(config) is kind.config_class)


def from_config(config: BackboneConfig) -> Any:
    return architecture_of(config)(config)


def from_preset(name: str, **overrides: Any) -> Any:
    """A backbone with random weights: `from_preset("bert-mini", vocab_size=8192)`."""
    return from_config(preset_config(name, **overrides))
