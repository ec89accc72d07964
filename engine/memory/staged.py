"""The tier behind an accelerator: pinned host memory up to a budget, then the disk.

Copies run on two streams beside the compute stream, and only events order them, so the host waits only for
bytes that it is to compute with itself.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, Protocol

import torch
from torch import Tensor, UntypedStorage

from .tier import PoolAllocator, Slot, Tier, as_bytes

Stream = Literal["compute", "upload", "download"]
_POOL = 256 * 2**20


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

    def record_stream(self, stream: Stream, tensor: Tensor) -> None:
        """If this device memory is freed, keep it from reuse until the stream is done with it."""


class StagedTier:
    def __init__(self, device: torch.device, streams: Streams, host_budget: int, overflow: Tier) -> None:
        self.device, self.streams = device, streams
        self._unclaimed, self._overflow = host_budget, overflow
        self.allocator = PoolAllocator(512, self._grow)

    def allocate(self, nbytes: int) -> Slot:
        place = self.allocator.take(nbytes)
        return self._overflow.allocate(nbytes) if place is None else _PinnedSlot(self, *place, nbytes)

    def close(self) -> None:
        self.allocator.clear()  # Or the pools would stay pinned until the garbage collector came by.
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
    def __init__(self, tier: StagedTier, pool: Tensor, offset: int, nbytes: int) -> None:
        self._tier, self._streams, self._pool, self._offset = tier, tier.streams, pool, offset
        self._host = pool[offset : offset + nbytes]
        self._written: object = None
        self._fetched: object = None

    def write(self, storage: UntypedStorage) -> None:
        self._download(self._host, as_bytes(storage))

    def write_zeros(self) -> None:
        # Through the download stream, since the range's last tenant may still have a copy queued there.
        zeros = torch.zeros(min(len(self._host), 2**22), dtype=torch.uint8, device=self._tier.device)
        for piece in self._host.split(len(zeros)):
            self._download(piece, zeros[: len(piece)])

    def fetch(self, storage: UntypedStorage) -> None:
        storage.resize_(len(self._host))
        self._upload(as_bytes(storage), self._host)

    def wait(self, storage: UntypedStorage | None) -> None:
        self._streams.wait("compute", self._fetched)

    @contextmanager
    def window(self, start: int, stop: int, write: bool, on_host: bool = False) -> Iterator[Tensor]:
        if on_host:
            for event in filter(None, (self._written, self._fetched)):  # A queued upload must read the old bytes.
                self._streams.wait_on_host(event)
            yield self._host[start:stop]
            return
        piece = torch.empty(stop - start, dtype=torch.uint8, device=self._tier.device)
        self._upload(piece, self._host[start:stop])
        self.wait(None)
        yield piece
        if write:
            self._download(self._host[start:stop], piece)

    def release(self) -> None:
        self._tier.allocator.give_back(self._pool, self._offset, len(self._host))

    def _download(self, host: Tensor, source: Tensor) -> None:
        streams = self._streams
        streams.wait("download", streams.mark("compute"))  # The kernels that fill the source may still be queued.
        streams.copy("download", host, source)
        streams.record_stream("download", source)
        self._written = streams.mark("download")

    def _upload(self, target: Tensor, host: Tensor) -> None:
        streams = self._streams
        streams.wait("upload", streams.mark("compute"))  # Queued kernels may still use the target's memory.
        streams.wait("upload", self._written)
        streams.copy("upload", target, host)
        streams.record_stream("upload", target)
        self._fetched = streams.mark("upload")
