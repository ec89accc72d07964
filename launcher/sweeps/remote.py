"""A sweep's tasks where one of Hydra's launcher plugins runs them, such as on a node of a Slurm cluster."""

import contextlib
import io
import os
import pickle
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from tightfit.engine.spec import environment
from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.result import Result

from ..jobs.callbacks import importing_from_cwd
from ..jobs.folder import save_result
from ..jobs.signals import Stop, catching_signals
from .task import Task, is_finished, trips_fail_fast

POLL_SECONDS = 0.5


@dataclass(frozen=True)
class RemoteTasks:
    """Hydra's task function. It is pickled, and called where the plugin runs the job."""

    tasks: dict[int, Task]
    mailbox: Path  # holds `stop`, and a file per task while it runs and when it has ended
    launcher_pid: int | None  # set where jobs run on the launcher's machine, and so must not outlive it

    def __reduce__(self) -> tuple[Any, ...]:
        """The plugin keeps the pickle in the sweep's folder. So it names variables, and the job reads them again."""
        pickled = io.BytesIO()
        _Concealing(pickled).dump((self.tasks, self.mailbox, self.launcher_pid))
        return _revealed, (pickled.getvalue(), environment.noted())

    def __call__(self, config: DictConfig) -> None:
        index, task = config.task, self.tasks[config.task]
        self.mark(index, "started").touch()
        while not self._must_stop():
            with catching_signals() as stop, self._watching(index, stop):
                result = task.run(stop)
            if stop.received and not is_finished(result):  # also a job that crashed because a helper was signalled
                if not self._must_stop() and self._goes_on(index, stop, result):
                    continue
            elif not task.baseline and trips_fail_fast(task.spec, result):
                self.cancel()
            break
        self.mark(index, "ended").touch()

    def _goes_on(self, index: int, stop: Stop, result: Result) -> bool:
        """With the checkpoint saved, let the plugin answer the signals that it would have got.

        Submitit requeues the job on its warning signal, and exits. It passes over SIGTERM, which Slurm also sends
        some time ahead of a pre-emption: the job then continues from its checkpoint for as long as it is allowed to.
        """
        answered = [number for number in stop.received if _has_handler(number)]
        try:
            for number in answered:
                signal.raise_signal(number)
        except SystemExit:
            self.mark(index, "started").unlink()  # it is back in the queue
            raise
        except Exception as refusal:
            if not self.tasks[index].baseline:
                save_result(self.tasks[index].spec.folder, replace(result, error=f"{refusal} {result.error}"))
            return False
        return answered == stop.received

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
            while not ended.wait(POLL_SECONDS):
                self.mark(index, "started").touch()
                if self._must_stop():
                    stop.ask(signal.SIGTERM)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()


class _Concealing(pickle.Pickler):
    def persistent_id(self, value: Any) -> bytes | None:
        concealed = environment.conceal(value, by_line=False) if type(value) is str else None
        return None if concealed is None or concealed == value else os.fsencode(concealed)


class _Revealing(pickle.Unpickler):
    def persistent_load(self, concealed: bytes) -> str:
        return environment.reveal(os.fsdecode(concealed))


def _revealed(pickled: bytes, names: list[str]) -> RemoteTasks:
    if missing := [name for name in names if name not in os.environ]:
        raise ConfigError(f"The job reads {missing[0]}, which is not set where it runs. Have the scheduler export it.")
    environment.note(*names)
    with importing_from_cwd():  # a user's callbacks
        return RemoteTasks(*_Revealing(io.BytesIO(pickled)).load())


def _has_handler(number: int) -> bool:
    handler = signal.getsignal(number)
    return callable(handler) and handler is not signal.default_int_handler
