"""Images and captions through the recipes."""

import json

import numpy as np
import pytest

import kzoo
from tests import toys

TINY = [*toys.TINY_FLAGS, "--precision=float32", "--batch_size=16", "--optimizer=adamw", "--learning_rate=0.01"]


@pytest.fixture
def bright_sides(tmp_path):
    random, rows = np.random.default_rng(0), ["file,description"]
    for at in range(80):
        side = ["left", "right"][at % 2]
        (tmp_path / "images" / side).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(99, size=(8, 16)) + 150 * (np.arange(16) // 4 % 2 == at % 2)  # in each patch
        (tmp_path / f"images/{side}/{at}.png").write_bytes(toys.encoded(pixels))
        rows.append(f"images/{side}/{at}.png,light on the {side}")
    (tmp_path / "images/left/broken.png").write_bytes(b"\x89PNG")
    (tmp_path / "captions.csv").write_text("\n".join(rows))


@pytest.mark.slow
def test_a_folder_of_images_needs_no_preset(recipe, bright_sides):
    done = recipe("classifier_train", "--train=images", *TINY, "--steps=20", "--seq_len=9", "--output_dir=run")
    assert "Ignoring --seq_len" in done.stderr
    assert "broken.png (not a whole" in done.stderr and kzoo.load("run").backbone.config.size == (8, 16)
    assert json.loads(recipe("evaluate", "--model=run", "--data=images").stdout)["accuracy"] == 1
    rows = list(map(json.loads, recipe("predict", "--model=run", "--input=images/left").stdout.splitlines()))
    assert [row.get("label") for row in rows] == ["left"] * 40 + [None]
    assert rows[-1] == {"input": "images/left/broken.png", "error": "not a whole PNG, JPEG, GIF or BMP file"}
    assert "reads images" in recipe("explain", "--model=run", "--text=a", status=2).stderr


@pytest.mark.slow
def test_a_table_of_paths_and_captions(recipe, bright_sides):
    flags = "--steps=60", "--valid_every=60", "--seq_len=12", "--tokenizer=words", "--output_dir=run"
    assert "exact match 1.000" in recipe("translator_train", "--train=captions.csv", *TINY, *flags).stdout
    row = json.loads(recipe("predict", "--model=run", "--input=images/right/1.png").stdout)
    assert row["text"] == "light on the right"
