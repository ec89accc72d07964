"""What the runtime asks of a slow tier, and the storage operations that every tier shares."""

import ctypes
import mmap
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, UntypedStorage

from ..compat.memory import CAN_SWAP, bar_access, hollow, swap
from ..residency.trace import PIECE

ABSENT = "This tensor has left the device, and comes back at its next use by an operator."


@dataclass
class Meter:
    """The bytes that went to one tier and came from it so far, and those that its slots hold."""

    written_bytes: int = 0
    read_bytes: int = 0
    used_bytes: int = 0
    peak_bytes: int = 0

    def take(self, nbytes: int) -> None:
        """Negative to give back."""
        self.used_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)


class Slot(ABC):
    """The place of one storage on a slow tier."""

    nbytes: int
    # Whether the storage's memory is the slot itself, so that its address stays valid while it is absent.
    addressable = False
    # Whether ``fetch`` takes the storage's memory, and not only ``wait``.
    allocates_at_fetch = False
    is_on_disk = False  # and not in RAM, which on the CPU is the page cache

    @property
    def is_inherited(self) -> bool:
        """Whether it belongs to the process that this one was forked from, and so can only be read."""
        return False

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

    def keep_address(self) -> None:  # noqa: B027
        """An ``addressable`` storage's address was handed out, and must stay until the storage leaves again."""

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
    """All that is behind the device: RAM, and then the disk."""

    ram: Meter
    disk: Meter

    @property
    def disk_write_bytes(self) -> int:
        """To the spill files so far, whether or not the page cache has passed them on."""

    @property
    def room_bytes(self) -> float:
        """What it can still take before a pass with no plan had better recompute."""

    def ram_has_room(self, nbytes: int) -> bool: ...

    def allocate(self, nbytes: int, to_disk: bool = False) -> Slot:
        """A slot in RAM, unless that is full or the disk is asked for."""

    def end_pass(self, slots: Iterable[Slot]) -> dict[Slot, Slot]:
        """The tier may move any of these slots to faster memory. It returns the new slot for each that it did."""

    def close(self) -> None: ...


def copy_slot(source: Slot, target: Slot) -> None:
    """On the host, a piece at a time. No queued copy may still use the target's memory."""
    for start in range(0, source.nbytes, PIECE):
        span = start, min(start + PIECE, source.nbytes)
        with (
            source.window(*span, write=False, on_host=True) as old,
            target.window(*span, write=True, on_host=True) as new,
        ):
            new.copy_(old)


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def memory_at(address: int, nbytes: int) -> memoryview:
    """Host memory for other libraries. ``Tensor.numpy()`` would mark its storage as fixed in size for good."""
    return memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")


def untouched_memory(nbytes: int) -> Tensor:
    """Pages of zeros in ordinary RAM, which are taken as they are written to and go back with the tensor."""
    return torch.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)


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
