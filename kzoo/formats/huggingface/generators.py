"""The families of generative models."""

import dataclasses
from typing import Any

from kzoo.formats.huggingface.family import (
    Family,
    Head,
    Place,
    Settings,
    as_one_row,
    attention,
    blocks,
    fused,
    require,
    rotary_base,
    their_activation,
)
from kzoo.models import BartConfig, Gpt2Config, LlamaConfig, MarianConfig, T5Config

GPT2 = Family(
    model_types=("gpt2",),
    config_class=Gpt2Config,
    settings={
        "vocab_size": ("vocab_size", 50_257),
        "layers": ("n_layer", 12),
        "width": ("n_embd", 768),
        "heads": ("n_head", 12),
        "max_length": ("n_positions", 1024),
        "activation": ("activation_function", "gelu_new"),
        "dropout": ("resid_pdrop", 0.1),
        "attention_dropout": ("attn_pdrop", 0.1),
        "norm_epsilon": ("layer_norm_epsilon", 1e-5),
        "init_std": ("initializer_range", 0.02),
    },
    fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "tie_word_embeddings": True},
    read_more=lambda theirs: {"inner_width": theirs.get("n_inner") or 4 * theirs.get("n_embd", 768)},
    write_more=lambda config: {"n_inner": config.inner_width, "embd_pdrop": config.dropout},
    prefix="transformer",
    backbone={"token_embedding": "wte", "position_embedding": "wpe", "final_norm": "ln_f"}
    | blocks(
        "blocks",
        "h",
        fused("attention", "query key value", "attn.c_attn")
        | {
            "attention.out": "attn.c_proj",
            "attention_norm": "ln_1",
            "feed_forward.up": "mlp.c_fc",
            "feed_forward.down": "mlp.c_proj",
            "feed_forward_norm": "ln_2",
        },
    ),
    heads={"causal_lm": Head("GPT2LMHeadModel")},
    tied_copy=("wte.weight", "lm_head.weight"),
    ignored=r"h\.\d+\.attn\.(masked_)?bias",
    kernels_are_transposed=False,
)


def _read_llama(theirs: Settings) -> dict[str, Any]:
    heads = theirs.get("num_attention_heads", 32)
    require(theirs, {"head_dim": theirs.get("hidden_size", 4096) // heads})
    return {
        "key_heads": theirs.get("num_key_value_heads") or heads,
        "rotary_base": rotary_base(theirs.get("rope_parameters"), theirs.get("rope_theta", 10_000.0)),
    }


LLAMA = Family(
    model_types=("llama",),
    config_class=LlamaConfig,
    settings={
        "vocab_size": ("vocab_size", 32_000),
        "layers": ("num_hidden_layers", 32),
        "width": ("hidden_size", 4096),
        "heads": ("num_attention_heads", 32),
        "inner_width": ("intermediate_size", 11_008),
        "max_length": ("max_position_embeddings", 2048),
        "activation": ("hidden_act", "silu"),
        "attention_dropout": ("attention_dropout", 0.0),
        "norm_epsilon": ("rms_norm_eps", 1e-6),
        "init_std": ("initializer_range", 0.02),
        "attention_bias": ("attention_bias", False),
        "tied_embeddings": ("tie_word_embeddings", False),
    },
    fixed={"rope_scaling": None, "mlp_bias": False, "rope_interleaved": False, "partial_rotary_factor": 1.0},
    read_more=_read_llama,
    write_more=lambda config: {"num_key_value_heads": config.key_heads, "rope_theta": float(config.rotary_base)},
    prefix="model",
    backbone={"token_embedding": "embed_tokens", "final_norm": "norm", "output_embedding": "lm_head"}
    | blocks(
        "blocks",
        "layers",
        attention("attention", "self_attn", "q_proj k_proj v_proj o_proj")
        | {f"feed_forward.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
        | {"attention_norm": "input_layernorm", "feed_forward_norm": "post_attention_layernorm"},
    ),
    heads={"causal_lm": Head("LlamaForCausalLM")},
    tied_copy=("embed_tokens.weight", "lm_head.weight"),
    ignored=r".*rotary_emb\.inv_freq",
)


def _read_t5(theirs: Settings) -> dict[str, Any]:
    kind = theirs.get("feed_forward_proj", "relu")
    return {
        "decoder_layers": theirs.get("num_decoder_layers") or theirs.get("num_layers", 6),
        "activation": "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"),
        "gated": kind.startswith("gated-"),
        "attention_dropout": theirs.get("dropout_rate", 0.1),
        # Transformers 5 calls every T5 tied, and keeps the difference under this name.
        "tied_embeddings": theirs.get("scale_decoder_outputs", theirs.get("tie_word_embeddings") is not False),
    }


def _write_t5(config: T5Config) -> dict[str, Any]:
    kind = "gated-" * config.gated + their_activation(config.activation)
    return {
        "num_decoder_layers": config.decoder_layers,
        "feed_forward_proj": "gated-gelu" if kind == "gated-gelu_new" else kind,
        "tie_word_embeddings": config.tied_embeddings,
    }


def _t5_stack(stack: str, sublayers: dict[str, str]) -> dict[str, str | Place]:
    last = f"layer.{len(sublayers)}"
    table = {
        f"feed_forward.{ours}": f"{last}.DenseReluDense.{name}"
        for ours, name in (("gate", "wi_0"), ("up", "wi_1"), ("down", "wo"))
    }
    table["feed_forward_norm"] = f"{last}.layer_norm"
    for index, (ours, theirs) in enumerate(sublayers.items()):
        table |= attention(ours, f"layer.{index}.{theirs}", "q k v o") | {f"{ours}_norm": f"layer.{index}.layer_norm"}
    positions = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
    return blocks(f"{stack}_blocks", f"{stack}.block", table) | {f"{stack}_positions": positions}


_SHARED = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
GATED_T5 = Family(
    model_types=("t5",),
    config_class=T5Config,
    settings={
        "vocab_size": ("vocab_size", 32_128),
        "layers": ("num_layers", 6),
        "width": ("d_model", 512),
        "heads": ("num_heads", 8),
        "head_width": ("d_kv", 64),
        "inner_width": ("d_ff", 2048),
        "dropout": ("dropout_rate", 0.1),
        "norm_epsilon": ("layer_norm_epsilon", 1e-6),
        "buckets": ("relative_attention_num_buckets", 32),
        "max_distance": ("relative_attention_max_distance", 128),
    },
    read_more=_read_t5,
    write_more=_write_t5,
    prefix="",
    backbone={
        "token_embedding": "shared",
        "output_embedding": "lm_head",
        "encoder_norm": "encoder.final_layer_norm",
        "final_norm": "decoder.final_layer_norm",
    }
    | _t5_stack("encoder", {"attention": "SelfAttention"})
    | _t5_stack("decoder", {"attention": "SelfAttention", "cross_attention": "EncDecAttention"}),
    heads={"seq2seq": Head("T5ForConditionalGeneration")},
    copies=(_SHARED,),
    tied_copy=("shared.weight", "lm_head.weight"),
    ignored=r".*EncDecAttention\.relative_attention_bias\.weight",
)
T5 = dataclasses.replace(
    GATED_T5,
    backbone={
        k: x._replace(name=x.name.replace("wi_1", "wi")) if isinstance(x, Place) else x
        for k, x in GATED_T5.backbone.items()
    },
)


def _read_marian(theirs: Settings) -> dict[str, Any]:
    for setting, default in (("attention_heads", 16), ("ffn_dim", 4096)):
        name = f"decoder_{setting}"
        require({name: theirs.get(name, default)}, {name: theirs.get(f"encoder_{setting}", default)})
    require(theirs, {"decoder_vocab_size": theirs.get("vocab_size")})
    return {}


_MARIAN_BLOCK = (
    attention("attention", "self_attn", "q_proj k_proj v_proj out_proj")
    | attention("cross_attention", "encoder_attn", "q_proj k_proj v_proj out_proj")
    | {
        "attention_norm": "self_attn_layer_norm",
        "cross_attention_norm": "encoder_attn_layer_norm",
        "feed_forward.up": "fc1",
        "feed_forward.down": "fc2",
        "feed_forward_norm": "final_layer_norm",
    }
)
MARIAN = Family(
    model_types=("marian",),
    config_class=MarianConfig,
    settings={
        "vocab_size": ("vocab_size", 58_101),
        "layers": ("encoder_layers", 12),
        "decoder_layers": ("decoder_layers", 12),
        "width": ("d_model", 1024),
        "heads": ("encoder_attention_heads", 16),
        "inner_width": ("encoder_ffn_dim", 4096),
        "max_length": ("max_position_embeddings", 1024),
        "activation": ("activation_function", "gelu"),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.0),
        "init_std": ("init_std", 0.02),
        "scaled_embeddings": ("scale_embedding", False),
    },
    fixed=dict.fromkeys(("tie_word_embeddings", "share_encoder_decoder_embeddings"), True)
    | dict.fromkeys(("normalize_before", "add_final_layer_norm"), False),
    read_more=_read_marian,
    write_more=lambda config: {"decoder_attention_heads": config.heads, "decoder_ffn_dim": config.inner_width},
    prefix="model",
    backbone=dict[str, str | Place](token_embedding="shared", output_bias=Place("final_logits_bias", shaped=as_one_row))
    | blocks("encoder_blocks", "encoder.layers", _MARIAN_BLOCK)
    | blocks("decoder_blocks", "decoder.layers", _MARIAN_BLOCK),
    heads={"seq2seq": Head("MarianMTModel")},
    copies=(_SHARED,),
    tied_copy=("shared.weight", "lm_head.weight"),
    ignored=r"(en|de)coder\.embed_positions\.weight",
)
BART = dataclasses.replace(
    MARIAN,
    model_types=("bart",),
    config_class=BartConfig,
    backbone={
        **MARIAN.backbone,
        **{f"{x}_position_embedding": Place(f"{x}.embed_positions", unused_rows=2) for x in ("encoder", "decoder")},
        **{f"{x}_embedding_norm": f"{x}.layernorm_embedding" for x in ("encoder", "decoder")},
    },
    heads={"seq2seq": Head("BartForConditionalGeneration")},
    ignored=r"(en|de)coder\.version",
)

FAMILIES = GPT2, LLAMA, T5, MARIAN, BART
