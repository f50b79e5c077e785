import subprocess
import sys

import pytest

from tests.processes import ROOT

NAMES = sorted(path.stem for path in ROOT.glob("recipes/[a-z]*.py"))


def python(*arguments):
    done = subprocess.run([sys.executable, "-X", "importtime", *arguments], cwd=ROOT, capture_output=True, text=True)
    assert "absl" in done.stderr and "tensorflow" not in done.stderr and "keras" not in done.stderr
    return done


def test_the_package_lists_its_recipes():
    assert [line.split()[0] for line in python("-m", "recipes").stdout.splitlines()[2:]] == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_help_and_mistyped_flags_answer_without_tensorflow(name):
    helped, mistyped = python("-m", f"recipes.{name}", "--help"), python("-m", f"recipes.{name}", "--modle=x")
    assert helped.returncode == 0 and f"python -m recipes.{name}" in helped.stdout
    assert mistyped.returncode == 2 and "modle" in mistyped.stderr and "Traceback" not in mistyped.stderr
