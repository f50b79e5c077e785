"""What an earlier release wrote still opens. These fixtures are never made again."""

import json
import shutil

import keras
import pytest

import kzoo
from kzoo.io.storage.folder import FORMAT_VERSION
from kzoo.serving.checking import require_same
from tests.processes import ROOT


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    folder = shutil.copytree(ROOT / f"tests/fixtures/format_{request.param}", tmp_path / "stored")
    return folder, json.loads((folder / "expected.json").read_text())


def test_a_folder_a_checkpoint_and_a_keras_file_answer_as_they_did(stored):
    folder, expected = stored
    from_keras = keras.saving.load_model(folder / "model.keras")
    assert from_keras.optimizer.iterations == 4
    for model in (kzoo.load(folder / "model"), kzoo.load(folder / "run"), from_keras):
        require_same(model.infer(expected["texts"]), expected["saved"], 1e-5)


def test_a_checkpoint_trains_on_as_it_would_have(stored):
    folder, expected = stored
    model = kzoo.load(folder / "model")
    model.set_weights([0 * weight for weight in model.get_weights()])
    model.compile("muon", learning_rate=0.02, schedule="constant", precision="float32")
    data = kzoo.data.classification(folder / "train.tsv", model.tokenizer, seq_len=16, batch_size=2)
    model.fit(data, epochs=4, callbacks=[kzoo.training.Checkpoint(folder / "run")], verbose=0)
    require_same(model.infer(expected["texts"]), expected["resumed"], 1e-3)
    assert abs(expected["resumed"][0]["score"] - expected["saved"][0]["score"]) > 0.01
