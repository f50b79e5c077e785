"""Opens a Hugging Face model."""

import contextlib
from collections.abc import Iterator
from typing import Any

from kzoo.data.answering import ANSWERING_SEQ_LEN
from kzoo.errors import InputError
from kzoo.formats.huggingface.families import family_named, family_of
from kzoo.formats.huggingface.family import Family, Settings, unsupported
from kzoo.formats.huggingface.generation import read_decoding
from kzoo.formats.huggingface.repository import GOOGLE_CONFIG, Repository
from kzoo.formats.huggingface.sentence_modules import MODULES, read_embedder
from kzoo.formats.huggingface.tokenizer_reading import TOKENIZER_CONFIG, read_tokenizer
from kzoo.formats.huggingface.vision import PREPROCESSOR
from kzoo.formats.huggingface.weight_files import fingerprint_of, open_weights
from kzoo.formats.huggingface.weights import plain_names, read_weights
from kzoo.formats.stored import Stored
from kzoo.io.storage.arrays import StoredArray
from kzoo.io.storage.folder import CONFIG
from kzoo.models import LlamaConfig, T5Config
from kzoo.tokenizers import Tokenizer, WordPiece

Arrays = dict[str, StoredArray]

_GENERATIVE = {"causal_lm", "seq2seq"}


def read_model(repository: Repository) -> Stored:
    """Whatever can refuse the model is read before its weights are downloaded."""
    theirs = _their_config(repository)
    with _errors_of(repository):
        config = family_named(theirs["model_type"]).read_config(theirs)
        family: Any = family_of(config)
        kind: Any = (
            "embedder"
            if "embedder" in family.heads and not _is_ranker(theirs) and repository.has(MODULES)
            else _named_kind(family, theirs)
        )
        tokenizer = read_tokenizer(repository, theirs) if config.vocab_size else None
        lowers_case = isinstance(tokenizer, WordPiece) and tokenizer.lowercase
        limit = repository.json(TOKENIZER_CONFIG).get("model_max_length") or config.max_length
        task: dict[str, Any] = {"seq_len": int(min(limit, config.max_length))}
        generation = (repository.json("generation_config.json") if _GENERATIVE & family.heads.keys() else {}) or theirs
        if kind == "embedder":
            task |= read_embedder(repository, lowers_case)
    is_tied = config.tied_embeddings if isinstance(config, LlamaConfig | T5Config) else True
    arrays = plain_names(family, open_weights(repository), is_tied, repository.name)
    if not is_tied and theirs.get("tie_word_embeddings") and "shared.weight" in arrays:
        arrays.setdefault("lm_head.weight", arrays["shared.weight"])  # a T5 that is tied, but not scaled
    if theirs.get("decoder_bias") is False:
        arrays["decoder.bias"] = StoredArray.zeros(config.vocab_size)
    with _errors_of(repository):
        if kind is None and (kind := _kind_by_weights(family, arrays)) == "embedder":
            task |= read_embedder(repository, lowers_case)
        if kind in _GENERATIVE:
            task["decoding"] = read_decoding(generation, tokenizer, kind == "seq2seq", repository.name)
            if (
                kind == "seq2seq"
                and (generation.get("max_length") or 0) >= task["seq_len"]
                and not generation.get("max_new_tokens")
            ):
                # That is only the model's own length. A limit that follows the source keeps the cache small.
                del task["decoding"]["max_new_tokens"]
        task |= {"kind": kind, **_head_settings(family, kind, theirs, arrays, task["seq_len"])}
    return Stored(
        repository.name,
        config,
        tokenizer,
        task,
        lambda: fingerprint_of(arrays),
        lambda shapes: read_weights(family, task["kind"], arrays, shapes, repository.name),
        is_foreign=True,
    )


def tokenizer_of(repository: Repository) -> Tokenizer | None:
    theirs = _their_config(repository)
    with _errors_of(repository):
        family_named(theirs["model_type"])
        return read_tokenizer(repository, theirs)


def _their_config(repository: Repository) -> dict[str, Any]:
    if repository.has(CONFIG):
        config = repository.json(CONFIG)
        config |= {PREPROCESSOR: repository.json(PREPROCESSOR)} if "patch_size" in config else {}
        return ({"model_type": "bert"} if "type_vocab_size" in config else {"model_type": None}) | config
    if not repository.has(GOOGLE_CONFIG):
        raise InputError(f"{repository.name} is not a Transformers model: it has no {CONFIG}.")
    return repository.json(GOOGLE_CONFIG) | {"model_type": "bert"}


@contextlib.contextmanager
def _errors_of(repository: Repository) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise (
            error if repository.name in str(error) else InputError(f"{repository.name}: {str(error).rstrip('.')}.")
        ) from None
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise InputError(f"The settings of {repository.name} are malformed: {cause}.") from None


def _is_ranker(theirs: Settings) -> bool:
    return any("Classification" in name for name in theirs.get("architectures") or ())


def _named_kind(family: Family, theirs: Settings) -> str | None:
    """None if the config does not say."""
    if not (names := theirs.get("architectures")):
        return None
    name = names[0].removeprefix("TF").removeprefix("XLM").replace("ForPreTraining", "ForMaskedLM")
    kinds = {head.class_name: kind for kind, head in family.heads.items()}
    if name in kinds:
        return kinds[name]
    if (
        len(kinds) == 1
        and "For" not in name
        and name.endswith("Model")
        and "Encoder" not in name
        and "Heads" not in name
    ):
        return next(iter(family.heads))  # the output layer is the embedding table
    raise unsupported(f"the architecture {names[0]}. In this family it has: {', '.join(kinds)}")


def _kind_by_weights(family: Family, arrays: Arrays) -> str:
    for kind in ("masked_lm", "classifier", "span_answerer"):
        last = kind in family.heads and family.place(
            "transform.dense.kernel" if kind == "masked_lm" else "logits.kernel", kind
        )
        if last and last.name in arrays:
            return kind
    return "embedder" if "embedder" in family.heads else next(iter(family.heads))


def _head_settings(family: Family, kind: str, theirs: Settings, arrays: Arrays, seq_len: int) -> dict[str, Any]:
    if kind == "masked_lm":
        return {"next_sentence": {"cls.seq_relationship.weight", "pooler.dense.weight"} <= arrays.keys()}
    if kind == "span_answerer":
        return {"seq_len": min(seq_len, ANSWERING_SEQ_LEN), "can_abstain": theirs.get("can_abstain", False)}
    if kind == "seq2seq":
        return {"source_prefix": theirs.get("source_prefix", "")}
    if kind not in ("classifier", "tagger"):
        return {}
    place: Any = family.place("logits.kernel", kind)
    names = {int(number): str(name) for number, name in (theirs.get("id2label") or {}).items()}
    count = len(names) or (arrays[place.name].shape[0] if place.name in arrays else 2)
    labels = [names[number] if names else f"LABEL_{number}" for number in range(count)]
    # ImageNet has two classes named "crane".
    labels = [f"{name} ({at})" if labels.index(name) < at else name for at, name in enumerate(labels)]
    if kind == "tagger":
        return {"labels": labels}
    is_multi_label = theirs.get("problem_type") == "multi_label_classification"
    if count > 1 and theirs.get("problem_type") == "regression":
        raise unsupported(f"problem_type=regression with {count} outputs")
    if count == 1 and not is_multi_label:
        return {"labels": None, "multi_label": False, "target_mean": 0.0, "target_std": 1.0}  # it has its scale
    return {"labels": labels, "multi_label": is_multi_label}
