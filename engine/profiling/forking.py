"""Run a function in a forked copy of this process, and throw the copy away.

Invariant: nothing that the function does to memory, or to the files and sockets that are open now, reaches this
process. So passes can be traced ahead of training without having to be undone.
"""

import ctypes
import fcntl
import gc
import mmap
import os
import pickle
import random
import resource
import select
import signal
import stat
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TypeVar

import torch

from ..memory.process import die_with_parent, mappings

T = TypeVar("T")

_OMP_PAUSE_HARD = 2
# A fork has only the thread that called it. One that sleeps this long is taken to wait for another, which is gone.
_STALLED_SECONDS = 5


def call_in_fork(function: Callable[[], T], may_wait: bool = False) -> T | None:
    """The function's result, which must pickle. None if it raises or crashes, or if no fork can be made.

    Also None if it stalls, unless it ``may_wait``, as for a download.
    """
    libc = ctypes.CDLL(None)
    # OpenMP would wait in the fork for the threads of its pool. It starts new ones once it has ended these.
    has_ended_pool = hasattr(libc, "omp_pause_resource_all") and libc.omp_pause_resource_all(_OMP_PAUSE_HARD) == 0
    reading, writing = os.pipe()
    draws = random.getstate()  # Python seeds it anew in a fork.
    with open(reading, "rb") as answer:
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about the other threads
                child = os.fork()
            if not child:
                random.setstate(draws)
                _serve(function, writing, has_ended_pool)
        except OSError:
            return None
        finally:
            os.close(writing)
        try:
            return pickle.load(answer) if may_wait or _answers(child, reading) else None
        except (EOFError, pickle.UnpicklingError):
            return None
        finally:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _serve(function: Callable[[], object], descriptor: int, may_use_threads: bool) -> NoReturn:
    try:
        die_with_parent()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _detach_files(kept=descriptor)
        _protect_shared_memory()
        gc.freeze()  # A collection writes to every object, whose page would then be copied.
        if not may_use_threads:
            torch.set_num_threads(1)
        result = function()
        with open(descriptor, "wb") as answer:
            pickle.dump(result, answer)
    finally:
        os._exit(0)  # No exit handler may run: they would remove or flush what the parent still uses.


def _detach_files(kept: int) -> None:
    """A fork shares each open file's position. Files are opened anew for reading; all else goes to /dev/null."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(name) for name in os.listdir("/proc/self/fd")} - {kept, nothing}:
        with suppress(OSError):
            is_read = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            own = nothing
            if stat.S_ISREG(os.fstat(descriptor).st_mode) and is_read and descriptor not in (1, 2):
                with suppress(OSError):
                    own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor)
            if own != nothing:
                os.close(own)


def _protect_shared_memory() -> None:
    """A write to it, as to a NumPy memmap, then ends the fork."""
    for start, end, permissions, _ in mappings():
        if "w" in permissions and "s" in permissions:
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.PROT_READ)


def _answers(child: int, descriptor: int) -> bool:
    """Wait until the child writes or ends, and say so; or until it has stalled."""
    waiting = select.poll()
    waiting.register(descriptor)
    ticks, asleep = 0, 0
    while not waiting.poll(1000):
        state, *fields = Path(f"/proc/{child}/stat").read_text().rpartition(")")[2].split()
        ticks, before = int(fields[10]) + int(fields[11]), ticks  # of CPU time
        # It may wait for a program that it has started, such as a compiler.
        has_children = any(file.read_text() for file in Path(f"/proc/{child}/task").glob("*/children"))
        asleep = asleep + 1 if state == "S" and ticks == before and not has_children else 0
        if asleep >= _STALLED_SECONDS:
            return False
    return True
