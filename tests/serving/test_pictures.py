"""Exports that take pictures or vectors. Each has checked itself against `infer` before it is opened here."""

import json
import subprocess

import numpy as np
import pytest

import kzoo
from kzoo.serving.session import Served
from tests import toys
from tests.serving.signatures import assert_promised


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr("kzoo.io.images.pixels.MAX_PIXELS", 100 * 100)


@pytest.mark.slow
def test_a_bad_image_fails_no_other(tmp_path, checked_by_older_tensorflow):
    model, x = toys.seer("vit")
    exported = kzoo.export(model, tmp_path / "vit")
    served, good = Served(str(exported.path)), toys.encoded(np.kron(x[0], np.ones((3, 2, 1))), "JPEG")
    assert_promised(served, "vit")
    found = served(image_bytes=[b"", good, good[:300], toys.encoded(np.zeros((101, 100))), b"\x89PNG" * 9])
    assert found["is_unreadable"].tolist() == [1, 0, 1, 1, 1] and found["label"][0] == b"" and not found["score"][0]
    assert found["score"][1] == pytest.approx(model.infer([good])[0]["score"], abs=1e-5)
    assert served(image_bytes=np.zeros(0, object))["label"].shape == (0,)
    (tmp_path / "image.png").write_bytes(b"abc")
    body = subprocess.check_output(exported.curl.partition(" | curl")[0], shell=True, cwd=tmp_path)
    assert json.loads(body) == {"instances": [{"b64": "YWJj"}]}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vivit", "vectors", "captioner"])
def test_clips_vectors_and_captions(name, tmp_path, checked_here):
    model, x = toys.seer(name)
    served = Served(str(kzoo.export(model, tmp_path / name, xla=name == "vivit").path))
    assert_promised(served, name)
    inputs = {
        "vivit": lambda: {"frame_bytes": [[toys.encoded(frame) for frame in clip] for clip in x]},
        "vectors": lambda: {"vectors": np.pad(x, [(0, 0), (0, 2), (0, 0)], constant_values=np.nan), "length": [5] * 3},
        "captioner": lambda: {"image_bytes": list(map(toys.encoded, x))},
    }
    np.testing.assert_allclose(served(**inputs[name]())["score"], [row["score"] for row in model.infer(x)], atol=1e-4)
