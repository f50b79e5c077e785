"""Classification and regression, of one text, a pair, an image or a sequence of vectors."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from kzoo import layers
from kzoo.data.classification import classification, encode_targets, target_encoder
from kzoo.data.dataset import Dataset, Metadata
from kzoo.data.images import picture_classification
from kzoo.data.packing import STARTS
from kzoo.data.windows import check_lengths
from kzoo.errors import InputError
from kzoo.io import ReadOptions, Source, read_examples, read_labelled_pictures
from kzoo.io.options import DEFAULT_OPTIONS
from kzoo.layers.dropout import Dropout
from kzoo.layers.part import Tensor
from kzoo.models import Encoder
from kzoo.models.backbone import as_inputs
from kzoo.tasks import inference, metrics, tuning
from kzoo.tasks.columns import columns_for
from kzoo.tasks.decisions import Decisions
from kzoo.tasks.encoder_task import EncoderTask
from kzoo.tasks.explaining import Explained, log_odds
from kzoo.tasks.packing import is_packed
from kzoo.tasks.registry import register
from kzoo.tasks.targets import (
    as_targets,
    balanced_positives,
    checked_labels,
    input_errors,
    multi_hot,
    renumbered,
    require_class_numbers,
    warn_of_numbers_as_names,
    weights_of_positives,
)
from kzoo.tasks.task import computed_default, require_finite, with_reference
from kzoo.tokenizers import Tokenizer
from kzoo.training.scores import ClassifierScores, regression_scores
from kzoo.training.step import Batch
from kzoo.training.terms import Terms, broadcast_weights, class_terms, weighted_term

log = logging.getLogger("kzoo")

POOLINGS = ("backbone", "attention")


@register
class Classifier(EncoderTask):
    """Gives each example one of `labels`, any number of them with `multi_label`, or a number if there are none.

    The call takes the backbone's inputs, such as `token_ids` [B, T], and returns logits [B, C], or numbers [B, 1].
    Inputs [B, W, T] are windows of one text: their pooled vectors are averaged. `fit` takes `seq_len`, `windows` and
    `paired` from a `kzoo.data.classification` set.

    Args:
        backbone: an encoder of text, images, clips or vectors.
        tokenizer: needed to take text.
        labels: the names of the classes, in the order of the logits. None makes a regression.
        multi_label: whether an example may have any number of labels.
        seq_len: the most tokens that the model reads at once; 128 by default.
        windows: a longer text is spread over up to this many sequences.
        paired: whether an example is two texts; None accepts either.
        pooling: "backbone" for its own, or "attention" from a learned query over all the tokens.
        dropout: on the pooled vector.
        target_mean: a regression predicts `target_mean + target_std * output`, so that any scale trains alike.
        target_std: by default, `fit` takes both from the targets.
        decisions: any of `thresholds`, `min_confidence` and `temperature`, as in the attribute of this name.

    Example:
        base = kzoo.load("google-bert/bert-base-uncased")
        model = kzoo.tasks.Classifier(base.backbone, base.tokenizer, labels=["neg", "pos"])
        model.compile()
        model.fit(["a fine film", "a dull film"], ["pos", "neg"])
        model.infer(["A fine film."])
    """

    kind = "classifier"
    data_function = "classification"
    can_read = ("text", "images", "clips", "vectors")
    returns_logits = True
    _packs_strings = True
    _positive_weights: Any = None  # one for each label; or "balanced", until `fit` has counted the labels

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
        decisions: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, tokenizer, seq_len, **kwargs)
        check_lengths(self.seq_len, windows)
        self.labels = None if labels is None and not multi_label else checked_labels(labels, 2 - multi_label)
        self.multi_label, self.windows, self.paired, self.dropout = multi_label, windows, paired, dropout
        self.target_mean, self.target_std = target_mean, target_std
        self._decisions = Decisions.from_settings(decisions, self.labels, multi_label)
        if pooling not in POOLINGS:
            raise InputError(f"There is no pooling {pooling!r}. Choose from {', '.join(POOLINGS)}.")
        self.pooling, self.pooler = pooling, layers.AttentionPooling() if pooling == "attention" else None
        self.transform = backbone.classifier_transform()
        self.drop = Dropout(dropout)
        self.logits = layers.Linear(len(self.labels) if self.labels else 1, name="logits")
        self.logits.dtype_policy = "float32"  # bfloat16 would round a regression's answer to three digits
        self.build()

    @property
    def target(self) -> Any:
        """What an example's target is, in the words of `kzoo.io.read_examples`."""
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
        if not self.labels:
            return (self.target_mean or 0.0) + (self.target_std or 1.0) * logits
        return logits / self._decisions.temperature if self._decisions.temperature else logits

    def _pool(self, inputs: dict[str, Tensor], training: bool) -> Tensor:
        if is_packed(inputs):
            return self._pool_packed(inputs, training)
        if self.pooler is None:
            return self.backbone.pooled(inputs, training)
        return self.pooler(self.backbone(inputs, training=training)["sequence_output"], layers.describe_tokens(inputs))

    def _pool_packed(self, inputs: dict[str, Tensor], training: bool) -> Tensor:
        """A vector for each of the P slots of each sequence: [B P, D]"""
        backbone, width, slots = self.backbone, self.backbone.config.width, ops.shape(inputs[STARTS])[1]
        if self.pooler is None and backbone.pools_first_token:
            first = backbone(inputs, at=inputs[STARTS], training=training)["sequence_output"]
            return backbone.pool(ops.reshape(first, (-1, 1, width)), {})
        sequence = backbone(inputs, training=training)["sequence_output"]
        is_own = inputs["document_ids"][:, None] == tf.range(1, slots + 1)[:, None]  # [B, P, T]
        if self.pooler is not None:
            return ops.reshape(self.pooler(sequence, groups=is_own), (-1, width))
        is_own = ops.reshape(is_own, (-1, ops.shape(sequence)[1]))
        return backbone.pool(tf.repeat(sequence, slots, axis=0), {"padding_mask": is_own})

    def _pool_windows(self, inputs: dict[str, Tensor], training: bool) -> Tensor:
        rows, windows, length = ops.shape(inputs["token_ids"])
        flat = {name: ops.reshape(value, (rows * windows, length)) for name, value in inputs.items()}
        pooled = ops.reshape(self._pool(flat, training), (rows, windows, self.backbone.config.width))
        is_token = inputs.get("padding_mask", ops.ones_like(inputs["token_ids"]))
        sizes = ops.sum(ops.cast(is_token, "float32"), axis=2, keepdims=True)  # [B, W, 1]
        fractions = sizes / ops.maximum(ops.sum(sizes, axis=1, keepdims=True), 1.0)
        return ops.sum(pooled * ops.cast(fractions, pooled.dtype), axis=1)

    # Training

    def compile(
        self, *args: Any, positive_weights: str | float | Mapping[str, float] | None = None, **kwargs: Any
    ) -> None:
        """`EncoderTask.compile`, which can also weigh a multi-label model's positives.

        Args:
            positive_weights: how many times each label's positives count in the loss, against its negatives. A number,
                numbers by label, or "balanced" for the ratio of its negatives to its positives in `fit`'s data.

        Example:
            base = kzoo.load("google-bert/bert-base-uncased")
            model = kzoo.tasks.Classifier(base.backbone, base.tokenizer, ["billing", "bug"], multi_label=True)
            model.compile(positive_weights={"bug": 5})
        """
        weights: Any = positive_weights
        if weights is not None:
            if not self.multi_label:
                raise InputError(
                    "positive_weights is for several labels in each example. With one, weigh the classes: "
                    "--class_weights, or class_weight in fit."
                )
            if kwargs.get("loss", (*args, None, None)[1]) is not None or not self._inherits("loss_terms"):
                raise InputError("positive_weights is part of the Classifier's own loss, and this model has another.")
            if not (isinstance(weights, str) and weights == "balanced"):
                weights = weights_of_positives(weights, self.labels or ())
        super().compile(*args, **kwargs)
        self._positive_weights = weights

    def get_compile_config(self) -> dict[str, Any]:
        config, weights = super().get_compile_config(), self._positive_weights
        if weights and weights != "balanced":
            weights = dict(zip(self.labels or (), weights, strict=True))
        return config | ({"positive_weights": weights} if weights else {})

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """`Task.fit`. It drops tuned thresholds and the temperature, which would not suit the new weights."""
        if self._positive_weights == "balanced":
            metadata = self._check(x := renumbered(x, self.labels))
            targets = metadata.targets if metadata else None if y is None else self._encoded(y)
            if targets is None:
                raise InputError('positive_weights="balanced" cannot count the labels of this data set. Give numbers.')
            self._positive_weights, self.test_function = balanced_positives(targets, self.labels or ()), None
        return super().fit(x, y, *args, **kwargs)

    def make_train_function(self, force: bool = False) -> None:
        """Both `fit` and `train_on_batch` come through here."""
        if self._positive_weights == "balanced":
            raise InputError('positive_weights="balanced" needs all the data, as fit has. Give numbers.')
        if (rules := self._rules.before_training()) != self._rules:
            self._follow(rules)
        super().make_train_function(force)

    def score(self, batch: Batch, training: bool) -> tuple[Any, Terms, Terms]:
        return super().score(_by_example(batch), training)

    def _check_batch(self, batch: Batch) -> None:
        super()._check_batch(_by_example(batch))

    def loss_terms(self, targets: Any, logits: Any, weights: Any) -> tuple[Terms, Terms]:
        if self.labels is None:
            errors = (logits[:, 0] - tf.reshape(tf.cast(targets, "float32"), [-1])) / (self.target_std or 1.0)
            return {"loss": weighted_term(tf.square(errors), weights)}, {}
        rules = self._rules
        if self.multi_label:
            targets = tf.cast(targets, "float32")
            if self._positive_weights not in (None, "balanced"):
                factors = tf.constant(list(self._positive_weights), tf.float32)
                losses = tf.nn.weighted_cross_entropy_with_logits(targets, logits, factors)
            else:
                losses = tf.nn.sigmoid_cross_entropy_with_logits(targets, logits)
            loss = tf.reduce_sum(losses, axis=1)
            right = tf.reduce_all(rules.predicted(logits) == (targets > 0.5), axis=1)
            return {"loss": weighted_term(loss, weights)}, {"accuracy": weighted_term(right, weights)}
        if targets.shape.rank == 2 and targets.shape[1] == len(self.labels):  # one-hot or soft
            targets = tf.cast(targets, "float32")
            loss = weighted_term(tf.nn.softmax_cross_entropy_with_logits(targets, logits), weights)
            accuracy = weighted_term(rules.predicted(logits) == tf.argmax(targets, 1, tf.int32), weights)
        else:
            loss, accuracy = class_terms(targets, logits, weights)
            if rules.thresholds:
                accuracy = class_terms(targets, tf.one_hot(rules.predicted(logits), 2), weights)[1]
        return {"loss": loss}, {"accuracy": accuracy}

    def metric_sums(self, batch: Batch, predictions: Any) -> Any:
        _, targets, weights = _by_example(batch)
        classes = len(self.labels or "1")
        if not (tf.is_tensor(targets) and tf.is_tensor(predictions) and predictions.shape[1:] == [classes]):
            return None  # a subclass, or a loss of the user's, has other outputs or targets
        is_by_class = targets.shape[1:] == [classes]
        if targets.dtype == tf.string or tf.nest.is_nested(weights):
            return None
        if not is_by_class and (self.multi_label or targets.shape[1:] not in ([], [1])):
            return None
        weights = broadcast_weights(
            weights if weights is None or weights.shape[1:] in ([], [1]) else None, predictions[:, 0]
        )
        if self.labels is None:
            true, found = (
                (tf.reshape(tf.cast(x, tf.float32), [-1]) - (self.target_mean or 0.0)) / (self.target_std or 1.0)
                for x in (targets, predictions)
            )
            return metrics.regression_sums(true, found, weights)
        predicted = self._rules.predicted(predictions)
        if self.multi_label:
            return metrics.multi_label_sums(tf.cast(targets, tf.float32) > 0.5, predicted, weights)
        numbers = tf.argmax(targets, 1, tf.int32) if is_by_class else tf.reshape(tf.cast(targets, tf.int32), [-1])
        return metrics.class_sums(numbers, predicted, weights, classes)

    def metrics_from_sums(self, sums: np.ndarray) -> dict[str, float]:
        if self.labels is None:
            return metrics.regression_metrics(sums, self.target_std or 1.0)
        micro = {"micro_f1": metrics.f1_score(*sums.sum(axis=1))} if self.multi_label else {}
        return {"f1": metrics.f1_score(*sums)} | micro

    def encode_targets(self, targets: Tensor, text: Tensor | None, pair: Tensor | None) -> Tensor:
        """A multi-label example has a list of names or of class numbers, or a 0 or 1 for each label."""
        if self.multi_label:
            return multi_hot(targets, self.labels or ())
        if isinstance(targets, tf.RaggedTensor) or (targets.dtype == tf.string and targets.shape[1:] not in ([], [1])):
            raise InputError("Some examples have several targets. Make the Classifier with multi_label=True.")
        if self.labels and targets.dtype != tf.string and targets.shape[1:] in ([], [1]):
            warn_of_numbers_as_names(self.labels)
        targets = super().encode_targets(targets, text, pair)
        return tf.cast(targets, tf.int32) if targets.dtype == tf.bool else targets

    def _weigh_classes(self, targets: Tensor, weights: Tensor, by_class: np.ndarray) -> Tensor:
        """An example with several labels gets the mean of their weights, and one with none gets 1."""
        if targets.shape[1:] != [len(by_class)]:
            return super()._weigh_classes(tf.reshape(targets, [-1]), weights, by_class)
        present = tf.reduce_sum(targets := tf.cast(targets, tf.float32), axis=1)
        return weights * tf.where(present > 0, tf.math.divide_no_nan(tf.linalg.matvec(targets, by_class), present), 1.0)

    def _require_in_range(self, targets: np.ndarray, weights: np.ndarray | None, inputs: Any, is_all: bool) -> None:
        if self.labels is None:
            if not np.isfinite(targets).all():
                raise InputError("Some targets are NaN or infinite. Leave those examples out.")
        elif self.multi_label or targets.shape[1:] == (len(self.labels),):
            if not ((targets >= 0) & (targets <= 1)).all():
                raise InputError(
                    f"Targets for each class must be from 0 to 1, not from {targets.min():g} to {targets.max():g}."
                )
        else:
            require_class_numbers(targets, weights, len(self.labels), self.labels)
            if is_all and (negative := int((targets < 0).sum())):
                log.warning(
                    f"{negative:,} of {targets.size:,} targets are negative, and are not scored. The classes are "
                    f"numbered from 0 to {len(self.labels) - 1}."
                )

    def _learn_from_strings(self, is_paired: bool, targets: Tensor | None) -> None:
        self.paired = is_paired if self.paired is None else self.paired
        self._learn_scale(None if targets is None else np.asarray(targets))

    def _require_suitable(self, metadata: Metadata) -> None:
        found, own = (metadata.target, list(metadata.labels or ()) or None), (self.target, self.labels)
        if found != own:
            raise InputError(
                f"The data's targets are {found}, and the classifier's are {own}. Read it with "
                "kzoo.data.classification(..., labels=classifier.labels, target=classifier.target)."
            )

    def _learn(self, metadata: Metadata) -> None:
        self.windows, self.paired = metadata.windows, metadata.paired
        self._learn_scale(metadata.targets)

    def _learn_scale(self, targets: np.ndarray | None) -> None:
        if self.labels is None and self.target_mean is None and targets is not None:
            self.target_mean, self.target_std = float(np.mean(targets)), float(np.std(targets)) or 1.0
            self.train_function = self.test_function = self.predict_function = None

    # From files to scores

    @computed_default
    def main_metric(self) -> str:
        return {"label": "accuracy", "labels": "f1", "number": "pearson"}[self.target]

    def read_data(self, source: Source, options: ReadOptions = DEFAULT_OPTIONS, reference: Source | None = None) -> Any:
        """Public data sets often number the classes that a pretrained model names."""
        source, options = with_reference(source, options, reference)
        read = functools.partial(read_examples, source, options, target=self.target, paired=self.paired)
        if (config := self.backbone.config).reads != "text":
            read = functools.partial(
                read_labelled_pictures, source, config.size, options, target=self.target, part="test"
            )
        labels = self.labels or []
        try:
            return read(labels=self.labels)
        except InputError as error:
            if self.multi_label and not options.label_separator and "never saw the label" in str(error):
                raise InputError(f"{error} If a cell holds several labels, give --label_separator.") from None
            if self.target != "label" or not config.published or any(map(str.isdecimal, labels)):
                raise
            try:
                examples = read(labels=[str(number) for number in range(len(labels))])
            except InputError:
                raise error from None
        log.warning(
            "The labels are taken as class numbers: %s.", ", ".join(f"{n} is {x}" for n, x in enumerate(labels))
        )
        return dataclasses.replace(
            examples, labels=list(labels), targets=[labels[int(str(x))] for x in examples.targets]
        )

    def make_dataset(
        self, data: Any, *, batch_size: int | None = None, training: bool = True, seed: int = 0, cache_dir: Any = None
    ) -> Dataset:
        shared: dict[str, Any] = {
            "labels": self.labels,
            "batch_size": batch_size or 32,
            "training": training,
            "seed": seed,
        }
        if (config := self.backbone.config).reads != "text":
            return picture_classification(data, config.size, **shared)
        return classification(data, self._text_tokenizer, seq_len=self.seq_len, windows=self.windows, **shared)

    def score_data(
        self, data: Any, *, batch_size: int = 32, precision: str = "float32", cache_dir: Any = None
    ) -> dict[str, Any]:
        if self.labels is None:
            results = self.infer(data.texts, data.pairs, batch_size=batch_size, precision=precision)
            require_finite(outputs := np.array([result["score"] for result in results]))
            targets = encode_targets(data, []).astype(float)
            return regression_scores(targets, outputs, self.target_std or 1.0) | {"rows": len(data)}
        targets_of = target_encoder(data, self.labels)
        scores = ClassifierScores(self.labels, self.multi_label, len(data), self._rules.min_confidence)

        def add(indices: np.ndarray, answers: dict[str, Tensor]) -> None:
            require_finite(probabilities := answers["probabilities"].numpy())
            scores.add(
                targets_of(indices), probabilities, answers["is_chosen"].numpy() if "is_chosen" in answers else None
            )

        self._for_each_batch(data.texts, data.pairs, add, batch_size, precision)
        return scores.result() | {"rows": len(data)}

    def _for_each_batch(
        self, texts: Any, pairs: Any, consume: Callable[[np.ndarray, Any], None], batch_size: int, precision: str
    ) -> None:
        """Runs `infer`'s batches, and hands `consume` each one's example numbers [B] and answers.

        Nothing is kept, since the probabilities of all examples may not fit in memory.
        """
        columns, _ = columns_for(self.backbone.config, texts, pairs)
        traced = inference.traced_answer(self, columns, precision)

        def answer(*batch: Tensor) -> dict[str, Tensor]:
            answers = traced(*batch[:-1])
            consume(batch[-1].numpy(), answers)
            return {"is_cut": answers["is_cut"]}

        inference.in_batches(self, answer, columns, batch_size, np.arange(len(columns[0])))

    # Inference

    def explained(self, ids: np.ndarray, outputs: np.ndarray, label: str | None = None) -> Explained:
        self._refuse_label(label, self.labels or ())
        if self.labels is None:
            return "the predicted number", lambda x: x[:, 0]
        at = int(outputs.argmax()) if label is None else self.labels.index(label)
        among_all = log_odds([0], [at])
        return f"the log-odds of “{self.labels[at]}”", lambda x: x[:, at] if self.multi_label else among_all(x[:, None])

    def attention_views(self, sequence: np.ndarray) -> dict[str, np.ndarray]:
        return (
            {} if self.pooler is None else {"pooling": self.pooler(sequence[None], return_weights=True)[1].numpy()[0]}
        )

    def lite_inputs(self) -> dict[str, tf.TensorSpec]:
        specs = super().lite_inputs()
        return specs if self.windows == 1 else {name: tf.TensorSpec([None] * 3, x.dtype) for name, x in specs.items()}

    def lite_outputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """A program that runs the graph without `kzoo_lite` gets the model's decisions too."""
        logits = self(inputs)
        return {"output": logits} | (self._rules.outputs(logits) if self.decisions else {})

    def answer_ids(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        logits, rules = self(inputs), self._rules
        if self.labels is None:
            return {"score": logits[:, 0]}
        outputs = rules.outputs(logits)
        numbers = tf.argmax(logits, axis=1) if self.multi_label else rules.predicted(logits)
        label = tf.gather(tf.constant(list(self.labels)), numbers)
        label = tf.where(outputs["abstains"], "", label) if rules.min_confidence else label
        return {"label": label, "score": rules.confidence(outputs), **outputs}

    def result(self, answer: dict[str, Any]) -> dict[str, Any]:
        """`label`, `score` and `probabilities`; `labels` and `probabilities` if multi-label; `score` if a number.

        The `label` is None if the model abstains.
        """
        if self.labels is None:
            return {"score": float(answer["score"])}
        probabilities = dict(zip(self.labels, answer["probabilities"].tolist(), strict=True))
        if self.multi_label:
            chosen = itertools.compress(self.labels, answer.get("is_chosen", answer["probabilities"] > 0.5))
            return {"labels": list(chosen), "probabilities": probabilities}
        label = None if answer.get("abstains") else answer["label"].decode()
        return {"label": label, "score": float(answer["score"]), "probabilities": probabilities}

    # Decisions

    @property
    def decisions(self) -> dict[str, Any]:
        """How probabilities become answers. It is saved and exported with the model, and is empty by default.

        It has any of `thresholds` by label, `tuned` if `tune_thresholds` found those, `min_confidence` and
        `temperature`. It is a copy, so assign a dictionary to change it. Training drops tuned thresholds and the
        temperature, with a warning.

        Example:
            model = kzoo.load("models/sentiment")
            model.decisions = {"thresholds": {"pos": 0.8}, "temperature": 1.5}
        """
        return self._rules.settings()

    @decisions.setter
    def decisions(self, settings: Mapping[str, Any] | None) -> None:
        self._follow(Decisions.from_settings(settings, self.labels, self.multi_label))

    @property
    def _rules(self) -> Decisions:
        """The user may have renamed the labels since the rules were set."""
        rules, labels = self._decisions, tuple(self.labels or ())
        if (rules.labels, rules.multi_label) == (labels, self.multi_label):
            return rules
        names = dict(zip(rules.labels, labels, strict=False))
        thresholds = {names[label]: threshold for label, threshold in rules.thresholds.items() if label in names}
        return dataclasses.replace(rules, labels=labels, multi_label=self.multi_label, thresholds=thresholds)

    def _follow(self, rules: Decisions) -> None:
        self._decisions = rules
        self.train_function = self.test_function = self.predict_function = None

    def set_threshold(self, threshold: float | Mapping[str, float] | None) -> None:
        """Sets the probability above which a label is chosen, for a multi-label model or one of two labels.

        Args:
            threshold: a number for every label or, of two exclusive labels, for the second; or numbers by label, which
                leave the others' as they are. None removes them all.

        Example:
            base = kzoo.load("google-bert/bert-base-uncased")
            model = kzoo.tasks.Classifier(base.backbone, base.tokenizer, ["billing", "bug"], multi_label=True)
            model.set_threshold({"bug": 0.2})
        """
        rules = self._rules
        given = {} if threshold is None else rules.by_label(threshold)
        kept = {x: t for x, t in rules.thresholds.items() if x not in given} if given and self.multi_label else {}
        self.decisions |= {"thresholds": kept | given or None, "tuned": rules.tuned and bool(kept)}

    def set_min_confidence(self, min_confidence: float | None) -> None:
        """Lets a single-label model abstain: `infer` then gives the label None where its `score` is lower than this.

        Args:
            min_confidence: a probability. With None or 0, the model always answers.

        Example:
            model = kzoo.load("models/sentiment")
            model.set_min_confidence(0.9)
            unsure = [result["label"] is None for result in model.infer(["a fine film", "a film"])]
        """
        self.decisions |= {"min_confidence": min_confidence}

    def tune_thresholds(self, texts: Any, labels: Any, *, pairs: Any = None, batch_size: int = 32) -> dict[str, float]:
        """Finds the threshold that gives each label its best F1, and keeps it. Returns the thresholds by label.

        A model of two exclusive labels gets one threshold, for the best mean of their two F1 scores. A label whose best
        F1 is under 0.1 gets a threshold that none of these examples reaches.

        Args:
            texts: validation examples, as for `infer`. The model must not have trained on them.
            labels: their targets, as for `fit`.
            pairs: the second text of each example.
            batch_size: how many examples are computed at once.

        Example:
            base = kzoo.load("google-bert/bert-base-uncased")
            model = kzoo.tasks.Classifier(base.backbone, base.tokenizer, ["billing", "bug"], multi_label=True)
            model.tune_thresholds(["paid twice", "it crashes", "thanks"], [["billing"], ["bug"], []])
        """
        return tuning.tune_thresholds(self, texts, labels, pairs, batch_size)

    def calibrate(self, texts: Any, labels: Any, *, pairs: Any = None, batch_size: int = 32) -> float:
        """Fits the temperature by which the logits are divided, and keeps it. Returns the temperature.

        One above 1 makes the model less confident. The likeliest label stays the same.

        Args:
            texts: validation examples, as for `infer`. The model must not have trained on them.
            labels: their targets, as for `fit`.
            pairs: the second text of each example.
            batch_size: how many examples are computed at once.

        Example:
            model = kzoo.load("models/sentiment")
            model.calibrate(["a fine film", "a dull film", "a dull film"], ["pos", "neg", "pos"])
        """
        return tuning.calibrate(self, texts, labels, pairs, batch_size)

    def _encoded(self, targets: Any) -> np.ndarray:
        with input_errors():
            return np.asarray(self.encode_targets(as_targets(targets), None, None))

    def settings(self) -> dict[str, Any]:
        """A model with no `decisions` has no such key, so that earlier releases open its folder."""

        def in_use(values: dict[str, Any]) -> dict[str, Any]:
            return {name: x for name, x in values.items() if name not in ("decisions", "attributes") or x}

        settings = super().settings()
        return in_use(settings | {"attributes": in_use(settings.get("attributes", {}))})


def _by_example(batch: Batch) -> Batch:
    """A packed batch's targets and weights [B, P, ...] as [B P, ...], like its logits."""
    inputs, targets, weights = batch
    if not is_packed(inputs):
        return batch
    return inputs, tf.reshape(targets, [-1, *targets.shape[2:]]), tf.reshape(weights, [-1])
