"""Slots in spill files: in one that the page cache holds, while RAM is free for that, and in one that bypasses it.

On the CPU an absent storage is pointed at its slot through a shared mapping, so code that reads it behind the runtime's
back still sees its contents. In the page cache it stays that way: it comes back with no copy, and writes to it need no
write-back. From the disk it is read into memory of its own.
"""

import math
import mmap
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, UntypedStorage

from ..compat.memory import CAN_SWAP, swap
from ..compat.tensors import address_of
from ..residency.trace import PIECE, WINDOW_PIECES
from ..spec.errors import TightfitError
from .process import resident_bytes
from .spill_dir import choose_spill_dir
from .spill_file import BLOCK, POPULATE_READ, POPULATE_WRITE, DiskFull, Place, SpillFile, Void
from .tier import Meter, Slot, as_bytes, free, memory_at, reallocate, untouched_memory
from .transfers import Staging, Transfer, Transfers

# Of the RAM that is available, the kernel keeps this much for other uses before it leaves a file's pages alone.
_KEPT_FREE = 0.05


def page_cache_bytes(ram_bytes: float, process_bytes: float, host_budget: int | None) -> float:
    free = max((1 - _KEPT_FREE) * ram_bytes - process_bytes, 0)
    return free if host_budget is None else min(free, host_budget)


class DiskTier:
    # Replaying without a plan can cost ten times a pass, which is more than the disk does beside a CPU.
    room_bytes = math.inf

    def __init__(
        self,
        device: torch.device,
        spill_dir: str | None,
        ram_bytes: float = 0,
        staging: Staging | None = None,
        mapped: bool = True,
        host_budget: int | None = None,
    ) -> None:
        """``ram_bytes`` is what the process and the page cache may take together; ``host_budget``, the cache alone."""
        self._host_budget = host_budget
        self.device, self._spill_dir, self._ram_bytes = device, spill_dir, ram_bytes
        if spill_dir is not None:
            choose_spill_dir(spill_dir)
        self.maps = mapped and CAN_SWAP and device.type == "cpu"
        self.ram, self.disk = Meter(), Meter()
        self.transfers = Transfers(staging)
        self.void: Void | None = None  # takes what the disk cannot, where the tensors may be lost
        self._files: dict[bool, SpillFile] = {}  # by whether the page cache holds it

    @property
    def disk_write_bytes(self) -> int:
        return self.ram.written_bytes + self.disk.written_bytes

    def ram_has_room(self, nbytes: int) -> bool:
        return self.ram.used_bytes + nbytes <= page_cache_bytes(self._ram_bytes, resident_bytes(), self._host_budget)

    def allocate(self, nbytes: int, to_disk: bool = False) -> Slot:
        is_cached = not to_disk and self.ram_has_room(nbytes)
        kind = _CachedSlot if is_cached and self.maps else _CopiedSlot
        return kind(self, self.take(nbytes, is_cached), is_on_disk=not is_cached)

    def take(self, nbytes: int, is_cached: bool) -> Place:
        if is_cached not in self._files:
            self._files[is_cached] = SpillFile(choose_spill_dir(self._spill_dir), is_cached, self.device.type == "cpu")
        try:
            return self._files[is_cached].take(nbytes)
        except DiskFull:
            if self.void is None:
                raise
            return self.void.take(nbytes)

    def end_pass(self, slots: Iterable[Slot]) -> dict[Slot, Slot]:
        return {}

    def close(self) -> None:
        self.transfers.close()
        for file in filter(None, (*self._files.values(), self.void)):
            file.close()


class _FileSlot(Slot):
    def __init__(self, tier: DiskTier, place: Place, is_on_disk: bool) -> None:
        self._tier, self._place, self.nbytes, self.is_on_disk = tier, place, place.nbytes, is_on_disk
        self._meter = tier.disk if is_on_disk else tier.ram
        self._meter.take(self.nbytes)
        self._unfinished: list[Transfer] = []

    @property
    def is_inherited(self) -> bool:
        return self._place.file.is_inherited

    @property
    def is_copying(self) -> bool:
        return bool(self._unfinished)

    def write_behind(self, storage: UntypedStorage) -> None:
        if not self.addressable:
            if (source := as_bytes(storage)).is_cpu:
                self._place = self._place.shifted_to(address_of(storage))
            self._unfinished.append(self._start(range(self.nbytes), source, is_write=True))

    def write_zeros(self) -> None:
        self._unfinished.append(self._start(range(self.nbytes), untouched_memory(self.nbytes), is_write=True))

    def vacate(self, storage: UntypedStorage) -> None:
        self.finish_copies()
        if not self._tier.maps:
            free(storage)
        elif self.addressable:
            self.shed()
        else:
            swap(storage, self._place.mapped(0, self.nbytes).untyped_storage())
            self.addressable = True

    def finish_copies(self) -> None:
        """Raises what a transfer has failed with, and again at each call, so a bad copy never replaces the storage."""
        while self._unfinished:
            self._unfinished[-1].finish()
            self._unfinished.pop()

    def shed(self) -> None:
        if self._tier.maps:
            self._place.advise(mmap.MADV_DONTNEED)

    def release(self) -> None:
        with suppress(TightfitError):  # The copy is no longer wanted.
            self.finish_copies()
        self.shed()
        self._meter.take(-self.nbytes)
        self._place.file.give_back(self._place)

    def _start(self, span: range, tensor: Tensor, is_write: bool) -> Transfer:
        self._count(len(span), is_write)
        return self._tier.transfers.start(self._place, span, tensor, is_write)

    def _count(self, nbytes: int, is_write: bool) -> None:
        if is_write:
            self._meter.written_bytes += nbytes
        else:
            self._meter.read_bytes += nbytes


class _CachedSlot(_FileSlot):
    """Once the storage has left, its memory is the slot's pages in the page cache."""

    def write(self, storage: UntypedStorage) -> None:
        if not self.addressable:
            self.finish_copies()
            self._place.file.write([memory_at(address_of(storage), self.nbytes)], self._place.offset)
            self._count(self.nbytes, is_write=True)

    def fetch(self, storage: UntypedStorage) -> None:
        # Asking for pages that are there costs time for each. The first is the oldest, and is evicted first.
        if not self._place.file.has_in_cache(self._place.offset):
            self._place.file.read_ahead(self._place.offset, self.nbytes)
        self._count(self.nbytes, is_write=False)

    def wait(self, storage: UntypedStorage) -> None:
        self._place.advise(POPULATE_READ)

    def expect_write(self) -> None:
        self.finish_copies()
        if self.addressable:
            # Pages that were mapped for reading would each take a fault to become writable, ten times slower in all.
            self.shed()
            self._place.advise(POPULATE_WRITE)
            self._count(self.nbytes, is_write=True)

    @contextmanager
    def window(self, start: int, stop: int, write: bool, on_host: bool = False) -> Iterator[Tensor]:
        place = self._place
        place.file.read_ahead(place.offset + start, min(self.nbytes - start, 4 * PIECE))
        place.advise(POPULATE_WRITE if write else POPULATE_READ, start, stop)
        yield place.mapped(start, stop)
        self._count(stop - start, is_write=False)
        self._count(write * (stop - start), is_write=True)
        place.advise(mmap.MADV_DONTNEED, start, stop)


class _CopiedSlot(_FileSlot):
    """Its copies run beside the operators. The host waits only where it needs one that has not ended."""

    allocates_at_fetch = True
    _arriving: UntypedStorage | None = None  # takes the mapping's place once it is filled
    _keeps_mapping = False

    def write(self, storage: UntypedStorage) -> None:
        self.write_behind(storage)

    def vacate(self, storage: UntypedStorage) -> None:
        super().vacate(storage)
        self._arriving, self._keeps_mapping = None, False

    def keep_address(self) -> None:
        self._keeps_mapping = True

    def fetch(self, storage: UntypedStorage) -> None:
        if self._keeps_mapping:
            return self._place.advise(POPULATE_READ)
        if self._tier.maps:
            self.shed()
            self._arriving = storage = _aligned_storage(self.nbytes, self._place.offset)
            self.addressable = False
        else:
            reallocate(storage, self.nbytes)
        target = as_bytes(storage)
        if target.is_cpu:  # The budget is checked against resident memory, so the pages are taken now.
            target[:: mmap.PAGESIZE].zero_()
        self._unfinished.append(self._start(range(self.nbytes), target, is_write=False))

    def wait(self, storage: UntypedStorage) -> None:
        self.finish_copies()
        if self._arriving is not None:
            swap(storage, self._arriving)
            self._arriving = None

    def expect_write(self) -> None:
        self.finish_copies()

    def release(self) -> None:
        super().release()
        self._arriving = None

    @contextmanager
    def window(self, start: int, stop: int, write: bool, on_host: bool = False) -> Iterator[Tensor]:
        yield from self.windows([range(start, stop)], write, on_host)

    def windows(self, ranges: Sequence[range], write: bool, on_host: bool = False) -> Generator[Tensor, None, None]:
        """On a GPU the next piece arrives and the last one leaves while this one is computed on."""
        device, longest = self._tier.device, max(map(len, ranges))
        if on_host or device.type == "cpu":
            ring = [as_bytes(_aligned_storage(longest, self._place.offset + ranges[0].start))]
        else:
            ring = [torch.empty(longest, dtype=torch.uint8, device=device) for _ in ranges[:WINDOW_PIECES]]
        pieces = [ring[turn % len(ring)][: len(span)] for turn, span in enumerate(ranges)]
        last: dict[int, Transfer] = {}  # by buffer

        def start(turn: int, is_write: bool) -> None:
            if earlier := last.get(turn % len(ring)):
                earlier.finish()
            last[turn % len(ring)] = self._start(ranges[turn], pieces[turn], is_write)

        try:
            start(0, is_write=False)
            for turn, piece in enumerate(pieces):
                has_next = turn + 1 < len(pieces)
                if has_next and len(ring) > 1:
                    start(turn + 1, is_write=False)
                last.pop(turn % len(ring)).finish()
                yield piece
                if write:
                    start(turn, is_write=True)
                if has_next and len(ring) == 1:
                    start(turn + 1, is_write=False)
        finally:
            for transfer in last.values():
                transfer.finish()


def _aligned_storage(nbytes: int, offset: int) -> UntypedStorage:
    """Memory that the disk can fill from an offset with no copy. PyTorch cannot resize it."""
    whole = UntypedStorage(nbytes + BLOCK, device="cpu")
    start = (offset - address_of(whole)) % BLOCK
    return whole[start : start + nbytes]
