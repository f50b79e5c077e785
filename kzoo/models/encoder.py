"""What all encoders share: ids in, a stack of blocks, named outputs."""

import dataclasses
from typing import Any, ClassVar, Literal, Self

import keras
from keras import ops

from kzoo.errors import InputError
from kzoo.layers import Embedding, EncoderBlock, HeadTransform, describe_tokens
from kzoo.layers.part import Tensor
from kzoo.layers.recompute import call_recomputed
from kzoo.layers.tokens import Tokens, pick
from kzoo.models.config import Config, require_memory


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderConfig(Config):
    vocab_size: int = 30_522
    layers: int = 12
    width: int = 768
    heads: int = 12
    inner_width: int = 3072
    max_length: int = 512
    activation: Literal["gelu", "gelu_tanh", "relu", "silu"] = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.1
    norm_epsilon: float = 1e-12
    init_std: float = 0.02

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads:
            raise InputError(f"A width of {self.width} does not divide into {self.heads} heads.")

    def unexportable(self) -> list[str]:
        """The settings in use that have no counterpart in Transformers."""
        return []


class Encoder(keras.Model):
    """A bidirectional backbone. Its weights exist as soon as it does.

    The call takes `token_ids` [B, T], alone or in a dictionary with any of `padding_mask`, `segment_ids` and
    `document_ids`. It returns `sequence_output` [B, T, D] and `pooled_output` [B, D].

    With `intermediates` it adds `hidden_states.N` (0 is the embeddings) and `attention_weights.N` [B, H, T, T].
    With `at` [B, P], the last block runs at those positions alone: `sequence_output` is [B, P, D], and nothing
    is pooled.

    A subclass creates `token_embedding` and `blocks`, and defines `embed`, `pool` and `masked_lm_transform`.
    """

    architecture: ClassVar[str]
    config_class: ClassVar[type[EncoderConfig]]
    token_embedding: Embedding
    blocks: list[EncoderBlock]

    def __init__(self, config: Any, **kwargs: Any) -> None:
        count = config.parameter_count()
        require_memory(4 * count, f"A model of {count:,} parameters", "Choose a smaller preset or smaller settings.")
        super().__init__(**kwargs)
        self.config = config
        self.autocast = False  # ids that come as floats must not be rounded
        self.final_norm: keras.layers.Layer | None = None
        self.pretrained = False  # tasks choose gentler defaults for a backbone that has learned something
        self.recompute = False

    def build(self, input_shape: Any = None) -> None:
        for layer in self.layers:
            if not layer.built:
                layer.build((None, None, self.config.width))

    def embed(self, inputs: dict[str, Tensor], tokens: Tokens, training: bool = False) -> Tensor:
        """The input of the first block, [B, T, D]."""
        raise NotImplementedError

    def encode(
        self, x: Tensor, tokens: Tokens, at: Tensor | None = None, intermediates: bool = False, training: bool = False
    ) -> dict[str, Tensor]:
        """Runs the blocks on embeddings [B, T, D]."""
        outputs = {"hidden_states.0": x} if intermediates else {}
        for index, block in enumerate(self.blocks):
            arguments = {"tokens": tokens, "at": at if block is self.blocks[-1] else None, "training": training}
            if intermediates:
                x, outputs[f"attention_weights.{index}"] = block(x, return_weights=True, **arguments)
                outputs[f"hidden_states.{index + 1}"] = x
            elif self.recompute and training:
                x = call_recomputed(block, x, **arguments)
            else:
                x = block(x, **arguments)
        return {"sequence_output": x if self.final_norm is None else self.final_norm(x), **outputs}

    def pool(self, sequence: Tensor, tokens: Tokens) -> Tensor:
        """One vector a row: [B, T, D] -> [B, D]"""
        raise NotImplementedError

    def call(
        self, inputs: Any, at: Tensor | None = None, intermediates: bool = False, training: bool = False
    ) -> dict[str, Tensor]:
        inputs = as_inputs(inputs)
        tokens = describe_tokens(inputs)
        x = self.embed(inputs, tokens, training)
        outputs = self.encode(x, tokens, None if intermediates else at, intermediates, training)
        if at is None:
            outputs["pooled_output"] = self.pool(outputs["sequence_output"], tokens)
        elif intermediates:
            outputs["sequence_output"] = pick(outputs["sequence_output"], at)
        return outputs

    def pooled(self, inputs: dict[str, Tensor], training: bool = False) -> Tensor:
        """`pooled_output` alone, with no work on positions that pooling does not read."""
        if not self.pools_first_token:
            return self(inputs, training=training)["pooled_output"]
        first = ops.zeros_like(inputs["token_ids"][:, :1], dtype="int32")
        return self.pool(self(inputs, at=first, training=training)["sequence_output"], {})

    @property
    def pools_first_token(self) -> bool:
        return True

    def _parts(self) -> dict[str, keras.layers.Layer]:
        single = {name: x for name, x in vars(self).items() if isinstance(x, keras.Layer) and not name.startswith("_")}
        return single | {f"blocks.{index}": block for index, block in enumerate(self.blocks)}

    def levels(self) -> list[list[keras.layers.Layer]]:
        """The layers from the bottom up: all the embeddings together, then each block."""
        embeddings = [layer for name, layer in self._parts().items() if "embedding" in name]
        return [embeddings, *([block] for block in self.blocks)]

    def freeze(self, blocks: int) -> None:
        """Stops training the embeddings and the lowest `blocks` blocks. Compile after this."""
        if not 0 <= blocks <= len(self.blocks):
            raise InputError(f"This model has {len(self.blocks)} blocks, so {blocks} cannot be frozen.")
        for level in self.levels()[: blocks + 1]:
            for layer in level:
                layer.trainable = False

    def masked_lm_transform(self) -> HeadTransform:
        """A new layer to stand before the vocabulary's logits, as this architecture has it."""
        raise NotImplementedError

    def classifier_transform(self) -> keras.layers.Layer | None:
        """A new layer to stand between pooling and a classifier's logits, if this architecture has one."""
        return None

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


def as_inputs(inputs: Any) -> dict[str, Tensor]:
    """A model's input dictionary, from one or from bare ids."""
    inputs = inputs if isinstance(inputs, dict) else {"token_ids": inputs}
    if "token_ids" not in inputs:
        raise InputError(f"The inputs need the key 'token_ids'; they have {', '.join(inputs) or 'none'}.")
    if keras.backend.standardize_dtype(inputs["token_ids"].dtype) == "string":
        raise InputError("A model is called on token ids. For text, use its infer() or its tokenizer's pack().")
    return inputs
