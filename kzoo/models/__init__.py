"""Backbones: one architecture a file, with its config and presets."""

from kzoo.models.backbone import Backbone, BackboneConfig, BlocksConfig
from kzoo.models.bahdanau import Bahdanau, BahdanauConfig
from kzoo.models.bart import Bart, BartConfig, Marian, MarianConfig
from kzoo.models.bert import Bert, BertConfig
from kzoo.models.bert_kin import DistilBert, DistilBertConfig, Roberta, RobertaConfig
from kzoo.models.bilstm_attention import BilstmAttention, BilstmAttentionConfig
from kzoo.models.captioner import Captioner, CaptionerConfig
from kzoo.models.composed_decoder import ComposedDecoder, ComposedDecoderConfig
from kzoo.models.composed_encoder import ComposedEncoder, ComposedEncoderConfig
from kzoo.models.decoder import Decoder
from kzoo.models.encoder import Encoder
from kzoo.models.encoder_decoder import EncoderDecoder
from kzoo.models.esim import Esim, EsimConfig
from kzoo.models.gpt2 import Gpt2, Gpt2Config
from kzoo.models.han import Han, HanConfig
from kzoo.models.hran import Hran, HranConfig
from kzoo.models.llama import Llama, LlamaConfig
from kzoo.models.lstm_lm import LstmLM, LstmLMConfig
from kzoo.models.luong import Luong, LuongConfig
from kzoo.models.modern_bert import ModernBert, ModernBertConfig
from kzoo.models.perceiver import Perceiver, PerceiverConfig
from kzoo.models.pointer_generator import PointerGenerator, PointerGeneratorConfig
from kzoo.models.presets import from_preset, preset_config, preset_names, register
from kzoo.models.sutskever import Sutskever, SutskeverConfig
from kzoo.models.t5 import T5, T5Config
from kzoo.models.transformer import Transformer, TransformerConfig
from kzoo.models.vector_encoder import VectorEncoder, VectorEncoderConfig
from kzoo.models.vit import Vit, VitConfig
from kzoo.models.vivit import Vivit, VivitConfig

__all__ = [
    "T5",
    "Backbone",
    "BackboneConfig",
    "Bahdanau",
    "BahdanauConfig",
    "Bart",
    "BartConfig",
    "Bert",
    "BertConfig",
    "BilstmAttention",
    "BilstmAttentionConfig",
    "BlocksConfig",
    "Captioner",
    "CaptionerConfig",
    "ComposedDecoder",
    "ComposedDecoderConfig",
    "ComposedEncoder",
    "ComposedEncoderConfig",
    "Decoder",
    "DistilBert",
    "DistilBertConfig",
    "Encoder",
    "EncoderDecoder",
    "Esim",
    "EsimConfig",
    "Gpt2",
    "Gpt2Config",
    "Han",
    "HanConfig",
    "Hran",
    "HranConfig",
    "Llama",
    "LlamaConfig",
    "LstmLM",
    "LstmLMConfig",
    "Luong",
    "LuongConfig",
    "Marian",
    "MarianConfig",
    "ModernBert",
    "ModernBertConfig",
    "Perceiver",
    "PerceiverConfig",
    "PointerGenerator",
    "PointerGeneratorConfig",
    "Roberta",
    "RobertaConfig",
    "Sutskever",
    "SutskeverConfig",
    "T5Config",
    "Transformer",
    "TransformerConfig",
    "VectorEncoder",
    "VectorEncoderConfig",
    "Vit",
    "VitConfig",
    "Vivit",
    "VivitConfig",
    "from_preset",
    "preset_config",
    "preset_names",
    "register",
]
