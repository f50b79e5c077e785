"""Writes a task as a folder that Transformers loads with no custom code."""

import dataclasses
import json
import os
from typing import Any

import numpy as np
import safetensors.numpy
import tensorflow as tf

from kzoo.errors import InputError
from kzoo.formats.huggingface.families import family_of
from kzoo.formats.huggingface.family import Family, require
from kzoo.formats.huggingface.generation import write_generation
from kzoo.formats.huggingface.model_card import MARK, model_card
from kzoo.formats.huggingface.sentence_modules import write_embedder
from kzoo.formats.huggingface.tokenizer_reading import layout_of
from kzoo.formats.huggingface.tokenizer_writing import write_tokenizer
from kzoo.formats.huggingface.vision import PREPROCESSOR
from kzoo.formats.huggingface.weights import write_weights
from kzoo.io.storage.folder import CONFIG, WEIGHTS
from kzoo.io.storage.manifest import Manifest, refuse_to_replace
from kzoo.io.storage.writing import PARTIAL, is_leftover, is_local, list_tree, staged_folder, starts_like
from kzoo.tasks import MaskedLM, Task
from kzoo.tasks.generator import Generator
from kzoo.tokenizers import MarianPieces, Unigram
from kzoo.training.cluster import is_chief
from kzoo.training.weights import get_arrays, named_weights

# Settings that change no answer of a trained model.
_FOR_TRAINING = {
    *("dropout", "attention_dropout", "label_smoothing", "averaged_checkpoints", "published"),
    *("init_std", "embedding_init_std", "neighbour_prior"),
}
_KIND, _STAGING = "export", f".kzoo-export{PARTIAL}"  # Its neighbours may have any usual ending.
_RELEASED_FILES = {
    *(CONFIG, WEIGHTS, "README.md", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("modules.json", "1_Pooling/config.json", "sentence_bert_config.json", PREPROCESSOR, *MarianPieces.files),
}


def to_huggingface(model: Task, path: str | os.PathLike, *, overwrite: bool = False, about: str = "") -> None:
    """Writes the config, the weights, the tokenizer and a model card. A setting with no exact counterpart is refused.

    Args:
        overwrite: replaces an earlier export in `path`. A folder with any other or changed file is refused.
        about: Markdown for the model card, such as how the model was trained.
    """
    if not isinstance(model, Task):
        raise InputError(f"Only a task can be written for Transformers, not a {type(model).__name__}.")
    path, family = os.fspath(path), _family(model)
    config = _config(model, family)
    files: dict[str, Any] = {CONFIG: config} | (
        {PREPROCESSOR: config.pop(PREPROCESSOR)} if PREPROCESSOR in config else {}
    )
    if model.tokenizer is not None:
        length = model.backbone.config.max_length if model.kind == "masked_lm" else model.seq_len
        uses_segments = config["model_type"] == "bert" and config["type_vocab_size"] > 1
        files |= write_tokenizer(model.tokenizer, layout_of(config["model_type"]), uses_segments, length)
    if isinstance(model, Generator):
        ids = {name: value for name, value in config.items() if name.endswith("_token_id") and value is not None}
        files["generation_config.json"] = ids | write_generation(model.decoding, model.tokenizer)
    if model.kind == "embedder" and model.backbone.config.reads == "text":
        files |= write_embedder(model)
    files["README.md"] = model_card(model, config, about).encode()
    if not is_chief(model.distribute_strategy):
        return
    _require_free(path, overwrite)
    files[WEIGHTS] = safetensors.numpy.save(write_weights(family, model.kind, _arrays(model)), {"format": "pt"})
    contents = {name: x if isinstance(x, bytes) else json.dumps(x, indent=1).encode() for name, x in files.items()}
    with staged_folder(os.path.realpath(path) if is_local(path) else path, _STAGING) as staging:
        Manifest(staging, _KIND).write({name: contents[name] for name in sorted(contents, key=CONFIG.__eq__)})


def _family(model: Any) -> Family:
    """Whatever does not come back the same from Transformers' config has no counterpart there."""
    config = model.backbone.config
    lost = [f"architecture={model.backbone.architecture}"]
    if family := family_of(config):
        back = dataclasses.asdict(family.read_config(family.write_config(config)))
        harmless = _FOR_TRAINING | ({"max_length"} if family.model_types == ("t5",) else set())
        harmless |= {"gelu_head"} if config.activation == "gelu" or model.kind != "masked_lm" else set()
        lost = [
            f"{k}={str(x).lower():.40}"
            for k, x in dataclasses.asdict(config).items()
            if k not in harmless and back[k] != x
        ]
    lost += [f"windows={model.windows}"] if model.kind == "classifier" and model.windows > 1 else []
    lost += ["pooling=attention"] if model.kind == "classifier" and model.pooler is not None else []
    if lost or not family:
        raise InputError(f"Transformers has no exact counterpart of {', '.join(lost)}, so nothing was written.")
    return family


def _config(model: Any, family: Family) -> dict[str, Any]:
    tokenizer, name = model.tokenizer, family.heads[model.kind].class_name
    is_xlm = isinstance(tokenizer, Unigram) and "xlm-roberta" in family.model_types
    name = "BertForPreTraining" if isinstance(model, MaskedLM) and model.next_sentence else "XLM" * is_xlm + name
    config: dict[str, Any] = {"architectures": [name], "model_type": family.model_types[is_xlm], "dtype": "float32"}
    config |= family.write_config(model.backbone.config)
    roles = {"pad": "pad", "bos": "start", "eos": "end"} if model.backbone.config.vocab_size else {}
    # Transformers' own defaults may lie outside a small vocabulary.
    roles |= {"cls": "start", "sep": "end"} if config["model_type"] == "modernbert" else {}
    roles |= {"decoder_start": "decoder_start"} if model.kind == "seq2seq" else {}
    ids = {f"{name}_token_id": getattr(tokenizer, f"{role}_id", int(role == "pad")) for name, role in roles.items()}
    require(ids, family.fixed)
    config |= ids | ({"forced_eos_token_id": None} if config["model_type"] in ("bart", "marian") else {})
    if model.kind in ("classifier", "tagger"):
        labels = list(model.labels or ["score"])
        config |= {"id2label": dict(enumerate(labels)), "label2id": {label: at for at, label in enumerate(labels)}}
    if model.kind == "classifier":
        problems = {
            "number": "regression",
            "labels": "multi_label_classification",
            "label": "single_label_classification",
        }
        config["problem_type"] = problems[model.target]
    return config | {name: value for name in ("source_prefix", "can_abstain") if (value := getattr(model, name, None))}


def _arrays(model: Any) -> dict[str, np.ndarray]:
    arrays = {name: array.astype(np.float32, copy=False) for name, array in get_arrays(named_weights(model)).items()}
    if model.kind == "classifier" and model.labels is None:
        mean, std = np.float32(model.target_mean or 0), np.float32(model.target_std or 1)
        arrays |= {"logits.kernel": std * arrays["logits.kernel"], "logits.bias": mean + std * arrays["logits.bias"]}
    return arrays


def _require_free(path: str, overwrite: bool) -> None:
    if tf.io.gfile.exists(path) and not tf.io.gfile.isdir(path):
        raise InputError(f"{path} is a file. A model is written as a folder.")
    if not (names := list_tree(path)):
        return
    manifest = Manifest(path, _KIND, _recognize)
    own = {manifest.name, *manifest.owned()}
    others = (os.path.join(path, name) for name in names if name not in own and not is_leftover(name))
    refuse_to_replace(others, "that kzoo did not export, or that have changed since,")
    if not overwrite:
        raise InputError(f"{path} holds an earlier export. Choose another folder, or pass --overwrite to replace it.")


def _recognize(path: str) -> list[str]:
    """The files of an export by release 0.1, which kept no manifest."""
    card = rf".*{MARK}.*that it started from\.\n\Z".encode()
    is_export = starts_like(os.path.join(path, "README.md"), card)
    return [
        name
        for name in list_tree(path)
        if is_export and name in _RELEASED_FILES and not os.path.islink(os.path.join(path, name))
    ]
