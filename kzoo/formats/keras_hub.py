"""BERT and GPT-2 to and from KerasHub's objects. Each conversion is checked by running both sides."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kzoo.errors import InputError
from kzoo.formats.subclasses import row_for
from kzoo.io.storage.arrays import require_finite
from kzoo.layers.initializers import blank_weights
from kzoo.models import Backbone, Bert, BertConfig, Gpt2, Gpt2Config
from kzoo.models.lora import float_arrays, float_names
from kzoo.tasks import CausalLM, Classifier, MaskedLM, Task
from kzoo.tokenizers import ByteLevelBPE, Tokenizer, WordPiece
from kzoo.tokenizers.byte_level_bpe import END
from kzoo.tokenizers.wordpiece import SPECIAL_TOKENS
from kzoo.training.weights import assign, named_weights

log = logging.getLogger("kzoo")

_SETTINGS = {
    "vocab_size": "vocabulary_size",
    "layers": "num_layers",
    "heads": "num_heads",
    "width": "hidden_dim",
    "inner_width": "intermediate_dim",
    "dropout": "dropout",
    "max_length": "max_sequence_length",
}
# Applied in turn to a weight's name, these give a pattern for the end of its variable's path in KerasHub.
_PATHS = {
    r"^backbone\.": "",
    r"blocks\.(\d+)": r"transformer_layer_\1",
    r"attention\.out": "attention.attention_output",
    r"\.attention\.": ".self_attention(_layer)?.",
    r"\.attention_norm": ".self_attention_layer_norm",
    r"feed_forward\.up": "feedforward_intermediate_dense",
    r"feed_forward\.down": "feedforward_output_dense",
    "feed_forward_norm": "feedforward_layer_norm",
    "embedding_norm": "embeddings_layer_norm",
    "final_norm": "layer_norm",
    "pooler": "pooled_dense",
    r"transform\.dense": "mlm_head.intermediate_dense",
    r"transform\.norm": "mlm_head.intermediate_layer_norm",
    "^output_bias": "mlm_head.output_bias",
    r"norm\.scale": "norm.gamma",
    r"norm\.bias": "norm.beta",
}
_EPSILONS = {Bert: 1e-12, Gpt2: 1e-5}


class _TaskFormat(NamedTuple):
    """How KerasHub has one of kzoo's tasks."""

    class_name: str
    unmet: Callable[[Any], dict[str, bool]] = lambda model: {}  # whether it has each setting with no counterpart
    arguments: Callable[[Any], dict[str, Any]] = lambda model: {}  # of KerasHub's class
    read_settings: Callable[[Any, list[str] | None], dict[str, Any]] = lambda theirs, labels: {}
    activation: Callable[[Any], Any] = lambda theirs: None  # which KerasHub's task applies to its logits
    uses_gelu_head: bool = False  # whether that setting of the backbone changes the answers


def _classifier_settings(theirs: Any, labels: list[str] | None) -> dict[str, Any]:
    if labels is not None and len(labels) != theirs.num_classes:
        raise InputError(f"The classifier has {theirs.num_classes} classes, so {labels} cannot name them.")
    if theirs.num_classes == 1:
        return {"labels": labels, "dropout": theirs.dropout, "target_mean": 0.0, "target_std": 1.0}
    return {"labels": labels or list(map(str, range(theirs.num_classes))), "dropout": theirs.dropout}


_TASK_FORMATS: dict[type[Task], _TaskFormat] = {
    Classifier: _TaskFormat(
        "BertTextClassifier",
        unmet=lambda model: {
            "windows": model.windows > 1,
            "pooling=attention": model.pooler is not None,
            "target_mean and target_std": (model.target_mean or 0, model.target_std or 1) != (0, 1),
            **dict.fromkeys(model.decisions.keys() - {"tuned"}, True),
        },
        arguments=lambda model: {"num_classes": model.logits.units},
        read_settings=_classifier_settings,
        activation=lambda theirs: theirs.activation,
    ),
    MaskedLM: _TaskFormat("BertMaskedLM", uses_gelu_head=True),
    CausalLM: _TaskFormat("GPT2CausalLM"),
}
_NO_TASK = _TaskFormat("")  # for a backbone alone


def to_keras_hub(model: Task | Backbone) -> Any:
    """Converts a BERT or GPT-2 model to KerasHub, and checks that both give the same outputs.

    It needs the extra `kzoo[keras-nlp]`.

    Args:
        model: A `Classifier` or a `MaskedLM` on a `Bert`, or a `CausalLM` on a `Gpt2`, which becomes KerasHub's task
            with its preprocessor. Either backbone alone becomes KerasHub's backbone.

    Example:
        bert = kzoo.formats.to_keras_hub(kzoo.load("google-bert/bert-base-uncased"))  # a BertMaskedLM
    """
    models = _keras_hub().models
    backbone: Any = model.backbone if isinstance(model, Task) else model
    if type(backbone) not in _EPSILONS or not isinstance(model, (Backbone, *_TASK_FORMATS)):
        raise InputError(
            "KerasHub takes a Bert or a Gpt2, alone or in a Classifier, MaskedLM or CausalLM, not a "
            f"{type(backbone).__name__}" + ("." if model is backbone else f" in a {type(model).__name__}.")
        )
    row = row_for(model, _TASK_FORMATS, "KerasHub") if isinstance(model, Task) else _NO_TASK
    config, is_bert = backbone.config, isinstance(backbone, Bert)
    unmet = {
        f"norm_epsilon={config.norm_epsilon}": config.norm_epsilon != _EPSILONS[type(backbone)],
        f"activation={config.activation}": not config.activation.startswith("gelu"),
        "removed_heads": bool(config.removed_heads),
        "gelu_head=false": row.uses_gelu_head and config.activation != "gelu" and not config.gelu_head,
        **row.unmet(model),
    }
    if names := [name for name, is_unmet in unmet.items() if is_unmet]:
        raise InputError(f"KerasHub has no counterpart of {', '.join(names)}.")

    settings = {theirs: getattr(config, ours) for ours, theirs in _SETTINGS.items()} | {"dtype": "float32"}
    theirs = (
        models.BertBackbone(num_segments=config.segments, **settings) if is_bert else models.GPT2Backbone(**settings)
    )
    if config.activation == "gelu":
        log.warning("This model has the exact GELU. If KerasHub saves and loads it, it will get the approximate one.")
        for layer in theirs.transformer_layers:
            layer._feedforward_intermediate_dense.activation = keras.activations.gelu
    if isinstance(model, Task):
        name = row.class_name
        tokenizer = model.tokenizer and _their_tokenizer(models, model.tokenizer, is_bert)
        preprocessor = tokenizer and getattr(models, f"{name}Preprocessor")(tokenizer, sequence_length=model.seq_len)
        theirs = getattr(models, name)(theirs, preprocessor=preprocessor, **row.arguments(model))
        if row.uses_gelu_head and not config.gelu_head:  # a model with that setting came from KerasHub
            theirs.masked_lm_head._intermediate_layer_norm.epsilon = config.norm_epsilon
    arrays = float_arrays(model)
    for name, their_weight in _their_weights(model, theirs).items():
        assign(their_weight, np.reshape(arrays[name], their_weight.shape))
    return _checked(model, theirs, row)[1]


def from_keras_hub(theirs: Any, /, labels: list[str] | None = None) -> Any:
    """Converts a KerasHub BERT or GPT-2 to a kzoo backbone or task, and checks that both give the same outputs.

    Args:
        theirs: A `BertBackbone`, `GPT2Backbone`, `BertTextClassifier`, `BertMaskedLM` or `GPT2CausalLM`.
        labels: The names of a classifier's classes. By default, their indices as strings.

    Example:
        import keras_hub

        bert = keras_hub.models.BertBackbone(
            vocabulary_size=1000, num_layers=2, num_heads=2, hidden_dim=64, intermediate_dim=128
        )
        backbone = kzoo.formats.from_keras_hub(bert)  # a kzoo.models.Bert
    """
    models = _keras_hub().models
    tasks = {getattr(models, row.class_name): task for task, row in _TASK_FORMATS.items()}
    kinds = (models.BertBackbone, models.GPT2Backbone, *tasks)
    if not isinstance(theirs, kinds):
        raise InputError(f"kzoo takes {', '.join(kind.__name__ for kind in kinds)}, not {type(theirs).__name__}.")
    task = next((ours for kind, ours in tasks.items() if isinstance(theirs, kind)), None)
    row = _TASK_FORMATS[task] if task else _NO_TASK
    their_backbone, preprocessor = (theirs.backbone, theirs.preprocessor) if task else (theirs, None)
    settings = {ours: getattr(their_backbone, name) for ours, name in _SETTINGS.items()}
    is_exact = their_backbone.transformer_layers[0]._feedforward_intermediate_dense.activation is keras.activations.gelu
    settings |= {
        "activation": "gelu" if is_exact else "gelu_tanh",
        "attention_dropout": settings["dropout"],
        "published": True,
    }
    tokenizer = preprocessor and _our_tokenizer(preprocessor.tokenizer)
    own: dict[str, Any] = {"seq_len": preprocessor and min(preprocessor.sequence_length, settings["max_length"])}
    with blank_weights():
        if isinstance(their_backbone, models.BertBackbone):
            gelu_head = row.uses_gelu_head and not is_exact
            backbone: Any = Bert(BertConfig(segments=their_backbone.num_segments, gelu_head=gelu_head, **settings))
        else:
            backbone = Gpt2(Gpt2Config(**settings))
        model = task(backbone, tokenizer, **own, **row.read_settings(theirs, labels)) if task else backbone
    ours = named_weights(model)
    for name, their_weight in _their_weights(model, theirs).items():
        array = require_finite(keras.ops.convert_to_numpy(their_weight), their_weight.path, "KerasHub's model")
        assign(ours[name], np.reshape(array, ours[name].shape))
    backbone.pretrained = True
    return _checked(model, theirs, row)[0]


def _keras_hub() -> Any:
    try:
        import keras_hub
    except ImportError as error:
        raise ImportError(f"KerasHub does not import ({error}). Run: pip install 'kzoo[keras-nlp]'") from error
    return keras_hub


def _their_weights(ours: Any, theirs: Any) -> dict[str, Any]:
    """By the names of kzoo's."""
    pairs = {}
    for name in float_names(ours):
        if name.startswith("next_sentence"):  # KerasHub has no such head
            continue
        path = name
        for pattern, replacement in _PATHS.items():
            path = re.sub(pattern, replacement, path)
        found = [x for x in theirs.weights if re.search(f"(^|/){path.replace('.', '/')}$", x.path)]
        if len(found) != 1:
            raise InputError(f"KerasHub has no counterpart of {type(ours).__name__}'s weight {name}.")
        pairs[name] = found[0]
    if len(pairs) != len(theirs.weights):
        raise InputError("KerasHub's model has weights that kzoo's lacks, such as LoRA's or a quantized layer's.")
    return pairs


def _their_tokenizer(models: Any, tokenizer: Tokenizer, is_bert: bool) -> Any:
    plain = all(added.token in (*SPECIAL_TOKENS, END) for added in tokenizer.conventions.added)
    options = {name for name, value in tokenizer.settings().items() if value} - {"kind", "conventions", "lowercase"}
    if is_bert and isinstance(tokenizer, WordPiece) and plain and not options:
        strips = tokenizer.lowercase if tokenizer.strip_accents is None else tokenizer.strip_accents
        return models.BertTokenizer(
            list(tokenizer.tokens), tokenizer.lowercase, strip_accents=strips, special_tokens_in_strings=True
        )
    if not is_bert and isinstance(tokenizer, ByteLevelBPE) and plain and not options:
        return models.GPT2Tokenizer({token: id for id, token in enumerate(tokenizer.tokens)}, tokenizer.merges)
    raise InputError(
        f"KerasHub has no counterpart of this tokenizer, {tokenizer.kind} with {sorted(options) or 'its tokens'}. "
        "Convert the backbone alone."
    )


def _our_tokenizer(theirs: Any) -> Tokenizer:
    if isinstance(theirs, _keras_hub().tokenizers.WordPieceTokenizer):
        tokens = [theirs.id_to_token(id) for id in range(theirs.vocabulary_size())]
        return WordPiece(
            tokens, theirs.lowercase, None if theirs.strip_accents == theirs.lowercase else theirs.strip_accents
        )
    return ByteLevelBPE(
        sorted(theirs.vocabulary, key=theirs.vocabulary.get), list(theirs.merges), theirs.add_prefix_space
    )


@contextlib.contextmanager
def _same_head_epsilon(theirs: Any, epsilon: float) -> Iterator[None]:
    """KerasHub's masked-LM head has a larger epsilon than BERT's, which the check must not take for a changed model."""
    norm = theirs.masked_lm_head._intermediate_layer_norm
    own, norm.epsilon = norm.epsilon, epsilon
    try:
        yield
    finally:
        norm.epsilon = own


def _checked(ours: Any, theirs: Any, row: _TaskFormat) -> tuple[Any, Any]:
    config = (ours.backbone if isinstance(ours, Task) else ours).config
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(1, min(8, config.max_length)), dtype="int32")
    inputs = {"token_ids": ids, "padding_mask": np.ones_like(ids), "segment_ids": 0 * ids, "mask_positions": ids % 2}
    inputs = {name: value for name, value in inputs.items() if name in theirs.input}
    with _same_head_epsilon(theirs, config.norm_epsilon) if row.uses_gelu_head else contextlib.nullcontext():
        outputs = [x["sequence_output"] if isinstance(x, dict) else x for x in (ours(inputs), theirs(inputs))]
    if activation := row.activation(theirs):
        outputs[0] = activation(outputs[0])
    tolerance = 1e-3 if theirs.compute_dtype == ours.compute_dtype == "float32" else 0.5
    if not np.allclose(outputs[0], keras.ops.cast(outputs[1], "float32"), atol=tolerance):
        raise InputError(
            "After the conversion the two models disagree, so KerasHub's has been changed from its usual form."
        )
    return ours, theirs
