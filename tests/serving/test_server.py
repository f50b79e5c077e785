"""The stock server, over REST and gRPC."""

import json
import shutil
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

import kzoo
from kzoo.serving.server_files import server_flags
from recipes.cli.processes import free_addresses
from tests.processes import wait_for

SERVER = shutil.which("tensorflow_model_server")
FIXTURES = Path(__file__).parent.parent / "fixtures" / "huggingface"
TEXTS = ["the cat eats milk", "", "a bird é 東\0 sings"]


@pytest.mark.skipif(not SERVER, reason="tensorflow_model_server is not on the PATH")
def test_rest_and_grpc_with_batching(tmp_path):
    models = {"classify": kzoo.load(FIXTURES / "bert_sharded_half"), "translate": kzoo.load(FIXTURES / "t5")}
    for name, model in models.items():
        kzoo.export(model, tmp_path / name)
    rpc, rest = free_addresses(2)
    ports = [f"--port={rpc.split(':')[1]}", f"--rest_api_port={rest.split(':')[1]}"]

    def ask(path, body=None):
        with urllib.request.urlopen(f"http://{rest}/v1/models/{path}", body and json.dumps(body).encode(), 60) as reply:
            return json.load(reply)

    def is_ready():
        try:
            return all(ask(name)["model_version_status"][0]["state"] == "AVAILABLE" for name in models)
        except (urllib.error.URLError, ConnectionError):
            return False

    with subprocess.Popen([SERVER, *ports, *server_flags(tmp_path)]) as server:
        try:
            wait_for(is_ready, server)
            for name, key in (("classify", "label"), ("translate", "text")):
                expected = [row[key] for row in models[name].infer(TEXTS)]
                assert [
                    row[key]
                    for row in ask(f"{name}:predict", {"instances": [{"text": x} for x in TEXTS]})["predictions"]
                ] == expected
                request = predict_pb2.PredictRequest(
                    model_spec={"name": name}, inputs={"text": tf.make_tensor_proto(TEXTS)}
                )
                with grpc.insecure_channel(rpc) as channel:
                    reply = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, 60)
                assert [text.decode() for text in reply.outputs[key].string_val] == expected

            def by_ids(size):  # of several widths, for the batcher to pad
                body = {
                    "signature_name": "token_ids",
                    "instances": [{"token_ids": [2, *[7] * size, 3], "length": size + 2}],
                }
                return ask("classify:predict", body)["predictions"][0]["score"]

            with ThreadPoolExecutor(8) as pool:
                assert list(pool.map(by_ids, range(8))) == pytest.approx([by_ids(size) for size in range(8)], abs=1e-4)
        finally:
            server.kill()
