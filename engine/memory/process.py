"""Read and lower this process's resident memory. Linux with glibc has every lever; elsewhere they do nothing."""

import ctypes
import mmap
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

_LIBC = ctypes.CDLL(None, use_errno=True)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8


def job_environment() -> dict[str, str]:
    """Variables for a job's process, which glibc reads only at its start."""
    # Huge pages make it several times cheaper to fault freed memory back in. Without the caches of small blocks,
    # the scraps that aligned allocation leaves merge with their neighbours, which halves the heap's holes.
    ours = ["glibc.malloc.hugetlb=1", "glibc.malloc.tcache_count=0", "glibc.malloc.mxfast=0"]
    return {"GLIBC_TUNABLES": ":".join(filter(None, [*ours, os.environ.get("GLIBC_TUNABLES")]))}


def import_torch_lean() -> None:
    """Import torch in two halves, so that the library pages of the first are gone before the second adds its own."""
    import torch  # noqa: F401

    shed_library_pages()
    # Optimizers and shape inference load this on first use; now is when the process is smallest.
    from ..compat.compiler import import_compiler

    import_compiler()

    shed_library_pages()


def keep_freed_memory() -> None:
    """Have malloc reuse freed tensors until ``trim_heap`` is called, which saves the page faults of a new mapping."""
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)
        # malloc_trim cannot shrink another thread's arena from its top.
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def restore_malloc() -> None:
    """Undo ``keep_freed_memory``, to the thresholds that malloc reaches by itself in a training process."""
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_MAX, 65536)
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


def can_trim() -> bool:
    return hasattr(_LIBC, "malloc_trim")


def trim_heap() -> None:
    """Give the pages of freed memory back to the system."""
    if can_trim():
        _LIBC.malloc_trim(0)


def shed_library_pages() -> None:
    """Give back the clean pages of shared libraries. Those that are used again come back from the page cache."""
    for start, end, permissions, path in _clean_mappings():
        if ".so" in path and "w" not in permissions:
            _discard(start, end)


def shed_file_pages(address: int) -> None:
    """Give back the pages of the mapped file around an address, such as a checkpoint that was just copied from."""
    for start, end, _, _ in _clean_mappings():
        if start <= address < end:
            _discard(start, end)


def _clean_mappings() -> Iterator[tuple[int, int, str, str]]:
    """File mappings with no page of their own: discarding a page that was written to would lose the write."""
    try:
        lines = Path("/proc/self/smaps").read_text(errors="replace").splitlines()
    except OSError:
        return
    header = ""
    for line in lines:
        if not line[0].isupper():
            header = line
        elif line.startswith("Anonymous:") and line.split()[1] == "0":
            span, permissions, *rest = header.split(maxsplit=5)
            if rest[-1].startswith("/"):
                start, end = (int(address, 16) for address in span.split("-"))
                yield start, end, permissions, rest[-1]


def _discard(start: int, end: int) -> None:
    _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def resident_bytes() -> int:
    try:
        descriptor = os.open("/proc/self/statm", os.O_RDONLY)
    except OSError:
        return peak_resident_bytes()
    try:
        return int(os.read(descriptor, 128).split()[1]) * mmap.PAGESIZE
    finally:
        os.close(descriptor)


def peak_resident_bytes() -> int:
    """The high-water mark that an outsider reads. ``ru_maxrss`` is a last resort: a child inherits it."""
    try:
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    except (OSError, IndexError):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
