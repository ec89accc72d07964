"""A stand-in GPU, under which PyTorch's ordinary CUDA wheel sees one H100. docs/gpu.md says what it shows.

native/       a CUDA runtime, driver and NVML, loaded ahead of the real ones. They keep the order and the time
kernels/      the CPU's kernels, registered for CUDA tensors
clock         modelled time, in place of time.perf_counter
startup/      installs the kernels and the clock in each Python process
environment   builds the library, and gives the variables that load it
library       the library's counters and calls, for Python
plugin        runs `pytest -m gpu` on it, and fails a test that has a fault
"""

import os
from pathlib import Path


def is_active():
    return "STANDIN_FOLDER" in os.environ


def take_faults():
    """The unordered accesses and the missing kernels since the last call, in this process and those it started."""
    log = Path(os.environ["STANDIN_FOLDER"], "faults")
    if not log.exists():
        return []
    return log.replace(log.with_suffix(".taken")).read_text().splitlines()


def describe_faults(faults):
    return "\n".join([f"Faults on the stand-in GPU: {len(faults)}", *faults[:10]])
