"""Read and lower this process's resident memory. Linux has every lever; elsewhere they do nothing."""

import ctypes
import math
import mmap
import os
import resource
import signal
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

_LIBC = ctypes.CDLL(None, use_errno=True)
_PR_SET_PDEATHSIG = 1
Mapping = tuple[int, int, str, str]  # start, end, permissions, path


def job_environment() -> dict[str, str]:
    """Variables for a job's process. This one does what ``Heap`` does, also on a glibc that ``Heap`` does not know."""
    return {"GLIBC_TUNABLES": ":".join(filter(None, ["glibc.malloc.tcache_count=0", os.environ.get("GLIBC_TUNABLES")]))}


def import_torch_lean() -> None:
    """Import torch in two halves, so that the library pages of the first are gone before the second adds its own."""
    import torch  # noqa: F401

    shed_library_pages()
    # Optimizers and shape inference load this on first use; now is when the process is smallest.
    from ..compat.compiler import import_compiler

    import_compiler()

    shed_library_pages()


def die_with_parent() -> None:
    """In a forked process, which would otherwise keep its memory after the job was killed."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def can_trim() -> bool:
    return hasattr(_LIBC, "malloc_trim")


def trim_heap() -> None:
    """Give the pages of freed memory back to the system."""
    if can_trim():
        _LIBC.malloc_trim(0)


def shed_library_pages() -> None:
    """Give back the clean pages of shared libraries. Those that are used again come back from the page cache."""
    for start, end, permissions, path in clean_mappings():
        if _is_library_code(permissions, path):
            _discard(start, end)


def library_bytes() -> int:
    """How much of the shared libraries' code and constants is resident."""
    total, counts = 0, False
    for line in _lines(Path("/proc/self/smaps")):
        if not line[0].isupper():
            counts = _is_library_code(*_mapping(line)[2:])
        elif counts and line.startswith("Rss:"):
            total += int(line.split()[1]) * 1024
    return total


def _is_library_code(permissions: str, path: str) -> bool:
    return ".so" in path and "w" not in permissions


def shed_file_pages(*addresses: int) -> None:
    """Give back the pages of the mapped files around addresses, such as a checkpoint that was just copied from."""
    for start, end, _, _ in clean_mappings(up_to=max(addresses, default=0)):
        if any(start <= address < end for address in addresses):
            _discard(start, end)


@lru_cache(maxsize=1)
def _mapped_files(library_bytes: str) -> frozenset[str]:
    return frozenset(path.removesuffix(" (deleted)") for *_, path in mappings())


def mapped_libraries() -> frozenset[str]:
    """Among other files. Listing them takes milliseconds, so it is done again only when their code has grown."""
    return _mapped_files(next((line for line in _lines(Path("/proc/self/status")) if line.startswith("VmLib")), ""))


def mappings() -> Iterator[Mapping]:
    return map(_mapping, list(_lines(Path("/proc/self/maps"))))


def clean_mappings(smaps: Path = Path("/proc/self/smaps"), up_to: float = math.inf) -> Iterator[Mapping]:
    """File mappings with no page of their own, in RAM or in swap: discarding one that was written loses the write.

    The kernel walks each mapping's pages as its entry is read, so reading stops at the address ``up_to``.
    """
    header, is_clean = "", False
    for line in _lines(smaps):
        if not line[0].isupper():
            header = line
            if int(line.partition("-")[0], 16) > up_to:
                return
        elif line.startswith("Anonymous:"):
            is_clean = line.split()[1] == "0"
        elif line.startswith("Swap:") and is_clean and line.split()[1] == "0" and " /" in header:
            yield _mapping(header)


def _lines(path: Path) -> Iterator[str]:
    if path.exists():
        with path.open(errors="replace") as file:
            yield from (line.rstrip("\n") for line in file)


def _mapping(line: str) -> Mapping:
    span, permissions, *rest = line.split(maxsplit=5)
    start, end = (int(address, 16) for address in span.split("-"))
    return start, end, permissions, rest[3] if len(rest) > 3 else ""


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
