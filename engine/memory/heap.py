"""Have malloc keep freed tensors for reuse. Without glibc this does nothing."""

import ctypes
import mmap
import struct
import threading
from functools import cache
from pathlib import Path

from .process import mappings

_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "malloc_trim") and hasattr(_LIBC, "mallopt")
if _IS_GLIBC:
    _LIBC.sbrk.restype = _LIBC.malloc.restype = _LIBC.realloc.restype = ctypes.c_void_p
    _LIBC.sbrk.argtypes = _LIBC.malloc.argtypes = [ctypes.c_ssize_t]
    _LIBC.realloc.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _LIBC.free.argtypes = [ctypes.c_void_p]
    _LIBC.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = 1, -1, -3, -4, -8
# No tensor gets a mapping of its own, nothing is given back unasked, and small blocks merge when they are freed.
# There is one arena, since malloc_trim cannot shrink another thread's.
_KEEPING = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1, _M_MXFAST: 0, _M_ARENA_MAX: 1}
# The thresholds that malloc reaches by itself in a training process.
_ORDINARY = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 32 * 2**20, _M_TRIM_THRESHOLD: 64 * 2**20, _M_MXFAST: 128}
# Address space beyond the heap's use, which takes no memory until it is touched.
_RESERVE = 512 * 2**20
# By the system's setting for huge pages, the advice that leaves the heap as it was.
_AFTERWARDS = {"madvise": "MADV_NOHUGEPAGE", "always": "MADV_HUGEPAGE"}
_LAPSE_SECONDS = 2.0
# How glibc 2.26 to 2.41 keep the settings of a thread's cache: its bins, its largest block, and its blocks per bin.
_CACHE_BINS = 64
_CACHE_SETTINGS = struct.pack("3N", _CACHE_BINS, 1032, 7)
# The blocks that aligning a tensor to 64 bytes can leave over, and a request too large to be given one of them.
_SCRAP_SIZES, _FENCE = (32, 48, 64, 80, 96), 104
_SPARE_SCRAPS = 4096  # of each size


class Heap:
    """While it is open, a freed tensor's place can be used again by the next one of its size.

    An aligned allocation leaves a scrap on either side. As long as malloc caches those, the hole between them is a few
    bytes too small, and the heap grows by half. Memory that is given back comes again a page fault at a time, so the
    heap is also put on huge pages.
    """

    def __init__(self) -> None:
        _set(_KEEPING)
        _set_cache_bins(0)
        start = _heap_start() if _IS_GLIBC and _huge_page_setting() in _AFTERWARDS else None
        self._huge_pages = None if start is None else _HugePages(start)
        self._fences: list[int] = []

    def stock_scraps(self) -> None:
        """Make free blocks of the scraps' sizes, far from any tensor, each behind a fence so that none merge.

        A small object that outlives a tensor, such as a node of the graph, must not settle in that tensor's scraps.
        Malloc hands out the oldest free block of a size, which is then one of these.
        """
        if _IS_GLIBC and not self._fences:
            blocks = [_LIBC.malloc(_FENCE + size) for size in _SCRAP_SIZES for _ in range(_SPARE_SCRAPS)]
            self._fences = [_LIBC.realloc(block, _FENCE) for block in blocks]

    def prepare(self) -> None:
        """Before allocations."""
        if self._huge_pages is not None:
            self._huge_pages.renew()

    def close(self) -> None:
        while self._fences:
            _LIBC.free(self._fences.pop())
        _set(_ORDINARY)
        _set_cache_bins(_CACHE_BINS)
        if self._huge_pages is not None:
            self._huge_pages.close()


class _HugePages:
    """Huge pages for the heap, which lapse unless they are renewed.

    The kernel's khugepaged fills the holes in such a heap, by 16 MiB every 10 seconds. While operators run, that is
    noticed and given back. While the planner, a data loader or the script itself is at work, it would pass the budget.
    """

    def __init__(self, start: int) -> None:
        self._start, self._end = start, 0
        self._are_on = self._is_renewed = False
        self._closed = threading.Event()
        self._watch = threading.Thread(target=self._let_lapse, name="tightfit-heap", daemon=True)
        self._watch.start()

    def renew(self) -> None:
        """What the heap grows by has small pages again, so it is grown ahead."""
        self._is_renewed = True
        if _LIBC.sbrk(0) != self._end:
            _LIBC.free(_LIBC.malloc(_RESERVE))
            self._end, self._are_on = _LIBC.sbrk(0), False
        if not self._are_on:
            self._are_on = True
            self._advise(mmap.MADV_HUGEPAGE)

    def close(self) -> None:
        self._closed.set()
        self._watch.join()
        self._advise(getattr(mmap, _AFTERWARDS[_huge_page_setting()]))

    def _let_lapse(self) -> None:
        while not self._closed.wait(_LAPSE_SECONDS):
            if self._are_on and not self._is_renewed:
                self._advise(mmap.MADV_NOHUGEPAGE)
                self._are_on = False
            self._is_renewed = False

    def _advise(self, advice: int) -> None:
        _LIBC.madvise(self._start, _LIBC.sbrk(0) - self._start, advice)


def _set(options: dict[int, int]) -> None:
    for option, value in options.items() if _IS_GLIBC else ():
        _LIBC.mallopt(option, value)


def _set_cache_bins(count: int) -> None:
    if _IS_GLIBC and (setting := _cache_bins_setting()) is not None:
        setting.value = count


@cache
def _cache_bins_setting() -> ctypes.c_size_t | None:
    """The variable that says how many of a thread's cache bins are in use. mallopt has no name for it.

    Every use of the cache is guarded by it, so at 0 the blocks that are cached already just wait. Lowering the blocks
    per bin instead would make ``free`` abort on a bin that holds more. The variable is taken only where glibc's data
    hold the default settings once, right after the address of the heap's start.
    """
    found = []
    for start, end, permissions, path in mappings():
        if permissions.startswith("rw") and Path(path).name.startswith(("libc.so", "libc-")):
            data, size = ctypes.string_at(start, end - start), ctypes.sizeof(ctypes.c_size_t)
            if data.count(pattern := struct.pack("N", _heap_start() or 0) + _CACHE_SETTINGS) == 1:
                found.append(start + data.index(pattern) + size)
    return ctypes.c_size_t.from_address(found[0]) if len(found) == 1 else None


@cache
def _huge_page_setting() -> str:
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    return setting.read_text().partition("[")[2].partition("]")[0] if setting.exists() else "never"


def _heap_start() -> int | None:
    return next((start for start, _, _, path in mappings() if path == "[heap]"), None)
