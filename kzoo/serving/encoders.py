"""The signatures of the tasks on an encoder."""

from typing import Any

import tensorflow as tf

from kzoo.errors import InputError
from kzoo.layers.part import Tensor
from kzoo.serving.guards import Limits, Outputs, cut_text, safe_ids, with_classes
from kzoo.serving.service import DEFAULT, IDS, TEXT, Service, Signature, ids_example, strings


def encoder_service(model: Any, limits: Limits, texts: list[str], pairs: list[str], prefers_pairs: bool) -> Service:
    """A classifier that takes one text or two gets the signature `pair` for the second. That is the one
    that is checked if it `prefers_pairs`."""
    tokenizer, paired = model.tokenizer, getattr(model, "paired", False)
    if tokenizer is None and model.kind == "masked_lm":
        raise InputError("A MaskedLM with no tokenizer does not know its mask token, so it cannot be served.")

    def from_texts(names: list[str], columns: list[list[str]]) -> Signature:
        def serve(**inputs: Tensor) -> Outputs:
            kept, were_longer = zip(*(cut_text(inputs[name], limits) for name in names), strict=True)
            answer = model.answer(*kept)
            return with_classes(
                model, answer | {"is_cut": tf.reduce_any([answer["is_cut"], *were_longer], 0)}, tf.size(kept[0])
            )

        return Signature(serve, dict.fromkeys(names, TEXT), dict(zip(names, map(strings, columns), strict=False)))

    def from_ids(token_ids: Tensor, length: Tensor) -> Outputs:
        size = tokenizer.vocab_size if tokenizer else model.backbone.config.vocab_size
        rows = safe_ids(token_ids, length, size, getattr(tokenizer, "unknown_id", None) or 0)
        lengths = tf.cast(rows.row_lengths(), tf.int32)
        width = tf.clip_by_value(tf.reduce_max(lengths), 1, limits.seq_len)
        ids = rows.to_tensor(shape=tf.stack([-1, width]))
        inputs = {"token_ids": ids, "padding_mask": tf.sequence_mask(lengths, width)}
        if tokenizer and tokenizer.conventions.marks_segments:
            ends = (ids == tokenizer.end_id) & (tf.range(width) > 0)  # the start token may be the same one
            ends_before = tf.cumsum(tf.cast(ends, tf.int32), axis=1, exclusive=True)
            inputs["segment_ids"] = tf.minimum(ends_before, 1)
        return with_classes(model, model.answer_ids(inputs) | {"is_cut": lengths > limits.seq_len}, tf.size(length))

    if tokenizer is None:
        rows = [[0, 1, 2]]
        return Service(
            limits,
            {DEFAULT: Signature(from_ids, IDS, ids_example(rows))},
            DEFAULT,
            lambda: [
                {name: x[0].numpy() for name, x in from_ids(*map(tf.constant, ids_example(rows).values())).items()}
            ],
        )
    names = ["question", "context"] if model.kind == "span_answerer" else ["text", "text_pair"]
    rows = [[tokenizer.start_id, *ids[:3], tokenizer.end_id] for ids in tokenizer.encode(texts[:2])]
    signatures = {
        DEFAULT: from_texts(names if paired else names[:1], [texts, pairs]),
        "token_ids": Signature(from_ids, IDS, ids_example(rows)),
    }
    signatures |= {"pair": from_texts(names, [texts, pairs])} if paired is None else {}
    checked = "pair" if paired is None and prefers_pairs else DEFAULT
    columns = [texts, pairs] if paired or checked == "pair" else [texts]
    return Service(limits, signatures, checked, lambda: model.infer(*columns), model.result)
