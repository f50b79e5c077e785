"""A vector for each text."""

import functools
import inspect
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kzoo.data.dataset import Dataset, Metadata
from kzoo.data.packing import STARTS
from kzoo.data.retrieval import BATCH_SIZE, PASSAGE, QUERY, report_cut_texts, retrieval
from kzoo.errors import InputError, require_positive
from kzoo.io import (
    Examples,
    ParallelText,
    ReadOptions,
    RetrievalSet,
    Source,
    TextPairs,
    read_beir,
    read_inputs,
    read_pairs,
)
from kzoo.io.options import DEFAULT_OPTIONS
from kzoo.io.tables.table import as_number
from kzoo.io.text.beir import is_beir
from kzoo.layers import Linear, blocks
from kzoo.layers.part import Tensor
from kzoo.layers.tokens import are_tokens
from kzoo.models import Encoder
from kzoo.models.backbone import as_inputs
from kzoo.tasks import inference, ranking
from kzoo.tasks.columns import columns_for
from kzoo.tasks.contrastive import contrastive_terms
from kzoo.tasks.encoder_task import EncoderTask
from kzoo.tasks.explaining import Explained
from kzoo.tasks.packing import is_packed
from kzoo.tasks.pair_inputs import Pairs, as_pairs
from kzoo.tasks.registry import register
from kzoo.tasks.strings import training_count
from kzoo.tasks.task import computed_default, require_finite, with_reference
from kzoo.tokenizers import Tokenizer
from kzoo.training.feeding import bound_arguments
from kzoo.training.gradient_cache import Comparison, GradientCacheStep
from kzoo.training.retrieval_scores import unit_vectors
from kzoo.training.step import Batch, Step, StepOptions
from kzoo.training.terms import Terms, weighted_term

POOLINGS = ("mean", "first", "max", "mean_sqrt")
ROLES = ("query", "passage")

_ACTIVATIONS = {"linear": tf.identity, "tanh": tf.tanh, "relu": tf.nn.relu, "sigmoid": tf.sigmoid}
_ACTIVATIONS["gelu"] = blocks.ACTIVATIONS["gelu"]  # Keras's needs an op that ONNX lacks
_COMPUTING = "call", "answer", "answer_ids", "result", "infer"  # the methods between a text and its vector
_TEMPERATURE = 0.05
_LEARNING_RATE_FACTOR = 2.5  # over a classifier's
# A folder leaves these out at their defaults, so that release 0.1 still opens it.
_LATER_SETTINGS: dict[str, Any] = {"projections": [], "dimensions": None, "matryoshka": [], "temperature": _TEMPERATURE}
_LATER_SETTINGS |= {"query_prefix": "", "passage_prefix": "", "default_role": None}


@register
class Embedder(EncoderTask):
    """Turns each text into one vector, so that texts with similar meanings have a high cosine.

    The call takes `token_ids` [B, T], and returns float32 vectors [B, D]. `fit` takes four kinds of example:

    - `fit(queries, passages)`, or a list or a table of pairs. The other passages of a batch are a query's negatives.
    - `fit(triples)`, each a query, its passage, and a hard negative or a list of them.
    - `fit(pairs, scores)`. A pair with a higher score learns a higher cosine.
    - `fit(texts, vectors)`. The loss is the cosine distance from each given vector.

    Args:
        backbone: an encoder.
        tokenizer: needed for anything that takes text.
        pooling: the tokens' "mean" or "max", the "first" token, or "mean_sqrt": their sum over the root of their
            number.
        normalize: scales each vector to length 1, so that a dot product is a cosine.
        seq_len: the most tokens that the model reads.
        projections: dense layers after the pooling. Each is a dictionary of its `size`, its `activation` ("linear",
            "tanh", "relu", "gelu" or "sigmoid") and `use_bias`.
        dimensions: keeps only this many of each vector's first entries, before it is normalized. It may be set later,
            unless a subclass computes the vectors in its own way.
        matryoshka: sizes to which the vectors are trained to be cut, such as [64, 128].
        temperature: divides the cosines in the losses on pairs.
        query_prefix: goes before each query, as "query: " does for E5.
        passage_prefix: goes before each passage.
        default_role: "query" or "passage", to give that prefix to texts whose role is not named.

    Example:
        model = kzoo.load("sentence-transformers/all-MiniLM-L6-v2")
        model.compile()
        model.fit(["A dog runs.", "A cat sleeps."], ["Ein Hund rennt.", "Eine Katze schläft."])
        vectors = model.encode(["A dog runs.", "Ein Hund rennt."])  # [2, D]
    """

    kind = "embedder"
    data_function = "retrieval"
    can_read = ("text", "images", "clips", "vectors")
    pruned_without_labels = True

    dimensions: int | None
    matryoshka: Sequence[int]
    temperature: float
    query_prefix: str
    passage_prefix: str
    default_role: str | None

    def __init__(
        self,
        backbone: Encoder,
        tokenizer: Tokenizer | None = None,
        *,
        pooling: str = "mean",
        normalize: bool = True,
        seq_len: int | None = None,
        projections: Sequence[Mapping[str, Any]] = (),
        dimensions: int | None = None,
        matryoshka: Sequence[int] = (),
        temperature: float = _TEMPERATURE,
        query_prefix: str = "",
        passage_prefix: str = "",
        default_role: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, tokenizer, seq_len, **kwargs)
        if pooling not in POOLINGS:
            raise InputError(f"There is no pooling {pooling!r}. Choose from {', '.join(POOLINGS)}.")
        if not 0 < temperature < math.inf:
            raise InputError(f"temperature must be a number above 0, not {temperature!r}.")
        self.pooling, self.normalize = pooling, normalize
        later: dict[str, Any] = {"dimensions": dimensions, "matryoshka": list(matryoshka), "temperature": temperature}
        later |= {"query_prefix": query_prefix, "passage_prefix": passage_prefix, "default_role": default_role}
        for name, value in later.items():  # a subclass from release 0.1 may have its own attribute of such a name
            if value != _LATER_SETTINGS[name] or not (name in vars(self) or hasattr(type(self), name)):
                setattr(self, name, value)
        self._given_dimensions, self._was_given_prefixes = dimensions, bool(query_prefix or passage_prefix)
        self._make_projections(projections)
        self._prefix_for(default_role)
        self._require_sizes(dimensions, *matryoshka)
        self.build()

    @property
    def projections(self) -> Any:
        """The settings of the dense layers after the pooling."""
        return vars(self).get("projections", self._projection_settings())

    @projections.setter
    def projections(self, value: Any) -> None:
        are_settings = isinstance(value, Sequence) and all(isinstance(own, Mapping) for own in value)
        if are_settings:
            self._make_projections(value)
        if are_settings and value:
            self.__dict__.pop("projections", None)
        else:  # a subclass from before this setting may keep layers of its own here
            self.__dict__["projections"] = value

    def _projection_settings(self) -> list[dict[str, Any]]:
        layers = zip(self.projection_layers, self._activations, strict=True)
        return [{"size": layer.units, "activation": name, "use_bias": layer.use_bias} for layer, name in layers]

    def _make_projections(self, settings: Sequence[Mapping[str, Any]]) -> None:
        layers, size = [], self.backbone.config.width
        for own in settings:
            if not isinstance(own, Mapping) or {*own} - {"activation", "use_bias"} != {"size"}:
                raise InputError(f"A projection is a dictionary of size, activation and use_bias, not {own!r}.")
            if own.get("activation", "linear") not in _ACTIVATIONS:
                raise InputError(f"There is no activation {own['activation']!r}, only {', '.join(_ACTIVATIONS)}.")
            require_positive(size=own["size"])
            layers.append(Linear(own["size"], own.get("use_bias", True), init_std=size**-0.5))
            layers[-1].build((None, size))
            size = own["size"]
        self.projection_layers, self._activations = layers, tuple(own.get("activation", "linear") for own in settings)

    @computed_default
    def full_size(self) -> int:
        """The size of a vector before `dimensions` cuts it."""
        return self.projection_layers[-1].units if self.projection_layers else self.backbone.config.width

    @property
    def _cut_size(self) -> int | None:
        """A subclass that computes the vectors itself may have its own use for the attribute `dimensions`."""
        return self.dimensions if self._inherits(*_COMPUTING) else self._given_dimensions

    @computed_default
    def source_prefix(self) -> str:
        """The prefix of a text whose role is not named."""
        return self._prefix_for(self.default_role) if self.default_role else ""

    def _prefix_for(self, role: str | None) -> str:
        if role not in (None, *ROLES):
            raise InputError(f'A text\'s role is "query" or "passage", not {role!r}.')
        return "" if role is None else self.query_prefix if role == "query" else self.passage_prefix

    def _require_sizes(self, *sizes: int | None) -> None:
        for size in sizes:
            if size is not None and not (isinstance(size, int | np.integer) and 1 <= size <= self.full_size):
                raise InputError(f"The vectors have {self.full_size} entries, so they cannot be cut to {size!r}.")

    def settings(self) -> dict[str, Any]:
        defaults = _LATER_SETTINGS if self._inherits("__init__") else {}  # a subclass may have other defaults
        settings = {name: x for name, x in super().settings().items() if x != defaults.get(name, ...)}
        of_class = _LATER_SETTINGS.keys() - vars(self).keys() - {"projections"}  # these come back with the subclass
        return {name: x for name, x in settings.items() if name not in of_class}

    # The call

    def call(self, inputs: Any, training: bool = False) -> Tensor:
        """For the batches of `kzoo.data.retrieval`, the vectors are [B, K, D]: the query's, then the passages'."""
        if is_packed(inputs):
            x = self._pool_packed(inputs, training)
        elif _holds_pairs(inputs):
            x = self._pool_pairs(inputs, training)
        else:
            x = self._pool(inputs, training)
        for layer, activation in zip(self.projection_layers, self._activations, strict=True):
            x = _ACTIVATIONS[activation](tf.cast(layer(x), tf.float32))
        if size := self._cut_size:
            x = tf.gather(x, tf.range(size), axis=-1)
        return tf.math.l2_normalize(x, axis=x.shape.rank - 1) if self.normalize else x

    def _pool(self, inputs: Any, training: bool) -> Tensor:
        inputs = as_inputs(inputs, [key := self.backbone.config.input_key])
        is_first = self.pooling == "first" and key == "token_ids"
        at = tf.zeros_like(inputs[key][:, :1], tf.int32) if is_first else None
        x = tf.cast(self.backbone(inputs, at=at, training=training)["sequence_output"], tf.float32)  # [B, T, D]
        is_token = tf.expand_dims(are_tokens(x, inputs), -1)
        if self.pooling == "first":
            return x[:, 0]
        if self.pooling == "max":
            return tf.reduce_max(tf.where(is_token, x, -1e9), axis=1)
        return self._mean(tf.reduce_sum(tf.where(is_token, x, 0.0), axis=1), tf.cast(is_token, tf.float32), axis=1)

    def _mean(self, sums: Tensor, is_token: Tensor, axis: int) -> Tensor:
        count = tf.maximum(tf.reduce_sum(is_token, axis=axis), 1.0)
        return sums / (count if self.pooling == "mean" else tf.sqrt(count))

    def _pool_pairs(self, inputs: dict[str, Tensor], training: bool) -> Tensor:
        """Queries are apart from passages, since they are often far shorter: [B, K, D]"""
        rows, count, length = keras.ops.shape(inputs[PASSAGE + "token_ids"])
        names = "token_ids", "padding_mask"
        queries = self._pool({name: inputs[QUERY + name] for name in names}, training)
        passages = self._pool({x: tf.reshape(inputs[PASSAGE + x], [rows * count, length]) for x in names}, training)
        return tf.concat([queries[:, None], tf.reshape(passages, [rows, count, queries.shape[-1]])], axis=1)

    def _pool_packed(self, inputs: dict[str, Tensor], training: bool) -> Tensor:
        """The K texts in each of the P slots of each sequence: [B, P, K, D]"""
        rows, slots, count = keras.ops.shape(inputs[STARTS])
        at = tf.reshape(inputs[STARTS], [rows, slots * count]) if self.pooling == "first" else None
        x = tf.cast(self.backbone(inputs, at=at, training=training)["sequence_output"], tf.float32)
        if self.pooling == "max":
            groups = inputs["document_ids"] + tf.range(rows)[:, None] * (slots * count + 1)
            x = tf.maximum(tf.math.unsorted_segment_max(x, groups, rows * (slots * count + 1)), -1e9)
            x = tf.reshape(x, [rows, slots * count + 1, x.shape[-1]])[:, 1:]
        elif self.pooling != "first":
            is_own = tf.cast(inputs["document_ids"][:, None] == tf.range(1, slots * count + 1)[:, None], tf.float32)
            x = self._mean(tf.matmul(is_own, x), is_own[..., None], axis=2)
        return tf.reshape(x, [rows, slots, count, x.shape[-1]])

    # Training

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Keras's `fit`, which also takes pairs, triples and scored pairs of strings, 64 in a batch by default."""
        arguments = bound_arguments(keras.Model.fit, x, y, *args, **kwargs)
        valid, weights, size = arguments["validation_data"], arguments["sample_weight"], arguments["batch_size"]
        if (pairs := self._as_pairs(x, y)) is None:
            return super().fit(**arguments)
        self._require_compiled()
        if arguments["class_weight"]:
            raise InputError("Pairs have no classes, so class_weight does not apply. Give sample_weight.")
        if valid is None and (split := arguments["validation_split"]):
            kept = training_count(len(pairs), split)
            valid = pairs.take(range(kept, len(pairs))), None, None if weights is None else weights[kept:]
            pairs, weights = pairs.take(range(kept)), None if weights is None else weights[:kept]
        if valid is not None and not isinstance(valid, tf.data.Dataset):
            x, y, others = keras.utils.unpack_x_y_sample_weight(valid if isinstance(valid, tuple) else (valid,))
            valid = self._for_evaluation(x, y, others, arguments["validation_batch_size"] or size)
        batches = self._batches(pairs, size, training=bool(arguments["shuffle"]), seed=self.seed, weights=weights)
        used = {"y": None, "sample_weight": None, "validation_split": 0.0, "batch_size": None, "shuffle": False}
        return super().fit(**arguments | used | {"x": batches, "validation_data": valid})

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Keras's `evaluate`, on anything that `fit` takes. For recall, MRR and nDCG, call `score_data`."""
        arguments = bound_arguments(keras.Model.evaluate, x, *args, **kwargs)
        if (pairs := self._as_pairs(x, arguments["y"])) is not None:
            batches = self._for_evaluation(pairs, None, arguments["sample_weight"], arguments["batch_size"])
            arguments |= {"x": batches, "y": None, "sample_weight": None, "batch_size": None}
        return super().evaluate(**arguments)

    def _as_pairs(self, x: Any, y: Any) -> Pairs | None:
        """A user's own loss, or a subclass's own call, decides for itself what the targets mean."""
        is_usual = self._inherits("call", "score", "loss_terms") and getattr(self, "loss", None) is None
        takes_them = isinstance(x, TextPairs | Examples) or (is_usual and self.backbone.config.reads == "text")
        return as_pairs(x, y) if takes_them else None

    def _for_evaluation(self, x: Any, y: Any, weights: Any, batch_size: int | None) -> Dataset:
        if (pairs := self._as_pairs(x, y)) is None:
            raise InputError("The training examples are pairs, so those of validation_data must be pairs too.")
        return self._batches(pairs, batch_size, training=False, weights=weights)

    def _batches(self, data: Any, batch_size: int | None, **options: Any) -> Dataset:
        own: dict[str, Any] = {name: getattr(self, name) for name in ("query_prefix", "passage_prefix", "seq_len")}
        return retrieval(data, self._text_tokenizer, batch_size=batch_size or BATCH_SIZE, **own | options)

    def score(self, batch: Batch, training: bool) -> tuple[Any, Terms, Terms]:
        if not _is_pair_batch(batch):
            return super().score(batch, training)
        losses, metrics = self._compare(vectors := self(batch[0], training=training), *batch[1:])
        return vectors, self._with_added_losses(losses), metrics

    def _compare(self, vectors: Tensor, targets: Tensor, weights: Tensor) -> tuple[Terms, Terms]:
        size = vectors.shape[-1]
        sizes = [size, *sorted({own for own in self.matryoshka if own < size})]
        vectors, weights = tf.reshape(vectors, [-1, *vectors.shape[-2:]]), tf.reshape(weights, [-1])
        targets = tf.reshape(targets, [-1] if targets.dtype.is_floating else [-1, vectors.shape[1]])
        return contrastive_terms(vectors, targets, weights, self.temperature, sizes)

    def loss_terms(self, targets: Any, logits: Any, weights: Any) -> tuple[Terms, Terms]:
        ours, theirs = (tf.math.l2_normalize(tf.cast(x, tf.float32), axis=1) for x in (logits, targets))
        return {"loss": weighted_term(1 - tf.reduce_sum(ours * theirs, axis=1), weights)}, {}

    def _make_step(self, batch: Batch, spec: Any, training: bool) -> Step:
        if _is_pair_batch(batch) and (self.loss is not None or self.has_keras_metrics):
            raise InputError("On pairs, an Embedder uses its own loss and metrics. Call compile() with neither.")
        return super()._make_step(batch, spec, training)

    def _step_with(self, options: StepOptions) -> Step:
        if self.distribute_strategy.num_replicas_in_sync * self.accumulate == 1:
            return super()._step_with(options)

        def embed(inputs: Any, training: bool) -> Tensor:
            with self._compiled_mode().applied():
                return self(inputs, training=training)

        comparison = Comparison(_is_pair_batch, embed, self._compare)
        return GradientCacheStep(self, self._score_as_compiled, options, comparison)

    def _check(self, data: Any) -> Metadata | None:
        if not isinstance(data, Dataset) or data.has_other_targets:
            return None
        if not self._is_kind(data.metadata.task):
            raise InputError(
                "An Embedder trains on the batches of kzoo.data.retrieval, or on inputs and target vectors. For "
                "labels, put a Classifier on its backbone."
            )
        return data.metadata if "query_prefix" in data.metadata.extra else None

    def _learn(self, metadata: Metadata) -> None:
        for name in ("query_prefix", "passage_prefix"):
            if getattr(self, name) not in ("", prefix := metadata.extra[name]):
                raise InputError(
                    f"The model's {name} is {getattr(self, name)!r}, and the data's is {prefix!r}. Make the batches "
                    "with the model's make_dataset, or change one of them."
                )
            setattr(self, name, prefix)

    def default_optimizer(self, name: str | None = None) -> keras.optimizers.Optimizer:
        optimizer = super().default_optimizer(name)
        if not self.backbone.lora_enabled:
            optimizer.learning_rate = _LEARNING_RATE_FACTOR * optimizer.learning_rate
        return optimizer

    def _require_in_range(self, targets: np.ndarray, weights: np.ndarray | None, inputs: Any, is_all: bool) -> None:
        if not np.isfinite(targets).all():
            raise InputError("Some target vectors hold NaN or an infinity. Leave those examples out.")

    # From files to scores

    @computed_default
    def main_metric(self) -> str:
        return "spearman"

    def read_data(self, source: Source, options: ReadOptions = DEFAULT_OPTIONS, reference: Source | None = None) -> Any:
        """Pairs, triples, scored pairs, or a BEIR folder's test split. `reference` holds the scores or the passages."""
        if (reads := self.backbone.config.reads) != "text":
            raise InputError(f"An Embedder is scored on pairs of texts, and this one reads {reads}.")
        if reference is not None:
            lines = read_inputs(reference, ReadOptions(options.encoding, options.encoding_errors))
            are_numbers = [as_number(line.text) is not None for line in itertools.islice(lines, 100)]
            if 2 * sum(are_numbers) >= len(are_numbers):
                return read_pairs(*with_reference(source, options, reference))
            return TextPairs.from_rows(ParallelText(source, reference, options))
        return read_beir(source, options) if is_beir(source) else read_pairs(source, options)

    def make_dataset(
        self, data: Any, *, batch_size: int | None = None, training: bool = True, seed: int = 0, cache_dir: Any = None
    ) -> Dataset:
        """The batches of `kzoo.data.retrieval`, with this model's prefixes and `seq_len`."""
        return self._batches(data, batch_size, training=training, seed=seed)

    def score_data(
        self, data: Any, *, batch_size: int = 32, precision: str = "float32", cache_dir: Any = None
    ) -> dict[str, Any]:
        """Recall, MRR and nDCG when each query searches all the passages; or, for scored pairs, correlations.

        Args:
            data: what `read_data` returns, or a list or a table of pairs or triples.
            batch_size: the texts that are embedded at once.
            precision: as for `infer`.
            cache_dir: not used.

        Example:
            scores = model.score_data([("A dog runs.", "Ein Hund rennt."), ("A cat sleeps.", "Eine Katze schläft.")])
            scores["recall_at_1"]
        """
        if not isinstance(data, RetrievalSet):
            data = as_pairs(data, None) or self.read_data(data)
        encode = functools.partial(self._unit_vectors, batch_size=batch_size, precision=precision)
        return ranking.scores(encode, data)

    def _unit_vectors(self, texts: Any, role: str | None, **options: Any) -> np.ndarray:
        """For scoring and searching. A subclass may have its own `infer`, and an `encode` with other arguments."""
        if self._inherits("infer", "answer", "result"):
            vectors = Embedder.encode(self, texts, role, **options)
        else:
            accepted = inspect.signature(self.infer).parameters
            takes_any = any(x.kind == x.VAR_KEYWORD for x in accepted.values())
            if self._was_given_prefixes or self.default_role:  # otherwise any prefix is the subclass's to apply
                options["role"] = role
            options = {name: x for name, x in options.items() if takes_any or name in accepted}
            vectors = np.array([result["embedding"] for result in self.infer(texts, **options)], np.float32)
        require_finite(vectors)
        return unit_vectors(vectors)

    def mine_negatives(
        self,
        pairs: Any,
        count: int = 1,
        *,
        passages: Iterable[str] = (),
        margin: float = 0.05,
        batch_size: int = 32,
        precision: str = "float32",
    ) -> TextPairs:
        """The same pairs, each with more hard negatives: the passages that this model finds nearest to its query.

        Args:
            pairs: `kzoo.io.TextPairs`, or a list or a table of pairs or triples.
            count: how many to add to each. An example gets fewer if too few passages qualify.
            passages: further texts to search, beside those of the pairs.
            margin: a passage is passed over unless its cosine is this fraction below that of the query's own. One
                that is nearer is often a right answer that nobody labelled.
            batch_size: the texts that are embedded at once.
            precision: as for `infer`.

        Example:
            pairs = [("A dog runs.", "Ein Hund rennt."), ("A cat sleeps.", "Eine Katze schläft.")]
            model.mine_negatives(pairs, passages=["Ein Hund schläft."]).negatives
        """
        require_positive(count=count)
        if not isinstance(pairs := as_pairs(pairs, None), TextPairs):
            raise InputError("Hard negatives are mined for pairs of a query and its passage, with no scores.")
        encode = functools.partial(self._unit_vectors, batch_size=batch_size, precision=precision)
        return ranking.with_hard_negatives(encode, pairs, count, passages, margin)

    # Inference

    def encode(
        self,
        texts: Iterable[Any],
        role: str | None = None,
        *,
        dimensions: int | None = None,
        batch_size: int = 32,
        precision: str = "float32",
    ) -> np.ndarray:
        """The vectors as a float32 array [N, D], or [D] for a single string.

        Args:
            texts: strings or, for a model of images, anything that `infer` takes.
            role: "query" or "passage", which chooses the prefix. By default, the model's `default_role`.
            dimensions: keeps this many of each vector's first entries. A model that normalizes does so again.
            batch_size: the texts that are embedded at once.
            precision: as for `infer`.

        Example:
            queries = model.encode(["What do dogs eat?"], "query")
            passages = model.encode(["Dogs eat bones.", "Cats sleep."], "passage")
            cosines = queries @ passages.T  # [1, 2]
        """
        if dimensions is not None:
            require_positive(dimensions=dimensions)
        answers, errors = self._answers(texts, None, role, batch_size, precision)
        for at, error in errors.items():
            raise InputError(f"Input {at} cannot be read: {error}.")
        empty = np.zeros((0, self._cut_size or self.full_size))
        vectors = np.array([answer["embedding"] for answer in answers] or empty, np.float32)
        if (dimensions or 0) > vectors.shape[1]:
            raise InputError(f"The vectors have {vectors.shape[1]} entries, so they cannot be cut to {dimensions}.")
        if dimensions:
            vectors = unit_vectors(vectors[:, :dimensions]) if self.normalize else vectors[:, :dimensions].copy()
        return vectors[0] if isinstance(texts, str) and self.backbone.config.reads == "text" else vectors

    def infer(
        self,
        texts: Iterable[Any],
        pairs: Iterable[str] | None = None,
        *,
        role: str | None = None,
        batch_size: int = 32,
        precision: str = "float32",
    ) -> list[dict[str, Any]]:
        """An `embedding` for each text, as a list of floats. `role` is as for `encode`."""
        return self._results(*self._answers(texts, pairs, role, batch_size, precision))

    def _answers(self, texts: Any, pairs: Any, role: str | None, batch_size: int, precision: str) -> tuple[list, dict]:
        columns, errors = columns_for(self.backbone.config, texts, pairs)
        prefix = self._prefix_for(role) if role else self.source_prefix
        function = functools.partial(self.answer_as, role) if role and prefix != self.source_prefix else None
        answer = inference.traced_answer(self, columns, precision, function, prefix)
        return inference.in_batches(self, answer, columns, batch_size), errors

    def _report_cut(self, cut: int, rows: int) -> None:
        report_cut_texts(cut, rows, self.seq_len)

    def text_inputs(self, text: Tensor, pair: Tensor | None = None, pad: bool = False) -> dict[str, Tensor]:
        return super().text_inputs(self.source_prefix + text if self.source_prefix else text, pair, pad)

    def answer_as(self, role: str, text: Tensor, pair: Tensor | None = None) -> dict[str, Tensor]:
        """`answer`, with the prefix of that role."""
        inputs = super().text_inputs(self._prefix_for(role) + text, pair)
        return {"is_cut": inputs.pop("is_cut")} | self.answer_ids(inputs)

    def serving_inputs(self) -> dict[str, tuple[str, ...]]:
        has_roles = self.query_prefix or self.passage_prefix
        return super().serving_inputs() | dict.fromkeys(ROLES if has_roles else (), ("text",))

    def serving_answer(self, signature: str) -> Any:
        return functools.partial(self.answer_as, signature) if signature in ROLES else self.answer

    def explained(self, ids: np.ndarray, outputs: np.ndarray, label: str | None = None) -> Explained:
        self._refuse_label(label)
        own = outputs / np.linalg.norm(outputs)
        return "the cosine with the text's own vector", lambda x: tf.linalg.matvec(tf.math.l2_normalize(x, 1), own)

    def answer_ids(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"embedding": self(inputs)}

    def result(self, answer: dict[str, Any]) -> dict[str, Any]:
        return {"embedding": answer["embedding"].tolist()}


def _holds_pairs(inputs: Any) -> bool:
    return isinstance(inputs, dict) and QUERY + "token_ids" in inputs


def _is_pair_batch(batch: Batch) -> bool:
    return is_packed(batch[0]) or _holds_pairs(batch[0])
