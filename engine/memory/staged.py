"""The tier behind an accelerator: pinned host memory up to a budget, then the disk.

Copies run on two streams beside the compute stream, and only events order them, so the host waits only for
bytes that it is to compute with itself.

Invariant: device memory is freed only once the compute stream has been told to wait for the copies that use it. It is
then free in that stream's order, at a place in the step that a plan knows. Under ``record_stream`` the allocator
would hold it until the host saw the copy end, and a host that runs ahead would fill the GPU.
"""

import weakref
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, Protocol

import torch
from torch import Tensor, UntypedStorage

from ..residency.trace import WINDOW_PIECES
from .tier import PoolAllocator, Slot, Tier, as_bytes, free, reallocate

Stream = Literal["compute", "upload", "download"]
_POOL = 256 * 2**20
_ZEROS = 4 * 2**20
_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")


class Streams(Protocol):
    """Queues of work that run in order, each at its own pace: CUDA's streams."""

    def pinned(self, nbytes: int) -> Tensor | None:
        """Host memory that copies can use while the host goes on, or None if no more can be had."""

    def mark(self, stream: Stream) -> object:
        """An event that comes when the stream has done all that it has been given so far."""

    def wait(self, stream: Stream, event: object) -> None:
        """Hold the stream's later work until the event."""

    def wait_on_host(self, event: object) -> None:
        """Return once the event has come."""

    def copy(self, stream: Stream, target: Tensor, source: Tensor) -> None: ...

    def unpin(self) -> None:
        """Give the pinned memory that nothing refers to any more back to the system."""


class StagedTier:
    def __init__(self, device: torch.device, streams: Streams, host_budget: int, overflow: Tier) -> None:
        self.device, self.streams = device, streams
        self._unclaimed, self._overflow = host_budget, overflow
        self.allocator = PoolAllocator(512, self._grow)
        self._slots: weakref.WeakSet[_PinnedSlot] = weakref.WeakSet()

    def allocate(self, nbytes: int) -> Slot:
        if (place := self.allocator.take(nbytes)) is None:
            return self._overflow.allocate(nbytes)
        self._slots.add(slot := _PinnedSlot(self, *place, nbytes))
        return slot

    def close(self) -> None:
        """Tensors outlive the job, and their slots with them, so each slot has to let go of its pool."""
        for slot in list(self._slots):
            slot.release()
        self.allocator.clear()
        self.streams.unpin()
        self._overflow.close()

    def _grow(self, size: int) -> tuple[Tensor, int] | None:
        # PyTorch rounds a pinned allocation up to a power of two, so ask for no other size.
        needed = 1 << (size - 1).bit_length()
        if needed > self._unclaimed:
            return None
        length = max(needed, min(_POOL, 1 << (self._unclaimed.bit_length() - 1)))
        with torch.inference_mode(False):  # A pool that validation opens is written to in training too.
            pool = self.streams.pinned(length)
        self._unclaimed = 0 if pool is None else self._unclaimed - length
        return None if pool is None else (pool, length)


class _PinnedSlot(Slot):
    allocates_at_fetch = True

    def __init__(self, tier: StagedTier, pool: Tensor, offset: int, nbytes: int) -> None:
        self._tier, self._streams, self._pool, self._offset = tier, tier.streams, pool, offset
        self._host = pool[offset : offset + nbytes]
        self._written: object = None
        self._fetched: object = None
        self._unawaited: list[object] = []  # copies that use the storage's memory
        self._watch: weakref.ref[UntypedStorage] | None = None

    def write(self, storage: UntypedStorage) -> None:
        self._lend(storage, self._download(self._host, as_bytes(storage)))

    def write_zeros(self) -> None:
        # Through the download stream, since the range's last tenant may still have a copy queued there.
        zeros = torch.zeros(min(len(self._host), _ZEROS), dtype=torch.uint8, device=self._tier.device)
        for piece in self._host.split(len(zeros)):
            self._download(piece, zeros[: len(piece)])
        self._streams.wait("compute", self._written)

    def vacate(self, storage: UntypedStorage) -> None:
        self._settle()
        free(storage)

    def fetch(self, storage: UntypedStorage) -> None:
        reallocate(storage, len(self._host))
        self._lend(storage, self._upload(as_bytes(storage), self._host, self._written))

    def wait(self, storage: UntypedStorage) -> None:
        self._settle()

    @contextmanager
    def window(self, start: int, stop: int, write: bool, on_host: bool = False) -> Iterator[Tensor]:
        yield from self.windows([range(start, stop)], write, on_host)

    def windows(self, ranges: Sequence[range], write: bool, on_host: bool = False) -> Generator[Tensor, None, None]:
        if not on_host:
            yield from self._round_a_ring([self._host[span.start : span.stop] for span in ranges], write)
            return
        for event in filter(None, (self._written, self._fetched)):  # A queued upload must read the old bytes.
            self._streams.wait_on_host(event)
        yield from (self._host[span.start : span.stop] for span in ranges)

    def release(self) -> None:
        self._settle()
        if len(self._host):
            self._tier.allocator.give_back(self._pool, self._offset, len(self._host))
            self._pool = self._host = _NOTHING

    def _round_a_ring(self, hosts: list[Tensor], write: bool) -> Iterator[Tensor]:
        """The next piece arrives and the last one leaves while this one is computed on."""
        ring = [torch.empty(len(host), dtype=torch.uint8, device=self._tier.device) for host in hosts[:WINDOW_PIECES]]
        pieces = [ring[turn % len(ring)][: len(host)] for turn, host in enumerate(hosts)]
        # What each piece's upload waits for: the slot's last download, then that of its buffer's last piece.
        vacated = deque([self._written] * len(ring))
        try:
            arriving = self._upload(pieces[0], hosts[0], vacated.popleft())
            for turn, (piece, host) in enumerate(zip(pieces, hosts, strict=True)):
                arrived = arriving
                if turn + 1 < len(hosts):
                    arriving = self._upload(pieces[turn + 1], hosts[turn + 1], vacated.popleft())
                self._streams.wait("compute", arrived)
                yield piece
                vacated.append(self._download(host, piece) if write else None)
        finally:
            self._unawaited += filter(None, (self._fetched, self._written))
            self._settle()

    def _lend(self, storage: UntypedStorage, event: object) -> None:
        self._unawaited.append(event)
        self._watch = weakref.ref(storage, lambda _: self._settle())  # It may die with the copy still queued.

    def _settle(self) -> None:
        self._watch = None
        while self._unawaited:
            self._streams.wait("compute", self._unawaited.pop())

    def _download(self, host: Tensor, source: Tensor) -> object:
        streams = self._streams
        streams.wait("download", streams.mark("compute"))  # The kernels that fill the source may still be queued.
        streams.copy("download", host, source)
        self._written = streams.mark("download")
        return self._written

    def _upload(self, target: Tensor, host: Tensor, after: object) -> object:
        streams = self._streams
        streams.wait("upload", streams.mark("compute"))  # Queued kernels may still use the target's memory.
        if after is not None:
            streams.wait("upload", after)
        streams.copy("upload", target, host)
        self._fetched = streams.mark("upload")
        return self._fetched
