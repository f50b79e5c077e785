"""A vector for each text."""

from typing import Any

import tensorflow as tf

from kzoo.data.dataset import Dataset, Metadata
from kzoo.data.windows import classifier_inputs, is_cut
from kzoo.errors import InputError
from kzoo.layers.part import Tensor, register
from kzoo.layers.tokens import are_tokens
from kzoo.models import Encoder
from kzoo.models.backbone import as_inputs
from kzoo.tasks.fine_tuned import FineTuned
from kzoo.tokenizers import Tokenizer
from kzoo.training.terms import Terms, weighted_term

POOLINGS = ("mean", "first", "max", "mean_sqrt")


@register
class Embedder(FineTuned):
    """The call returns float32 vectors [B, D]. Its own loss is their cosine distance from target vectors.

    Args:
        pooling: the tokens' "mean" or "max", the "first" token, or their sum over the root of their number.
        normalize: scales each vector to length 1, so that a dot product is a cosine.
    """

    kind = "embedder"
    data_function = ""
    can_read = ("text", "images", "clips", "vectors")
    paired = False

    def __init__(
        self,
        backbone: Encoder,
        tokenizer: Tokenizer | None = None,
        *,
        pooling: str = "mean",
        normalize: bool = True,
        seq_len: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, tokenizer, seq_len, **kwargs)
        if pooling not in POOLINGS:
            raise InputError(f"There is no pooling {pooling!r}. Choose from {', '.join(POOLINGS)}.")
        self.pooling, self.normalize = pooling, normalize
        self.build()

    def call(self, inputs: Any, training: bool = False) -> Tensor:
        inputs = as_inputs(inputs, [key := self.backbone.config.input_key])
        is_first = self.pooling == "first" and key == "token_ids"
        at = tf.zeros_like(inputs[key][:, :1], tf.int32) if is_first else None
        x = tf.cast(self.backbone(inputs, at=at, training=training)["sequence_output"], tf.float32)  # [B, T, D]
        is_token = are_tokens(x, inputs)[..., None]
        if self.pooling == "first":
            x = x[:, 0]
        elif self.pooling == "max":
            x = tf.reduce_max(tf.where(is_token, x, -1e9), axis=1)
        else:
            count = tf.maximum(tf.reduce_sum(tf.cast(is_token, tf.float32), axis=1), 1.0)
            x = tf.reduce_sum(tf.where(is_token, x, 0.0), axis=1) / (
                count if self.pooling == "mean" else tf.sqrt(count)
            )
        return tf.math.l2_normalize(x, axis=1) if self.normalize else x

    def loss_terms(self, targets: Any, logits: Any, weights: Any) -> tuple[Terms, Terms]:
        ours, theirs = (tf.math.l2_normalize(tf.cast(x, tf.float32), axis=1) for x in (logits, targets))
        return {"loss": weighted_term(1 - tf.reduce_sum(ours * theirs, axis=1), weights)}, {}

    def _check(self, data: Any) -> Metadata | None:
        if isinstance(data, Dataset) and not data.has_other_targets and data.metadata.task != self.kind:
            raise InputError(
                "An Embedder trains on inputs and target vectors. For labels, put a Classifier on its backbone."
            )
        return None

    def answer(self, text: Tensor, pair: Tensor | None = None) -> dict[str, Tensor]:
        if pair is not None:
            raise InputError("An Embedder takes one text a row.")
        tokenizer: Any = self.tokenizer
        ids = tokenizer(text)
        texts = tokenizer, ids, None, self.seq_len, 1
        return self.answer_ids(classifier_inputs(*texts)) | {"is_cut": is_cut(*texts)}

    def answer_ids(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"embedding": self(inputs)}

    def result(self, answer: dict[str, Any]) -> dict[str, Any]:
        return {"embedding": answer["embedding"].tolist()}
