"""The family of the Vision Transformer."""

import math
from typing import Any

import numpy as np

from kzoo.formats.huggingface.family import (
    Family,
    Head,
    Place,
    Settings,
    as_one_row,
    attention,
    blocks,
    require,
    unsupported,
)
from kzoo.models import VitConfig

PREPROCESSOR = "preprocessor_config.json"  # its settings stand in the model's, under this name
_RESIZING = {"do_resize": True, "resample": 2, "do_rescale": True, "rescale_factor": 1 / 255}


def _read_pixels(theirs: Settings) -> dict[str, Any]:
    own, sides = theirs.get(PREPROCESSOR, {}), np.broadcast_to(theirs.get("image_size", 224), 2).tolist()
    require(own, _RESIZING | {"do_center_crop": False})
    given = own.get("size", sides)
    if (
        [given.get("height"), given.get("width")] if isinstance(given, dict) else np.broadcast_to(given, 2).tolist()
    ) != sides:
        raise unsupported(f"size={given} in {PREPROCESSOR}, beside image_size={sides}")
    ours = {"image_height": sides[0], "image_width": sides[1]}
    for name, plain in (("mean", 0.0), ("std", 1.0)):
        values = set(np.ravel(own.get(f"image_{name}", 0.5)).tolist()) if own.get("do_normalize", True) else {plain}
        if len(values) > 1:
            raise unsupported(f"an image_{name} that differs between the channels")
        ours[f"pixel_{name}"] = values.pop()
    return ours


def _write_pixels(config: VitConfig) -> dict[str, Any]:
    height, width = config.size
    own = {"image_processor_type": "ViTImageProcessor", "size": {"height": height, "width": width}, **_RESIZING}
    own |= {"do_normalize": True, "image_mean": [config.pixel_mean] * 3, "image_std": [config.pixel_std] * 3}
    return {"image_size": height if height == width else [height, width], PREPROCESSOR: own}


def _as_convolution(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[0], 3, *[math.isqrt(shape[1] // 3)] * 2


VIT = Family(
    model_types=("vit",),
    config_class=VitConfig,
    settings={
        "layers": ("num_hidden_layers", 12),
        "width": ("hidden_size", 768),
        "heads": ("num_attention_heads", 12),
        "inner_width": ("intermediate_size", 3072),
        "activation": ("hidden_act", "gelu"),
        "dropout": ("hidden_dropout_prob", 0.0),
        "attention_dropout": ("attention_probs_dropout_prob", 0.0),
        "norm_epsilon": ("layer_norm_eps", 1e-12),
        "init_std": ("initializer_range", 0.02),
        "patch_size": ("patch_size", 16),
    },
    fixed={"num_channels": 3, "qkv_bias": True},
    read_more=_read_pixels,
    write_more=_write_pixels,
    prefix="vit",
    backbone={
        "patch_embedding": "embeddings.patch_embeddings.projection",
        "patch_embedding.kernel": Place("embeddings.patch_embeddings.projection.weight", shaped=_as_convolution),
        "class_embedding.embeddings": Place("embeddings.cls_token", shaped=as_one_row),
        "position_embedding.embeddings": Place("embeddings.position_embeddings", shaped=as_one_row),
        "final_norm": "layernorm",
        **blocks(
            "blocks",
            "encoder.layer",
            attention("attention", "attention", "attention.query attention.key attention.value output.dense")
            | {
                "attention_norm": "layernorm_before",
                "feed_forward.up": "intermediate.dense",
                "feed_forward.down": "output.dense",
                "feed_forward_norm": "layernorm_after",
            },
        ),
    },
    heads={"classifier": Head("ViTForImageClassification", {"logits": "classifier"}), "embedder": Head("ViTModel")},
    ignored=r"pooler\..*",
)
