"""Run a training command and measure its peak memory and its step times from outside. Linux only."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

Meter = Callable[[int], int]  # from a process id to bytes
_POLL_SECONDS = 0.01


@dataclass
class Watched:
    peak: int = 0
    timed_out: bool = False
    seconds: list[float] = field(default_factory=list)  # of each step after the warm-up
    ratios: list[float] = field(default_factory=list)  # of each to the pacer's step just before it


class Training:
    """The command adds a line to run/metrics.jsonl after each step; its output goes to console.txt."""

    def __init__(self, command: list[str], folder: Path) -> None:
        path = os.pathsep.join(filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]))
        self._metrics = folder / "run" / "metrics.jsonl"
        with (folder / "console.txt").open("w") as console:
            streams = {"stdin": subprocess.DEVNULL, "stdout": console, "stderr": console}
            self.process = subprocess.Popen(command, cwd=folder, env={**os.environ, "PYTHONPATH": path}, **streams)

    def progress(self) -> tuple[int, float]:
        """The steps done, and when the last ended. The file's own time stamp is finer than the polling."""
        with contextlib.suppress(FileNotFoundError):
            while True:
                text, stat = self._metrics.read_bytes(), self._metrics.stat()
                if len(text) == stat.st_size:
                    return text.count(b"\n"), stat.st_mtime
        return 0, 0.0

    def last_loss(self) -> float:
        return json.loads(self._metrics.read_text().splitlines()[-1])["loss"]

    def send(self, number: int) -> None:
        for member in family(self.process.pid) if self.process.poll() is None else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(member, number)

    def advance(self, steps: int = 1) -> float:
        """Let it take some steps and pause it again. Returns the time that they took."""
        goal, started = self.progress()[0] + steps, time.time()
        self.send(signal.SIGCONT)
        while self.progress()[0] < goal:
            if self.process.poll() is not None:
                sys.exit("error: the plain loop ended early. Run benchmarks/peers.py alone to see why.")
            time.sleep(_POLL_SECONDS)
        self.send(signal.SIGSTOP)
        return self.progress()[1] - started

    def close(self) -> None:
        self.send(signal.SIGKILL)
        self.process.wait()


def family(pid: int) -> list[int]:
    members = [pid]
    for member in members:
        with contextlib.suppress(OSError):
            for listing in Path(f"/proc/{member}/task").glob("*/children"):
                members += map(int, listing.read_text().split())
    return members


def resident_peak(pid: int) -> int:
    """The highest VmHWM of a process and its descendants."""
    peak = 0
    for member in family(pid):
        with contextlib.suppress(OSError, IndexError):
            peak = max(peak, 1024 * int(Path(f"/proc/{member}/status").read_text().split("VmHWM:")[1].split()[0]))
    return peak


def gpu_meter(device: str) -> Meter:
    """What NVML shows in use beyond what is in use now. Containers hide per-process figures, so use an idle GPU."""
    import pynvml

    question = f"import torch; print(torch.cuda.get_device_properties(torch.device({device!r})).uuid)"
    answer = subprocess.run([sys.executable, "-c", question], capture_output=True, text=True)
    if answer.returncode:
        sys.exit(f"error: PyTorch finds no device {device}. Use --device cpu.")
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByUUID("GPU-" + answer.stdout.split()[-1].removeprefix("GPU-"))
    before = pynvml.nvmlDeviceGetMemoryInfo(handle).used
    return lambda _: pynvml.nvmlDeviceGetMemoryInfo(handle).used - before


def watch(job: Training, meter: Meter, timed: range, timeout: float, pacer: Training | None, cut: bool) -> Watched:
    """Time the steps in ``timed``. Before each the job is paused, and the ``pacer`` takes a step of its own.

    With ``cut``, return after the last of them, and leave the job to be killed before it saves its weights.
    """
    seen, deadline = Watched(), time.monotonic() + timeout
    done, started, pace = 0, 0.0, 0.0
    while not seen.timed_out:
        is_running = job.process.poll() is None
        # The meter would slow the job and not the pacer. On the CPU it is a high-water mark, which can wait.
        if not (pacer and done + 1 in timed):
            seen.peak = max(seen.peak, meter(job.process.pid))
        steps, ended = job.progress()
        if steps > done:
            if done + 1 in timed:
                seen.seconds.append((ended - started) / (steps - done))
                seen.ratios += [seen.seconds[-1] / pace] if pace else []
            done, started = steps, ended
            if pacer and done + 1 in timed:
                job.send(signal.SIGSTOP)
                paused = time.time()
                pace = pacer.advance()
                started += time.time() - paused
                job.send(signal.SIGCONT)
        if not is_running or (cut and done >= timed[-1]):
            break
        time.sleep(_POLL_SECONDS)
        seen.timed_out = time.monotonic() > deadline
    return seen
