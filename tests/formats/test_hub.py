"""Downloading, from a stand-in for the hub on this machine, and the smallest real checkpoints."""

import hashlib
import http.server
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

import kzoo
from kzoo.formats.loading import open_model

FOLDER = Path(__file__).parent.parent / "fixtures" / "huggingface" / "bert_sharded_half"
FILES = {path.name: path.read_bytes() for path in FOLDER.iterdir()} | {"pytorch_model.bin": b"", "vocab.txt": b""}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        name, revision = path.rpartition("/")[2], "v2" if "/v2" in path else "main"
        files = {key: FILES[key] for key in FILES if "safetensors" not in key} if "/pickled" in path else FILES
        if "/unknown" in path:
            return self.reply(401, error="RepoNotFound")
        if "/v9" in path:
            return self.reply(404, error="RevisionNotFound")
        if path.startswith("/api/"):
            return self.reply(
                200, json.dumps({"id": "a/b", "siblings": [{"rfilename": key} for key in files]}).encode()
            )
        if "/gated" in path and self.headers["Authorization"] != "Bearer secret":
            return self.reply(403, error="GatedRepo")
        content = files[name].replace(b"maybe", b"later") if revision == "v2" and name == "config.json" else files[name]
        self.server.sent += [name] * (self.command == "GET")
        return self.reply(200, content, commit=hashlib.sha1(revision.encode()).hexdigest())

    do_HEAD = do_GET

    def reply(self, status, content=b"", error="", commit=""):
        self.send_response(status)
        headers = {"ETag": hashlib.sha1(content).hexdigest(), "Content-Length": len(content)}
        for key, value in (headers | {"X-Error-Code": error, "X-Repo-Commit": commit}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as running:
        running.sent, address = [], f"http://127.0.0.1:{running.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


@pytest.mark.slow
def test_only_what_is_needed_is_downloaded_and_then_serves_offline(server, monkeypatch):
    kzoo.formats.load_tokenizer("owner/model")
    assert sorted(server.sent) == ["config.json", "tokenizer.json", "tokenizer_config.json"]
    assert kzoo.load("owner/model").labels == ["no", "yes", "maybe"]
    assert sorted(server.sent) == sorted(set(FILES) - {"pytorch_model.bin", "vocab.txt", "expected.safetensors"})
    assert kzoo.load("owner/model@v2").labels[2] == "later"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [kzoo.load("owner/model", revision=name).labels[2] for name in (None, "v2")] == ["maybe", "later"]
    with pytest.raises(kzoo.InputError, match="cannot be reached"):
        kzoo.load("owner/other")


@pytest.fixture
def snapshot(server, gpt2_or_embedder, monkeypatch, tmp_path):
    """A whole model in the cache, which does not say what else the hub has. The network is off."""
    cache = tmp_path / "cache/models--owner--model"
    (cache / "refs").mkdir(parents=True)
    (cache / "refs/main").write_text(commit := "a" * 40)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return shutil.copytree(gpt2_or_embedder, cache / "snapshots" / commit)


@pytest.fixture(scope="module", params=["gpt2", "embedder"])
def gpt2_or_embedder(request, tmp_path_factory):
    model = (
        kzoo.load(FOLDER.parent / "gpt2")
        if request.param == "gpt2"
        else kzoo.tasks.Embedder(kzoo.load(FOLDER).backbone, kzoo.formats.load_tokenizer(FOLDER), seq_len=9)
    )
    kzoo.formats.to_huggingface(model, path := tmp_path_factory.mktemp("model"))
    for name in ("special_tokens_map.json", *["config_sentence_transformers.json"] * (request.param == "embedder")):
        (path / name).write_text("{}")
    return path


def test_offline_a_file_that_was_never_fetched_is_not_taken_as_absent(snapshot):
    assert open_model("owner/model").task == open_model(snapshot).task
    unread = {"README.md", ".kzoo-export.json", "config.json"}
    unread |= (
        {"special_tokens_map.json"}
        if "added_tokens_decoder" in (snapshot / "tokenizer_config.json").read_text()
        else set()
    )
    files = [path for path in snapshot.rglob("*") if path.is_file() and str(path.relative_to(snapshot)) not in unread]
    assert len(files) >= 4
    for file in files:
        content = file.read_bytes()
        file.unlink()
        with pytest.raises(kzoo.InputError, match=f"{file.name} was never fetched"):
            kzoo.load("owner/model")
        file.write_bytes(content)


def test_offline_the_hubs_stored_list_of_files_says_what_is_absent(snapshot):
    optional = next(snapshot.glob("[gc]*_*.json"))  # generation_config or config_sentence_transformers
    optional.unlink()
    (trees := snapshot.parent.parent / "trees").mkdir()
    listed = {str(path.relative_to(snapshot)): {"size": 1, "blob_id": "a"} for path in snapshot.rglob("*")}
    (trees / f"{snapshot.name}.json").write_text(json.dumps({"format_version": 1, "files": listed}))
    assert open_model("owner/model").task == open_model(snapshot).task
    (snapshot / "tokenizer_config.json").unlink()
    with pytest.raises(kzoo.InputError, match="never fetched"):
        kzoo.load("owner/model")


def test_a_token_opens_a_gated_model(server):
    with pytest.raises(kzoo.InputError, match=r"is gated.*HF_TOKEN"):
        kzoo.load("owner/gated")
    assert kzoo.load("owner/gated", token="secret").labels[0] == "no"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/unknown", "no model of that name"),
        ("owner/model@v9", "no revision 'v9'"),
        ("owner/pickled", "only as a pickle"),
    ],
)
def test_faults(name, message, server):
    with pytest.raises(kzoo.InputError, match=message):
        kzoo.load(name)
    assert "pytorch_model.bin" not in server.sent


def test_no_network(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(kzoo.InputError, match="cannot be reached"):
        kzoo.load("owner/model")


def test_a_slip_in_a_local_path_is_not_sent_to_the_hub(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    with pytest.raises(kzoo.InputError, match=r"no model folder at runs/bert\.$"):
        kzoo.load("runs/bert")


@pytest.mark.slow
def test_the_smallest_bert_fills_a_mask(hub):
    (result,) = kzoo.load("google/bert_uncased_L-2_H-128_A-2").infer(["He was born in New [MASK]."])
    assert result["masks"][0][0]["token"] == "york"


@pytest.mark.slow
def test_minilm_gives_the_vectors_of_its_documentation(hub):
    """The cosines are those in the quickstart of Sentence Transformers."""
    texts = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]
    vectors = np.array([row["embedding"] for row in kzoo.load("sentence-transformers/all-MiniLM-L6-v2").infer(texts)])
    np.testing.assert_allclose((vectors @ vectors.T)[np.triu_indices(3)], [1, 0.6660, 0.1046, 1, 0.1411, 1], atol=1e-4)
