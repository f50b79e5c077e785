"""Trains each setting with each seed, and sums the runs up."""

import concurrent.futures
import contextlib
import logging
import os
import queue
import signal
import threading
from pathlib import Path

from kzoo import InputError
from kzoo.io.storage.writing import is_local, list_folder, locked, write_files
from recipes.cli.command import Options
from recipes.cli.processes import share_of
from recipes.comparing.plan import plan_of
from recipes.comparing.running import Run
from recipes.comparing.table import Records, scores_of, table_of
from recipes.runs.curves import draw_comparison
from recipes.runs.folder import write_json

log = logging.getLogger("kzoo")

RECORDS, TABLE, PLOT = "comparison.json", "comparison.md", "comparison.png"


def run(options: Options) -> None:
    plan, path = plan_of(options), options.output_dir
    if not is_local(path) or os.path.isfile(path):
        raise InputError(f"--output_dir must be a folder on this machine, not {path}.")
    if RECORDS not in (names := list_folder(path)) and (found := [x for x in names if not x.startswith(".")]):
        raise InputError(f"{path} holds files that are not a comparison's, such as {found[0]}. Choose another folder.")
    # Seed by seed, so that a fault in any setting shows early.
    runs = [Run(plan, setting, seed, Path(path)) for seed in range(options.seeds) for setting in plan.settings]
    with locked(path):
        if RECORDS not in names:
            write_json(path, RECORDS, {})
        _finish_all(runs, options.parallel, options.metric)
        by_setting = {setting.name: [x for x in runs if x.setting is setting] for setting in plan.settings}
        records: Records = {name: [x.record() or {} for x in own] for name, own in by_setting.items()}
        scores = scores_of(records, options.metric, plan.lengths)
        curves = {name: [x.curve(options.metric) for x in own] for name, own in by_setting.items()}
        seeds = f"Mean ± standard deviation of {options.seeds} seeds" if options.seeds > 1 else "One seed"
        report = f"{table_of(records, scores)}\n{seeds}, on validation data.\n"
        if len({x["tokenizer"] for own in records.values() for x in own if "tokenizer" in x}) > 1:
            report += "The tokenizers differ, so a score for each token, such as a language model's loss, does too.\n"
        write_json(path, RECORDS, records)
        write_files(path, {TABLE: report.encode(), PLOT: draw_comparison(curves, scores, options.metric)})
    print(f"{report}\nThe table and the plot are in {path}")


def _finish_all(runs: list[Run], parallel: int, metric: str) -> None:
    """Stops at the first fault. Runs that are under way then save a checkpoint."""
    free: queue.SimpleQueue = queue.SimpleQueue()
    cores = sorted(os.sched_getaffinity(0)) if parallel > 1 and hasattr(os, "sched_getaffinity") else []
    for index in range(parallel):
        free.put(cores and share_of(cores, index, parallel))
    stopping = threading.Event()

    def finish(number: int, run: Run) -> None:
        share = free.get()
        try:
            if not stopping.is_set() and not run.is_done():
                log.info(
                    "Run %d of %d: %s, seed %d. Its log is %s.log",
                    number,
                    len(runs),
                    run.setting.name,
                    run.seed,
                    run.path,
                )
                run.finish(share)
            _require_metric(run, metric)
        except Exception:
            stopping.set()
            raise
        finally:
            free.put(share)

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with concurrent.futures.ThreadPoolExecutor(parallel) as pool:
        try:
            for done in concurrent.futures.as_completed([pool.submit(finish, *x) for x in enumerate(runs, 1)]):
                done.result()
        finally:
            stopping.set()
            signal.signal(signal.SIGTERM, before)
            for process in filter(None, (run.process for run in runs)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGTERM)


def _require_metric(run: Run, metric: str) -> None:
    scores = (run.record() or {}).get("scores", {metric: 0.0})
    if not isinstance(scores.get(metric), float):
        names = ", ".join(name for name, value in scores.items() if isinstance(value, float))
        raise InputError(f"--metric={metric} is not one of {run.plan.recipe}'s: {names}. What is trained is kept.")
