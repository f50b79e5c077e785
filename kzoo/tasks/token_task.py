"""The base class of tasks that predict tokens: their loss, their scores and their defaults for training."""

import math
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from kzoo.choices import OPTIMIZER_CHOICES
from kzoo.data.dataset import Dataset
from kzoo.errors import InputError
from kzoo.io import Corpus, ReadOptions, Source
from kzoo.io.options import DEFAULT_OPTIONS
from kzoo.layers.part import Tensor
from kzoo.tasks.targets import require_class_numbers
from kzoo.tasks.task import Task
from kzoo.training import Schedule
from kzoo.training.optimizers import make_optimizer
from kzoo.training.step import Batch
from kzoo.training.terms import Terms
from kzoo.training.vocabulary_loss import OutputLayer, vocabulary_terms

_KZOO_FACTOR, _HUGGING_FACE_FACTOR = 0.2, 0.5  # on the learning rate of a pretrained model
_MOST_TOKENS = 4096  # in a batch that is scored, where each has a logit for the whole vocabulary


class TokenTask(Task):
    """The base class of tasks that predict tokens. They read raw text, and are scored by their loss.

    A subclass defines `_output_layer`, and a `call` that stops before that layer if it is given `hidden_states=True`.

    The default optimizer is Muon, at a lower learning rate for a backbone that is trained already. A Hugging Face model
    goes on with AdamW, which it was most likely trained with, at 5e-5 for BERT-base.
    """

    returns_logits = True
    _reads_stream: ClassVar[bool] = False  # whether a corpus is read verbatim, and not as documents
    _muon_settings: ClassVar[dict[str, float]] = {"momentum": 0.9, "adam_rate_ratio": 2.0}

    def _output_layer(self, hidden: Tensor) -> Tensor:
        """[..., D] -> float32 logits [..., V]"""
        raise NotImplementedError

    def _token_terms(
        self, targets: Tensor, hidden: Tensor, output_layer: OutputLayer | None, weights: Any
    ) -> tuple[Terms, Terms]:
        loss, accuracy, _ = vocabulary_terms(targets, hidden, output_layer, weights, 0.0)
        return {"loss": loss}, {"accuracy": accuracy}

    def loss_terms(self, targets: Any, logits: Any, weights: Any) -> tuple[Terms, Terms]:
        return self._token_terms(targets, logits, None, weights)

    def score(self, batch: Batch, training: bool) -> tuple[Any, Terms, Terms]:
        inputs, targets, _ = batch
        if self._needs_logits(targets) or isinstance(targets, dict):
            return super().score(batch, training)
        return self._score_hidden(self(inputs, training=training, hidden_states=True), batch, training)

    def _needs_logits(self, targets: Any) -> bool:
        """Whether the user's own code makes the loss. Otherwise it is handed the hidden states and the output layer."""
        return self.loss is not None or targets is None or not self._inherits("call", "loss_terms")

    def _score_hidden(self, hidden: Tensor, batch: Batch, training: bool) -> tuple[Any, Terms, Terms]:
        layer = OutputLayer(self._output_layer, self.trainable_weights if training else ())
        losses, metrics = self._token_terms(batch[1], hidden, layer, batch[2])
        return self._output_layer(hidden), self._with_added_losses(losses), metrics  # a graph drops what goes unused

    def _require_in_range(self, targets: np.ndarray, weights: np.ndarray | None, inputs: Any, is_all: bool) -> None:
        require_class_numbers(targets, weights, self.backbone.config.vocab_size)

    def encode_targets(self, targets: Tensor, text: Tensor | None, pair: Tensor | None) -> Tensor:
        raise InputError(f"A {type(self).__name__} makes its own targets from the texts, so it takes none.")

    def read_data(self, source: Source, options: ReadOptions = DEFAULT_OPTIONS, reference: Source | None = None) -> Any:
        if reference is not None:
            raise InputError(f"A {type(self).__name__} is scored on raw text, and takes no --reference.")
        return Corpus(source, options, verbatim=self._reads_stream)

    def score_data(
        self, data: Any, *, batch_size: int = 32, precision: str = "float32", cache_dir: Any = None
    ) -> dict[str, Any]:
        size = min(batch_size, max(self._least_batch_size, _MOST_TOKENS // self.seq_len))
        batches = self.make_dataset(data, batch_size=size, training=False, cache_dir=cache_dir)
        return self.score_batches(batches, precision)

    def score_batches(self, batches: tf.data.Dataset, precision: str = "float32") -> dict[str, Any]:
        """The results of `evaluate`, with the perplexity and, if the data's metadata allows, the bits per byte."""
        scores = self._evaluated(batches, precision)
        scores.pop("smoothing", None)
        found = {"loss": scores["loss"], "perplexity": math.exp(min(scores["loss"], 700))}
        if isinstance(batches, Dataset) and batches.metadata.bytes_per_token:
            found["bits_per_byte"] = scores["loss"] / math.log(2) / batches.metadata.bytes_per_token
        return found | scores

    @property
    def _least_batch_size(self) -> int:
        return 1

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        history = super().fit(x, y, *args, **kwargs)
        self.backbone.pretrained = True
        return history

    def default_optimizer(self, name: str | None = None) -> keras.optimizers.Optimizer:
        if self.backbone.lora_enabled:
            return super().default_optimizer(name)
        from_hugging_face = self.backbone.config.published
        name = name or ("adamw" if from_hugging_face else "muon")
        factor = _HUGGING_FACE_FACTOR if from_hugging_face else _KZOO_FACTOR if self.backbone.pretrained else 1
        rate = self.backbone.pretraining_rate() * OPTIMIZER_CHOICES[name].pretraining_factor * factor
        return make_optimizer(name, rate, **(self._muon_settings if name == "muon" else {}))

    def default_schedule(self) -> Schedule:
        return Schedule("warmup_flat_decay", warmup=0.03, decay=0.6)
