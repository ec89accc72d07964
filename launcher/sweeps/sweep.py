"""Run a sweep: place its jobs, run those that are not finished, and report."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tightfit.engine.spec.result import Result

from ..config.catalog import Catalog
from ..config.hydra_settings import is_plugin
from ..jobs.baseline import baseline_path
from ..jobs.callbacks import Hooks
from ..jobs.console import printable, say
from ..jobs.folder import claimed, read_result, record, result_of, set_aside
from ..jobs.gates import CHECK_FAILED
from ..jobs.inputs import changed_inputs, listed
from ..jobs.signals import Stop, catching_signals
from ..jobs.spec import MEMORY_KEYS, JobSpec
from ..request import Request
from .folder import place, save_command
from .plugin import run_on_plugin
from .rows import read_rows, varying_keys
from .search import search
from .task import Task, is_failure, is_finished, trips_fail_fast


def run_sweep(request: Request, catalog: Catalog, argv: list[str]) -> int:
    first = request.specs[0]
    with catching_signals() as stop, claimed(request.folder, request.folder_is_named) as folder:
        hooks = Hooks.of_sweep(first, folder)
        save_command(folder, first.cwd, argv, first.script)
        sweep, found = Sweep(folder, catalog, hooks, stop), True
        with hooks.around_sweep():
            if request.is_search:
                found = search(request, folder, sweep.run, lambda: sweep.halted)
            else:
                sweep.run(request.specs)
            sweep.measure_baselines()
            _report(folder)
            sweep.warn_of_stale_rows(first.cwd)
        results = [result_of(spec) for spec in sweep.specs.values()]
        if not all(map(is_finished, results)):
            say(f"To run the jobs that are not finished: launch resume='{folder}'")
        if stop.signal:
            return 128 + stop.signal
        return exit_code(results) or _gate_code(list(sweep.specs.values())) or int(not found)


@dataclass
class Sweep:
    folder: Path
    catalog: Catalog
    hooks: Hooks
    stop: Stop
    specs: dict[Path, JobSpec] = field(default_factory=dict)  # those placed so far, by folder
    _failed_fast: bool = False
    _digests: dict[Path, str] = field(default_factory=dict)  # of the user's code and data, as they are now

    @property
    def halted(self) -> bool:
        return self._failed_fast or self.stop.signal is not None

    def run(self, specs: list[JobSpec]) -> list[JobSpec]:
        """Run those that are not finished, and return them all with their folders."""
        placed = place(specs, self.folder)
        distinct = {spec.folder: spec for spec in placed}
        self.specs |= distinct
        for spec in distinct.values():
            self._set_aside_if_stale(spec)
        tasks = [Task(spec, self.hooks) for spec in distinct.values() if not is_finished(result_of(spec))]
        done = len(distinct) - len(tasks)
        jobs = f"{len(distinct)} {'job' if len(distinct) == 1 else 'jobs'}"
        say(f"Sweeping {jobs} into {self.folder}" + (f"; {done} finished earlier." if done else ""))
        if is_plugin(placed[0].hydra["launcher"]):
            tasks += [Task(spec, None) for spec in _lacking_baselines(placed, started=False)]
            self._run_on_plugin(tasks, placed[0].hydra["sweeper"].get("max_batch_size") or len(tasks) or 1)
        else:
            self._run_here(tasks)
        return placed

    def measure_baselines(self) -> None:
        here = [spec for spec in self.specs.values() if not is_plugin(spec.hydra["launcher"])]
        for spec in _lacking_baselines(here, started=True):
            if not self.halted:
                Task(spec, None).run(self.stop)

    def warn_of_stale_rows(self, cwd: str) -> None:
        """The table also has the jobs of earlier commands in this folder."""
        for row in read_rows(self.folder):
            if row.folder not in self.specs and (changed := changed_inputs(row.folder, Path(cwd), self._digests)):
                say(f"warning: The result of job {row.number} is from before {listed(changed)} changed.", error=True)

    def _set_aside_if_stale(self, spec: JobSpec) -> None:
        if not is_finished(result_of(spec)):
            return
        changed = changed_inputs(spec.folder, Path(spec.cwd), self._digests)
        if changed is None and (spec.folder / "metrics.jsonl").exists():
            say(f"warning: Job {spec.folder.name} is kept, but has no record of its code and data.", error=True)
        elif changed:
            say(f"Job {spec.folder.name} runs again, since {listed(changed)} changed.")
            set_aside(spec.folder)
            record(spec)
            baseline_path(self.folder, spec.workload()).unlink(missing_ok=True)

    def _run_on_plugin(self, tasks: list[Task], at_once: int) -> None:
        for start in range(0, len(tasks), at_once):
            if not self.halted:
                for task in run_on_plugin(tasks[start : start + at_once], self.catalog, self.stop):
                    self._ended(task.spec)

    def _run_here(self, tasks: list[Task]) -> None:
        rows = read_rows(self.folder)
        keys = varying_keys(rows)
        labels = {row.folder: printable(row.label(keys)) for row in rows}
        for task in tasks:
            if not self.halted:
                say(f"\nJob {task.spec.folder.name}: {labels[task.spec.folder]}")
                task.run(self.stop)
                self._ended(task.spec)

    def _ended(self, spec: JobSpec) -> None:
        result = result_of(spec)
        if result is not None:
            cause = f" {printable(result.error)[:300]}" if is_failure(result) and result.error else ""
            say(f"Job {spec.folder.name} ended: {result.status}.{cause}")
            self._failed_fast |= trips_fail_fast(spec, result)


def _report(folder: Path) -> None:
    # Imported last: matplotlib would sit in memory beside every job, and slow down every other command.
    from .report import report

    if read_rows(folder):
        say("")
        report(folder)


def exit_code(results: list[Result | None]) -> int:
    """A crash counts before a missed check, and that before a strategy that cannot be exact."""
    codes = {result.exit_code for result in results if result and is_failure(result)}
    if codes - {3, CHECK_FAILED} or (None in results and not codes):
        return 1
    return max(codes, default=0)


def _gate_code(specs: list[JobSpec]) -> int:
    """A refused budget is a finding, but a check that no job was held to has not passed."""
    checked = [spec for spec in specs if spec.gates or spec.command == "verify"]
    if not checked or any((result_of(spec) or Result()).status == "ok" for spec in checked):
        return 0
    names = ", ".join(f"expect.{name}" for name in checked[0].gates) or "verify"
    say(f"FAIL {names}: no job fitted its budget, so nothing was checked. Raise budget.", error=True)
    return CHECK_FAILED


def _lacking_baselines(specs: list[JobSpec], started: bool) -> Iterator[JobSpec]:
    """One spec for each workload whose memory keys vary, and whose plain training is not otherwise measured."""
    workloads: dict[str, list[JobSpec]] = {}
    for spec in specs:
        workloads.setdefault(spec.workload(), []).append(spec)
    for workload, members in workloads.items():
        first = members[0]
        assert first.sweep_folder is not None
        varied = any(spec.config[key] != first.config[key] for spec in members for key in MEMORY_KEYS)
        trained = [spec for spec in members if not started or (result_of(spec) or Result()).step_seconds]
        plain = any(spec.is_plain and (started or spec.config["budget"] == "auto") for spec in trained)
        known = is_finished(read_result(baseline_path(first.sweep_folder, workload)))
        is_timed = first.config["baseline"] and first.command != "plan" and first.weights is None
        if is_timed and varied and trained and not plain and not known:
            yield first
