"""The files that the server reads beside a SavedModel, and the commands that use them."""

import json
import logging
import re
import shlex
from pathlib import Path
from typing import Any

import filelock
import tensorflow as tf
from google.protobuf import text_format

from kzoo.errors import InputError
from kzoo.io.storage.writing import make_folder, os_errors, write_files
from kzoo.serving.service import Arrays, Signature

log = logging.getLogger("kzoo")

MODELS, BATCHING = "models.config", "batching.config"
_LOCK = ".models.config.lock"
IMAGE = "tensorflow/serving:2.20.0"
_PADDING = "pad_variable_length_inputs: true\n"
_BATCHING = f"""max_batch_size {{ value: 64 }}
batch_timeout_micros {{ value: 2000 }}
num_batch_threads {{ value: 2 }}
max_enqueued_batches {{ value: 100 }}
{_PADDING}"""


def write_warmup(folder: Path, name: str, signatures: dict[str, Signature]) -> None:
    from tensorflow_serving.apis import prediction_log_pb2

    (folder / "assets.extra").mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(folder / "assets.extra" / "tf_serving_warmup_requests")) as writer:
        for signature_name, signature in signatures.items():
            record = prediction_log_pb2.PredictionLog()
            request = record.predict_log.request
            request.model_spec.name, request.model_spec.signature_name = name, signature_name
            for key, array in signature.example.items():
                request.inputs[key].CopyFrom(tf.make_tensor_proto(array[:2], signature.specs[key].dtype))
            writer.write(record.SerializeToString())


def read_models(folder: Path) -> tuple[str, Any]:
    """The text of the folder's models.config, and its entries."""
    try:
        text = (folder / MODELS).read_text("utf-8-sig") if (folder / MODELS).exists() else ""
        return text, _entries(text)
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise InputError(f"{folder / MODELS} is malformed ({error}). Mend it or remove it.") from None


def require_writable(folder: Path) -> None:
    """Finds what would stop `register`, before a version is published."""
    read_models(folder)
    _read_batching(folder)
    make_folder(str(folder))
    with os_errors(str(folder)), filelock.FileLock(folder / _LOCK):
        pass


def _read_batching(folder: Path) -> str:
    try:
        return (folder / BATCHING).read_text("utf-8-sig") if (folder / BATCHING).exists() else ""
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{folder / BATCHING} cannot be read ({error}). Mend it or remove it.") from None


def _write(path: Path, text: str) -> None:
    target = path.resolve()  # a link stays one
    write_files(str(target.parent), {target.name: text.encode()})


def register(base: Path) -> None:
    """Lists the model in the files beside its folder. What the user wrote there stays, comments included."""
    folder = base.parent
    with filelock.FileLock(folder / _LOCK):
        text, entries = read_models(folder)
        if (entry := next((entry for entry in entries if entry.name == base.name), None)) is None:
            _write(folder / MODELS, _with_entry(text, base))
        elif entry.base_path != str(base):
            log.warning(
                "%s has %s at %s, and is left so. On this machine it is at %s.",
                MODELS,
                base.name,
                entry.base_path,
                base,
            )
        if entry and entry.model_version_policy.HasField("specific"):
            log.warning("%s pins the versions of %s. Add the new one there to serve it.", MODELS, base.name)
        batching = _read_batching(folder)
        if not (padding := re.search(r"(?m)^[^#\n]*pad_variable_length_inputs\W*(\w+)", batching)):
            _write(folder / BATCHING, f"{batching.rstrip()}\n{_PADDING}" if batching else _BATCHING)
        elif padding[1].lower() not in ("true", "t", "1"):
            log.warning("%s turns padding off, so token_ids of different lengths will fail their batch.", BATCHING)


def _entries(text: str) -> Any:
    from tensorflow_serving.config import model_server_config_pb2

    return text_format.Parse(text, model_server_config_pb2.ModelServerConfig()).model_config_list.config


def _with_entry(text: str, base: Path) -> str:
    from tensorflow_serving.config import model_server_config_pb2

    entry = model_server_config_pb2.ModelConfig(name=base.name, base_path=str(base), model_platform="tensorflow")
    block = f"  config {{\n{text_format.MessageToString(entry, indent=4)}  }}\n"
    without_comments = re.sub(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|#.*""", lambda x: x[1] or " " * len(x[0]), text)
    if not (end := len(without_comments.rstrip(" \t\r\n,;"))):
        return f"{text}\nmodel_config_list {{\n{block}}}\n".lstrip()
    return f"{text[: end - 1].rstrip(' ')}{block}{text[end - 1 :]}"


def docker_command(base: Path, xla: bool) -> str:
    """The folder has the same path in the container, so one models.config serves there and on the host."""
    folder = base.parent
    lines = [
        ["docker", "run", "--rm", "-p", "127.0.0.1:8500:8500", "-p", "127.0.0.1:8501:8501"],
        ["-v", f"{folder}:{folder}:ro", IMAGE],
        *([flag] for flag in server_flags(folder, xla)),
    ]
    return " \\\n  ".join(map(shlex.join, lines))


def server_flags(folder: Path, xla: bool = False) -> list[str]:
    models = [f"--model_config_file={folder / MODELS}", "--model_config_file_poll_wait_seconds=30"]
    batching = ["--enable_batching=true", f"--batching_parameters_file={folder / BATCHING}"]
    return [*models, *batching, *["--xla_cpu_compilation_enabled=true"] * xla]


def curl_command(name: str, example: Arrays) -> str:
    address = f"http://localhost:8501/v1/models/{name}:predict"
    for key in example.keys() & {"image_bytes", "frame_bytes"} if len(example) == 1 else ():
        shape = example[key].shape[1:]
        row = json.dumps([{"b64": "%s"}] * shape[0] if shape else {"b64": "%s"})
        files = " ".join(
            f"\"$(base64 < {file}.png | tr -d '\\n')\"" for file in (range(1, shape[0] + 1) if shape else ["image"])
        )
        return f"printf '{{\"instances\": [{row}]}}' {files} | curl {address} -d @-"
    body = json.dumps(
        {"instances": [{key: array[:1].tolist()[0] for key, array in example.items()}]}, default=bytes.decode
    )
    return f"curl {address} -d {shlex.quote(body)}"
