"""One model in kzoo and in Transformers."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

import kzoo
from kzoo.data.translation import scoring_batches
from kzoo.formats.huggingface.task_formats import TASK_FORMATS
from kzoo.formats.subclasses import row_for
from kzoo.tasks import CausalLM, Classifier, Embedder, MaskedLM, Seq2Seq, SpanAnswerer, Tagger, Task

HARD_TEXTS = json.loads((Path(__file__).parents[2] / "tests/fixtures/token_ids.json").read_text())["texts"]
# The long one reaches past ModernBERT's window and T5's last bucket.
TEXTS = [
    "Anna Meyer flew from Paris to Oslo in May.",
    "It rained",
    " ".join(f"Ship {n} left the old harbour." for n in range(22)),
]
PAIRS = ["Who flew?", "The streets were wet all day long.", "No"]
PROMPTS = ["The capital of France is", "translate English to German: The house by the lake is very small."]
NEW_TOKENS = 24

_MEMORY = """
import re, sys, kzoo
def status(name): return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
kzoo.load(sys.argv[2])  # a tiny model, for the libraries to start
before = status("VmRSS")
model = kzoo.load(sys.argv[1])
print((status("VmHWM") - before) / (4 * model.count_params()))
"""


def _packed_pairs(ours: Any) -> dict[str, Any]:
    longest = max(map(len, ours.tokenizer.encode(TEXTS))) + 6
    return ours.tokenizer.pack(TEXTS, PAIRS, seq_len=min(longest, ours.backbone.config.max_length))


def _plain_texts(ours: Any) -> dict[str, Any]:
    ids = ours.tokenizer(TEXTS)
    return {"token_ids": ids.to_tensor(), "padding_mask": (ids >= 0).to_tensor()}


def _sources_and_targets(ours: Any) -> dict[str, Any]:
    pairs = sorted(zip(TEXTS, PAIRS, strict=True), key=lambda pair: len(pair[1]))
    return next(iter(scoring_batches(pairs, ours.tokenizer, 512, 3)))[0]


class Comparison(NamedTuple):
    """What is compared for a task."""

    inputs: Callable[[Any], dict[str, Any]] = _packed_pairs
    our_logits: Callable[[Any, Any], Any] = lambda ours, inputs: ours(inputs)
    their_logits: Callable[[Any], Any] = lambda outputs: outputs[0]


COMPARISONS: dict[type[Task], Comparison] = {
    MaskedLM: Comparison(),
    Classifier: Comparison(),
    Tagger: Comparison(),
    SpanAnswerer: Comparison(their_logits=lambda outputs: torch.stack(outputs[:2], -1)),
    Embedder: Comparison(our_logits=lambda ours, inputs: ours.backbone(inputs)["sequence_output"]),
    CausalLM: Comparison(_plain_texts),
    Seq2Seq: Comparison(_sources_and_targets),
}


def check(name: str) -> dict[str, Any]:
    ours: Any = kzoo.load(name)
    result: dict[str, Any] = {"model": name, "task": type(ours).__name__, "parameters": ours.count_params()}
    result["generates"] = ours.generates
    comparison = row_for(ours, COMPARISONS, "Transformers")
    inputs = comparison.inputs(ours)
    logits = np.asarray(comparison.our_logits(ours, inputs))
    our_texts = ours.generate(PROMPTS, NEW_TOKENS) if ours.generates else []
    with tempfile.TemporaryDirectory() as folder:
        kzoo.formats.to_huggingface(ours, Path(folder, "out"))
        is_foreign = kzoo.formats.loading.open_model(name).is_foreign
        for side, source in ({"in": name} if is_foreign else {}).items() | {("out", f"{folder}/out")}:
            result[side] = _compare(ours, inputs, logits, our_texts, source)
    tiny = str(Path(__file__).parents[2] / "tests/fixtures/huggingface/bert")
    result["memory"] = float(
        subprocess.check_output([sys.executable, "-c", _MEMORY, name, tiny], stderr=subprocess.DEVNULL)
    )
    sides = [result[side] for side in ("in", "out") if side in result]
    return result | {
        "passes": result["memory"] <= 2 and all(x["logits"] < 1e-3 and x["ids"] and x["text"] for x in sides)
    }


def _compare(
    ours: Any, inputs: dict[str, Any], logits: np.ndarray, our_texts: list[str], source: str
) -> dict[str, Any]:
    row, comparison = row_for(ours, TASK_FORMATS, "Transformers"), row_for(ours, COMPARISONS, "Transformers")
    opener = getattr(transformers, row.uses["text"].auto_class)
    theirs, report = opener.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    same_ids = tokenizer(HARD_TEXTS, add_special_tokens=False)["input_ids"] == ours.tokenizer.encode(HARD_TEXTS)
    given = {name.removeprefix("encoder_"): torch.tensor(np.asarray(x)).long() for name, x in inputs.items()}
    arguments = {"input_ids": given["token_ids"], "attention_mask": given["padding_mask"]}
    is_token = given["padding_mask"].numpy() == 1
    if "decoder_token_ids" in given:
        arguments["decoder_input_ids"], is_token = given["decoder_token_ids"], np.ones(logits.shape[:2], bool)
    elif not ours.generates:
        packed = tokenizer(
            TEXTS, PAIRS, padding="max_length", truncation=True, max_length=is_token.shape[1], return_tensors="pt"
        )
        same_ids &= torch.equal(packed["input_ids"], arguments["input_ids"])
        arguments = dict(packed)
    with torch.no_grad():
        outputs = theirs.eval()(**arguments)
        their_texts = []
        for prompt in PROMPTS[: len(our_texts)]:
            start = tokenizer(prompt, return_tensors="pt")
            ids = theirs.generate(**start, max_new_tokens=NEW_TOKENS)[0]
            their_texts.append(
                tokenizer.decode(
                    ids[start["input_ids"].shape[1] if ours.continues_text else 0 :], skip_special_tokens=True
                )
            )
    expected = comparison.their_logits(outputs).numpy()
    where = is_token if logits.ndim == 3 else ...
    if report["missing_keys"] and row.has_head:
        raise SystemExit(f"Transformers misses {report['missing_keys']} in {source}.")
    return {
        "ids": bool(same_ids),
        "logits": float(np.abs(logits[where] - expected[where]).max()),
        "text": their_texts == our_texts,
    }


def table(results: list[dict[str, Any]]) -> str:
    rows = [["Model", "Opens as", "Parameters", "Ids", "Logits in", "Logits out", "Text", "Memory"], ["---"] * 8]
    for result in results:
        ids, text = ("equal" if result["in"][key] and result["out"][key] else "DIFFER" for key in ("ids", "text"))
        rows.append(
            [
                f"`{result['model']}`",
                f"`{result['task']}`",
                f"{result['parameters'] / 1e6:.0f} M",
                ids,
                *(f"{result[side]['logits']:.0e}" for side in ("in", "out")),
                text if result["generates"] else "",
                f"{result['memory']:.1f}",
            ]
        )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
