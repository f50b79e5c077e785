"""Turns chunks of a token cache into an encoder's rows."""

import tensorflow as tf

from kzoo.data.chunks import NOTHING
from kzoo.tokenizers import Tokenizer

Inputs = dict[str, tf.Tensor]


def packed_rows(chunks: tf.Tensor, tokenizer: Tokenizer) -> Inputs:
    """[B, T - 2] -> rows [B, T] in which each document, or piece of one, stands as `[CLS] ... [SEP]`."""
    seq_len = chunks.shape[1] + 2
    is_token = (chunks != NOTHING) & (chunks < tokenizer.vocab_size)
    # The marks become the special tokens. Those of a piece that the chunk's edge cuts are made up here.
    token, ids = tf.pad(is_token, [[0, 0], [1, 1]]), tf.pad(chunks, [[0, 0], [1, 1]])
    opens, closes = ~token & tf.roll(token, -1, axis=1), ~token & tf.roll(token, 1, axis=1)
    ids = tf.where(opens, tokenizer.start_id, tf.where(closes, tokenizer.end_id, ids))
    documents = tf.cumsum(tf.cast(opens, tf.int32), axis=1)

    def kept(values: tf.Tensor, filler: int) -> tf.Tensor:
        rows = tf.ragged.boolean_mask(values, token | opens | closes).to_tensor(filler, shape=[None, seq_len])
        return tf.ensure_shape(rows, [chunks.shape[0], seq_len])

    documents = kept(documents, 0)
    return {"token_ids": kept(ids, tokenizer.pad_id), "padding_mask": documents > 0, "document_ids": documents}


def sentence_pair_rows(chunks: tf.Tensor, tokenizer: Tokenizer, key: tf.Tensor) -> tuple[Inputs, tf.Tensor, tf.Tensor]:
    """[B, T - 3] -> rows `[CLS] a [SEP] b [SEP]`, with labels (1 where `b` is foreign) and their weights.

    A chunk is cut at the end of a sentence if it has one. Half of the neighbouring rows then swap their `b`.
    """
    rows, length = tf.shape(chunks)[0], chunks.shape[1]
    keys = tf.random.split(key, 2)
    stops = tokenizer(tf.constant(". ! ? 。"))
    stops = stops[stops != tokenizer.unknown_id]
    can_cut = tf.roll(chunks, -1, axis=1) != NOTHING
    can_cut &= tf.range(length) < length - 1
    score = tf.random.stateless_uniform(tf.shape(chunks), keys[0])
    score += tf.cast(tf.reduce_any(chunks[..., None] == stops, axis=-1), tf.float32)
    in_first = tf.range(length) <= tf.argmax(tf.where(can_cut, score, -1.0), axis=1, output_type=tf.int32)[:, None]
    first = tf.ragged.boolean_mask(chunks, in_first)
    second = tf.ragged.boolean_mask(chunks, ~in_first & (chunks != NOTHING))

    row = tf.range(rows)
    neighbour = tf.minimum(tf.bitwise.bitwise_xor(row, 1), rows - 1)
    swaps = tf.gather(tf.random.stateless_uniform([rows], keys[1]) < 0.5, row // 2)
    partner = tf.where(swaps, neighbour, row)
    second = tf.gather(second, partner)
    inputs = tokenizer.pack_ids(first, second, seq_len=length + 3)
    inputs = {name: tf.ensure_shape(value, [chunks.shape[0], length + 3]) for name, value in inputs.items()}
    labels, weights = tf.cast(partner != row, tf.int32), tf.cast(second.row_lengths() > 0, tf.float32)
    return inputs, tf.ensure_shape(labels, chunks.shape[:1]), tf.ensure_shape(weights, chunks.shape[:1])
