"""Start a job's processes, and make sure that none outlives the launcher.

Ranks get the environment that torchrun would give them. torchrun's own agent is not used: it imports torch, so it
would be the largest process of a job with a small budget.
"""

import contextlib
import ctypes
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tightfit.engine.memory.available import usable_cores
from tightfit.engine.memory.process import job_environment
from tightfit.engine.spec import environment
from tightfit.engine.spec.result import Result

from ..config.clashes import under_torchrun
from .spec import JobSpec

WORKER = f"{__package__}.worker"
TIMEOUT_GRACE = 10.0  # seconds for a job that timed out to save a checkpoint
# Reads process groups until the launcher's end of the pipe closes, however that comes about, and then kills them.
# It ignores the signals that a scheduler sends to every process of a job.
_WATCHDOG = (
    'trap "" HUP INT TERM USR1 USR2; while read -r group; do groups="$groups -$group"; done; kill -s KILL -- $groups'
)


@dataclass
class Rank:
    number: int
    process: subprocess.Popen[bytes]
    report_pipe: int
    _received: bytes = b""

    def report(self) -> Result | None:
        """What the process said that it came to; None if it has not said."""
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self.report_pipe, 2**16):
                self._received += data
        try:
            return Result(**json.loads(self._received))
        except ValueError:
            return None

    def kill(self) -> None:
        """The process and all that it started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)


def with_stages(spec: JobSpec) -> JobSpec:
    """Fill in gpipe's default count of stages, which the launcher must know to start them."""
    if spec.strategy != "gpipe" or spec.config["stages"] is not None:
        return spec
    return spec.changed(stages=(spec.config["device"] != "cpu" and _gpu_count()) or 2)


@contextlib.contextmanager
def started(spec: JobSpec, stdout: int, stderr: int) -> Iterator[list[Rank]]:
    ranks: list[Rank] = []
    with _reserved_port() as port, watchdog() as watch:
        try:
            for number, variables in enumerate(_rank_environments(spec, port)):
                rank, spec_pipe = _start(spec, number, variables, stdout, stderr)
                ranks.append(rank)
                watch(rank.process.pid)
                # Sent last: a process whose launcher died before the watchdog knew of it gets no spec, and exits.
                with contextlib.suppress(BrokenPipeError), open(spec_pipe, "w", encoding="utf-8") as pipe:
                    json.dump(asdict(spec) | {"concealed": environment.noted()}, pipe, default=str)
            with suspending_together([rank.process.pid for rank in ranks]):
                yield ranks
        finally:
            for rank in ranks:
                rank.kill()
                rank.process.wait()
                os.close(rank.report_pipe)


@contextlib.contextmanager
def watchdog() -> Iterator[Callable[[int], object]]:
    """Gives a function that takes a process group, which is killed if the launcher dies inside this block."""
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen(["/bin/sh", "-c", _WATCHDOG], stdin=subprocess.PIPE, bufsize=0, **quiet) as process:
        pipe = process.stdin
        assert pipe is not None
        try:
            yield lambda group: pipe.write(b"%d\n" % group)
        finally:
            process.kill()


@contextlib.contextmanager
def _reserved_port() -> Iterator[int]:
    """The system gives it to nobody else while the ranks start, and the first of them may still listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _start(spec: JobSpec, number: int, variables: dict[str, str], stdout: int, stderr: int) -> tuple[Rank, int]:
    spec_out, spec_in = os.pipe()
    report_out, report_in = os.pipe()
    os.set_blocking(report_out, False)
    process = subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", WORKER, str(spec_out), str(report_in)],
        cwd=spec.cwd,
        env=os.environ | job_environment() | spec.environment | variables,
        stdout=stdout,
        stderr=stderr,
        pass_fds=(spec_out, report_in),
        start_new_session=True,  # so that Ctrl-C reaches it once, through the launcher, and spares its data loaders
    )
    os.close(spec_out)
    os.close(report_in)
    return Rank(number, process, report_out), spec_in


def _rank_environments(spec: JobSpec, port: int) -> list[dict[str, str]]:
    count = spec.config["stages"] if spec.strategy == "gpipe" else spec.config["nproc"]
    if count == 1 or under_torchrun():
        return [{}]
    shared = {
        "LOCAL_WORLD_SIZE": str(count),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, usable_cores() // count))),
    }
    if spec.command == "plan" and spec.config["shard"]:
        return [shared]  # One process plans for the largest share, with its part of the cores and the memory.
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


@contextlib.contextmanager
def suspending_together(groups: list[int]) -> Iterator[None]:
    """Ctrl-Z reaches only the launcher, since a job's processes are in sessions of their own."""

    def send(number: int) -> None:
        for group in groups:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, number)

    def suspend(number: int, frame: object) -> None:
        send(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        send(signal.SIGCONT)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTSTP, suspend)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, before)


def oom_kills() -> int:
    """How many processes the kernel has killed for memory: a SIGKILL alone does not say who sent it."""
    try:
        found = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
    except OSError:
        return 0
    return int(found[1]) if found else 0


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def _gpu_count() -> int:
    """Asked of the driver, which honours CUDA_VISIBLE_DEVICES and needs neither torch nor a context."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value
