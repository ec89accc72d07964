"""Make a large enough free block in the GPU's caching allocator, by moving tensors on the device.

Where free memory is only there in pieces, PyTorch unmaps them and maps one new range. That stalls the host and the GPU
for every range, in every step of a tight plan. A copy on the device is queued like a kernel, and runs at the speed of
the GPU's memory. So the allocator's pages are kept as one mapped range, and the few tensors in the way are moved.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import UntypedStorage

from .cuda_allocator import PAGE, Allocator, Block
from .device import Movable

# A tensor that is on its way to or from the host can move only once that copy has ended, and the link is slow.
_IN_FLIGHT_COST = 16
_MOST_SKIPPED = 1024


class Compactor:
    def __init__(self, allocator: Allocator, movable: Callable[[], Iterable[Movable]]) -> None:
        self._allocator, self._movable = allocator, movable
        self._failures = self._skips_left = 0

    def reset(self) -> None:
        """Try again at once, as under a new plan."""
        self._failures = self._skips_left = 0

    def make_block(self, nbytes: int, limit: float) -> int:
        """The size of a free block of at least ``nbytes``, with no more than ``limit`` bytes reserved; or else 0."""
        if (largest := _largest_free(self._allocator.ranges())) >= nbytes:
            return largest
        if self._skips_left:
            self._skips_left -= 1
            return 0
        if not self._compact(nbytes, limit):
            torch.cuda.empty_cache()  # The mapped pages may lie in several ranges, of which none is long enough.
            if not self._compact(nbytes, limit):
                # With hardly any memory to spare it fails each time, and only adds to the allocator's own work.
                self._skips_left, self._failures = min(2**self._failures, _MOST_SKIPPED), self._failures + 1
                return 0
        self._failures = 0
        return nbytes

    def _compact(self, nbytes: int, limit: float) -> bool:
        self._map_up_to(limit)
        ranges = self._allocator.ranges()
        if _largest_free(ranges) >= nbytes:
            return True
        movable = {storage.data_ptr(): Movable(storage, slot) for storage, slot in self._movable()}
        holes = [block for blocks in ranges for block in blocks if block.is_free]
        windows = [window for blocks in ranges for window in _windows(blocks, nbytes, movable)]
        for window in sorted(windows, key=lambda window: _cost(window, movable)):
            span = range(window[0].address, window[-1].address + window[-1].nbytes)
            tensors = sorted((block for block in window if not block.is_free), key=lambda block: -block.nbytes)
            if _fit(tensors, [hole for hole in holes if hole.address not in span]):
                self._vacate(span, [movable[block.address] for block in tensors])
                return _largest_free(self._allocator.ranges()) >= nbytes
        return False

    def _map_up_to(self, limit: float) -> None:
        """The allocator maps the lowest addresses first, so taking all that it can give closes its ranges' gaps."""
        allocator = self._allocator
        if (pages := int(limit - allocator.stats()["reserved"]["current"]) // PAGE) > 0:
            pages += sum(block.nbytes // PAGE for blocks in allocator.ranges() for block in blocks if block.is_free)
            _taken = [allocator.allocate(PAGE) for _ in range(pages)]

    def _vacate(self, span: range, tensors: list[Movable]) -> None:
        """The allocator cannot be told where to put a tensor. So each block that it offers in the span is held."""
        held: list[UntypedStorage] = []
        for storage, slot in tensors:
            while (offer := self._allocator.allocate(storage.nbytes())) is not None and offer.data_ptr() in span:
                held.append(offer)
            if offer is None:
                return
            del offer
            if slot is not None:
                slot.finish_copies()
            storage.resize_(storage.nbytes())  # This allocates, copies and frees, also where the size stays.


def _largest_free(ranges: list[list[Block]]) -> int:
    return max((block.nbytes for blocks in ranges for block in blocks if block.is_free), default=0)


def _windows(blocks: list[Block], nbytes: int, movable: dict[int, Movable]) -> Iterator[list[Block]]:
    """The shortest runs of free and movable blocks that come to ``nbytes``, with the free blocks beside them."""
    start = total = 0
    for stop, block in enumerate(blocks, 1):
        total += block.nbytes
        if not (block.is_free or block.address in movable):
            start, total = stop, 0
        while total >= nbytes:
            before = start > 0 and blocks[start - 1].is_free
            after = stop < len(blocks) and blocks[stop].is_free
            yield blocks[start - before : stop + after]
            start, total = start + 1, total - blocks[start].nbytes


def _cost(window: list[Block], movable: dict[int, Movable]) -> int:
    slots = ((block.nbytes, movable[block.address].slot) for block in window if not block.is_free)
    return sum(nbytes * (_IN_FLIGHT_COST if slot and slot.is_copying else 1) for nbytes, slot in slots)


def _fit(tensors: list[Block], holes: list[Block]) -> bool:
    """Whether each tensor finds a hole, when it takes the smallest that will do, as the allocator would."""
    sizes = sorted(hole.nbytes for hole in holes)
    for tensor in tensors:
        if (place := bisect_left(sizes, tensor.nbytes)) == len(sizes):
            return False
        insort(sizes, sizes.pop(place) - tensor.nbytes)
    return True
