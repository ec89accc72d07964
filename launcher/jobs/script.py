"""``launch run``: start a user's own command as it is, wait for it, and say what it came to.

The command keeps its arguments, folder, standard streams and signals. The budget reaches its Python processes through
``startup/sitecustomize.py``, and each of them leaves a report in a temporary folder.
"""

import contextlib
import fcntl
import json
import math
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path

from tightfit.engine.control.budget import ProcessBudget
from tightfit.engine.memory.process import job_environment
from tightfit.engine.spec import environment
from tightfit.engine.spec.budget import format_bytes, parse_budget
from tightfit.engine.spec.errors import BudgetTooSmall, ConfigError
from tightfit.engine.spec.result import Result, closing_line

from ..config.clashes import under_torchrun
from ..config.schema import memory_options
from ..config.script_keys import JOB, PARENT_RANK
from .console import say
from .folder import is_first_rank, read_result, save_result
from .processes import TIMEOUT_GRACE, oom_kills, signal_name, suspending_together, watchdog
from .signals import Stop
from .spec import JobSpec

_STARTUP = Path(__file__).with_name("startup")
_POLL_SECONDS = 0.1
_FROM_TERMINAL = (signal.SIGINT, signal.SIGHUP)  # which sends them to a command and all of its children
_LARGEST = [own.name for own in fields(Result) if own.name.endswith("_bytes")]


@dataclass
class _Ending:
    code: int  # minus the signal, if it was killed
    peak_bytes: int  # resident, of the largest of its processes
    timed_out: bool
    oom_killed: bool


def command_of(script: list[str]) -> list[str]:
    """What to execute for a Python file, for ``-m MODULE`` or for an installed command."""
    name = script[0]
    program = shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))
    if program and not (name.endswith(".py") and os.path.exists(name)):
        return [program, *script[1:]]
    if name.startswith("-") or os.path.exists(name):
        return [sys.executable, *script]
    raise ConfigError(f"{name} is neither a file nor a command. After `--`, give train.py, -m MODULE or a command.")


def run_script(spec: JobSpec, stop: Stop, quiet: bool) -> Result:
    """Run it and leave result.json in its folder. ``quiet`` drops its standard output."""
    log, budget = spec.folder if is_first_rank() else None, memory_options(spec.config, spec.command).budget
    with _reports() as (folder, wait_for_ranks):
        ending = _execute(spec, folder, stop, quiet)
        if ending.code == 0 and is_first_rank():
            wait_for_ranks()
        reports = [report for file in sorted(folder.glob("*.json")) if (report := read_result(file))]
    result = _judged(_merged(reports, spec.strategy), ending, spec, stop)
    if result.hardware.get("device", "cpu") == "cpu":
        result.peak_bytes = max(result.peak_bytes or 0, ending.peak_bytes)
    if result.error:
        say(f"error: {result.error}", log, error=True)
    if is_first_rank() and not quiet and result.status not in ("infeasible", "unsupported"):
        say(closing_line(result, budget), log, error=True)
    save_result(spec.folder, result)
    return result


@contextlib.contextmanager
def _reports() -> Iterator[tuple[Path, Callable[[], None]]]:
    """The folder for them, and a function that waits for this machine's other launchers under torchrun.

    Those share the folder, which lies in the one that torchrun makes for their error files, and each holds a lock.
    """
    with contextlib.ExitStack() as stack:
        if under_torchrun() and (error_file := os.environ.get("TORCHELASTIC_ERROR_FILE")):
            (folder := Path(error_file).parents[1] / "tightfit").mkdir(exist_ok=True)
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        lock = stack.enter_context((folder / "lock").open("a+"))
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield folder, lambda: fcntl.flock(lock, fcntl.LOCK_EX)


def _execute(spec: JobSpec, reports: Path, stop: Stop, quiet: bool) -> _Ending:
    job = {"config": spec.config, "folder": spec.folder, "cwd": spec.cwd, "reports": reports}
    job |= {"keeps_folder": is_first_rank(), "concealed": environment.noted()}
    variables = os.environ | job_environment() | spec.environment | {JOB: json.dumps(job, default=str)}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), variables.get("PYTHONPATH")]))
    variables.pop(PARENT_RANK, None)
    earlier_kills, stdout = oom_kills(), subprocess.DEVNULL if quiet else None
    with contextlib.chdir(spec.cwd):
        command = command_of(spec.script)
    sys.stdout.flush()
    with watchdog() as watch:
        # In a session of its own it gets each signal once, from the launcher.
        try:
            process = subprocess.Popen(command, cwd=spec.cwd, env=variables, stdout=stdout, start_new_session=True)
        except OSError as error:
            raise ConfigError(f"{command[0]} cannot be started: {error.strerror}. Check its #! line.") from None
        watch(process.pid)
        with suspending_together([process.pid]):
            process.returncode, peak, timed_out = _wait(process.pid, stop, spec.config["timeout"])
    return _Ending(process.returncode, peak, timed_out, oom_kills() > earlier_kills)


def _wait(pid: int, stop: Stop, timeout: float | None) -> tuple[int, int, bool]:
    """Pass signals on until it ends. Returns its exit code, its peak, and whether it timed out."""
    deadline, timed_out = time.monotonic() + (timeout or math.inf), False
    while not (ended := os.wait4(pid, os.WNOHANG))[0]:
        is_signalled = select.select([stop.bell[0]], [], [], _POLL_SECONDS)[0]
        with contextlib.suppress(ProcessLookupError, PermissionError):
            for number in os.read(stop.bell[0], 64) if is_signalled else ():
                (os.killpg if number in _FROM_TERMINAL else os.kill)(pid, number)
            if time.monotonic() > deadline:
                os.killpg(pid, signal.SIGKILL if timed_out else signal.SIGTERM)
                deadline, timed_out = time.monotonic() + TIMEOUT_GRACE, True
    _, status, usage = ended
    return os.waitstatus_to_exitcode(status), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), timed_out


def _merged(reports: list[Result], strategy: str) -> Result:
    """The steps of the process that took the most, the largest of each size, and the gravest error."""
    trained = max(reports, key=lambda report: (report.steps, report.planned_steps is not None), default=Result())
    worst = max(reports, key=lambda r: (r.exit_code, r.minimum_budget_bytes or 0, bool(r.error)), default=None)
    result = replace(trained, strategy=strategy, status="ok", exit_code=0)
    if worst is not None:
        result.status, result.exit_code, result.error = worst.status, worst.exit_code, worst.error
    for name in _LARGEST:
        setattr(result, name, max(filter(None, (getattr(report, name) for report in reports)), default=None))
    if result.hardware:
        result.hardware["processes"] = max(sum(report.steps > 0 for report in reports), 1)
    return result


def _judged(result: Result, ending: _Ending, spec: JobSpec, stop: Stop) -> Result:
    """A refusal comes first, since the script may have turned it into any exit code."""
    if result.exit_code:
        return result
    code = ending.code if ending.code >= 0 else 128 - ending.code
    in_sweep = spec.sweep_folder is not None  # which reads our own meanings into exit codes
    if ending.timed_out:
        message = f"The script was stopped at timeout={spec.config['timeout']:g}s. Raise timeout."
        return replace(result, status="failed", exit_code=1, error=message)
    if stop.signal and (code or stop.signal in (signal.SIGINT, signal.SIGTERM)):
        message = f"The script was interrupted by {signal_name(stop.signal)}."
        return replace(result, status="interrupted", exit_code=128 + stop.signal if in_sweep else code, error=message)
    if ending.code == -signal.SIGKILL and ending.oom_killed:
        message = "The script was killed by the kernel for want of memory. Set a lower budget."
        return replace(result, status="oom", exit_code=code, error=message)
    if code:
        how = f"exited with code {code}" if ending.code > 0 else f"was killed by {signal_name(-ending.code)}"
        message = f"The script {how}" + (f": {result.error}" if result.error else ".")
        status = "oom" if result.status == "oom" else "failed"
        return replace(result, status=status, exit_code=1 if in_sweep else code, error=message)
    if (size := parse_budget(spec.config["budget"]).size) and (peak := result.peak_bytes or 0) > size:
        minimum = max(ProcessBudget(size).budget_for(0, peak), result.minimum_budget_bytes or 0)
        message = (
            f"budget={format_bytes(size)} is too small. The script ran to its end, but reached "
            f"{format_bytes(peak, round_up=True)} with memory that cannot leave, such as NumPy's. "
            f"Rerun with budget={format_bytes(minimum, round_up=True)}."
        )
        status, code = BudgetTooSmall.status, BudgetTooSmall.exit_code
        return replace(result, status=status, exit_code=code, error=message, minimum_budget_bytes=minimum)
    return replace(result, status="ok", error=None)
