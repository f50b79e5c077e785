"""One text as a model reads it, and the model's intermediates for it."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.data.windows import classifier_inputs, packed_lengths
from kzoo.errors import InputError
from kzoo.layers.part import Tensor
from kzoo.mode import Mode
from kzoo.models import Decoder, EncoderDecoder
from kzoo.tasks import Task
from kzoo.tasks.columns import encoded_texts

Ids = Sequence[int]
FLOAT32 = Mode(precision="float32")  # for every analysis, whatever the model was trained in


@dataclasses.dataclass
class Reading:
    inputs: dict[str, np.ndarray]  # a batch of one row, with no padding
    ids: dict[str, np.ndarray]  # by stack: "encoder", "decoder" or both
    left_out: int  # how many tokens were cut
    written: np.ndarray | None = None  # for a translator, the token that each place of the decoder predicts
    # For a model that copies: the first id past its vocabulary, and the spelling at each place of the source.
    first_copy: int = 0
    source_words: Sequence[bytes] = ()

    def shown(self, stack: str) -> np.ndarray:
        """The `ids`, but that a source's words outside the vocabulary have the ids under which they are copied."""
        places = self.inputs.get(f"{stack}_copy_places", np.array([-1]))[0]
        return np.where(places < 0, self.ids[stack], self.first_copy + places)


def read(model: Any, text: str, pair: str | None = None, max_tokens: int | None = None) -> Reading:
    """For a translator, `pair` is the target: by default, the one that it writes."""
    require_text_model(model)
    if not isinstance(text, str) or not isinstance(pair, str | None):
        raise InputError("One text is explained at a time: give a string, and perhaps a second one as its pair.")
    if max_tokens is not None and max_tokens < 5:
        raise InputError(f"max_tokens must be 5 or more, not {max_tokens}.")
    limit, tokenizer = min(max_tokens or model.seq_len, model.seq_len), model.tokenizer
    if not tokenizer.encode(text):
        raise InputError("The text is empty: it has no tokens to explain.")
    if isinstance(model.backbone, EncoderDecoder):
        if pair is None:
            with Mode(seq_len=limit).applied():
                pair = model.infer(text, seed=0)[0]["text"]
        reading = read_ids(model, ids_of(model, text), tokenizer.for_targets().encode(pair), limit)
        return _with_copies(model, reading, text, pair) if model.backbone.copies and tokenizer.copy_places else reading
    paired = model.paired
    if paired is not None and paired != (pair is not None):
        raise InputError(
            f"This {type(model).__name__} takes {'a pair of texts' if paired else 'one text, not a pair'}."
        )
    return read_ids(model, ids_of(model, text), None if pair is None else tokenizer.encode(pair), limit)


def _with_copies(model: Any, reading: Any, text: str, target: str) -> Reading:
    tokenizer, first = model.tokenizer, model.backbone.config.vocab_size
    sides = tokenizer.for_copying([model.source_prefix + text], [target])
    source, written = (
        np.append(np.maximum(ids.values.numpy()[: len(row) - 1] - tokenizer.vocab_size, -1), -1)
        for ids, row in zip(sides, (reading.ids["encoder"], reading.written), strict=True)
    )
    alone = tf.RaggedTensor.from_tensor(tokenizer.vocab_size + tf.range(len(source))[:, None])
    words = tokenizer.detokenize(alone, continuing=True, sources=[model.source_prefix + text] * len(source))
    return dataclasses.replace(
        reading,
        inputs=reading.inputs | {"encoder_copy_places": source[None]},
        written=np.where((written < 0) | (written >= len(source) - 1), reading.written, first + written),
        first_copy=first,
        source_words=words.numpy().tolist(),
    )


def read_corpus(model: Any, texts: Iterable[Any], pairs: Iterable[str] | None = None) -> list[Reading]:
    """The texts that have tokens, for the stack that reads them. Pairs come as for `infer`, and count for encoders."""
    require_text_model(model)
    require_heads(model, "A study of a corpus")
    first, *second = encoded_texts(texts, pairs)
    takes_pairs = second and list(model.backbone.attentions()) == ["encoder"]
    pair_ids = model.tokenizer.encode(second[0]) if takes_pairs else [None] * len(first)
    readings = [
        read_ids(model, ids_of(model, text.decode(errors="replace")), pair, model.seq_len)
        for text, ids, pair in zip(first, model.tokenizer.encode(first), pair_ids, strict=True)
        if ids
    ]
    if not readings:
        raise InputError("There is no text to study: every row is empty.")
    return readings


def require_text_model(model: Any) -> None:
    if not isinstance(model, Task) or model.tokenizer is None:
        raise InputError("Analysis needs a task that has a tokenizer, such as kzoo.load gives.")


def require_heads(model: Any, what: str) -> None:
    if not model.backbone.attentions():
        raise InputError(f"{what} is for a Transformer, and this {model.backbone.architecture} model has no heads.")


def ids_of(model: Any, text: str) -> list[int]:
    return model.tokenizer.encode(model.source_prefix + text)


def read_ids(model: Any, ids: Ids, pair: Ids | None, limit: int) -> Reading:
    """Adds the special tokens of the model's kind, and cuts each stack's row to its first `limit` tokens."""
    tokenizer = model.tokenizer
    if isinstance(model.backbone, Decoder):
        kept = np.array(ids[:limit], np.int32)
        return Reading({"token_ids": kept[None]}, {"decoder": kept}, len(ids) - len(kept))
    if isinstance(model.backbone, EncoderDecoder):
        kept_ids = ids[1 + tokenizer.opens_texts - limit :] if model.keeps_end else ids
        whole = [[*[tokenizer.start_id] * tokenizer.opens_texts, *side] for side in (kept_ids, pair or ())]
        source, written = (np.array([*side[: limit - 1], tokenizer.end_id], np.int32) for side in whole)
        stacks = {"encoder": source, "decoder": np.array([tokenizer.decoder_start_id, *written[:-1]], np.int32)}
        left_out = sum(map(len, whole)) + 2 - len(source) - len(written) + len(ids) - len(kept_ids)
        return Reading({f"{name}_token_ids": row[None] for name, row in stacks.items()}, stacks, left_out, written)
    sides = [x if x is None else tf.RaggedTensor.from_tensor(np.array([x], np.int32)) for x in (ids, pair)]
    packed = classifier_inputs(tokenizer, sides[0], sides[1], limit)
    is_token = packed.pop("padding_mask")[0].numpy()
    inputs = {name: value.numpy()[:, is_token] for name, value in packed.items()}
    left_out = int(packed_lengths(tokenizer, sides[0], sides[1])[0]) - int(is_token.sum())
    return Reading(inputs, {"encoder": inputs["token_ids"][0]}, left_out)


def first_stack(model: Task) -> str:
    """The one that reads the text."""
    return "decoder" if isinstance(model.backbone, Decoder) else "encoder"


def output_name(model: Task, kind: str, name: str) -> str:
    """What a backbone calls an intermediate of the "encoder", the "decoder" or the "cross" attention."""
    return f"{kind}_{name}" if kind != "decoder" and isinstance(model.backbone, EncoderDecoder) else name


def hidden_states(model: Task, outputs: dict[str, Any], stack: str) -> list[Any]:
    """The embeddings, then each block's output."""
    layers = len(model.backbone.attentions().get(stack, ()))
    return [outputs[output_name(model, stack, f"hidden_states.{layer}")] for layer in range(layers + 1)]


def with_embeddings(reading: Reading, embeddings: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies of the row, which start from the given embeddings [B, T, D] of one stack or both."""
    rows = tf.shape(next(iter(embeddings.values())))[0]
    inputs = {name: tf.repeat(value, rows, axis=0) for name, value in reading.inputs.items()}
    return inputs | {f"{stack}_" * (len(reading.ids) > 1) + "input_embeddings": x for stack, x in embeddings.items()}


def intermediates(model: Task, reading: Reading) -> dict[str, np.ndarray]:
    """By name, without the axis of the batch."""
    with FLOAT32.applied():
        outputs = model.backbone(reading.inputs, intermediates=True)
    return _as_arrays(outputs)


def traced_intermediates(model: Task, like: Reading) -> Callable[[Reading], dict[str, np.ndarray]]:
    """`intermediates`, for many readings."""
    specs = {name: tf.TensorSpec([1, None], tf.int32) for name in like.inputs}
    with FLOAT32.applied():
        function = tf.function(lambda inputs: model.backbone(inputs, intermediates=True), autograph=False)
        traced = function.get_concrete_function(specs)
    return lambda reading: _as_arrays(traced(tf.nest.map_structure(tf.constant, reading.inputs)))


def _as_arrays(outputs: dict[str, Tensor]) -> dict[str, np.ndarray]:
    arrays = {name: value.numpy()[0] for name, value in outputs.items()}
    if not np.isfinite(arrays["sequence_output"]).all():
        raise FloatingPointError("The model's outputs are NaN: it has diverged, and there is nothing to explain.")
    return arrays
