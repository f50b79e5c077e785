"""Finds a task's row in a foreign format's table. A user's subclass gets the row of the class that it extends."""

import logging
from collections.abc import Mapping
from typing import TypeVar

from kzoo.errors import InputError
from kzoo.tasks import Task
from kzoo.tasks.registry import TASKS, is_built_in

log = logging.getLogger("kzoo")

Row = TypeVar("Row")

# The methods that lie between a text and its answer. A subclass may change any other, such as its loss.
_COMPUTING = {"__call__", "call", "_pool", "_pool_windows", "_output_layer", "text_inputs"}
_COMPUTING |= {"answer", "answer_ids", "answer_arrays", "read", "search", "detokenize"}


def row_for(model: Task, rows: Mapping[type[Task], Row], library: str) -> Row:
    """Refuses a task that has no row, or a registered one that may compute something else than its base class."""
    name, classes = type(model).__name__, type(model).__mro__
    if (base := next((cls for cls in classes if cls in rows), None)) is None:
        known = ", ".join(cls.__name__ for cls in rows)
        raise InputError(f"{library} has no counterpart of the task {name}. It takes these: {known}.")
    if base is not type(model):
        own = {method for cls in classes if cls not in base.__mro__ for method in _COMPUTING & vars(cls).keys()}
        own |= {f"layer {layer.name}" for layer in model.layers if layer.weights and not is_built_in(type(layer))}
        difference = f"{name}, which differs from {base.__name__} in its own {', '.join(sorted(own))}"
        if own and TASKS.get(model.kind) is type(model):
            raise InputError(f"{library} has no counterpart of the task {difference}.")
        if own:  # `kzoo.load` too takes a class that is not registered for its base class
            log.warning("%s will compute a plain %s, and not the task %s.", library, base.__name__, difference)
    return rows[base]
