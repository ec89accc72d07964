"""Pinned RAM for the tier behind an accelerator, up to a budget.

PyTorch rounds each pinned allocation up to a power of two. So RAM is pinned in pools of such a size, and a tensor that
fits in no single free range takes several, also from different pools. No byte of a pool is lost that way.
Where the driver pins no more, as under WSL, the further pools are ordinary RAM, whose copies make the host wait.
"""

import logging
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from .process import trim_heap
from .tier import untouched_memory

log = logging.getLogger(__name__)

_POOL = 256 * 2**20
_ALIGNMENT = 512
# Pools are numbered, and each has addresses of its own from this multiple of its number. No range spans two.
_STRIDE = 2**40

Extent = tuple[int, int]  # its first address, and the one past its last


class PinnedPools:
    def __init__(self, pin: Callable[[int], Tensor | None], budget: int) -> None:
        self._pin, self.budget = pin, budget // _ALIGNMENT * _ALIGNMENT
        self._pools: dict[int, Tensor] = {}
        self._free: list[Extent] = []  # by address, with neighbours joined
        self._next_number = self.pinned_bytes = self.used_bytes = self.peak_bytes = 0
        self._can_pin = True

    @property
    def room_bytes(self) -> int:
        return self.budget - self.used_bytes

    def lend(self, nbytes: int) -> int:
        """Take bytes out of the budget, for other memory, if no pool has them. Returns those to add to it again."""
        size = _aligned(nbytes)
        if self.pinned_bytes + size > self.budget:
            return 0
        self.budget -= size
        return size

    def take(self, nbytes: int) -> list[Extent] | None:
        """None if the budget does not allow it."""
        if (size := _aligned(nbytes)) > self.room_bytes:
            return None
        while self.used_bytes + size > self.pinned_bytes:
            self._add_pool()
        self.used_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        extents = []
        while size:  # The smallest range that holds the rest, or else the largest.
            fitting = [extent for extent in self._free if _length(extent) >= size]
            start, stop = extent = min(fitting, key=_length) if fitting else max(self._free, key=_length)
            cut, place = min(start + size, stop), bisect_left(self._free, extent)
            self._free[place : place + 1] = [(cut, stop)] * (cut < stop)
            extents.append((start, cut))
            size -= cut - start
        return extents

    def give_back(self, extents: list[Extent]) -> None:
        for start, stop in extents:
            if start // _STRIDE not in self._pools:
                continue
            self.used_bytes -= stop - start
            first = last = bisect_left(self._free, (start, stop))
            if first and self._free[first - 1][1] == start:
                first, start = first - 1, self._free[first - 1][0]
            if last < len(self._free) and self._free[last][0] == stop:
                last, stop = last + 1, self._free[last][1]
            self._free[first:last] = [(start, stop)]

    def memory(self, extent: Extent) -> Tensor:
        number, start = divmod(extent[0], _STRIDE)
        return self._pools[number][start : start + _length(extent)]

    def has(self, extents: list[Extent]) -> bool:
        """False once ``shrink`` has given up a pool that one of them lies in."""
        return all(start // _STRIDE in self._pools for start, _ in extents)

    def shrink(self, nbytes: int) -> bool:
        """Give up the emptiest pools, as long as ``nbytes`` stay pinned, and say whether there were any.

        A pool's memory lives on in the views of it, so its tenants can still copy their bytes to new extents.
        """
        used = Counter({number: len(pool) for number, pool in self._pools.items()})
        for extent in self._free:
            used[extent[0] // _STRIDE] -= _length(extent)
        count = len(self._pools)
        for number in sorted(used, key=used.__getitem__):
            if self.pinned_bytes - len(self._pools[number]) >= nbytes:
                self.pinned_bytes -= len(self._pools.pop(number))
                self.used_bytes -= used[number]
        self._free = [extent for extent in self._free if self.has([extent])]
        return len(self._pools) < count

    def _add_pool(self) -> None:
        length = min(_POOL, 1 << ((self.budget - self.pinned_bytes).bit_length() - 1))
        trim_heap()  # Malloc may still hold the memory that was lent.
        with torch.inference_mode(False):  # A pool that validation opens is written to in training too.
            pool = self._pin(length) if self._can_pin else None
            if pool is None:
                if self._can_pin:
                    log.warning(
                        "The driver pins no more RAM. The rest of host_budget is ordinary RAM, which is slower."
                    )
                pool, self._can_pin = untouched_memory(length), False
        start = self._next_number * _STRIDE
        self._pools[self._next_number] = pool
        self._free.append((start, start + length))
        self._next_number += 1
        self.pinned_bytes += length


def _length(extent: Extent) -> int:
    return extent[1] - extent[0]


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
