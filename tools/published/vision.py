"""A pretrained Vision Transformer, in kzoo and in Transformers, on photographs that come with scikit-learn."""

import tempfile
from typing import Any

import numpy as np
import torch
import transformers
from sklearn.datasets import load_sample_images

import kzoo


def check(name: str) -> dict[str, Any]:
    """Logits are compared on the pixels that Transformers resized, and probabilities from the JPEG files."""
    photographs, ours = load_sample_images(), kzoo.load(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    values = processor(photographs.images, return_tensors="pt")["pixel_values"]
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        kzoo.formats.to_huggingface(ours, f"{folder}/out")
        theirs, back = (
            transformers.AutoModelForImageClassification.from_pretrained(x)(values).logits
            for x in (name, f"{folder}/out")
        )
    config = ours.backbone.config
    logits = ours(values.permute(0, 2, 3, 1).numpy() * config.pixel_std + config.pixel_mean).numpy()
    answers = ours.infer(photographs.filenames)
    found = {
        "logits_in": logits - theirs.numpy(),
        "logits_out": logits - back.numpy(),
        "probabilities": [list(row["probabilities"].values()) for row in answers] - theirs.softmax(1).numpy(),
    }
    largest = {key: float(np.abs(x).max()) for key, x in found.items()}
    passes = max(largest["logits_in"], largest["logits_out"]) < 1e-3
    return {"name": name, **largest, "labels": [row["label"] for row in answers], "passes": passes}
