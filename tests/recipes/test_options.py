"""The recipes' options are frozen records, and their modules import each other in no cycle."""

import ast
import dataclasses
import graphlib

import pytest

from recipes.cli import command, flags
from recipes.options import common, inference, runs, training
from tests.processes import ROOT


def test_no_recipe_modules_import_each_other_even_lazily():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("recipes/**/*.py")}
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                graph[module] |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    graph["recipes.cli.command"] |= {name for name in paths if name.startswith("recipes.jobs.")}  # imported by name
    assert "recipes.runs.folder" in graph["recipes.jobs.pretrain"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError


@pytest.mark.parametrize("module", [common, inference, runs, training])
def test_every_record_is_frozen(module):
    records = [
        value for value in vars(module).values() if isinstance(value, type) and value.__module__ == module.__name__
    ]
    assert records
    for record in records:
        options = flags.fill(record, {"recipe": "lm_train", "typed": (), "defaults": {}})
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(options, dataclasses.fields(record)[0].name, 1)


def test_a_changed_value_reaches_every_record_that_reads_it_and_leaves_the_original():
    record = training.PretrainOptions
    options = flags.fill(record, command.parse("bert_pretrain", "", flags.definitions(record), ["--set=layers=1"]))
    changed = flags.with_values(options, {"minutes": 3.0})
    assert changed.budget.minutes == changed.folder.synchronized.minutes == 3.0
    assert options.budget.minutes is None and changed.origin.set == ("layers=1",)
