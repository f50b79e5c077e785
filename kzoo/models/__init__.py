"""Backbones: one architecture a file, with its config and presets."""

from kzoo.models.backbone import Backbone
from kzoo.models.bert import Bert, BertConfig
from kzoo.models.decoder import Decoder
from kzoo.models.encoder import Encoder
from kzoo.models.gpt2 import Gpt2, Gpt2Config
from kzoo.models.llama import Llama, LlamaConfig
from kzoo.models.modern_bert import ModernBert, ModernBertConfig
from kzoo.models.presets import from_preset, preset_config, preset_names
from kzoo.models.transformer import Transformer, TransformerConfig

__all__ = [
    "Backbone",
    "Bert",
    "BertConfig",
    "Decoder",
    "Encoder",
    "Gpt2",
    "Gpt2Config",
    "Llama",
    "LlamaConfig",
    "ModernBert",
    "ModernBertConfig",
    "Transformer",
    "TransformerConfig",
    "from_preset",
    "preset_config",
    "preset_names",
]
