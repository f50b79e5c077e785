"""Runs a task's inference: it traces each function once, and feeds it batches of examples of similar length."""

import functools
import json
import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from kzoo.errors import require_positive
from kzoo.layers.part import Tensor
from kzoo.mode import Mode, current_mode
from kzoo.placement import has_remote_hosts, on_client
from kzoo.tasks.columns import as_batch, spec_for
from kzoo.tasks.quantization import int8_layers
from kzoo.training.precision import choose_precision
from kzoo.training.weights import named_layers

if TYPE_CHECKING:
    from kzoo.tasks.task import Task

Columns = list[list[Any]]


class Traces:
    """A task's traced functions, kept where Keras does not track and save them."""

    def __init__(self) -> None:
        self.functions: dict[tuple[Hashable, str], Callable] = {}
        self.lock = threading.RLock()  # so that threads which start together trace once
        self.lora_changes = 0  # the backbone's, when these were traced
        self.reported = (0, 0)  # how many texts were last said to be cut, of how many


def traced_answer(
    task: "Task", columns: Columns, precision: str, function: Callable | None = None, key: Hashable = None
) -> Callable:
    """Traces the task's `answer` for batches of these columns, or another `function`, which `key` then names."""
    config = task.backbone.config
    function = function or (task.answer if config.reads == "text" else task.answer_arrays)
    return traced(task, (len(columns), key), function, [spec_for(config)] * len(columns), precision)


@on_client()
def traced(task: "Task", key: Hashable, function: Callable, specs: list[Any], precision: str) -> Callable:
    """Where there are remote hosts, the function runs on the client, with a copy of the weights as they are now."""
    if not has_remote_hosts():
        return _traced_once(task, key, function, specs, precision)

    def with_values(values: list[Tensor], *inputs: Any) -> Any:
        with keras.StatelessScope(zip(task.variables, values, strict=True)):
            return function(*inputs)

    values = [tf.constant(variable.numpy()) for variable in task.variables]
    specs = [[tf.TensorSpec(x.shape, x.dtype) for x in values], *specs]
    return functools.partial(_traced_once(task, (key, len(values), "copied"), with_values, specs, precision), values)


def _traced_once(task: "Task", key: Hashable, function: Callable, specs: list[Any], precision: str) -> Callable:
    if task.backbone.config.vocab_size:
        task._require_tokenizer()
    functions, policy = task._traces.functions, choose_precision(precision)[0]
    key = key, json.dumps(task.settings() | {"decoding": None})  # the user may have changed one since
    with task._traces.lock:
        task._forget_stale_traces()
        if (key, policy) not in functions:
            lengths: dict[str, Any] = {"seq_len": current_mode().seq_len, "max_length": task.seq_len}
            in_xla = _needs_xla(task.backbone)
            with Mode(precision=policy, skips_padding=not in_xla, compiled=in_xla, **lengths).applied():
                functions[key, policy] = tf.function(function, autograph=False).get_concrete_function(*specs)
    return functions[key, policy]


def _needs_xla(backbone: Any) -> bool:
    """Only XLA multiplies int8 quickly."""
    return bool(int8_layers(backbone)) and all(layer.supports_jit for layer in named_layers(backbone).values())


@on_client()
def in_batches(
    task: "Task",
    answer: Callable[..., dict[str, Tensor]],
    columns: Columns,
    batch_size: int,
    *extras: np.ndarray,
    to_tensor: Callable[[list[Any]], Tensor] | None = None,
) -> list[dict[str, Any]]:
    """Each example's answer, in order. `extras` are further arguments of `answer`, with an entry for each example."""
    require_positive(batch_size=batch_size)
    columns, were_longer = _within_max_bytes(task, columns)
    to_tensor = to_tensor or functools.partial(as_batch, task.backbone.config)
    order = np.argsort([sum(map(len, example)) for example in zip(*columns, strict=True)], kind="stable")
    results: list[Any] = [None] * len(order)
    for start in range(0, len(order), batch_size):
        indices = order[start : start + batch_size]
        batches = [to_tensor([column[index] for index in indices]) for column in columns]
        answers = answer(*batches, *(tf.constant(extra[indices]) for extra in extras))
        arrays = {name: value.numpy() for name, value in answers.items()}
        for at, index in enumerate(indices):
            results[index] = {name: array[at] for name, array in arrays.items()}
    # Validation asks about the same texts again and again.
    counts = sum(bool(x["is_cut"]) or at in were_longer for at, x in enumerate(results)), len(results)
    if counts[0] and (counts != task._traces.reported or counts[1] == 1):
        task._report_cut(*counts)
        task._traces.reported = counts
    return results


def _within_max_bytes(task: "Task", columns: Columns) -> tuple[Columns, set[int]]:
    """The texts as an export would cut them, and the examples that were longer."""
    if task.backbone.config.reads != "text":
        return columns, set()
    limit = task.max_bytes
    kept = slice(-limit, None) if task.keeps_end else slice(limit)
    longer = {at for column in columns for at, text in enumerate(column) if len(text) > limit}
    return [[text[kept] for text in column] for column in columns], longer
