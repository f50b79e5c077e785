"""Choosing and setting the precision that a model computes in. Weights stay float32."""

from collections.abc import Iterable
from pathlib import Path

import keras
import tensorflow as tf

from kzoo.choices import PRECISIONS
from kzoo.errors import InputError
from kzoo.mode import ModePolicy


def choose_precision(precision: str = "auto", layers: Iterable[keras.layers.Layer] = ()) -> tuple[str, str]:
    """A policy's name and the reason for it. "auto" takes bfloat16 only where the hardware has it, and on a CPU not
    for recurrent `layers`, whose small matrix multiplications would cast their weights at every token."""
    if precision not in PRECISIONS:
        raise InputError(f"There is no precision {precision!r}. Choose from {', '.join(PRECISIONS)}.")
    if precision != "auto":
        return precision, "as asked"
    if (policy := keras.config.dtype_policy().name) != "float32":
        return policy, "Keras's global policy"
    device, native = _native_bfloat16()
    if native and device == "CPU" and any(isinstance(x, keras.layers.LSTMCell | keras.layers.GRUCell) for x in layers):
        return "float32", "the model is recurrent"
    return (
        ("mixed_bfloat16", f"the {device} has it natively") if native else ("float32", f"the {device} lacks bfloat16")
    )


def _native_bfloat16() -> tuple[str, bool]:
    if isinstance(tf.distribute.get_strategy(), tf.distribute.TPUStrategy):
        return "TPU", True
    if gpus := tf.config.get_visible_devices("GPU"):
        capabilities = [tf.config.experimental.get_device_details(gpu).get("compute_capability") for gpu in gpus]
        return "GPU", all((capability or (0, 0)) >= (8, 0) for capability in capabilities)
    return "CPU", bool({"avx512_bf16", "amx_bf16"} & cpu_features())


def cpu_features() -> set[str]:
    """The words of Linux's description of the CPU; none elsewhere."""
    description = Path("/proc/cpuinfo")
    return set(description.read_text().split()) if description.exists() else set()


def is_pinned(layer: keras.layers.Layer) -> bool:
    """Whether the layer was given `dtype="float32"`, and did not just take the global policy."""
    policy = layer.dtype_policy
    return type(policy) is keras.DTypePolicy and policy.name == "float32" and policy is not keras.config.dtype_policy()


def set_precision(layers: Iterable[keras.layers.Layer], policy: str) -> None:
    """Sets the layers' own precision, in which they compute unless a mode has another."""
    plain = keras.config.dtype_policy() if policy == keras.config.dtype_policy().name else keras.DTypePolicy(policy)
    for layer in layers:
        if layer.variable_dtype == plain.variable_dtype and layer.dtype_policy.name != policy:
            layer.dtype_policy = ModePolicy(policy) if isinstance(layer.dtype_policy, ModePolicy) else plain
