"""State that each sequence of a batch passes to the same sequence of the next, as in a recurrent language model.

Such a batch has the inputs `row_ids` and `row_count` [B], which go with a sequence to its replica and its micro-batch.
The state is kept for the whole batch, so it does not depend on how that is divided. Each part fills in its own
sequences, and the parts add up as any term does.
"""

from typing import Any

import tensorflow as tf

from kzoo.training.terms import Tensor, Terms

CARRIED = "carried_state"  # the name of the input, the output and the term


def rows_in_order(inputs: Any) -> int:
    """The size of the whole batch, from a replica's part of it. It is 0 if the batch carries no state."""
    return (
        int(tf.reduce_max(tf.pad(inputs["row_count"], [[0, 1]])))
        if isinstance(inputs, dict) and "row_count" in inputs
        else 0
    )


def with_carried(batch: Any, carried: Tensor | None) -> Any:
    return batch if carried is None else (batch[0] | {CARRIED: tf.gather(carried, batch[0]["row_ids"])}, *batch[1:])


def carried_on(inputs: Any, outputs: dict[str, Tensor]) -> Terms:
    """For `score` to add to its metrics."""
    return {CARRIED: (outputs[CARRIED], tf.zeros(()))} if isinstance(inputs, dict) and CARRIED in inputs else {}


def in_whole_batch(terms: Terms, batch: Any, carried: Tensor | None) -> Terms:
    if carried is None:
        return terms
    state, count = terms[CARRIED]
    return terms | {CARRIED: (tf.scatter_nd(batch[0]["row_ids"][:, None], state, tf.shape(carried)), count)}
