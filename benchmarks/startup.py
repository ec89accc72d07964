"""How long a job takes to reach the end of its first step, and how long it is ever silent on the way. Linux only.

    python benchmarks/startup.py [JOB.yaml] [key=value ...]

The job starts with an empty cache of its own, as on a new machine, and then again with what it cached.
Its model is downloaded beforehand or counts too.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from frontier_watch import family

EXAMPLE = "examples/chat_lora.yaml"
_POLL_SECONDS = 0.1


def cpu_seconds(pid: int) -> float:
    """Of a process and its descendants, those that have ended included."""
    ticks = 0
    for member in family(pid):
        with contextlib.suppress(OSError):
            ticks += sum(map(int, Path(f"/proc/{member}/stat").read_text().rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def first_step(job: list[str], run: Path, cache: Path) -> str:
    """Print the job's output with the time of each line, and stop it after one step."""
    metrics, heard = run / "metrics.jsonl", [time.monotonic()]
    command = [sys.executable, "-m", "tightfit.launcher", *job, f"hydra.run.dir={run}", "save_every=null"]
    hub = os.environ.get("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface").expanduser()))
    environment = os.environ | {"XDG_CACHE_HOME": str(cache), "HF_HOME": hub}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment) as launch:
        assert launch.stdout is not None
        while not (metrics.exists() and metrics.stat().st_size):
            if select.select([launch.stdout], [], [], _POLL_SECONDS)[0]:
                if not (text := os.read(launch.stdout.fileno(), 2**16).decode(errors="replace")):
                    sys.exit("error: the job ended before its first step.")
                heard.append(time.monotonic())
                for line in text.splitlines():
                    print(f"{heard[-1] - heard[0]:6.1f} s {cpu_seconds(launch.pid):6.1f} CPU-s  {line}")
        heard.append(time.monotonic())
        cpu = cpu_seconds(launch.pid)
        for member in family(launch.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(member, signal.SIGKILL)
    silence = max(later - earlier for earlier, later in pairwise(heard))
    return f"{heard[-1] - heard[0]:.1f} s, {cpu:.1f} CPU-s, silent for at most {silence:.1f} s"


def main() -> None:
    Path("outputs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="outputs") as name:
        folder = Path(name).absolute()
        for start in ("first", "second"):
            print(f"{start} start: {first_step(sys.argv[1:] or [EXAMPLE], folder / start, folder / 'cache')}\n")


if __name__ == "__main__":
    main()
