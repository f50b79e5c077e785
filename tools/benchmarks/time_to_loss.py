"""From WikiText-2's raw text to a masked-LM loss of 5.5 on its validation text, start-up included.

Both sides learn a vocabulary of 8,192 and train 5.4 million parameters on sequences of 128. Each is a command, timed
from outside. As a script, this is the peer's side.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tools.benchmarks.machine import fastest_precision
from tools.benchmarks.peers import autocast
from tools.benchmarks.turns import PEERS_SETTINGS, ROOT

TARGET, VOCABULARY, LENGTH = 5.5, 8192, 128
# A schedule needs its length beforehand, so kzoo is given a number of steps, and fails the case if they do not do.
KZOO_FLAGS = ["--steps=80", "--batch_size=8", "--valid_every=80"]
PEER_LEARNING_RATE, PEER_BATCH_SIZE, PEER_WARM_UP = 1e-3, 16, 100


def _text(split: str) -> Path:
    return Path(os.environ["KZOO_DATA"], f"wikitext-2/wiki.{split}.tokens.gz")


def _timed(command: list[Any], environment: dict[str, str]) -> dict[str, float]:
    started = time.perf_counter()
    process = subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    return {"seconds": time.perf_counter() - started, "peak_mib": usage.ru_maxrss / 1024}


def measure(peers: str, learning_rate: float, minutes: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"--train={_text('train')}", f"--valid={_text('valid')}", f"--output_dir={folder}/run"]
        shape = [f"--vocab_size={VOCABULARY}", f"--seq_len={LENGTH}", f"--cache_dir={folder}/cache", *KZOO_FLAGS]
        ours = _timed([sys.executable, "-m", "recipes.bert_pretrain", *paths, *shape], {})
        results = json.loads(Path(folder, "run/results.json").read_text())
        ours |= {name: results[name] for name in ("loss", "step", "unigram_loss")}
        if ours["loss"] > TARGET:
            raise SystemExit(f"kzoo's loss is {ours['loss']:.3f}.")
        command = [peers, "-m", __name__, str(learning_rate), str(minutes), result := Path(folder, "peer.json")]
        theirs = _timed(command, PEERS_SETTINGS) | json.loads(result.read_text())
    return {
        "ratio": theirs["seconds"] / ours["seconds"],
        "is_lower_bound": theirs["loss"] > TARGET,
        "fastest_peer": "transformers",
        "sides": {"kzoo": ours, "transformers": theirs},
    }


def _sequences() -> tuple[Any, Any]:
    """The training and the validation text, cut into sequences."""
    import gzip

    import tokenizers
    import torch

    texts = [gzip.decompress(_text(split).read_bytes()).decode().splitlines() for split in ("train", "valid")]
    tokenizer = tokenizers.BertWordPieceTokenizer()  # type: ignore[attr-defined]  # the peers have tokenizers 0.x
    tokenizer.train_from_iterator(texts[0], vocab_size=VOCABULARY, show_progress=False)

    def sequences(text: list[str]) -> Any:
        ids = torch.tensor([id for line in tokenizer.encode_batch([x for x in text if x.strip()]) for id in line.ids])
        return ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)

    return sequences(texts[0]), sequences(texts[1])


def train_peer(learning_rate: float, minutes: float) -> dict[str, float]:
    """bert-mini with no dropout, a masked-only head and fused AdamW, at a constant learning rate after its warm-up."""
    started = time.perf_counter()
    import torch
    import transformers

    torch.manual_seed(0)
    train, valid = _sequences()
    sizes = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes
    )
    model = transformers.BertForMaskedLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, (0.9, 0.98), fused=True)
    schedule = transformers.get_constant_schedule_with_warmup(optimizer, PEER_WARM_UP)

    def masked_loss(ids: Any) -> Any:
        chosen, fate = (torch.rand(ids.shape) < 0.15) & (ids > 4), torch.rand(ids.shape)  # 0 to 4 are special
        shown = torch.where(fate < 0.8, 4, torch.where(fate < 0.9, torch.randint_like(ids, 5, VOCABULARY), ids))
        with autocast(fastest_precision()):
            hidden = model.bert(torch.where(chosen, shown, ids)).last_hidden_state[chosen]
            return torch.nn.functional.cross_entropy(model.cls(hidden), ids[chosen])

    step, loss, recent = 0, float("inf"), []
    while loss > TARGET:
        optimizer.zero_grad()
        recent.append(masked_loss(train[torch.randint(len(train), [PEER_BATCH_SIZE])]))
        recent[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
        step, is_late = step + 1, time.perf_counter() - started > 60 * minutes
        if step % 100 == 0 or is_late:
            training_loss, recent = torch.stack(recent).mean().item(), []
            if training_loss < TARGET + 0.1 or is_late:  # no time goes on validation before it can matter
                with torch.no_grad():
                    loss = torch.stack([masked_loss(sequences) for sequences in valid[::4].split(64)]).mean().item()
            print(f"step {step}, {time.perf_counter() - started:.0f} s: training loss {training_loss:.3f}", flush=True)
        if is_late:
            break
    return {"loss": loss, "step": step, "parameters": model.num_parameters()}


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(train_peer(float(sys.argv[1]), float(sys.argv[2]))))
