"""Taking heads out of a model."""

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from kzoo.analysis.reading import require_heads
from kzoo.errors import InputError
from kzoo.layers.initializers import blank_weights
from kzoo.models.backbone import Head, parse_heads
from kzoo.models.presets import from_config
from kzoo.tasks import Task
from kzoo.training.weights import assign, named_weights

AnyTask = TypeVar("AnyTask", bound=Task)


def remove_heads(model: AnyTask, heads: Iterable[Head | str]) -> AnyTask:
    """A copy without the weights of these heads, such as `["encoder.3.7"]`. It answers as if their outputs were zero.

    Each attention must keep at least one head.
    """
    if not isinstance(model, Task):
        raise InputError(f"Heads are removed from a task, not from a {type(model).__name__}.")
    require_heads(model, "Pruning")
    config, names = model.backbone.config, heads if isinstance(heads, str) else " ".join(map(str, heads))
    removed = " ".join(map(str, sorted(parse_heads(f"{config.removed_heads} {names}"))))
    with blank_weights():
        backbone = from_config(config.replace(removed_heads=removed))
        pruned: Any = type(model)(backbone, model.tokenizer, **model.settings())
    cuts = {
        id(weight): cut
        for kind, stack in model.backbone.attentions().items()
        for old, new in zip(stack, backbone.attentions()[kind], strict=True)
        for weight, cut in _cuts(old, new)
    }
    old_weights = named_weights(model)
    for name, weight in named_weights(pruned).items():
        array = old_weights[name].numpy()
        assign(weight, np.compress(cut[0], array, cut[1]) if (cut := cuts.get(id(weight))) else array)
    backbone.pretrained = model.backbone.pretrained
    return pruned


def _cuts(old: Any, new: Any) -> list[tuple[Any, tuple[np.ndarray, int]]]:
    """Each weight of the `new` attention, with the features of the old one that it keeps, and their axis."""
    width = old.query.units // len(old.head_numbers)
    queries = np.isin(old.head_numbers, new.head_numbers).repeat(width)
    keys = np.isin(old.key_head_numbers, new.key_head_numbers).repeat(width)
    parts = (new.query, queries), (new.key, keys), (new.value, keys)
    return [(new.out.kernel, (queries, 0)), *((weight, (kept, -1)) for part, kept in parts for weight in part.weights)]
