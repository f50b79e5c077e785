"""The library's writers lose no user's file, and its loaders take no weight that is not finite."""

import shutil
from pathlib import Path

import h5py
import keras
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import kzoo
from kzoo.io.storage import checkpoints
from kzoo.io.storage.arrays import non_finite
from kzoo.io.storage.folder import Folder
from tests import toys

FIXTURES = Path(__file__).parent.parent / "fixtures"
CHECKPOINT = Folder({}, {"model.safetensors": {}, "optimizer.safetensors": {}}, {"vocab.txt": b"a"})


@pytest.fixture(scope="module")
def classifier():
    return kzoo.load(FIXTURES / "format_1/model")


@pytest.fixture(scope="module")
def gpt2():
    return kzoo.load(FIXTURES / "huggingface/gpt2")


def test_saving_over_a_model_keeps_the_files_that_are_not_its(classifier, gpt2, tmp_path):
    kzoo.save(classifier, tmp_path)
    (tmp_path / "merges.txt").write_text("mine")
    with pytest.raises(kzoo.InputError, match=r"merges\.txt"):
        kzoo.save(gpt2, tmp_path)
    (tmp_path / "merges.txt").rename(tmp_path / "notes.txt")
    for model in (gpt2, classifier):
        kzoo.save(model, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "model.safetensors", "vocab.txt", "notes.txt"}


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize("name", ["README.md", "1_Pooling/notes.txt"])
def test_an_export_keeps_edits_neighbours_and_links(name, is_released, gpt2, tmp_path):
    neighbours = [tmp_path / "out.partial", tmp_path / "out.old.partial"]
    for path in neighbours:
        path.write_text("mine")
    kzoo.formats.to_huggingface(gpt2, tmp_path / "out")
    (link := tmp_path / "link").symlink_to("out")
    manifest = link / ".kzoo-export.json"
    if is_released:
        manifest.unlink()
    kzoo.formats.to_huggingface(gpt2, link, overwrite=True)
    assert link.is_symlink() and all(path.exists() for path in neighbours)
    if is_released:
        manifest.unlink()
    (link / name).parent.mkdir(exist_ok=True)
    with (link / name).open("a") as file:
        file.write("mine")
    with pytest.raises(kzoo.InputError, match=name):
        kzoo.formats.to_huggingface(gpt2, link, overwrite=True)


@pytest.mark.parametrize("name", ["a.html", "a.npz"])
def test_a_report_replaces_only_a_report(name, classifier, tmp_path):
    report = kzoo.analysis.explain(classifier, "good", probes=0, steps=3)
    (path := tmp_path / name).touch()
    report.save(path)
    report.save(path)
    np.savez(path, x=[1]) if name == "a.npz" else path.write_text("<!doctype html>\n<title>Mine</title>")
    mine = path.read_bytes()
    with pytest.raises(kzoo.InputError, match=name):
        report.save(path)
    assert path.read_bytes() == mine


def test_a_checkpoint_with_a_users_file_is_neither_removed_nor_replaced(tmp_path):
    for step in (1, 2):
        checkpoints.save_checkpoint(run := str(tmp_path), step, CHECKPOINT)
    (tmp_path / "checkpoints/step-00000002/notes.txt").write_text("mine")
    for step in (1, 2):
        checkpoints.remove_checkpoint(run, step)
    assert checkpoints.checkpoint_steps(run) == [2] and checkpoints.newest_checkpoint(run)
    checkpoints.require_free_after(run, 2)
    with pytest.raises(kzoo.InputError, match=r"notes\.txt"):
        checkpoints.require_free_after(run, 1)
    with pytest.raises(kzoo.InputError, match=r"notes\.txt"):
        checkpoints.save_checkpoint(run, 2, CHECKPOINT)


def test_every_tokenizers_files_are_known_in_a_damaged_checkpoint():
    assert all(map(checkpoints.USUAL_FILES.fullmatch, kzoo.tokenizers.Tokenizer.all_files()))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("at", [0, 50, 99])
def test_only_the_bias_of_the_vocabulary_may_be_minus_infinity(dtype, at):
    def found(value, name):
        array = np.ones(100, dtype)
        array[at] = value
        return non_finite(array, name)

    values = 0, np.nan, np.inf, -np.inf
    assert [found(x, "dense.bias") for x in values] == [None, "NaN", "an infinity", "an infinity"]
    assert [found(x, "final_logits_bias") for x in values] == [None, "NaN", "an infinity", None]


def test_a_diverged_model_replaces_no_other_and_does_not_load(tokenizer, tmp_path, caplog):
    model = kzoo.tasks.MaskedLM(toys.backbone(layers=1), tokenizer)
    kzoo.save(model, tmp_path / "good")
    table = model.backbone.token_embedding.embeddings
    table.assign(table * np.nan)
    with pytest.raises(kzoo.InputError, match="saved earlier is kept"):
        kzoo.save(model, tmp_path / "good")
    for path in (str(tmp_path / "bad"), f"ram://{tmp_path.name}/bad"):
        kzoo.save(model, path)
        with pytest.raises(kzoo.InputError, match=r"token_embedding\.embeddings in .*bad/model\.safetensors holds NaN"):
            kzoo.load(path)
    assert "will refuse this model" in caplog.text
    model.save(tmp_path / "bad.keras")
    with pytest.raises(ValueError, match=r"embedding.* in the Keras file holds NaN"):
        keras.saving.load_model(tmp_path / "bad.keras")


def test_a_forbidden_token_loads_and_good_weights_replace_refused_ones(tokenizer, tmp_path):
    model = kzoo.tasks.MaskedLM(toys.backbone(layers=1), tokenizer)
    for name, value in (("bad", np.nan), ("good", -np.inf)):
        model.output_bias.assign(bias := np.where(np.arange(tokenizer.vocab_size) == 7, value, 0))
        model.save_weights(tmp_path / f"{name}.weights.h5")
    kzoo.save(model, tmp_path / "good")
    np.testing.assert_array_equal(kzoo.load(tmp_path / "good").output_bias, bias)
    model.output_bias.assign(bias * np.nan)
    with pytest.raises(ValueError, match="output_bias in the Keras file holds NaN"):
        model.load_weights(tmp_path / "bad.weights.h5")
    model.load_weights(tmp_path / "good.weights.h5")
    np.testing.assert_array_equal(model.output_bias, bias)


@pytest.mark.parametrize(("name", "value"), [("gpt2", np.nan), ("bert_sharded_half", np.inf)])
def test_a_hugging_face_file_names_the_weight_that_is_not_finite(name, value, tmp_path):
    folder = shutil.copytree(FIXTURES / "huggingface" / name, tmp_path / name)
    arrays = safetensors.numpy.load_file(file := max(folder.glob("model*.safetensors")))
    arrays[weight := max(arrays)].flat[-1] = value
    safetensors.numpy.save_file(arrays, file)
    with pytest.raises(kzoo.InputError, match=f"{weight} in .*{file.name} holds"):
        kzoo.load(folder)


def test_tensorflows_files_name_the_weight_that_holds_nan(tmp_path):
    from kzoo.formats.huggingface.repository import Repository
    from kzoo.formats.huggingface.weight_files import open_weights

    def assert_refused(file):
        with pytest.raises(kzoo.InputError, match=f"dense/kernel.* in .*{file} holds NaN"):
            np.asarray(open_weights(Repository(str(tmp_path)))["dense.weight"])

    tf.raw_ops.SaveV2(
        prefix=f"{tmp_path}/a.ckpt", tensor_names=["dense/kernel"], shape_and_slices=[""], tensors=[[[np.nan]]]
    )
    assert_refused("a.ckpt")
    with h5py.File(tmp_path / "tf_model.h5", "w") as file:
        file["layer/dense/kernel:0"] = [[np.nan]]
    assert_refused("tf_model.h5")
