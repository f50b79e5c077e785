"""Starts several workers on this machine, and divides the cores and GPUs among them.

  python -m recipes.launch --workers=2 -- bert_pretrain --train=corpus.txt --output_dir=runs/bert
  python -m recipes.launch --workers=2 -- train.py

After -- comes a recipe or a script, and its arguments. If a worker fails, the others are stopped.
"""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from recipes.cli import command, console, flags
from recipes.cli.processes import free_addresses, part_of, split_at_dashes, usable_cores

_GRACE_SECONDS = 10  # for the others to say what they saw


@dataclasses.dataclass(frozen=True)
class LaunchOptions:
    workers: int = flags.whole("How many processes.", 2)


def main(argv: Sequence[str]) -> int:
    own, program = split_at_dashes(argv)
    options = flags.fill(LaunchOptions, command.parse("launch", __doc__, flags.definitions(LaunchOptions), own))
    if not program:
        return console.fail("Name what to run: python -m recipes.launch -- bert_pretrain ...", console.INPUT_ERROR)
    if not program[0].endswith(".py"):
        program[:1] = ["-m", f"recipes.{program[0].removeprefix('recipes.')}"]
    addresses = free_addresses(options.workers)
    workers = [_start([sys.executable, *program], addresses, index) for index in range(options.workers)]

    def forward(number: int, _: Any) -> None:
        for worker in workers:
            worker.send_signal(signal.SIGTERM if number == signal.SIGHUP else number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, forward)
    return _wait(workers)


def _all_gpus() -> str:
    return ",".join(str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*")))


def _start(program: list[str], addresses: list[str], index: int) -> subprocess.Popen:
    config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
    environment = os.environ | {"TF_CONFIG": json.dumps(config)}
    if gpus := os.environ.get("CUDA_VISIBLE_DEVICES", _all_gpus()):
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(part_of(gpus.split(","), index, len(addresses)))
    # In a session of its own, a worker gets a terminal's Ctrl-C once, from here, and not twice.
    worker = subprocess.Popen(program, env=environment, start_new_session=True)
    if cores := usable_cores():
        os.sched_setaffinity(worker.pid, part_of(cores, index, len(addresses)))
    return worker


def _wait(workers: list[subprocess.Popen]) -> int:
    """The status of the first worker to fail, or 0."""
    while True:
        statuses = [worker.poll() for worker in workers]
        status = next(filter(None, statuses), 0)
        if status or None not in statuses:
            break
        time.sleep(0.1)
    for worker in workers:
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.wait(_GRACE_SECONDS)
        worker.kill()
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
