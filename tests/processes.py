"""Recipes as real processes."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start_recipe(name, *arguments, environment=None, **options):
    inherited = {key: value for key, value in os.environ.items() if key != "TF_CPP_MIN_LOG_LEVEL"}
    return subprocess.Popen(
        [sys.executable, "-m", f"recipes.{name}", *map(str, arguments)],
        env=inherited | {"PYTHONPATH": str(ROOT)} | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=600)
    finally:
        process.terminate()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_recipe(name, *arguments, **options):
    return finish(start_recipe(name, *arguments, **options))


def wait_for(condition, process):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.005)
