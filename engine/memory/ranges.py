"""An allocator for ranges of a file."""

from collections import defaultdict
from collections.abc import Callable
from typing import Generic, TypeVar

Region = TypeVar("Region")


class PoolAllocator(Generic[Region]):
    """Carve ranges out of large regions, and reuse those given back. Sizes fall in classes an eighth apart.

    Before a region is added, the ranges that were given back are joined with their neighbours. What tracing left
    behind in one size then serves the plan's tensors of another.
    """

    def __init__(self, alignment: int, grow: Callable[[int], tuple[Region, int]]) -> None:
        self._alignment, self._grow = alignment, grow
        self._spare: defaultdict[int, list[tuple[Region, int]]] = defaultdict(list)
        self._tails: list[tuple[Region, int, int]] = []  # a region, and where a free range of it starts and stops

    def take(self, nbytes: int) -> tuple[Region, int]:
        """A region and an offset in it."""
        size = self._class(nbytes)
        if self._spare[size]:
            return self._spare[size].pop()
        if (place := self._carve(size)) or (self._join_spares() and (place := self._carve(size))):
            return place
        region, length = self._grow(size)
        self._tails.append((region, size, length))
        return region, 0

    def give_back(self, region: Region, offset: int, nbytes: int) -> None:
        self._spare[self._class(nbytes)].append((region, offset))

    def _carve(self, size: int) -> tuple[Region, int] | None:
        for place, (region, start, stop) in enumerate(self._tails):
            if start + size <= stop:
                self._tails[place : place + 1] = [(region, start + size, stop)] * (start + size < stop)
                return region, start
        return None

    def _join_spares(self) -> bool:
        spares = [(region, start, start + size) for size, places in self._spare.items() for region, start in places]
        if not spares:
            return False
        joined: list[tuple[Region, int, int]] = []
        for region, start, stop in sorted(spares + self._tails, key=lambda free: (id(free[0]), free[1])):
            is_adjacent = bool(joined) and joined[-1][0] is region and joined[-1][2] == start
            joined.append((region, joined.pop()[1] if is_adjacent else start, stop))
        self._spare.clear()
        self._tails = sorted(joined, key=lambda free: free[2] - free[1])
        return True

    def _class(self, nbytes: int) -> int:
        step = max(self._alignment, 1 << max(nbytes.bit_length() - 4, 0))
        return -(-nbytes // step) * step
