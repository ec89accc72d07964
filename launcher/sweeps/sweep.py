"""Run a sweep: give each job a numbered folder, run those that are not finished, and report."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.result import Result

from ..config.catalog import Catalog
from ..jobs.baseline import baseline_path
from ..jobs.console import printable, say
from ..jobs.folder import claimed, read_result, record, write_json
from ..jobs.gates import CHECK_FAILED
from ..jobs.order import MEMORY_KEYS, Order
from ..jobs.signals import Stop, catching_signals
from ..request import Request
from .plugin import run_on_plugin, uses_plugin
from .rows import read_rows, varying_keys
from .task import Task, is_failure

SWEEP_FILE = "sweep.json"


def saved_command(folder: Path) -> tuple[str, list[str]]:
    """The working directory and the arguments that started the sweep."""
    try:
        saved = json.loads((folder / SWEEP_FILE).read_text(encoding="utf-8"))
        return saved["cwd"], saved["arguments"]
    except (OSError, ValueError, KeyError, TypeError):
        raise ConfigError(
            f"{folder / SWEEP_FILE} cannot be read. Repeat the sweep's command with resume=DIR."
        ) from None


def run_sweep(request: Request, catalog: Catalog, argv: list[str]) -> int:
    with catching_signals() as stop, claimed(request.folder, request.folder_is_named) as folder:
        orders = _place(request.orders, folder)
        write_json(folder / SWEEP_FILE, {"format": 1, "cwd": orders[0].cwd, "arguments": argv})
        waiting = [order for order in orders if not _is_finished(_result(order))]
        done = len(orders) - len(waiting)
        say(f"Sweeping {len(orders)} jobs into {folder}" + (f"; {done} finished earlier." if done else ""))
        tasks = [Task(order) for order in waiting]
        if uses_plugin(request.hydra):
            tasks += [Task(order, baseline=True) for order in _lacking_baselines(orders, started=False)]
            for task in run_on_plugin(tasks, request.hydra, catalog, stop):
                _announce(task.order)
        else:
            _run_here(tasks, orders, stop)
        _report(folder)
        results = [_result(order) for order in orders]
        if not all(map(_is_finished, results)):
            say(f"To run the jobs that are not finished: launch resume='{folder}'")
        return 128 + stop.signal if stop.signal else exit_code(results)


def _report(folder: Path) -> None:
    # Imported last: matplotlib would sit in memory beside every job, and slow down every other command.
    from .report import report

    say("")
    report(folder)


def exit_code(results: list[Result | None]) -> int:
    """A crash counts before a missed check, and that before a strategy that cannot be exact."""
    codes = {result.exit_code for result in results if result and is_failure(result)}
    if codes - {3, CHECK_FAILED} or (None in results and not codes):
        return 1
    return max(codes, default=0)


def _place(orders: list[Order], folder: Path) -> list[Order]:
    """A job keeps the number that it had in this folder before; new ones follow the last."""
    numbers = {row.identity: row.number for row in read_rows(folder)}
    taken = [int(path.name) for path in folder.iterdir() if path.name.isascii() and path.name.isdigit()]
    new = [order.identity() for order in orders if order.identity() not in numbers]
    numbers |= {identity: number for number, identity in enumerate(new, start=max(taken, default=-1) + 1)}
    placed = [replace(order, folder=folder / str(numbers[order.identity()]), sweep_folder=folder) for order in orders]
    for order in placed:
        record(order)
    return placed


def _run_here(tasks: list[Task], orders: list[Order], stop: Stop) -> None:
    assert orders[0].sweep_folder is not None
    rows = read_rows(orders[0].sweep_folder)
    keys = varying_keys(rows)
    labels = {row.folder: printable(row.label(keys)) for row in rows}
    for task in tasks:
        say(f"\nJob {task.order.folder.name}: {labels[task.order.folder]}")
        result = task.run(stop)
        _announce(task.order)
        if stop.signal or (task.order.config["fail_fast"] and is_failure(result)):
            return
    for order in _lacking_baselines(orders, started=True):
        if not stop.signal:
            Task(order, baseline=True).run(stop)


def _lacking_baselines(orders: list[Order], started: bool) -> Iterator[Order]:
    """One order for each workload whose memory keys vary, and whose plain training is not otherwise measured."""
    workloads: dict[str, list[Order]] = {}
    for order in orders:
        workloads.setdefault(order.workload(), []).append(order)
    for workload, members in workloads.items():
        first = members[0]
        assert first.sweep_folder is not None
        varied = any(order.config[key] != first.config[key] for order in members for key in MEMORY_KEYS)
        trained = [order for order in members if not started or (_result(order) or Result()).step_seconds]
        plain = any(order.strategy == "none" and (started or order.config["budget"] == "auto") for order in trained)
        known = _is_finished(read_result(baseline_path(first.sweep_folder, workload)))
        if first.config["baseline"] and first.command != "plan" and varied and trained and not plain and not known:
            yield first


def _result(order: Order) -> Result | None:
    return read_result(order.folder / "result.json")


def _is_finished(result: Result | None) -> bool:
    """Running it again would give the same. A crash, a timeout or an interruption might not."""
    return result is not None and result.exit_code in (0, 3, CHECK_FAILED)


def _announce(order: Order) -> None:
    result = _result(order)
    if result is not None:
        cause = f" {printable(result.error)[:300]}" if is_failure(result) and result.error else ""
        say(f"Job {order.folder.name} ended: {result.status}.{cause}")
