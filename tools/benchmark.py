"""Times kzoo beside its peers. Run `make peers` first, and nothing else meanwhile.

  KZOO_DATA=FOLDER python tools/benchmark.py --case=pretrain_step --case=generate --json

A machine's speed drifts, so all sides stay alive and take turns. `ratio` is the median, over the turns, of kzoo's speed
over the fastest peer's in the same turn. docs/results/speed.md describes the cases.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

from absl import app, flags

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tools.benchmarks import machine, time_to_loss, turns
from tools.benchmarks.cases import CASES

NAMES = [*CASES, "time_to_loss"]

CASE = flags.DEFINE_multi_enum("case", NAMES, NAMES, "The cases to run.")
JSON = flags.DEFINE_boolean("json", False, "Print one JSON object, keyed by case.")
PEERS = flags.DEFINE_string("peers", str(turns.ROOT / ".venv-peers/bin/python"), "The Python that has the peers.")
SIDES = flags.DEFINE_list("sides", None, "Run only these peers.")
KEEP = flags.DEFINE_string("keep", None, "A folder that keeps the converted models, for later runs of the same code.")
PEER_LEARNING_RATE = flags.DEFINE_float(
    "peer_rate", time_to_loss.PEER_LEARNING_RATE, "The peer's learning rate, in time_to_loss."
)
PEER_MINUTES = flags.DEFINE_float("peer_minutes", 30, "When the peer is stopped, in time_to_loss.")


def measure(name: str) -> dict[str, Any]:
    if name == "time_to_loss":
        return time_to_loss.measure(PEERS.value, PEER_LEARNING_RATE.value, PEER_MINUTES.value) | {"cpu": machine.cpu()}
    if name.endswith("bfloat16") and not machine.has_bfloat16():
        return {"skipped": "this CPU has no native bfloat16", "cpu": machine.cpu()}
    gflops = machine.matmul_gflops()
    result = turns.measure(name, PEERS.value, SIDES.value, gflops, KEEP.value)
    return result | {"cpu": machine.cpu(), "matmul_gflops": gflops}


def report(name: str, whole: dict[str, Any]) -> None:
    if "skipped" in whole:
        print(f"{name}: skipped, since {whole['skipped']}")
        return
    for variant, result in whole.get("variants", {"": whole}).items():
        spread = " ({:.2f} to {:.2f})".format(*result["quartiles"]) if "quartiles" in result else ""
        ratio = f"{'over ' * result.get('is_lower_bound', False)}{result['ratio']:.2f}{spread}"
        print(f"{name} {variant}".strip() + f": {ratio} x {result['fastest_peer']}, on {whole['cpu']}")
        for side, figures in result["sides"].items():
            print(f"  {side:<22}" + ", ".join(f"{key} {value:,.5g}" for key, value in figures.items()), flush=True)


def main(_: list[str]) -> None:
    if not Path(PEERS.value).exists():
        raise app.UsageError(f"There is no {PEERS.value}. Run `make peers`, or give --peers.", exitcode=2)
    reading = [name for name in CASE.value if name not in CASES or CASES[name].reads_data]
    if reading and not Path(os.environ.get("KZOO_DATA", "\n")).is_dir():
        raise app.UsageError(f"The case {reading[0]} needs KZOO_DATA to name the folder of data sets.", exitcode=2)
    for name in set(CASE.value) & CASES.keys():
        if SIDES.value is not None and not (set(SIDES.value) - {"kzoo"}) & CASES[name].sides.keys():
            raise app.UsageError(f"The sides of {name} are {', '.join(CASES[name].sides)}.", exitcode=2)
    results = {}
    try:
        for name in CASE.value:
            results[name] = measure(name)
            if not JSON.value:
                report(name, results[name])
    finally:  # a case that fails loses no earlier one
        if JSON.value:
            print(json.dumps(results))


if __name__ == "__main__":
    app.run(main)
