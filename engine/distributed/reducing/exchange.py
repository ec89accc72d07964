"""The memory of the buckets, of which one is in flight while the next is filled."""

from collections import deque
from collections.abc import Callable
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from .schedule import Bucket, Piece

IN_USE = 2  # buckets


class Transfer:
    """One bucket in its memory."""

    def __init__(self, bucket: Bucket, memory: Tensor) -> None:
        self.bucket, self.memory = bucket, memory
        self._starts = [0, *accumulate(bucket.lanes)]
        self.lanes = memory[: self._starts[-1]]
        self.work: dist.Work | None = None  # its collective, once that has started
        self.replaced: set[int] = set()  # the weights whose sums are what was sent, so that the result replaces them
        self.in_place: Tensor | None = None  # the part of a sum that is reduced where it lies, instead of the lanes

    def in_lane(self, piece: Piece, dtype: torch.dtype) -> Tensor:
        start = self._starts[piece.span.owner] + piece.offset
        return self.lanes[start : start + piece.nbytes(dtype.itemsize)].view(dtype)


class Exchange:
    def __init__(self, memory: Tensor) -> None:
        self._free = list(memory.view(IN_USE, -1))
        self._flying: deque[tuple[Transfer, Callable[[Transfer], None]]] = deque()

    def open(self, bucket: Bucket) -> Transfer:
        if not self._free:
            self._land()
        return Transfer(bucket, self._free.pop())

    def track(self, transfer: Transfer, on_arrival: Callable[[Transfer], None]) -> None:
        """Its collective has started. ``on_arrival`` is called when its memory is needed again, or at ``finish``."""
        self._flying.append((transfer, on_arrival))

    def finish(self) -> None:
        while self._flying:
            self._land()

    def _land(self) -> None:
        transfer, on_arrival = self._flying.popleft()
        self._free.append(transfer.memory)
        assert transfer.work, "the call was asynchronous"
        transfer.work.wait()  # with NCCL, only the stream waits
        on_arrival(transfer)
