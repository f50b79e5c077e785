"""Classification and regression, of one text, a pair, a picture or a row of vectors."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from kzoo import layers
from kzoo.data.dataset import Metadata
from kzoo.data.windows import check_lengths, classifier_inputs, is_cut
from kzoo.errors import InputError
from kzoo.layers.dropout import Dropout
from kzoo.layers.part import Tensor, register
from kzoo.models import Encoder
from kzoo.models.backbone import as_inputs
from kzoo.tasks.columns import columns_for, spec_for
from kzoo.tasks.fine_tuned import FineTuned, checked_labels
from kzoo.tokenizers import Tokenizer
from kzoo.training.terms import Terms, class_terms, weighted_term

POOLINGS = ("backbone", "attention")


@register
class Classifier(FineTuned):
    """Gives each row one of `labels`, any number of them with `multi_label`, or a number if there are none.

    The call returns logits [B, C], or numbers [B, 1]. Inputs [B, W, T] are windows of one text: their pooled
    vectors are averaged. `fit` takes `seq_len`, `windows` and `paired` from a `kzoo.data.classification` set.

    Args:
        paired: whether a row is two texts; None accepts either.
        pooling: "backbone" for its own, or "attention" from a learned query over all the tokens.
        dropout: on the pooled vector.
        target_mean, target_std: a regression predicts `mean + std * output`, so that any scale trains alike.
    """

    kind = "classifier"
    data_function = "classification"
    can_read = ("text", "images", "clips", "vectors")

    def __init__(
        self,
        backbone: Encoder,
        tokenizer: Tokenizer | None = None,
        labels: Sequence[str] | None = None,
        *,
        multi_label: bool = False,
        seq_len: int | None = None,
        windows: int = 1,
        paired: bool | None = None,
        pooling: str = "backbone",
        dropout: float = 0.1,
        target_mean: float | None = None,
        target_std: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, tokenizer, seq_len, **kwargs)
        check_lengths(self.seq_len, windows)
        self.labels = None if labels is None and not multi_label else checked_labels(labels, 2 - multi_label)
        self.multi_label, self.windows, self.paired, self.dropout = multi_label, windows, paired, dropout
        self.target_mean, self.target_std = target_mean, target_std
        if pooling not in POOLINGS:
            raise InputError(f"There is no pooling {pooling!r}. Choose from {', '.join(POOLINGS)}.")
        self.pooling, self.pooler = pooling, layers.AttentionPooling() if pooling == "attention" else None
        self.transform = backbone.classifier_transform()
        self.drop = Dropout(dropout)
        self.logits = layers.Linear(len(self.labels) if self.labels else 1, name="logits")
        self.logits.dtype_policy = "float32"  # bfloat16 would round a regression's answer to three digits
        self.build()

    @property
    def target(self) -> str:
        """What a row's target is, in the words of `kzoo.io.read_examples`."""
        return "number" if self.labels is None else "labels" if self.multi_label else "label"

    def _mixed_layers(self) -> list[keras.layers.Layer]:
        return [layer for layer in super()._mixed_layers() if layer is not self.logits]

    def call(self, inputs: Any, training: bool = False) -> Tensor:
        inputs = as_inputs(inputs, [self.backbone.config.input_key])
        has_windows = "token_ids" in inputs and len(inputs["token_ids"].shape) == 3
        pooled = self._pool_windows(inputs, training) if has_windows else self._pool(inputs, training)
        if self.transform is not None:
            pooled = self.transform(pooled)
        logits = ops.cast(self.logits(self.drop(pooled, training=training)), "float32")
        return logits if self.labels else (self.target_mean or 0.0) + (self.target_std or 1.0) * logits

    def _pool(self, inputs: dict[str, Tensor], training: bool) -> Tensor:
        if self.pooler is None:
            return self.backbone.pooled(inputs, training)
        return self.pooler(self.backbone(inputs, training=training)["sequence_output"], layers.describe_tokens(inputs))

    def _pool_windows(self, inputs: dict[str, Tensor], training: bool) -> Tensor:
        rows, windows, length = ops.shape(inputs["token_ids"])
        flat = {name: ops.reshape(value, (rows * windows, length)) for name, value in inputs.items()}
        pooled = ops.reshape(self._pool(flat, training), (rows, windows, self.backbone.config.width))
        is_token = inputs.get("padding_mask", ops.ones_like(inputs["token_ids"]))
        sizes = ops.sum(ops.cast(is_token, "float32"), axis=2, keepdims=True)  # [B, W, 1]
        shares = sizes / ops.maximum(ops.sum(sizes, axis=1, keepdims=True), 1.0)
        return ops.sum(pooled * ops.cast(shares, pooled.dtype), axis=1)

    def loss_terms(self, targets: Any, logits: Any, weights: Any) -> tuple[Terms, Terms]:
        if self.labels is None:
            errors = (logits[:, 0] - tf.reshape(tf.cast(targets, "float32"), [-1])) / (self.target_std or 1.0)
            return {"loss": weighted_term(tf.square(errors), weights)}, {}
        if self.multi_label:
            targets = tf.cast(targets, "float32")
            loss = tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(targets, logits), axis=1)
            right = tf.reduce_all((logits > 0) == (targets > 0.5), axis=1)
            return {"loss": weighted_term(loss, weights)}, {"accuracy": weighted_term(right, weights)}
        if targets.shape.rank == 2 and targets.shape[1] == len(self.labels):  # one-hot or soft
            targets = tf.cast(targets, "float32")
            loss = weighted_term(tf.nn.softmax_cross_entropy_with_logits(targets, logits), weights)
            accuracy = weighted_term(tf.argmax(logits, 1) == tf.argmax(targets, 1), weights)
        else:
            loss, accuracy = class_terms(targets, logits, weights)
        return {"loss": loss}, {"accuracy": accuracy}

    def _require_suitable(self, metadata: Metadata) -> None:
        found, own = (metadata.target, list(metadata.labels or ()) or None), (self.target, self.labels)
        if found != own:
            raise InputError(
                f"The data's targets are {found}, and the classifier's are {own}. Read it with "
                "kzoo.data.classification(..., labels=classifier.labels, target=classifier.target)."
            )

    def _learn(self, metadata: Metadata) -> None:
        self.windows, self.paired = metadata.windows, metadata.paired
        if self.labels is None and self.target_mean is None and metadata.targets is not None:
            self.target_mean, self.target_std = float(np.mean(metadata.targets)), float(np.std(metadata.targets)) or 1.0
            self.train_function = self.test_function = self.predict_function = None

    def answer(self, text: Tensor, pair: Tensor | None = None) -> dict[str, Tensor]:
        if self.paired is not None and self.paired != (pair is not None):
            raise InputError(f"This classifier takes {'pairs of texts' if self.paired else 'one text a row'}.")
        tokenizer: Any = self.tokenizer
        texts = tokenizer, tokenizer(text), None if pair is None else tokenizer(pair), self.seq_len, self.windows
        return self.answer_ids(classifier_inputs(*texts)) | {"is_cut": is_cut(*texts)}

    def answer_ids(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        logits = self(inputs)
        if self.labels is None:
            return {"score": logits[:, 0]}
        probabilities = tf.sigmoid(logits) if self.multi_label else tf.nn.softmax(logits)
        label = tf.gather(tf.constant(list(self.labels)), tf.argmax(logits, axis=1))
        return {"label": label, "score": tf.reduce_max(probabilities, axis=1), "probabilities": probabilities}

    def _for_each_batch(
        self,
        texts: Any,
        pairs: Any,
        consume: Callable[[np.ndarray, np.ndarray], None],
        *,
        batch_size: int = 32,
        precision: str = "float32",
    ) -> None:
        """Runs `infer`'s batches, and hands `consume` each one's example numbers [B] and probabilities [B, C].

        Nothing is kept, since the probabilities of all examples may not fit in memory.
        """
        config = self.backbone.config
        columns, _ = columns_for(config, texts, pairs)
        function = self.answer if config.reads == "text" else self.answer_arrays
        traced = self._traced(len(columns), function, [spec_for(config)] * len(columns), precision)

        def answer(*batch: Tensor) -> dict[str, Tensor]:
            answers = traced(*batch[:-1])
            consume(batch[-1].numpy(), answers["probabilities"].numpy())
            return {"is_cut": answers["is_cut"]}

        self._in_batches(answer, columns, batch_size, np.arange(len(columns[0])))

    def result(self, answer: dict[str, Any]) -> dict[str, Any]:
        """`label`, `score` and `probabilities`; `labels` and `probabilities` if multi-label; `score` if a number."""
        if self.labels is None:
            return {"score": float(answer["score"])}
        probabilities = dict(zip(self.labels, answer["probabilities"].tolist(), strict=True))
        if self.multi_label:
            return {"labels": [label for label, p in probabilities.items() if p > 0.5], "probabilities": probabilities}
        return {"label": answer["label"].decode(), "score": float(answer["score"]), "probabilities": probabilities}
