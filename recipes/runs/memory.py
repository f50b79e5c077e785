"""Refuses a run that plainly cannot fit, before any data is read."""

import tensorflow as tf

from kzoo.models.config import require_memory
from kzoo.training.cluster import worker_count
from recipes.cli.command import Options
from recipes.runs.origin import Origin


def require_room(origin: Origin, options: Options, rows: int, strategy: tf.distribute.Strategy) -> None:
    """A floor on what a step needs: weights, gradients and optimizer state, then the activations of one micro-batch."""
    config, count = origin.config, origin.config.parameter_count()
    require_memory(12 * count, f"Training {count:,} parameters", "Choose a smaller --preset, or smaller settings.")
    if not tf.config.get_visible_devices("GPU") and not options.tpu:
        needed = (
            config.row_bytes(origin.seq_len, options.recompute) * rows / options.accumulate / worker_count(strategy)
        )
        advice = "Try --accumulate or --recompute, or a smaller --batch_size or --seq_len."
        require_memory(needed, f"A step of {rows} rows of {origin.seq_len:,} tokens", advice)
