"""Run a training command and measure its peak memory and its step times from outside. Linux only."""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

Meter = Callable[[int], int]  # from a process id to bytes
_POLL_SECONDS = 0.02


@dataclass
class Watched:
    peak: int = 0
    timed_out: bool = False
    ends: dict[int, float] = field(default_factory=dict)  # when each step that was seen ended

    def step_seconds(self, warm_up: int, steps: int) -> float | None:
        marks = [(step, end) for step, end in self.ends.items() if warm_up <= step <= steps]
        times = [(end - start) / (last - first) for (first, start), (last, end) in pairwise(marks)]
        return statistics.median(times) if times else None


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


def watch(command: list[str], folder: Path, meter: Meter, timeout: float) -> Watched:
    """The command adds a line to run/metrics.jsonl after each step; its output goes to console.txt."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]))
    metrics, seen, deadline = folder / "run" / "metrics.jsonl", Watched(), time.monotonic() + timeout
    with (folder / "console.txt").open("w") as console:
        streams = {"stdin": subprocess.DEVNULL, "stdout": console, "stderr": console}
        child = subprocess.Popen(command, cwd=folder, env={**os.environ, "PYTHONPATH": path}, **streams)
    try:
        while child.poll() is None and not seen.timed_out:
            seen.peak = max(seen.peak, meter(child.pid))
            _note_step(metrics, seen)
            time.sleep(_POLL_SECONDS)
            seen.timed_out = time.monotonic() > deadline
    finally:
        if child.poll() is None:
            for member in family(child.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(member, signal.SIGKILL)
            child.wait()
    _note_step(metrics, seen)
    return seen


def _note_step(metrics: Path, seen: Watched) -> None:
    # The file's own time stamp is finer than the polling.
    with contextlib.suppress(FileNotFoundError):
        text, stat = metrics.read_bytes(), metrics.stat()
        if len(text) == stat.st_size:
            seen.ends.setdefault(text.count(b"\n"), stat.st_mtime)
