"""Packs sequences of ids into an encoder's fixed-length inputs, with core ops only."""

import tensorflow as tf

from kzoo.errors import InputError


def pack_sequences(
    first: tf.RaggedTensor,
    second: tf.RaggedTensor | None,
    seq_len: int | tf.Tensor,
    *,
    start_id: int,
    end_id: int,
    pad_id: int,
    separators: int,
) -> dict[str, tf.Tensor]:
    """Lays each sequence out as `start first end`, then `second end` if there is one, then padding.

    There are as many end tokens between two texts as `separators` says.
    """
    markers = 2 if second is None else 2 + separators
    if not tf.is_tensor(seq_len) and seq_len < markers:
        raise InputError(f"seq_len must be at least {markers}, to hold the special tokens, but it is {seq_len}.")
    seq_len = tf.cast(seq_len, tf.int32)
    room = tf.maximum(seq_len - markers, 0)
    position = tf.range(seq_len)[None]  # [1, seq_len]

    if second is None:
        first_kept = tf.minimum(_lengths(first), room)  # [batch, 1]
        last = first_kept + 1
    else:
        first_kept, second_kept = _longest_first(_lengths(first), _lengths(second), room)
        last = first_kept + second_kept + 1 + separators

    padding_mask = position <= last
    token_ids = tf.where(padding_mask, tf.where(position == 0, start_id, end_id), pad_id)
    token_ids = _overwrite(token_ids, first, position - 1, first_kept)
    if second is not None:
        token_ids = _overwrite(token_ids, second, position - first_kept - 1 - separators, second_kept)
    segment_ids = tf.cast(padding_mask & (position > first_kept + 1), tf.int32)
    return {"token_ids": token_ids, "padding_mask": padding_mask, "segment_ids": segment_ids}


def _lengths(rows: tf.RaggedTensor) -> tf.Tensor:
    return tf.cast(rows.row_lengths(), tf.int32)[:, None]


def _longest_first(first: tf.Tensor, second: tf.Tensor, room: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each text may fill half the room, and what the other leaves. A spare position goes to the longer or second."""
    half = (room + tf.cast(first > second, tf.int32)) // 2
    first_kept = tf.minimum(first, tf.maximum(half, room - second))
    return first_kept, tf.minimum(second, room - first_kept)


def _overwrite(token_ids: tf.Tensor, rows: tf.RaggedTensor, index: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
    """Puts each sequence's id number `index` wherever that is one of its first `kept`."""
    inside = (index >= 0) & (index < kept)
    starts = tf.cast(rows.row_starts(), tf.int32)[:, None]
    values = tf.pad(tf.cast(rows.values, tf.int32), [[0, 1]])  # never empty, so that index 0 is always valid
    return tf.where(inside, tf.gather(values, tf.where(inside, starts + index, 0)), token_ids)
