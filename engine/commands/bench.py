"""``launch bench``: time repetitions of one step into bench.csv, under any strategy.

The result's ``step_seconds`` is the median repetition, which the launcher compares with its ``none`` baseline.
"""

import csv
import gc
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ..batches.iterator import Position, Window
from ..control.controller import Controller
from ..saving.staging import writing
from ..spec.result import Result
from ..training.session import Session
from ..training.step import Stepper
from .plan import build_and_plan

MB = 1e6
BOOTSTRAP_DRAWS = 10_000


def bench(session: Session, result: Result) -> None:
    options = session.job.bench
    build_and_plan(session)
    session.write_plan()
    stepper, position = Stepper(session), Position()
    rows = []
    for index in range(options.n_inputs):
        for rep in range(-options.dry_run, options.n_reps):
            # Read anew each time, since a model may write into its input.
            window = next(session.iterator(position))
            metrics = _repeat(session, stepper, window)
            if rep >= 0:
                rows.append({"input": index, "rep": rep, "num_retries": 0, **metrics})
            session.stop_if_signalled()
        position = window.end
    session.write_plan()  # a larger input may have changed it
    result.steps = len(rows)
    result.step_seconds = statistics.median(row["time"] for row in rows) / 1000
    result.samples_per_second = statistics.median(row["ips"] for row in rows)
    if session.ranks.first:
        settings = _settings(session)
        _write(session, [row | settings for row in rows])
        session.console.say(_summary(session, rows))


def _repeat(session: Session, stepper: Stepper, window: Window) -> dict[str, float]:
    """One repetition's metrics; with several processes, the largest of each."""
    controller, updates = session.controller, session.job.bench.optimizer_step
    input_bytes = sum(batch.nbytes for batch in window.read_ahead(sys.maxsize))
    session.plan(window.read_ahead())
    gc.collect()
    controller.report.reset()
    model_bytes = controller.report.tensor_bytes()
    metrics = _timed(partial(stepper.run, window, 1.0) if updates else partial(stepper.passes, window), controller)
    timings, peak = controller.report.timings(), controller.report.usage().tensor_peak_bytes or 0
    if not updates:
        with controller.managed():
            session.runner.optimizer.zero_grad()
    with session.ranks.together():
        controller.check()
    metrics |= {
        "input_mem": input_bytes / MB,
        "model_mem": (input_bytes + model_bytes) / MB,
        # On the CPU the batch exists before the step does; a GPU's copy of it is in the peak.
        "total_mem": (peak + (input_bytes if controller.device.type == "cpu" else 0)) / MB,
        "base_compute_time": timings.base_compute * 1000,
        "remat_compute_time": timings.remat_compute * 1000,
        "search_time": timings.search * 1000,
        "cost_time": timings.cost * 1000,
    }
    metrics = dict(zip(metrics, session.ranks.max(list(metrics.values())), strict=True))
    return metrics | {"ips": window.samples / metrics["time"] * 1000}


def _timed(work: Callable[[], object], controller: Controller) -> dict[str, float]:
    def issue() -> float:
        work()
        return time.perf_counter()

    controller.synchronize()
    started = time.perf_counter()
    issued, on_device = controller.runtime.device.timed(issue)
    controller.synchronize()
    ended = time.perf_counter()
    return {
        "time": (ended - started) * 1000,
        "sync_time": (ended - issued) * 1000,
        "gpu_time": on_device * 1000,
    }


def _settings(session: Session) -> dict[str, Any]:
    job, memory = session.job, session.job.memory
    bounded = memory.budget.size is not None or memory.budget.share is not None
    return {
        "memory_budget": (bounded and session.controller.report.usage().budget_bytes) or -1,
        "model": f"'{job.name}" if job.name.startswith(tuple("=+-@")) else job.name,  # or a spreadsheet would run it
        "strategy": memory.strategy.name,
        "heuristic": memory.strategy.heuristic if memory.strategy.name == "dtr" else "",
        "budget": str(memory.budget),
        "ratio": memory.budget.share,
        "batch_size": job.batch_size,
        "microbatches": job.microbatches,
        "accumulate": job.accumulate,
        "precision": job.precision,
        "optimizer_step": str(job.bench.optimizer_step).lower(),
        "device": str(session.controller.device),
        "threads": torch.get_num_threads(),
        "processes": session.ranks.size,
    }


def _write(session: Session, rows: list[dict[str, Any]]) -> None:
    path = session.folder / "bench.csv"
    with writing(path), path.open("w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)


def _summary(session: Session, rows: list[dict[str, Any]]) -> str:
    def median(column: str) -> float:
        return statistics.median(row[column] for row in rows)

    times = [row["time"] for row in rows]
    low, high = interval_of_mean(times)
    deviation = statistics.stdev(times) if len(times) > 1 else 0.0
    return (
        f"Measured {len(rows)} repetitions of {session.job.name} with strategy={session.job.memory.strategy.name}\n"
        f"time: median {median('time'):.1f} ms | mean {statistics.fmean(times):.1f} ms "
        f"(95% interval {low:.1f} to {high:.1f}) | deviation {deviation:.1f} ms | {median('ips'):.1f} ips\n"
        f"of which: compute {median('base_compute_time'):.1f} ms | recompute {median('remat_compute_time'):.1f} ms | "
        f"search {median('search_time'):.1f} ms"
    )


def interval_of_mean(values: Sequence[float]) -> tuple[float, float]:
    """The 95% bootstrap interval."""
    draw = random.Random(0).choices
    means = sorted(statistics.fmean(draw(values, k=len(values))) for _ in range(BOOTSTRAP_DRAWS))
    tail = BOOTSTRAP_DRAWS // 40
    return means[tail], means[-tail - 1]
