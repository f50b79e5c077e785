"""What all backbones share: a config, stacks of blocks, and a way to be saved."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import keras

from kzoo.errors import InputError
from kzoo.layers import Embedding, LearnedPositions, MultiHeadAttention
from kzoo.layers.part import Tensor
from kzoo.layers.recompute import call_recomputed
from kzoo.mode import current_mode, follow_mode
from kzoo.models.config import Config, require_memory
from kzoo.models.heads import Head, parse_heads

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackboneConfig(Config):
    """The settings that every backbone has. A config is frozen, and checks its fields."""

    reads: ClassVar[str] = "text"  # or "images", "clips" or "vectors"

    vocab_size: int = 30_522
    layers: int = 12
    width: int = 768
    max_length: int = 512
    dropout: float = 0.1
    published: bool = False  # whether its weights were trained elsewhere; training then goes on gently

    @property
    def input_key(self) -> str:
        return "token_ids" if self.reads == "text" else self.reads

    def row_bytes(self, seq_len: int, recompute: bool) -> int:
        """A floor on the activations that training keeps for one row."""
        raise NotImplementedError

    def training_defaults(self) -> dict[str, Any]:
        """Where this architecture's defaults are not a recipe's own: flags by name, and `decoding`."""
        return {}

    def unexportable(self) -> list[str]:
        """The settings in use that take away its counterpart in Transformers."""
        return []


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlocksConfig(BackboneConfig):
    """For a stack of Transformer blocks."""

    heads: int = 12
    inner_width: int = 3072
    activation: Activation = "gelu"
    attention_dropout: float = 0.1
    norm_epsilon: float = 1e-12
    init_std: float = 0.02
    removed_heads: str = ""  # their names, with spaces between: see `kzoo.analysis.remove_heads`

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_heads()
        parse_heads(self.removed_heads)

    def _check_heads(self) -> None:
        if self.width % self.heads:
            raise InputError(f"A width of {self.width} does not divide into {self.heads} heads.")

    def row_bytes(self, seq_len: int, recompute: bool) -> int:
        block = 4 * seq_len * (self.heads * seq_len + self.inner_width + 4 * self.width)
        return block * (1 if recompute else self.layers)

    def unexportable(self) -> list[str]:
        return ["removed_heads"] * bool(self.removed_heads)


class Backbone(keras.Model):
    """A model with no head and no loss. Its weights exist as soon as it does."""

    architecture: ClassVar[str]
    config_class: ClassVar[type[BackboneConfig]]
    token_embedding: Embedding

    def __init__(self, config: Any, **kwargs: Any) -> None:
        count = config.parameter_count()
        require_memory(4 * count, f"A model of {count:,} parameters", "Choose a smaller preset or smaller settings.")
        super().__init__(**kwargs)
        self.config = config
        self.autocast = False  # ids that come as floats must not be rounded
        self.final_norm: keras.layers.Layer | None = None
        self.pretrained = False  # tasks choose gentler defaults for a backbone that has learned something
        follow_mode([self])

    def build(self, input_shape: Any = None) -> None:
        if not self.built and self.attentions():
            self._leave_out(parse_heads(self.config.removed_heads))
        for layer in self.layers:
            if not layer.built:
                layer.build((None, None, self.config.width))

    def suit(self, tokenizer: Any) -> None:
        """A task calls this with its tokenizer, for a backbone that must know what some ids mean."""

    def attentions(self) -> dict[str, list[MultiHeadAttention]]:
        """Each block's attention, by the `kind` of a `Head`."""
        raise NotImplementedError

    def heads(self) -> list[Head]:
        """Those that it has."""
        stacks = self.attentions().items()
        return [Head(kind, at, n) for kind, stack in stacks for at, x in enumerate(stack) for n in x.head_numbers]

    def _leave_out(self, removed: set[Head]) -> None:
        if unknown := removed - set(self.heads()):
            raise InputError(f"This model has no head {min(unknown)}.")
        for kind, layer in {head[:2] for head in removed}:
            attention = self.attentions()[kind][layer]
            kept = [n for n in attention.head_numbers if (kind, layer, n) not in removed]
            if not kept:
                raise InputError(f"Each attention keeps at least one head, and {kind}.{layer} would have none.")
            attention.kept_heads = kept

    def _run(
        self,
        blocks: Sequence[keras.layers.Layer],
        norm: keras.layers.Layer | None,
        x: Tensor,
        arguments: dict[str, Any],
        intermediates: bool,
        training: bool,
        source: Tensor | None = None,
        at: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Runs a stack on embeddings [B, T, D]. Each block takes `arguments`, and the last takes `at` too."""
        outputs = {"hidden_states.0": x} if intermediates else {}
        for index, block in enumerate(blocks):
            named = arguments | {"training": training} | ({"at": at} if at is not None and block is blocks[-1] else {})
            x = self._run_block(block, index, [x] if source is None else [x, source], named, outputs)
        return {"sequence_output": x if norm is None else norm(x), **outputs}

    def _run_block(
        self, block: Any, index: int, inputs: list[Tensor], named: dict[str, Any], intermediates: dict[str, Tensor]
    ) -> Tensor:
        """Adds the block's own to any `intermediates`."""
        if not intermediates:
            recomputes = current_mode().recompute and named["training"]
            return call_recomputed(block, *inputs, **named) if recomputes else block(*inputs, **named)
        x, weights = block(*inputs, return_weights=True, **named)
        for kind, values in block.values(*inputs).items():
            name = "cross_attention" if kind == "cross" else "attention"
            intermediates[f"{name}_weights.{index}"] = weights[kind] if isinstance(weights, dict) else weights
            intermediates[f"{name}_values.{index}"] = values
        intermediates[f"hidden_states.{index + 1}"] = x
        return x

    def _parts(self) -> dict[str, keras.layers.Layer]:
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        single = {name: value for name, value in public.items() if isinstance(value, keras.Layer)}
        return single | {
            f"{name}.{i}": x for name in public if name.endswith("blocks") for i, x in enumerate(public[name])
        }

    def tables_of_positions(self) -> list[str]:
        """The names of the weights that have a row for each place up to `max_length`."""
        return [f"{name}.embeddings" for name, layer in self._parts().items() if isinstance(layer, LearnedPositions)]

    def pretraining_rate(self) -> float:
        """A peak rate at which Muon trains this model from scratch."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        return {
            "config": dataclasses.asdict(self.config),
            "pretrained": self.pretrained,
            "name": self.name,
            "trainable": self.trainable,
            "frozen": [name for name, layer in self._parts().items() if not layer.trainable],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        backbone = cls(cls.config_class(**config["config"]), name=config["name"])
        backbone.pretrained, backbone.trainable = config["pretrained"], config["trainable"]
        for name in config["frozen"]:
            backbone._parts()[name].trainable = False
        return backbone


def as_inputs(inputs: Any, keys: Sequence[str] = ("token_ids",)) -> dict[str, Tensor]:
    """A model's input dictionary, from one or from a bare tensor. `keys` are those that it must have."""
    inputs = inputs if isinstance(inputs, dict) else {keys[0] if "_token" not in keys[0] else "token_ids": inputs}
    for key in keys:
        if key not in inputs:
            raise InputError(f"The inputs need the key {key!r}; they have {', '.join(inputs) or 'none'}.")
        if keras.backend.standardize_dtype(inputs[key].dtype) == "string":
            raise InputError("A model is called on numbers. For strings, use its infer() or its tokenizer's pack().")
    return inputs
