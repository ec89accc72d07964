"""What the runtime asks of a slow tier, and the storage operations that every tier shares."""

import ctypes
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor, UntypedStorage

from ..compat.memory import CAN_SWAP, bar_access, hollow, swap

ABSENT = "This tensor has left the device, and comes back at its next use by an operator."

Region = TypeVar("Region")


class Slot(ABC):
    """The place of one storage on a slow tier."""

    nbytes: int
    # Whether the storage's memory is the slot itself, so that its address stays valid while it is absent.
    addressable = False
    # Whether ``fetch`` takes the storage's memory, and not only ``wait``.
    allocates_at_fetch = False

    @abstractmethod
    def write(self, storage: UntypedStorage) -> None:
        """Make the slot's copy current."""

    def write_behind(self, storage: UntypedStorage) -> None:
        """Like ``write``, beside the operators that follow if the tier can. One that changes the storage spoils it."""
        self.write(storage)

    @abstractmethod
    def write_zeros(self) -> None: ...

    def vacate(self, storage: UntypedStorage) -> None:
        """Free the device memory of a storage whose copy is current."""
        free(storage)

    @abstractmethod
    def fetch(self, storage: UntypedStorage) -> None:
        """Start bringing the storage back."""

    @abstractmethod
    def wait(self, storage: UntypedStorage) -> None:
        """Order the compute that follows after the fetch."""

    @property
    def is_copying(self) -> bool:
        """Whether a copy that runs beside compute may still be using the storage's memory."""
        return False

    def finish_copies(self) -> None:  # noqa: B027
        """Order the compute that follows after any such copy."""

    def expect_write(self) -> None:  # noqa: B027
        """A hint that the storage, which is back, is about to be changed in place."""

    def shed(self) -> None:  # noqa: B027
        """Give back the memory that an absent storage took when it was used through its address."""

    @abstractmethod
    def window(self, start: int, stop: int, write: bool, on_host: bool = False) -> AbstractContextManager[Tensor]:
        """A range of an absent storage's bytes, on the device or else on the host."""

    def windows(self, ranges: Sequence[range], write: bool, on_host: bool = False) -> Generator[Tensor, None, None]:
        """Each range in turn, good until the next is asked for. The last is written back when the generator ends."""
        for span in ranges:
            with self.window(span.start, span.stop, write, on_host) as piece:
                yield piece

    @abstractmethod
    def release(self) -> None: ...


class Tier(Protocol):
    @property
    def disk_write_bytes(self) -> int:
        """So far, whether or not the page cache has passed them on."""

    @property
    def room_bytes(self) -> float:
        """What it can still take without overflowing into a slower tier."""

    def allocate(self, nbytes: int) -> Slot: ...

    def end_pass(self, slots: Iterable[Slot]) -> dict[Slot, Slot]:
        """The tier may move any of these slots to faster memory. It returns the new slot for each that it did."""

    def close(self) -> None: ...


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


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def memory_at(address: int, nbytes: int) -> memoryview:
    """Host memory for other libraries. ``Tensor.numpy()`` would mark its storage as fixed in size for good."""
    return memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")


def free(storage: UntypedStorage) -> None:
    """Where PyTorch allows, the storage keeps its size, so that a tensor on it can still be viewed."""
    if CAN_SWAP:
        swap(storage, hollow(storage.nbytes(), storage.device))
    else:
        storage.resize_(0)
    bar_access(storage, ABSENT)


def reallocate(storage: UntypedStorage, nbytes: int) -> None:
    """Give a freed storage memory again, with any contents."""
    bar_access(storage, None)
    if CAN_SWAP:
        swap(storage, UntypedStorage(nbytes, device=storage.device))
    else:
        storage.resize_(nbytes)


def refill(storage: UntypedStorage, source: UntypedStorage) -> None:
    """Give a freed storage the contents of one that is not used again."""
    bar_access(storage, None)
    if CAN_SWAP:
        swap(storage, source)
    else:
        storage.resize_(source.nbytes())
        storage.copy_(source)
