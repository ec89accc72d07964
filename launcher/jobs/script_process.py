"""Inside a process of a script under ``launch run``: open the block, and keep a report for the launcher up to date.

The budget is for the process that first builds a model, and for each rank that it starts. Its other children, such as
a data loader's workers, are left alone.
"""

import contextlib
import functools
import json
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch.distributed

from tightfit.engine.api.events import Listener
from tightfit.engine.api.own_script import Model, OwnScript
from tightfit.engine.memory.process import library_bytes, shed_library_pages
from tightfit.engine.spec import environment
from tightfit.engine.spec.errors import BudgetTooSmall, Fault, TightfitError, Unsupported, causes_of
from tightfit.engine.spec.result import Result
from tightfit.engine.spec.spelling import spelled_for_run

from ..config.schema import memory_options
from ..config.script_keys import JOB, PARENT_RANK
from .inputs import Inputs

_EARLY_STEPS, _SECONDS_BETWEEN_REPORTS = 8, 1.0


def begin(at_exit: contextlib.ExitStack) -> None:
    """Call once torch is imported."""
    if JOB not in os.environ:
        return
    process = _Process(at_exit)
    is_rank = os.environ.get(PARENT_RANK) != os.environ.get("LOCAL_RANK", "")
    # A loader's worker inherits the LOCAL_RANK that a trainer gives its own process.
    if PARENT_RANK not in os.environ or (is_rank and "--multiprocessing-fork" not in sys.orig_argv):
        process.open()
    if torch.distributed.is_available():
        torch.distributed.init_process_group = process.opening_before(torch.distributed.init_process_group)


class _Process:
    def __init__(self, at_exit: contextlib.ExitStack) -> None:
        self._job = json.loads(os.environ[JOB])
        self._exit_bytes = library_bytes()  # Destructors read no more of the libraries than importing them just did.
        self._script: _Script | None = None
        self._block = contextlib.ExitStack()
        at_exit.callback(self._close)

    def open(self) -> None:
        self._script = script = _Script(self._job, self._exit_bytes)
        shed_library_pages()
        self._block.enter_context(spelled_for_run())
        self._block.enter_context(script._open(None, is_device_given=False))
        sys.excepthook = _quiet_about_ours(sys.excepthook)
        threading.excepthook = functools.partial(script.on_thread_error, threading.excepthook)

    def opening_before(self, join_group: Callable[..., None]) -> Callable[..., None]:
        """A rank that ``multiprocessing`` has started shows only by joining its process group."""

        @functools.wraps(join_group)
        def joining(*args: Any, **kwargs: Any) -> None:
            if self._script and self._script.pid != os.getpid():
                if self._script.has_started:
                    raise Unsupported(
                        "A rank that is forked after a model was built cannot be held to a budget. Start the ranks "
                        "with torchrun, or by the `spawn` method."
                    )
                self._block.close()
                self._script = None
                multiprocessing.util.Finalize(None, self._close, exitpriority=0)  # A fork runs no exit handlers.
            if self._script is None:
                self.open()
            join_group(*args, **kwargs)

        return joining

    def _close(self) -> None:
        if self._script is None or self._script.pid != os.getpid():
            return
        error = getattr(sys, "last_value", None)
        try:
            self._script.write_plan()
            self._block.__exit__(error and type(error), error, error and error.__traceback__)
        except TightfitError as refusal:
            error = refusal
        self._script.report(error)


class _Script(OwnScript):
    """Reports as it goes, since the script may end by a signal or by ``os._exit``."""

    def __init__(self, job: dict[str, Any], exit_bytes: int) -> None:
        options = memory_options(job["config"], "run")
        if options.spill_dir:  # The script may change its working directory.
            options = replace(options, spill_dir=os.path.join(job["cwd"], os.path.expanduser(options.spill_dir)))
        super().__init__(options, owns_process=True)
        environment.note(*job["concealed"])
        self.pid, self._job, self._rank = os.getpid(), job, os.environ.get("LOCAL_RANK", "")
        self._inputs = Inputs(Path(job["folder"]), Path(job["cwd"]))
        self._refusal: TightfitError | None = None  # unless the script has caught it, and has taken a step since
        self._machine: dict[str, Any] = {}
        self._steps, self._reported_at, self._exit_bytes = 0, 0.0, exit_bytes

    @property
    def has_started(self) -> bool:
        return self._controller is not None

    def report(self, error: BaseException | None = None) -> None:
        result = replace(self._tally.result(), **self._machine) if self.has_started else Result()
        result.status, result.exit_code = "ok", 0
        if ours := _our_error(error) or self._refusal:
            result.status, result.exit_code, result.error = ours.status, ours.exit_code, str(ours)
            result.minimum_budget_bytes = getattr(ours, "minimum_bytes", result.minimum_budget_bytes)
        elif isinstance(error, Exception):
            is_oom = isinstance(error, MemoryError | torch.OutOfMemoryError)
            result.status, result.error = "oom" if is_oom else "failed", str(Fault.of(error))
        with contextlib.suppress(OSError):  # The launcher may be gone.
            file = Path(self._job["reports"], f"{self.pid}.partial")
            file.write_text(json.dumps(asdict(result)), encoding="utf-8")
            file.replace(file.with_suffix(".json"))
        self._reported_at = time.monotonic()

    def on_thread_error(self, show: Callable[[Any], object], ending: threading.ExceptHookArgs) -> None:
        """Python would exit with 0 though a refusal has ended the thread that trains."""
        if ours := _our_error(ending.exc_value):
            self._refusal = ours
            self.report()
        else:
            show(ending)

    def write_plan(self) -> None:
        if self._controller and self._steps and self._job["keeps_folder"] and self._rank in ("", "0"):
            self._inputs.finish()
            with contextlib.suppress(OSError):
                self._controller.report.write_plan(Path(self._job["folder"]))

    def _start(self, model: Model | None, moves: bool) -> Listener:
        listener = super()._start(model, moves)
        from tightfit.engine.commands.summary import hardware, versions

        assert self._controller
        self._controller.limits.exit_bytes = self._exit_bytes
        self._machine = {"versions": versions(), "hardware": hardware(self._controller.device, 1)}
        os.environ[PARENT_RANK] = self._rank
        self._inputs.finish()  # Python forgets the main module's file before it exits.
        self.report()
        return listener

    def _on_outcome(self, refusal: BudgetTooSmall | None) -> None:
        super()._on_outcome(refusal)
        is_news, self._refusal = refusal is not self._refusal, refusal
        self._steps += refusal is None
        if is_news or self._steps <= _EARLY_STEPS or time.monotonic() > self._reported_at + _SECONDS_BETWEEN_REPORTS:
            self.report()


def _our_error(error: BaseException | None) -> TightfitError | None:
    return next((cause for cause in causes_of(error) if isinstance(cause, TightfitError)), None)


def _quiet_about_ours(show: Callable[..., Any]) -> Callable[..., Any]:
    """The launcher prints a refusal, which needs no traceback."""
    return lambda kind, error, traceback: _our_error(error) or show(kind, error, traceback)
