"""Malloc's settings while a job runs."""

import platform
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from tightfit.engine.memory import heap

KNOWN_GLIBC = platform.libc_ver()[0] == "glibc" and "2.26" <= platform.libc_ver()[1] <= "2.41"


@pytest.mark.skipif(not KNOWN_GLIBC, reason="needs glibc 2.26 to 2.41")
def test_a_freed_block_is_cached_only_while_the_heap_is_closed():
    def is_cached():
        """A cached block counts as in use: the next block's header still says so."""
        blocks, middle = {heap._LIBC.malloc(1000) for _ in range(32)}, 0  # which empties the cache's bin
        while not {middle - 1008, middle} <= blocks:  # The first ones fill the holes that earlier tests left.
            blocks.add(newest := heap._LIBC.malloc(1000))
            middle = newest - 1008
        heap._LIBC.free(middle)
        is_in_use = heap.ctypes.c_size_t.from_address(middle + 1000).value & 1
        for block in blocks - {middle}:
            heap._LIBC.free(block)
        return bool(is_in_use)

    opened = heap.Heap()
    assert not is_cached()
    opened.close()
    assert is_cached()


TENSORS_AMONG_SMALL_OBJECTS = """
import sys, torch
from tightfit.engine.memory import heap

opened, libc, sizes = heap.Heap(), heap._LIBC, [size - 8 for size in heap._SCRAP_SIZES]
for size in sizes * 100_000:  # A large graph has taken the small blocks that were free.
    libc.malloc(size)
if sys.argv[1] == "stocked":
    opened.stock_scraps()
places, recent = set(), []
for _ in range(300):
    recent = [*recent[-3:], torch.empty(2**22, dtype=torch.uint8)]
    places.add(recent[-1].data_ptr() >> 22)
    for size in sizes:
        libc.malloc(size)
print(len(places))
"""


@pytest.mark.skipif(not KNOWN_GLIBC, reason="needs glibc 2.26 to 2.41")
def test_small_objects_that_outlive_tensors_do_not_keep_their_places_from_being_used_again():
    command = [sys.executable, "-c", TENSORS_AMONG_SMALL_OBJECTS]
    stocked, unstocked = (int(subprocess.check_output([*command, way])) for way in ("stocked", "unstocked"))
    assert stocked <= 16 < unstocked


by_request = pytest.mark.skipif(
    not (KNOWN_GLIBC and heap._huge_page_setting() == "madvise"), reason="huge pages are not by request"
)


def is_on_huge_pages():
    flags = Path("/proc/self/smaps").read_text().rpartition("[heap]")[2].partition("VmFlags:")[2].split("\n")[0]
    return "hg" in flags.split()


@by_request
def test_the_heap_is_on_huge_pages_until_it_is_closed():
    opened = heap.Heap()
    opened.prepare()
    assert is_on_huge_pages()
    opened.close()
    assert not is_on_huge_pages()


@by_request
def test_huge_pages_lapse_while_nothing_is_allocated_and_come_back_with_the_next_operator(monkeypatch):
    monkeypatch.setattr(heap, "_LAPSE_SECONDS", 0.5)
    with closing(heap.Heap()) as opened:
        opened.prepare()
        deadline = time.monotonic() + 30
        while is_on_huge_pages() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not is_on_huge_pages()
        opened.prepare()
        assert is_on_huge_pages()
