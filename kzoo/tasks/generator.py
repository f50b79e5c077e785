"""The base class of tasks that generate text."""

import contextlib
import dataclasses
import logging
import secrets
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from kzoo.data.conversations import TARGET_POSITIONS
from kzoo.decoding import Options
from kzoo.decoding.options import IMPOSSIBLE, STRUCTURAL, settle
from kzoo.errors import InputError
from kzoo.layers.linear import weights_read_once
from kzoo.layers.part import Tensor
from kzoo.layers.tokens import pick
from kzoo.mode import current_mode
from kzoo.models.generative import Generative
from kzoo.tasks import inference
from kzoo.tasks.columns import columns_for, is_single, spec_for
from kzoo.tasks.token_task import TokenTask
from kzoo.tokenizers import Tokenizer
from kzoo.training.carrying import carried_on
from kzoo.training.precision import choose_precision
from kzoo.training.step import Batch
from kzoo.training.terms import Terms, weighted_term
from kzoo.training.weights import named_layers
from kzoo_lite.chat import generated_texts
from kzoo_lite.search import row_seeds
from kzoo_lite.streaming import TextStream, cut_at_stop, stop_strings

log = logging.getLogger("kzoo")

_SLOW_TO_PREPARE = 50e6  # parameters; tracing and compiling then take ten seconds or more
_PREPARING = "Tracing and compiling the generation step. Later calls with the same options start at once."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prompts:
    """What one call generates from: texts, images or conversations."""

    rows: list[Any]
    answer: Callable[..., dict[str, Tensor]]  # in the graph, from a batch, its `specs` but the first, options and hooks
    specs: list[Any]
    key: Hashable  # tells one `answer` from another
    continuing: bool  # whether the new text keeps its first space
    to_tensor: Callable[[list[Any]], Tensor] | None = None
    limits: list[int] | None = None  # each one's `max_new_tokens`
    around: Callable[[Any], Callable] = lambda traced: traced  # supplies the further inputs


class Generator(TokenTask):
    """The base class of generative tasks. A subclass defines `search` and `default_limits`.

    `decoding` holds the model's own defaults for `generate`.
    """

    generates = True
    continues_text: bool  # whether the new text goes on from the given one

    def __init__(
        self,
        backbone: Any,
        tokenizer: Tokenizer | None,
        seq_len: int | None,
        decoding: Mapping[str, Any] | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, tokenizer, seq_len, **kwargs)
        self.decoding = settle({}, decoding or {})
        self.build()

    def call(self, inputs: Any, training: bool = False, hidden_states: bool = False) -> Tensor:
        """With `hidden_states`, it stops before the output layer."""
        outputs = self.backbone(inputs, training=training)
        if isinstance(inputs, dict) and TARGET_POSITIONS in inputs:
            outputs["sequence_output"] = pick(outputs["sequence_output"], inputs[TARGET_POSITIONS])
        return outputs["sequence_output"] if hidden_states else self.backbone.logits_of(outputs)

    def _output_layer(self, hidden: Tensor) -> Tensor:
        return self.backbone.logits(hidden)

    def score(self, batch: Batch, training: bool) -> tuple[Any, Terms, Terms]:
        inputs, targets, weights = batch
        has_own_logits = type(self.backbone).logits_of is not Generative.logits_of
        if not (self.backbone.has_side_outputs or has_own_logits) or targets is None:
            return super().score(batch, training)
        outputs = self.backbone(inputs, training=training)
        if self.backbone.copies and "target_copy_places" in inputs:
            positions = inputs["target_copy_places"]
            targets = tf.where(positions < 0, targets, self.backbone.config.vocab_size + positions)
        batch = inputs, targets, weights
        if has_own_logits or self._needs_logits(targets):
            logits, losses, metrics = self._terms_for(self.backbone.logits_of(outputs), batch, training)
        else:
            logits, losses, metrics = self._score_hidden(outputs["sequence_output"], batch, training)
        for name in (name for name in outputs if name.startswith("losses.")):
            is_scored = tf.cast(targets >= 0, tf.float32)
            losses[name.removeprefix("losses.")] = (
                weighted_term(outputs[name] * is_scored, weights)[0],
                losses["loss"][1],
            )
        return logits, losses, metrics | carried_on(inputs, outputs)

    @property
    def keeps_end(self) -> bool:
        return self.continues_text

    @property
    def carried_size(self) -> int:
        return self.backbone.carried_size

    def read(self, text: Tensor) -> tf.RaggedTensor:
        """The ids that `search` takes."""
        return self.tokenizer(text)  # type: ignore[misc]

    def detokenize(self, ids: Tensor, text: Tensor) -> Tensor:
        """The strings that `search` generated for each of `text` [B], from its `ids` [B, N]."""
        tokenizer: Any = self.tokenizer
        return tokenizer.detokenize(tf.RaggedTensor.from_tensor(ids), continuing=self.continues_text)

    def spell(self, ids: Tensor, text: Tensor) -> Tensor:
        """The older name of `detokenize`."""
        return self.detokenize(ids, text)

    def require_servable(self) -> None:
        if self.tokenizer is None:
            raise InputError(
                f"A {type(self).__name__} with no tokenizer does not know its end token, so it cannot be served."
            )

    def _require_in_range(self, targets: np.ndarray, weights: np.ndarray | None, inputs: Any, is_all: bool) -> None:
        if not self.backbone.copies:  # its outputs go past the vocabulary
            super()._require_in_range(targets, weights, inputs, is_all)

    def default_limits(self, ids: tf.RaggedTensor) -> Tensor:
        """Each text's `max_new_tokens` [B], where no option gives one."""
        raise NotImplementedError

    def search(self, ids: tf.RaggedTensor, options: Options, **hooks: Any) -> dict[str, Tensor]:
        """What `kzoo.decoding.search` finds for the texts' ids, and for each whether it `is_cut`."""
        raise NotImplementedError

    def answer(
        self, text: Tensor, pair: Tensor | None = None, options: Options | None = None, **hooks: Any
    ) -> dict[str, Tensor]:
        """`texts` and `scores`, each [B, n_best], and `is_cut` [B]."""
        if pair is not None:
            raise InputError(f"A {type(self).__name__} takes one text in each example.")
        options = options or Options(**settle(self.decoding, {}))
        found = self.search(self.read(text), options, **hooks)
        ids = tf.reshape(found["token_ids"], [tf.shape(text)[0] * options.n_best, tf.shape(found["token_ids"])[2]])
        texts = self.detokenize(ids, tf.repeat(text, options.n_best, axis=0))
        return {"texts": tf.reshape(texts, [-1, options.n_best]), "scores": found["scores"], "is_cut": found["is_cut"]}

    def result(self, answer: dict[str, Any]) -> dict[str, Any]:
        """The best `text` and its `score`; with an `n_best` above 1, all of them in `hypotheses`."""
        found = zip(answer["texts"], answer["scores"].tolist(), strict=True)
        hypotheses = [{"text": text.decode(), "score": score} for text, score in found]
        if len(hypotheses) == 1:
            return hypotheses[0]
        return hypotheses[0] | {"hypotheses": [row for row in hypotheses if row["score"] > IMPOSSIBLE / 2]}

    def infer(
        self,
        texts: Iterable[Any],
        pairs: Iterable[str] | None = None,
        *,
        batch_size: int = 32,
        precision: str = "float32",
        on_text: Callable[[str], Any] | None = None,
        stop: str | Sequence[str] | None = None,
        **decoding: Any,
    ) -> list[dict[str, Any]]:
        """A result for each text, in order. It takes the arguments of `generate`."""
        (columns, errors), options = columns_for(self.backbone.config, texts, pairs), settle(self.decoding, decoding)
        if len(columns) > 1:
            raise InputError(f"A {type(self).__name__} takes one text in each example.")
        hooks = self._search_hooks(columns[0], options.get("max_new_tokens"))
        prompts = Prompts(
            rows=columns[0],
            answer=lambda text, **arguments: self.answer(text, **arguments, **hooks),
            specs=[spec_for(self.backbone.config)],
            key=tuple(hooks),
            continuing=self.continues_text,
        )
        return self._generated(prompts, options, batch_size, precision, on_text, stop_strings(stop), errors)

    def _generated(
        self,
        prompts: Prompts,
        options: dict[str, Any],
        batch_size: int,
        precision: str,
        on_text: Callable[[str], Any] | None,
        stop: tuple[str, ...],
        errors: dict[int, str],
    ) -> list[dict[str, Any]]:
        count = len(prompts.rows)
        if on_text and count != 1:
            raise InputError(f"on_text follows one text, not {count}.")
        structure = {name: options.pop(name) for name in STRUCTURAL if name in options}
        seed = options.pop("seed", secrets.randbits(62))
        by_row = {name: np.full(count, value) for name, value in sorted(options.items())}
        by_row |= {} if prompts.limits is None else {"max_new_tokens": np.array(prompts.limits, np.int64)}
        by_row["seed"] = row_seeds(prompts.rows, seed)
        is_final = structure.get("beams", 1) == 1 and not (self.tokenizer and self.tokenizer.tidying)
        hook = None if not is_final else "stops" if stop else "on_tokens" if on_text else None
        compiles = count == structure.get("beams", 1) == 1 and self._compiles_one_row(precision)

        def answer(batch: Tensor, streams: Tensor, *others: Any) -> dict[str, Tensor]:
            hooks = {
                "on_tokens": lambda ids: tf.numpy_function(_TextStream.add_to, [streams, ids], tf.bool),
                "stops": lambda rows, ids: tf.numpy_function(
                    _TextStream.add_to, [tf.gather(streams, rows), ids], tf.bool
                ),
            }
            if self.count_params() > _SLOW_TO_PREPARE:
                print(_PREPARING, file=sys.stderr)
            chosen = Options(**structure, **dict(zip(by_row, others, strict=False)))
            weights = weights_read_once(self.variables, named_layers(self).values())
            with current_mode().replace(compiled=compiles or current_mode().compiled).applied(), weights:
                return prompts.answer(
                    batch, *others[len(by_row) :], options=chosen, **({hook: hooks[hook]} if hook else {})
                )

        dtypes = [tf.int64, *(values.dtype for values in by_row.values())]
        specs = [prompts.specs[0], *(tf.TensorSpec([None], dtype) for dtype in dtypes), *prompts.specs[1:]]
        key = *sorted(structure.items()), *by_row, hook, compiles, prompts.key
        traced = prompts.around(inference.traced(self, key, answer, specs, precision))
        silent = {*self._text_tokenizer.special_ids, *structure.get("end_ids", ())} if on_text or stop else set()
        streams = [
            _TextStream(self.tokenizer, prompts.continuing, on_text, stop, silent)
            for _ in prompts.rows
            if on_text or stop
        ]
        with _TextStream.opened(streams):
            keys = np.array([id(stream) for stream in streams] or [0] * count, np.int64)
            answers = inference.in_batches(
                self, traced, [prompts.rows], batch_size, keys, *by_row.values(), to_tensor=prompts.to_tensor
            )
        results = [cut_at_stop(result, stop) for result in self._results(answers, errors)]
        if on_text and not errors:
            streams[0].finish(results[0]["text"])
        return results

    def generate(self, texts: str | Iterable[str], max_new_tokens: int | None = None, **options: Any) -> Any:
        """Returns the new text for each of `texts`, without special tokens. One string gives one string.

        Args:
            texts: the prompts or the sources.
            max_new_tokens: the most tokens to generate for each.
            options: the fields of `kzoo.decoding.Options`, which default to `self.decoding`. With an `n_best` above 1,
                each text gets a list. With a `seed`, a text's sample is the same whatever the other texts are, and
                copies of a text get different ones. `on_text` is called with each new piece of a single text as it is
                generated. A text ends before the first of the `stop` strings. `batch_size` and `precision` are as for
                `infer`.
        """
        results = self.infer(texts, max_new_tokens=max_new_tokens, **options)
        for row in (row for row, result in enumerate(results) if "error" in result):
            raise InputError(f"The image in row {row} is unreadable: {results[row]['error']}.")
        new = generated_texts(results)
        return new[0] if is_single(self.backbone.config, texts) else new

    def _search_hooks(self, texts: list[Any], max_new_tokens: int | None) -> dict[str, Any]:
        """Arguments of `search` that spare tracing what these texts do not need."""
        return {}

    def _decoding_functions(self, options: Options) -> list[Callable]:
        """The backbone's `prefill` and `step`, which return logits if the search needs those."""

        def in_mode(function: Callable) -> Callable:
            def call(*arguments: Any) -> Any:
                with current_mode().replace(raw_logits=options.needs_logits).applied():
                    return function(*arguments)

            return call

        return [in_mode(function) for function in self.backbone.decoding_functions()]

    def _compiles_one_row(self, precision: str) -> bool:
        """One text spends much time between ops. A translator has too many shapes, and XLA's bfloat16 is slow."""
        pays = self.continues_text and choose_precision(precision)[0] == "float32"
        return pays and all(layer.supports_jit for layer in named_layers(self.backbone).values())

    def _report_cut(self, cut: int, rows: int) -> None:
        log.warning(
            f"{cut:,} of {rows:,} texts are longer than the model's {self.seq_len} tokens, and are cut to their "
            f"{'end' if self.keeps_end else 'start'}."
        )


class _TextStream(TextStream):
    # A traced function serves every thread, so it is told which stream its ids are for.
    _open: ClassVar[dict[int, "_TextStream"]] = {}

    def __init__(self, tokenizer: Any, continuing: bool, on_text: Any, stop: tuple[str, ...], silent: set[int]) -> None:
        super().__init__(on_text, tokenizer.prefix_space and not continuing, stop)
        self._tokenizer, self._silent = tokenizer, silent

    @classmethod
    @contextlib.contextmanager
    def opened(cls, streams: list["_TextStream"]) -> Iterator[None]:
        cls._open.update({id(stream): stream for stream in streams})
        try:
            yield
        finally:
            for stream in streams:
                del cls._open[id(stream)]

    @classmethod
    def add_to(cls, keys: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Returns whether each text has reached a stop string."""
        return np.array([cls._open[int(key)]._add_id(int(id)) for key, id in zip(keys, ids, strict=True)], bool)

    def _add_id(self, id: int) -> bool:
        is_text = id < self._tokenizer.vocab_size and id not in self._silent
        return self.add(self._tokenizer._token_bytes(id) if is_text else b"")
