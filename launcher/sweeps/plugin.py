"""Hand a sweep's tasks to one of Hydra's launcher plugins, such as submitit's for Slurm.

A plugin blocks until every job ends and cannot cancel one. So it runs on a thread while this one watches the result
files, and a file in the sweep's folder tells the jobs to stop.
"""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.types import HydraContext
from omegaconf import DictConfig

from tightfit.engine.spec.result import Result

from ..config.catalog import Catalog, quote
from ..jobs.callbacks import hydra_config
from ..jobs.folder import result_of, save_result
from ..jobs.signals import Stop
from ..jobs.spec import JobSpec
from .remote import POLL_SECONDS, RemoteTasks
from .task import Task

SILENCE_SECONDS = 90.0  # longer than NFS caches a file's attributes


def run_on_plugin(tasks: list[Task], catalog: Catalog, stop: Stop) -> Iterator[Task]:
    """Yield each job's task as it ends. Jobs that ask the plugin for the same resources are submitted together."""
    folder = tasks[0].spec.sweep_folder
    assert folder is not None
    mailbox = folder / ".tasks" / uuid.uuid4().hex
    mailbox.mkdir(parents=True)
    groups: dict[str, dict[int, Task]] = {}
    for index, task in enumerate(tasks):
        groups.setdefault(repr(task.spec.bound().hydra["launcher"]), {})[index] = task
    submissions = [_Submission(group, mailbox, catalog) for group in groups.values()]
    while any(submission.waiting for submission in submissions) and not stop.at_once:
        time.sleep(POLL_SECONDS)
        if stop.signal:
            submissions[0].remote.cancel()
        for submission in submissions:
            yield from (task for task in submission.ended(stopping=bool(stop.signal)) if not task.baseline)
        if stop.signal and not any(submission.running() for submission in submissions):
            break
    if stop.signal:
        submissions[0].remote.cancel()
    else:
        for submission in submissions:
            submission.thread.join()


class _Submission:
    def __init__(self, tasks: dict[int, Task], mailbox: Path, catalog: Catalog) -> None:
        spec = next(iter(tasks.values())).spec
        is_local = spec.hydra["launcher"]["_target_"].endswith(("LocalLauncher", "JoblibLauncher"))
        self.remote = RemoteTasks(tasks, mailbox, os.getpid() if is_local else None)
        self.waiting = dict(tasks)
        self._errors: list[Exception] = []
        self._touched: dict[tuple[int, int], float] = {}
        self.thread = threading.Thread(target=self._launch, args=(_plugin_config(spec), catalog), daemon=True)
        self.thread.start()

    def running(self) -> list[int]:
        return [index for index in self.waiting if self.remote.mark(index, "started").exists()]

    def ended(self, stopping: bool) -> Iterator[Task]:
        """The tasks that have ended, or were lost, since the last look."""
        plugin_is_gone, waiting = not self.thread.is_alive(), self.waiting
        for index in [index for index in waiting if self.remote.mark(index, "ended").exists()]:
            yield waiting.pop(index)
        if plugin_is_gone and len(waiting) == len(self.remote.tasks) and not self.running():
            for index in list(waiting):
                yield _lose(waiting.pop(index), _reason(self._errors))
        elif plugin_is_gone and self._errors and waiting:
            # The plugin raises at the first job that it lost, and watches the later ones no more.
            yield _lose(waiting.pop(min(waiting)), _reason([self._errors.pop()]))
        elif plugin_is_gone or stopping:
            for index in filter(self._is_silent, self.running()):
                yield _lose(waiting.pop(index), "the job was killed on its machine")

    def _is_silent(self, index: int) -> bool:
        """A running task keeps touching its file. Only changes count, since its machine has another clock."""
        try:
            touched = self.remote.mark(index, "started").stat().st_mtime_ns
        except FileNotFoundError:
            return False
        return time.monotonic() - self._touched.setdefault((index, touched), time.monotonic()) > SILENCE_SECONDS

    def _launch(self, config: DictConfig, catalog: Catalog) -> None:
        try:
            # No callbacks: each task calls its own.
            context = HydraContext(config_loader=catalog.loader, callbacks=cast(Any, Callback()))
            launcher = Plugins.instance().instantiate_launcher(context, self.remote, config)
            for job in launcher.launch([[f"+task={index}"] for index in self.remote.tasks], initial_job_idx=0):
                _ = job.return_value  # raises what the task raised
        except Exception as error:
            self._errors.append(error)


def _plugin_config(spec: JobSpec) -> DictConfig:
    """The plugin composes a config again for each job. It is to leave the run folders alone, which are ours."""
    own = [f"hydra.sweep.dir={quote(str(spec.sweep_folder))}", "hydra.sweep.subdir=.", "hydra.output_subdir=null"]
    overrides = {"hydra": [*own, "hydra/job_logging=none"], "task": []}
    # It stores this config, so whatever may hold a value from the environment is left out, but for its own settings.
    hydra = {key: spec.hydra[key] for key in ("launcher", "sweep", "mode", "runtime")}
    job = {"name": spec.hydra["job"]["name"], "config_name": None, "chdir": False}
    return hydra_config(replace(spec, config=spec.public_config, hydra=hydra | {"overrides": overrides, "job": job}))


def _reason(errors: list[Exception]) -> str:
    lines = [line for error in errors for line in f"{type(error).__name__}: {error}".splitlines()]
    return lines[0] if lines else "it ran nothing"


def _lose(task: Task, reason: str) -> Task:
    earlier = result_of(task.spec) or Result(strategy=task.spec.strategy)
    if not task.baseline and earlier.status != "ok":
        message = f"Hydra's launcher did not finish this job: {reason}"
        save_result(task.spec.folder, replace(earlier, status="failed", exit_code=1, error=message))
    return task
