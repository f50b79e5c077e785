"""A classifier's inputs, from texts or pairs. Training and inference share this."""

import tensorflow as tf

from kzoo.errors import require_positive, require_seq_len
from kzoo.tokenizers import Tokenizer


def check_lengths(seq_len: int, windows: int) -> None:
    require_seq_len(seq_len)
    require_positive(windows=windows)


def packed_lengths(tokenizer: Tokenizer, ids: tf.RaggedTensor, pair_ids: tf.RaggedTensor | None) -> tf.Tensor:
    """How long each row would be if nothing were cut."""
    lengths = (
        ids.row_lengths() + 2
        if pair_ids is None
        else ids.row_lengths() + pair_ids.row_lengths() + tokenizer.pair_markers
    )
    return tf.cast(lengths, tf.int32)


def classifier_inputs(
    tokenizer: Tokenizer,
    ids: tf.RaggedTensor,
    pair_ids: tf.RaggedTensor | None,
    seq_len: int,
    windows: int = 1,
    multiple: int = 1,
) -> dict[str, tf.Tensor]:
    """Rows [B, T], only as long as the longest needs (up to a `multiple`), and cut at `seq_len`.

    With several `windows` they are [B, W, T]. The longer text of a row is then spread over up to that many
    windows, and the other text of a pair stands in each.
    """
    longest = tf.maximum(tf.reduce_max(packed_lengths(tokenizer, ids, pair_ids)), 5)
    length = tf.minimum(-(-longest // multiple) * multiple, seq_len)
    if windows == 1:
        return tokenizer.pack_ids(ids, pair_ids, seq_len=length)

    sides = [ids] if pair_ids is None else [ids, pair_ids]
    sizes = [tf.cast(side.row_lengths(), tf.int32) for side in sides]  # [B] each
    room = window_room(tokenizer, ids, pair_ids, seq_len)
    long_size = tf.reduce_max(sizes, axis=0)
    needed = tf.clip_by_value(-(-long_size // room), 1, windows)  # [B]
    count = tf.maximum(tf.reduce_max(needed), 1)
    rows = tf.shape(needed)[0]
    row, window = tf.repeat(tf.range(rows), count), tf.tile(tf.range(count), [rows])  # [B W] each

    def spread(index: int) -> tf.RaggedTensor:
        is_long = tf.gather(tf.argmax(sizes, axis=0, output_type=tf.int32) == index, row)
        size, step = tf.gather(sizes[index], row), tf.gather(room, row)
        start = tf.minimum(tf.where(is_long, window * step, 0), size)
        end = tf.minimum(start + tf.where(is_long, step, _short_limit(tokenizer, seq_len)), size)
        base = tf.cast(tf.gather(sides[index].row_starts(), row), tf.int32)
        return tf.gather(sides[index].values, tf.ragged.range(base + start, base + end))

    packed = tokenizer.pack_ids(spread(0), None if pair_ids is None else spread(1), seq_len=length)
    packed["padding_mask"] &= (window < tf.gather(needed, row))[:, None]
    return {name: tf.reshape(value, [rows, count, length]) for name, value in packed.items()}


def _short_limit(tokenizer: Tokenizer, seq_len: int) -> int:
    return (seq_len - tokenizer.pair_markers) // 2


def window_room(
    tokenizer: Tokenizer, ids: tf.RaggedTensor, pair_ids: tf.RaggedTensor | None, seq_len: int
) -> tf.Tensor:
    """How many tokens of each row's longer text fit in a window."""
    if pair_ids is None:
        return tf.fill(tf.shape(ids.row_lengths()), seq_len - 2)
    shorter = tf.cast(tf.minimum(ids.row_lengths(), pair_ids.row_lengths()), tf.int32)
    return seq_len - tokenizer.pair_markers - tf.minimum(shorter, _short_limit(tokenizer, seq_len))


def is_cut(
    tokenizer: Tokenizer, ids: tf.RaggedTensor, pair_ids: tf.RaggedTensor | None, seq_len: int, windows: int
) -> tf.Tensor:
    """For each row, whether `classifier_inputs` leaves some of it out."""
    if windows == 1:
        return packed_lengths(tokenizer, ids, pair_ids) > seq_len
    sizes = tf.cast([side.row_lengths() for side in (ids, pair_ids) if side is not None], tf.int32)
    long_is_cut = tf.reduce_max(sizes, axis=0) > windows * window_room(tokenizer, ids, pair_ids, seq_len)
    return (
        long_is_cut
        if pair_ids is None
        else long_is_cut | (tf.reduce_min(sizes, axis=0) > _short_limit(tokenizer, seq_len))
    )
