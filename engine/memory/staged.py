"""The tiers behind an accelerator: pinned RAM up to a budget, then the disk.

Copies run on two streams beside the compute stream, and only events order them, so the host waits only for
bytes that it is to compute with itself.

Invariant: device memory is freed only once the compute stream has been told to wait for the copies that use it. It is
then free in that stream's order, at a place in the step that a plan knows. Under ``record_stream`` the allocator
would hold it until the host saw the copy end, and a host that runs ahead would fill the GPU.
"""

import math
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage

from ..residency.trace import PIECE, WINDOW_PIECES
from .disk import DiskTier
from .pinned import Extent, PinnedPools
from .streams import Streams
from .tier import Meter, Slot, as_bytes, copy_slot, free, reallocate

_PASSES_BETWEEN_REVIEWS = 2


class StagedTier:
    def __init__(self, device: torch.device, streams: Streams, ram_bytes: int, overflow: DiskTier) -> None:
        self.device, self.streams, self.overflow = device, streams, overflow
        self.ram, self.disk = Meter(), overflow.disk
        self.pools = PinnedPools(streams.pinned, ram_bytes)
        self._slots: weakref.WeakSet[_PinnedSlot] = weakref.WeakSet()
        self._has_overflowed = False
        self._interval = self._passes_left = _PASSES_BETWEEN_REVIEWS
        self._shrunk_to = math.inf

    @property
    def room_bytes(self) -> int:
        return self.pools.room_bytes

    @property
    def disk_write_bytes(self) -> int:
        return self.overflow.disk_write_bytes

    def ram_has_room(self, nbytes: int) -> bool:
        return nbytes <= self.room_bytes

    def allocate(self, nbytes: int, to_disk: bool = False) -> Slot:
        if not to_disk and (slot := self._pinned_slot(nbytes)) is not None:
            return slot
        self._has_overflowed = True
        return self.overflow.allocate(nbytes, to_disk=True)

    def end_pass(self, slots: Iterable[Slot]) -> dict[Slot, Slot]:
        """Every few passes, fill the RAM that they left unused with what is on the disk, and unpin the rest."""
        self._passes_left -= 1
        if self._passes_left:
            return {}
        pools = self.pools
        if pools.pinned_bytes > self._shrunk_to:  # Pinning is slow, and the passes differ: look at more of them.
            self._interval, self._shrunk_to = 2 * self._interval, math.inf
        moved: dict[Slot, Slot] = {}
        needed = pools.peak_bytes
        for slot in slots if self._has_overflowed else ():
            if slot.is_on_disk and needed + slot.nbytes <= pools.budget:
                used = pools.used_bytes
                if (pinned := self._pinned_slot(slot.nbytes)) is not None:
                    needed += pools.used_bytes - used
                    self._wait_for_copies()
                    copy_slot(slot, pinned)
                    slot.release()
                    moved[slot] = pinned
        if pools.shrink(needed):
            self._wait_for_copies()
            for pinned in list(self._slots):
                pinned.leave_lost_pools()
            self.streams.unpin()
            self._shrunk_to = pools.pinned_bytes
        self._passes_left, pools.peak_bytes = self._interval, pools.used_bytes
        return moved

    def close(self) -> None:
        """Tensors outlive the job, and their slots with them, so each slot has to let go of its pool."""
        for slot in list(self._slots):
            slot.release()
        self.pools.shrink(0)
        self.overflow.close()
        self.streams.unpin()

    def _pinned_slot(self, nbytes: int) -> "_PinnedSlot | None":
        if (extents := self.pools.take(nbytes)) is None:
            return None
        self._slots.add(slot := _PinnedSlot(self, extents, nbytes))
        return slot

    def _wait_for_copies(self) -> None:
        """Before the host itself writes to a range, which a copy for its last tenant may still be using."""
        self.streams.wait_on_host(self.streams.mark("upload"))
        self.streams.wait_on_host(self.streams.mark("download"))


class _PinnedSlot(Slot):
    allocates_at_fetch = True

    def __init__(self, tier: StagedTier, extents: list[Extent], nbytes: int) -> None:
        self._tier, self._streams, self.nbytes = tier, tier.streams, nbytes
        self._occupy(extents)
        tier.ram.take(nbytes)
        self._written: object = None
        self._fetched: object = None
        self._unawaited: list[object] = []  # copies that use the storage's memory
        self._watch: weakref.ref[UntypedStorage] | None = None

    @property
    def is_copying(self) -> bool:
        return bool(self._unawaited)

    def write(self, storage: UntypedStorage) -> None:
        self._lend(storage, self._download(0, as_bytes(storage)))

    def write_zeros(self) -> None:
        # Through the download stream, since the range's last tenant may still have a copy queued there.
        zeros = torch.zeros(min(self.nbytes, PIECE), dtype=torch.uint8, device=self._tier.device)
        for start in range(0, self.nbytes, len(zeros)):
            self._download(start, zeros[: self.nbytes - start])
        self._streams.wait("compute", self._written)

    def vacate(self, storage: UntypedStorage) -> None:
        self.finish_copies()
        free(storage)

    def fetch(self, storage: UntypedStorage) -> None:
        reallocate(storage, self.nbytes)
        self._lend(storage, self._upload(0, as_bytes(storage), self._written))

    def wait(self, storage: UntypedStorage) -> None:
        self.finish_copies()

    def expect_write(self) -> None:
        self.finish_copies()  # A download may still be reading what the kernel is about to change.

    def finish_copies(self) -> None:
        self._watch = None
        while self._unawaited:
            self._streams.wait("compute", self._unawaited.pop())

    @contextmanager
    def window(self, start: int, stop: int, write: bool, on_host: bool = False) -> Iterator[Tensor]:
        yield from self.windows([range(start, stop)], write, on_host)

    def windows(self, ranges: Sequence[range], write: bool, on_host: bool = False) -> Generator[Tensor, None, None]:
        if not on_host:
            yield from self._round_a_ring(ranges, write)
            return
        for event in filter(None, (self._written, self._fetched)):  # A queued upload must read the old bytes.
            self._streams.wait_on_host(event)
        for span in ranges:
            hosts = list(self._hosts(span.start, span.stop))
            yield (piece := hosts[0] if len(hosts) == 1 else torch.cat(hosts))
            if write and len(hosts) > 1:
                self._fill(span.start, piece)

    def release(self) -> None:
        self.finish_copies()
        self._tier.ram.take(-self.nbytes if self._extents else 0)
        self._tier.pools.give_back(self._extents)
        self._occupy([])

    def leave_lost_pools(self) -> None:
        """Move the bytes that lie in a pool which was given up."""
        pools, extents, start, moves = self._tier.pools, [], 0, []
        for extent, part in zip(self._extents, self._parts, strict=True):
            if pools.has([extent]):
                extents.append(extent)
            else:
                extents += pools.take(len(part)) or []
                moves.append((start, part))
            start += len(part)
        self._occupy(extents)
        for start, part in moves:
            self._fill(start, part)

    def _occupy(self, extents: list[Extent]) -> None:
        self._extents, self._parts = extents, list(map(self._tier.pools.memory, extents))

    def _hosts(self, start: int, stop: int) -> Iterator[Tensor]:
        """The pinned memory of a range of the slot's bytes."""
        for part in self._parts:
            if start < len(part) and stop > 0:
                yield part[max(start, 0) : stop]
            start, stop = start - len(part), stop - len(part)

    def _pairs(self, start: int, other: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each part of the slot from ``start`` on, with the part of another tensor that stands for the same bytes."""
        hosts = list(self._hosts(start, start + len(other)))
        return zip(hosts, other.split(list(map(len, hosts))) if len(hosts) > 1 else [other], strict=True)

    def _fill(self, start: int, source: Tensor) -> None:
        for host, part in self._pairs(start, source):
            host.copy_(part)

    def _round_a_ring(self, ranges: Sequence[range], write: bool) -> Iterator[Tensor]:
        """The next piece arrives and the last one leaves while this one is computed on."""
        ring = [torch.empty(len(span), dtype=torch.uint8, device=self._tier.device) for span in ranges[:WINDOW_PIECES]]
        pieces = [ring[turn % len(ring)][: len(span)] for turn, span in enumerate(ranges)]
        # What each piece's upload waits for: the slot's last download, then that of its buffer's last piece.
        vacated = deque([self._written] * len(ring))
        try:
            arriving = self._upload(ranges[0].start, pieces[0], vacated.popleft())
            for turn, (piece, span) in enumerate(zip(pieces, ranges, strict=True)):
                arrived = arriving
                if turn + 1 < len(ranges):
                    arriving = self._upload(ranges[turn + 1].start, pieces[turn + 1], vacated.popleft())
                self._streams.wait("compute", arrived)
                yield piece
                vacated.append(self._download(span.start, piece) if write else None)
        finally:
            self._unawaited += filter(None, (self._fetched, self._written))
            self.finish_copies()

    def _lend(self, storage: UntypedStorage, event: object) -> None:
        self._unawaited.append(event)
        self._watch = weakref.ref(storage, lambda _: self.finish_copies())  # It may die with the copy still queued.

    def _download(self, start: int, source: Tensor) -> object:
        streams = self._streams
        for host, part in self._pairs(start, source):
            streams.wait("download", streams.mark("compute"))  # The kernels that fill the source may still be queued.
            streams.copy("download", host, part)
        self._written = streams.mark("download")
        self._tier.ram.written_bytes += len(source)
        return self._written

    def _upload(self, start: int, target: Tensor, after: object) -> object:
        streams = self._streams
        if after is not None:
            streams.wait("upload", after)
        for host, part in self._pairs(start, target):
            streams.wait("upload", streams.mark("compute"))  # Queued kernels may still use the target's memory.
            streams.copy("upload", part, host)
        self._fetched = streams.mark("upload")
        self._tier.ram.read_bytes += len(target)
        return self._fetched
