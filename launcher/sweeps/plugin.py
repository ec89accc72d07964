"""Hand a sweep's tasks to one of Hydra's launcher plugins, such as submitit's for Slurm.

A plugin blocks until every job ends and cannot cancel one. So it runs on a thread while this one watches the result
files, and a file in the sweep's folder tells the jobs to stop.
"""

import contextlib
import copy
import os
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from tightfit.engine.spec.result import Result

from ..config.catalog import Catalog, quote
from ..jobs.folder import read_result, save_result
from ..jobs.signals import Stop, catching_signals
from .task import Task, is_failure

_POLL_SECONDS = 0.5
SILENCE_SECONDS = 90.0  # longer than NFS caches a file's attributes


def uses_plugin(hydra: DictConfig) -> bool:
    return hydra.hydra.runtime.choices["hydra/launcher"] != "basic"


@dataclass(frozen=True)
class RemoteTasks:
    """Hydra's task function. It is pickled, and called where the plugin runs the job."""

    tasks: list[Task]
    mailbox: Path  # holds `stop`, and a file per task when it starts and when it ends
    launcher_pid: int | None  # set where jobs run on the launcher's machine, and so must not outlive it

    def __call__(self, config: DictConfig) -> None:
        task = self.tasks[config.task]
        self.mark(config.task, "started").touch()
        if not self._must_stop():
            with catching_signals() as stop, self._watching(config.task, stop):
                result = task.run(stop)
            if task.order.config["fail_fast"] and not task.baseline and is_failure(result):
                self.cancel()
        # Not reached when submitit requeues the job by raising SystemExit: it has not ended then.
        self.mark(config.task, "ended").touch()

    def mark(self, index: int, event: str) -> Path:
        return self.mailbox / f"{index}.{event}"

    def cancel(self) -> None:
        (self.mailbox / "stop").touch()

    def _must_stop(self) -> bool:
        try:
            if self.launcher_pid is not None:
                os.kill(self.launcher_pid, 0)
        except ProcessLookupError:
            return True
        return (self.mailbox / "stop").exists()

    @contextlib.contextmanager
    def _watching(self, index: int, stop: Stop) -> Iterator[None]:
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(_POLL_SECONDS):
                self.mark(index, "started").touch()
                if self._must_stop():
                    stop.ask(signal.SIGTERM)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            ended.set()


def run_on_plugin(tasks: list[Task], hydra: DictConfig, catalog: Catalog, stop: Stop) -> Iterator[Task]:
    """Yield each job's task as it ends."""
    if not tasks:
        return
    folder = tasks[0].order.sweep_folder
    assert folder is not None
    local = hydra.hydra.runtime.choices["hydra/launcher"] in ("submitit_local", "joblib")
    remote = RemoteTasks(tasks, folder / ".tasks" / uuid.uuid4().hex, os.getpid() if local else None)
    remote.mailbox.mkdir(parents=True)
    errors: list[Exception] = []
    thread = threading.Thread(target=_launch, args=(remote, hydra, catalog, folder, errors), daemon=True)
    thread.start()
    yield from (task for task in _as_they_end(remote, thread, errors, stop) if not task.baseline)
    if stop.signal:
        remote.cancel()
    else:
        thread.join()


def _as_they_end(remote: RemoteTasks, plugin: threading.Thread, errors: list[Exception], stop: Stop) -> Iterator[Task]:
    waiting, pulse = dict(enumerate(remote.tasks)), _Pulse()
    while waiting and not stop.at_once:
        time.sleep(_POLL_SECONDS)
        plugin_is_gone = not plugin.is_alive()
        if stop.signal:
            remote.cancel()
        for index in [index for index in waiting if remote.mark(index, "ended").exists()]:
            yield waiting.pop(index)
        started = [index for index in waiting if remote.mark(index, "started").exists()]
        if stop.signal and not started:
            return
        if plugin_is_gone and not any(remote.mailbox.glob("*.started")):
            for index in list(waiting):
                yield _lose(waiting.pop(index), _reason(errors))
        elif plugin_is_gone and errors and waiting:
            # The plugin raises at the first job that it lost, and watches the later ones no more.
            yield _lose(waiting.pop(min(waiting)), _reason([errors.pop()]))
        elif plugin_is_gone or stop.signal:
            for index in [index for index in started if pulse.has_stopped(remote.mark(index, "started"))]:
                yield _lose(waiting.pop(index), "the job was killed on its machine")


class _Pulse:
    """A running task keeps touching its file. Only changes count, since its machine has another clock."""

    def __init__(self) -> None:
        self._seen: dict[tuple[Path, int], float] = {}

    def has_stopped(self, file: Path) -> bool:
        since = self._seen.setdefault((file, file.stat().st_mtime_ns), time.monotonic())
        return time.monotonic() - since > SILENCE_SECONDS


def _reason(errors: list[Exception]) -> str:
    lines = [line for error in errors for line in f"{type(error).__name__}: {error}".splitlines()]
    return lines[0] if lines else "it ran nothing"


def _lose(task: Task, reason: str) -> Task:
    if not task.baseline:
        earlier = read_result(task.order.folder / "result.json")
        if earlier is None or earlier.status != "ok":
            message = f"Hydra's launcher did not finish this job: {reason}"
            save_result(task.order.folder, Result(error=message, strategy=task.order.strategy))
    return task


def _launch(remote: RemoteTasks, hydra: DictConfig, catalog: Catalog, folder: Path, errors: list[Exception]) -> None:
    config = copy.deepcopy(hydra)
    config.hydra.sweep.dir = str(folder)
    # The plugin composes the config again for each job. It is to leave the run folders alone, which are ours.
    own = [f"hydra.sweep.dir={quote(str(folder))}", "hydra.sweep.subdir=.", "hydra.output_subdir=null"]
    config.hydra.overrides.hydra = OmegaConf.create([*own, "hydra/job_logging=none"])
    config.hydra.job.config_name = None
    try:
        HydraConfig.instance().set_config(config)
        context = HydraContext(config_loader=catalog.loader, callbacks=Callbacks(config))
        launcher = Plugins.instance().instantiate_launcher(context, remote, config)
        for job in launcher.launch([[f"+task={index}"] for index in range(len(remote.tasks))], initial_job_idx=0):
            _ = job.return_value  # raises what the task raised
    except Exception as error:
        errors.append(error)
