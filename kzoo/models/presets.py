"""Architectures and their presets, by name."""

from collections.abc import Collection
from typing import Any

from kzoo.errors import InputError
from kzoo.models import (
    bahdanau,
    bart,
    bert,
    bert_kin,
    bilstm_attention,
    captioner,
    composed_decoder,
    composed_encoder,
    esim,
    gpt2,
    han,
    hran,
    llama,
    lstm_lm,
    luong,
    modern_bert,
    perceiver,
    pointer_generator,
    sutskever,
    t5,
    transformer,
    vector_encoder,
    vit,
    vivit,
)
from kzoo.models.backbone import Backbone, BackboneConfig
from kzoo.models.parts import PartsConfig

_KINDS = (
    *(bert.Bert, bert_kin.DistilBert, bert_kin.Roberta, modern_bert.ModernBert),
    *(gpt2.Gpt2, llama.Llama),
    *(composed_encoder.ComposedEncoder, composed_decoder.ComposedDecoder),
    *(transformer.Transformer, t5.T5, bart.Marian, bart.Bart),
    *(bilstm_attention.BilstmAttention, han.Han, esim.Esim, lstm_lm.LstmLM),
    *(sutskever.Sutskever, bahdanau.Bahdanau, luong.Luong, pointer_generator.PointerGenerator, hran.Hran),
    *(vit.Vit, vivit.Vivit, perceiver.Perceiver, captioner.Captioner, vector_encoder.VectorEncoder),
)
_MODULES = (
    *(modern_bert, bert, bert_kin, llama, gpt2, transformer, t5, bart, composed_encoder, composed_decoder),
    *(bilstm_attention, han, esim, lstm_lm, sutskever, bahdanau, luong, pointer_generator, hran),
    *(vit, vivit, perceiver, captioner, vector_encoder),
)
_PARTS = {"attention", "positions", "norm", "norm_first", "feed_forward", "wiring"}
ARCHITECTURES: dict[str, type[Backbone]] = {kind.architecture: kind for kind in _KINDS}
_PRESETS: dict[str, BackboneConfig] = {name: config for module in _MODULES for name, config in module.PRESETS.items()}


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
