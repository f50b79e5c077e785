"""What relates one of kzoo's architectures to Transformers', in a form that is read in both directions."""

import dataclasses
import re
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kzoo.errors import InputError
from kzoo.models.backbone import BackboneConfig

Settings = Mapping[str, Any]

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_LEAVES = {"kernel": "weight", "scale": "weight", "embeddings": "weight", "bias": "bias"}


class Place(NamedTuple):
    """Where a layer's weights are stored."""

    name: str
    part: int = 0  # of a matrix that holds several projections
    parts: int = 1
    unused_rows: int = 0  # at the top of a table
    shaped: Callable[[tuple[int, ...]], tuple[int, ...]] = tuple  # its stored shape, from that of a matrix or a vector


Table = Mapping[str, str | Place]  # by kzoo's name for a layer, or for a single weight; {} is a block's number


class Head(NamedTuple):
    class_name: str
    table: Table = types.MappingProxyType({})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    model_types: tuple[str, ...]
    config_class: type[BackboneConfig]
    settings: Mapping[str, tuple[str, Any]]  # for each of kzoo's, Transformers' name and its default
    fixed: Settings = dataclasses.field(default_factory=dict)  # settings of theirs that can have one value only
    # For the settings that are not one to one.
    read_more: Callable[[Settings], dict[str, Any]] = lambda _: {}
    write_more: Callable[[Any], dict[str, Any]] = lambda _: {}
    prefix: str  # of the backbone's weights, beside a head
    backbone: Table
    heads: Mapping[str, Head]  # by the kind of task
    copies: tuple[tuple[str, ...], ...] = ()  # names under which one weight may be stored, the usual one first
    tied_copy: tuple[str, str] | None = None  # the same, unless `tie_word_embeddings` is off
    ignored: str = "$^"  # buffers, and weights that nothing uses
    kernels_are_transposed: bool = True

    def read_config(self, theirs: Settings) -> BackboneConfig:
        require(theirs, {"quantization_config": None, "pruned_heads": {}, "add_cross_attention": False, **self.fixed})
        ours = {name: theirs.get(*place) for name, place in self.settings.items()} | self.read_more(theirs)
        if ours["activation"] not in _ACTIVATIONS:
            raise unsupported(f"the activation {ours['activation']!r}")
        ours |= {"activation": _ACTIVATIONS[ours["activation"]], "published": True}
        return self.config_class(**ours)

    def write_config(self, config: Any) -> dict[str, Any]:
        ours = dataclasses.asdict(config) | {"activation": their_activation(config.activation)}
        return {their_name: ours[name] for name, (their_name, _) in self.settings.items()} | self.write_more(config)

    def place(self, weight: str, kind: str) -> Place | None:
        """Where the weight of this name is in a task of this kind, less `prefix`."""
        table = self.backbone if weight.startswith("backbone.") else self.heads[kind].table
        name = weight.removeprefix("backbone.")
        if whole := table.get(name):
            return Place(whole) if isinstance(whole, str) else whole
        layer, _, leaf = re.sub(r"\d+", "{}", name).rpartition(".")
        if (found := table.get(layer)) is None or leaf not in _LEAVES:
            return None
        found = Place(found) if isinstance(found, str) else found
        return found._replace(name=found.name.format(*re.findall(r"\d+", name)) + "." + _LEAVES[leaf])


def as_one_row(shape: tuple[int, ...]) -> tuple[int, ...]:
    return 1, *shape


def their_activation(ours: str) -> str:
    return next(theirs for theirs, name in _ACTIVATIONS.items() if name == ours)


def require(settings: Settings, fixed: Settings) -> None:
    """A setting that is absent or null passes."""
    if others := [f"{name}={settings[name]!r:.80}" for name in fixed if settings.get(name) not in (None, fixed[name])]:
        raise unsupported(", ".join(others))


def unsupported(what: str) -> InputError:
    return InputError(f"kzoo does not implement {what}")


def blocks(ours: str, theirs: str, table: Table) -> dict[str, str | Place]:
    """The table for each block of a stack."""
    places = {name: Place(place) if isinstance(place, str) else place for name, place in table.items()}
    return {f"{ours}.{{}}.{name}": place._replace(name=f"{theirs}.{{}}.{place.name}") for name, place in places.items()}


def attention(ours: str, theirs: str, names: str) -> dict[str, str]:
    """`names` are those of the query, key, value and output projections."""
    return {
        f"{ours}.{a}": f"{theirs}.{b}" for a, b in zip(("query", "key", "value", "out"), names.split(), strict=True)
    }


def fused(ours: str, names: str, theirs: str) -> dict[str, Place]:
    return {f"{ours}.{name}": Place(theirs, part, len(names.split())) for part, name in enumerate(names.split())}


def rotary_base(parameters: Settings | None, default: float) -> float:
    require(parameters or {}, {"rope_type": "default", "type": "default", "partial_rotary_factor": 1.0})
    return (parameters or {}).get("rope_theta", default)
