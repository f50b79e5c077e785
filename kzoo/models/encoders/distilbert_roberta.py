"""DistilBERT (Sanh et al. 2019) and RoBERTa (Liu et al. 2019), whose layout XLM-R shares: BERT less some parts."""

import dataclasses
from typing import ClassVar

from kzoo import layers
from kzoo.layers.part import Tensor
from kzoo.layers.tokens import Tokens
from kzoo.models.backbone import BlocksConfig
from kzoo.models.encoders.bert import Bert, BertConfig
from kzoo.models.presets import register


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistilBertConfig(BlocksConfig):
    """The defaults are DistilBERT-base: half the layers of BERT-base, with no segments and no pooler."""

    segments: ClassVar[int] = 0
    gelu_head: ClassVar[bool] = False

    layers: int = 6

    def parameter_count(self) -> int:
        return BertConfig(**dataclasses.asdict(self), segments=1).parameter_count() - self.width * (self.width + 2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RobertaConfig(BertConfig):
    """The defaults are RoBERTa-base: the size of BERT-base, with a larger vocabulary, one segment and no pooler."""

    vocab_size: int = 50_265
    segments: int = 1
    norm_epsilon: float = 1e-5
    gelu_head: bool = True

    def parameter_count(self) -> int:
        return super().parameter_count() - self.width * (self.width + 1)


PRESETS = {"distilbert-base": DistilBertConfig(), "roberta-base": RobertaConfig()}


class _Unpooled(Bert):
    """`pooled_output` is the first token as it is. The layer that BERT puts on it belongs to a classifier."""

    has_pooler = False
    _classifier_activation: str

    def pool(self, sequence: Tensor, tokens: Tokens) -> Tensor:
        return sequence[:, 0]

    def classifier_transform(self) -> layers.HeadTransform:
        dense = layers.Linear(self.config.width, init_std=self.config.init_std)
        return layers.HeadTransform(dense, self._classifier_activation, None)


@register(PRESETS)
class DistilBert(_Unpooled):
    """It ignores `segment_ids`."""

    architecture = "distilbert"
    config_class = DistilBertConfig
    _classifier_activation = "relu"


@register(PRESETS)
class Roberta(_Unpooled):
    """With its single segment, it ignores `segment_ids`."""

    architecture = "roberta"
    config_class = RobertaConfig
    _classifier_activation = "tanh"
