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

from tightfit.engine.result import Result

from ..config.catalog import Catalog, quote
from ..jobs.console import say
from ..jobs.folder import is_unfinished, read_result, save_result
from ..jobs.signals import Stop, catching_signals
from .task import Task, is_failure

_POLL_SECONDS = 0.2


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
        try:
            if not self._must_stop():
                with catching_signals() as stop, self._watching(stop):
                    result = task.run(stop)
                if task.order.config["fail_fast"] and not task.baseline and is_failure(result):
                    self.cancel()
        finally:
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
    def _watching(self, stop: Stop) -> Iterator[None]:
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(_POLL_SECONDS):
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
    waiting = dict(enumerate(tasks))
    while waiting and not stop.at_once:
        submitting = thread.is_alive()
        if stop.signal:
            remote.cancel()
        for index in [index for index in waiting if remote.mark(index, "ended").exists()]:
            if not (task := waiting.pop(index)).baseline:
                yield task
        # The plugin raises at the first job that it lost, in order, while later ones may still be queued or running.
        lost = min(waiting, default=None) if not submitting else None
        if lost is not None and errors:
            yield from _give_up(waiting.pop(lost), errors.pop())
        running = any(remote.mark(index, "started").exists() for index in waiting)
        if not running and (stop.signal or not submitting):
            break
        time.sleep(_POLL_SECONDS)
    remote.cancel()
    if not stop.signal:
        thread.join()


def _give_up(task: Task, error: Exception) -> Iterator[Task]:
    reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
    message = f"Hydra's launcher failed: {reason}"
    say(f"error: {message}", error=True)
    if not task.baseline:
        if is_unfinished(read_result(task.order.folder / "result.json")):
            save_result(task.order.folder, Result(error=message, strategy=task.order.strategy))
        yield task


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
        launcher.launch([[f"+task={index}"] for index in range(len(remote.tasks))], initial_job_idx=0)
    except Exception as error:
        errors.append(error)
