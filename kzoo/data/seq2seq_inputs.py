"""An encoder-decoder's inputs from the ids of sources and targets. Training and inference share this."""

from typing import Any

import tensorflow as tf

from kzoo.tokenizers import Tokenizer


def with_start(ids: tf.RaggedTensor, tokenizer: Tokenizer) -> tf.RaggedTensor:
    """Puts a start token before each sequence, if this tokenizer's texts open with one."""
    if not tokenizer.opens_texts:
        return ids
    return tf.concat([tf.fill([ids.nrows(), 1], tokenizer.start_id), ids], axis=1)


def last_tokens(ids: tf.RaggedTensor, tokenizer: Tokenizer, seq_len: int) -> tf.RaggedTensor:
    """Keeps as many of the last tokens as fit beside the special ones."""
    return ids[:, 1 + tokenizer.opens_texts - seq_len :]


def with_end(ids: tf.RaggedTensor, tokenizer: Tokenizer, length: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Cuts the ids to leave room for an end token, and adds it. Returns them and their padding mask, [B, length]."""
    lengths = tf.minimum(tf.cast(ids.row_lengths(), tf.int32), length - 1)[:, None]
    positions, dense = tf.range(length), ids.to_tensor(tokenizer.pad_id, shape=tf.stack([-1, length]))
    dense = tf.where(positions == lengths, tokenizer.end_id, dense)
    shape = [ids.shape[0], length if isinstance(length, int) else None]
    return tf.ensure_shape(dense, shape), tf.ensure_shape(positions <= lengths, shape)


def source_inputs(ids: tf.Tensor, mask: tf.Tensor, tokenizer: Tokenizer) -> dict[str, tf.Tensor]:
    """The encoder's inputs, from the ids of `for_copying`. Only a copy mechanism reads the source positions."""
    inputs = {"encoder_token_ids": ids, "encoder_padding_mask": mask}
    if tokenizer.copy_places:
        inputs["encoder_token_ids"], inputs["encoder_copy_places"] = _in_vocabulary(ids, tokenizer)
    return inputs


def decoder_inputs(target_ids: tf.Tensor, tokenizer: Tokenizer) -> dict[str, tf.Tensor]:
    """Shifts the targets right, so that the decoder reads the token before each."""
    return {
        "decoder_token_ids": tf.pad(target_ids[:, :-1], [[0, 0], [1, 0]], constant_values=tokenizer.decoder_start_id)
    }


def _in_vocabulary(ids: tf.Tensor, tokenizer: Tokenizer) -> tuple[tf.Tensor, tf.Tensor]:
    """Replaces each word past the vocabulary by the unknown token. Also returns its source position, or -1."""
    return tf.where(ids < tokenizer.vocab_size, ids, tokenizer.unknown_id), tf.maximum(ids - tokenizer.vocab_size, -1)


def needed_length(ids: tf.RaggedTensor, seq_len: int) -> tf.Tensor:
    return tf.clip_by_value(tf.reduce_max(tf.cast(ids.row_lengths(), tf.int32)), 0, seq_len - 1) + 1


def pair_batch(
    sources: tf.RaggedTensor, targets: tf.RaggedTensor, tokenizer: Tokenizer, padded_lengths: Any, seq_len: int = 0
) -> tuple[Any, Any, Any]:
    """With no `padded_lengths`, each side is as long as it needs, up to `seq_len`."""
    padded_lengths = padded_lengths or [needed_length(side, seq_len) for side in (sources, targets)]
    source_ids, source_mask = with_end(sources, tokenizer, padded_lengths[0])
    target_ids, target_mask = with_end(targets, tokenizer, padded_lengths[1])
    inputs = source_inputs(source_ids, source_mask, tokenizer)
    if tokenizer.copy_places:
        target_ids, positions = _in_vocabulary(target_ids, tokenizer)
        # The source may have been cut.
        inputs["target_copy_places"] = tf.where(positions < padded_lengths[0] - 1, positions, -1)
    return inputs | decoder_inputs(target_ids, tokenizer), target_ids, tf.cast(target_mask, tf.float32)
