"""Backbones: one architecture a file, with its config and presets."""

from kzoo.models.bert import Bert, BertConfig
from kzoo.models.encoder import Encoder
from kzoo.models.modern_bert import ModernBert, ModernBertConfig
from kzoo.models.presets import from_preset, preset_config, preset_names

__all__ = [
    "Bert",
    "BertConfig",
    "Encoder",
    "ModernBert",
    "ModernBertConfig",
    "from_preset",
    "preset_config",
    "preset_names",
]
