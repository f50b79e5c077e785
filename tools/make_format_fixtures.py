"""Saves a tiny model folder, checkpoint and .keras file in today's format: python -m tools.make_format_fixtures

Run it once for each `format_version`. It never replaces the fixtures of one.
"""

import json
import shutil
import tempfile
from pathlib import Path

import keras

import kzoo
from kzoo.io.storage.folder import FORMAT_VERSION

ROWS = [("a good film", "pos"), ("a bad film", "neg"), ("good , good", "pos"), ("bad plot", "neg")]
TEXTS = ["A good plot.", "", "bad é"]


def main() -> None:
    (folder := Path(__file__).parent.parent / f"tests/fixtures/format_{FORMAT_VERSION}").mkdir()
    (folder / "train.tsv").write_text("text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS))
    keras.utils.set_random_seed(0)
    tokenizer = kzoo.tokenizers.WordPiece.train([text for text, _ in ROWS], 32)
    sizes = {"layers": 1, "width": 8, "heads": 2, "inner_width": 8, "max_length": 16, "init_std": 0.5}
    model = kzoo.tasks.Classifier(
        kzoo.models.from_preset("bert-tiny", vocab_size=tokenizer.vocab_size, **sizes), tokenizer, ["neg", "pos"]
    )
    model.compile("muon", learning_rate=0.02, schedule="constant", precision="float32")
    data = kzoo.data.classification(folder / "train.tsv", tokenizer, seq_len=16, batch_size=2)
    with tempfile.TemporaryDirectory() as run:
        model.fit(data, epochs=2, callbacks=[kzoo.training.Checkpoint(run)], verbose=0)
        shutil.copytree(Path(run, "checkpoints"), folder / "run/checkpoints")
        kzoo.save(model, folder / "model")
        model.save(folder / "model.keras")
        expected = {"texts": TEXTS, "saved": model.infer(TEXTS)}
        model.fit(data, epochs=4, callbacks=[kzoo.training.Checkpoint(run)], verbose=0)
    (folder / "expected.json").write_text(json.dumps(expected | {"resumed": model.infer(TEXTS)}, indent=1) + "\n")


if __name__ == "__main__":
    main()
