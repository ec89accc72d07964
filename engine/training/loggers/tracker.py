"""Feed the job's logger from metrics.jsonl, on a thread of its own.

Training never waits for a server, and holds no backlog in memory: what could not be sent is read and sent again.
"""

import json
import math
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ...memory.process import shed_library_pages
from ...spec.errors import ConfigError
from ...spec.job import Job
from ...spec.result import Result
from .logger import Logger, Row
from .mlflow import MLflow
from .tensorboard import TensorBoard
from .wandb import WeightsAndBiases

LOGGERS: dict[str, type[Logger]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}
SECONDS_BETWEEN_SENDS = 2.0
SECONDS_TO_FINISH = 120.0
SECONDS_TO_FINISH_AFTER_A_FAILURE = 15.0
_BYTES_PER_SEND = 16 * 1024
_NOT_METRICS = ("format", "exit_code")


class Tracker:
    """Make it before the plan, which then counts what the logger's library takes. Without a folder it does nothing."""

    def __init__(self, job: Job, folder: Path | None, warn: Callable[[str], None]) -> None:
        self._job, self._folder, self._warn = job, folder, warn
        self._name = job.logger
        self._logger = None if folder is None or self._name == "none" else self._load(folder)
        self._thread = threading.Thread(target=self._follow, name=self._name, daemon=True)
        self._ending = threading.Event()
        self._history: Path | None = None
        self._begin: Callable[[], str] | None = None  # a start that is still to be tried again
        self._sent_bytes = 0
        self._result = Result()
        self._failure: str | None = None
        self._has_warned = False

    def start(self, saved: str | None = None) -> str | None:
        """Returns what a checkpoint keeps, and a resumed job gives as ``saved`` to go on in the same run."""
        if self._logger is None or self._folder is None:
            return None
        name, _, run = saved.split(":", 2) if saved else (None, None, None)  # The middle part is not read.
        run = run if name == self._name else None
        begin = partial(self._logger.start, _run_name(self._folder), self._job.config, run)
        try:
            run = begin()
        except Exception as error:
            if run is None:
                raise self._cannot_start(error) from None
            # It has worked for this run before, so the fault may pass, and a requeued job must not die of it.
            self._begin, self._failure = begin, _one_line(error)
        self._thread.start()
        return f"{self._name}::{run}"

    def follow(self, history: Path | None) -> None:
        self._history = history

    def warn_of_failure(self) -> None:
        if self._failure is not None and not self._has_warned:
            self._has_warned = True
            self._warn(
                f"logger={self._name} failed ({self._failure}). The job goes on, and tries it again; "
                "metrics.jsonl and result.json have them all."
            )

    def finish(self, result: Result) -> None:
        if not self._thread.is_alive():
            return
        self._result = result
        self._ending.set()
        patience = SECONDS_TO_FINISH_AFTER_A_FAILURE if self._failure else SECONDS_TO_FINISH
        self._thread.join(patience)
        if self._thread.is_alive():
            self._failure = self._failure or f"no answer in {patience:.0f} seconds"
        self.warn_of_failure()

    def _load(self, folder: Path) -> Logger:
        try:
            logger = LOGGERS[self._name](folder)
        except Exception as error:
            if isinstance(error, ImportError) and (error.name or "").partition(".")[0] == self._name:
                raise ConfigError(
                    f"logger={self._name} needs the {self._name} package. "
                    f"Install it: pip install 'tightfit[{self._name}]'."
                ) from None
            raise self._cannot_start(error) from None
        shed_library_pages()
        return logger

    def _cannot_start(self, error: Exception) -> ConfigError:
        return ConfigError(
            f"logger={self._name} cannot start: {_one_line(error)}. "
            "Check its environment variables, or set logger=none."
        )

    def _follow(self) -> None:
        assert self._logger is not None
        while not self._ending.wait(SECONDS_BETWEEN_SENDS):
            self._try(self._send)
        self._try(self._send)
        fields = self._result.to_json().items()
        summary = {name: float(v) for name, v in fields if isinstance(v, int | float) and name not in _NOT_METRICS}
        self._try(self._logger.finish, self._result.status, summary)

    def _try(self, call: Callable[..., None], *arguments: object) -> None:
        try:
            call(*arguments)
        except Exception as error:
            self._failure = self._failure or _one_line(error)

    def _send(self) -> None:
        assert self._logger is not None
        if self._begin is not None:
            self._begin()
            self._begin = None
        if self._history is None:
            return
        with self._history.open("rb") as file:
            file.seek(self._sent_bytes)
            while lines := [line for line in file.readlines(_BYTES_PER_SEND) if line.endswith(b"\n")]:
                self._logger.log([_row(line) for line in lines])
                self._sent_bytes = file.seek(self._sent_bytes + sum(map(len, lines)))


def _row(line: bytes) -> Row:
    metrics = json.loads(line)
    step = metrics.pop("step")
    return step, {name: math.nan if value is None else float(value) for name, value in metrics.items()}


def _run_name(folder: Path) -> str:
    """The job of a sweep has only a number for a name."""
    return f"{folder.parent.name}/{folder.name}" if folder.name.isdigit() else folder.name


def _one_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__
