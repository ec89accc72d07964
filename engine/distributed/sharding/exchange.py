"""Send buckets between the processes, one in flight while the next is filled.

Both directions are one ``all_to_all_single``. It moves what a reduce-scatter or an all-gather would, and unlike those
it takes lanes of unequal lengths and mixed types, on gloo and on NCCL alike.

    towards the owners    lanes [0|1|2] of each process  ->  on process 1, copies [1|1|1], one from each
    from the owners       on process 1, copies [1|1|1]   ->  lanes [0|1|2] on each process
"""

from collections import deque
from collections.abc import Callable
from itertools import accumulate, chain

import torch
import torch.distributed as dist
from torch import Tensor

from .schedule import Bucket, Piece

IN_USE = 2  # buckets, each with its lanes and its copies


def reserved_bytes(lane: int, processes: int) -> int:
    return IN_USE * 2 * lane * processes


class Transfer:
    """One bucket in its memory."""

    def __init__(self, bucket: Bucket, memory: Tensor, rank: int) -> None:
        self.bucket, self.memory, self._rank = bucket, memory, rank
        self._starts = [0, *accumulate(bucket.lanes)]
        self._own = [bucket.lanes[rank]] * len(bucket.lanes)
        self._lanes, self._copies = memory[0, : self._starts[-1]], memory[1, : sum(self._own)]

    def pieces(self, *, own: bool) -> list[Piece]:
        """Those that this process owns, or the others."""
        pieces = chain.from_iterable(self.bucket.pieces.values())
        return [piece for piece in pieces if (piece.span.owner == self._rank) == own]

    def in_lane(self, piece: Piece, dtype: torch.dtype) -> Tensor:
        start = self._starts[piece.span.owner] + piece.offset
        return self._lanes[start : start + _nbytes(piece, dtype)].view(dtype)

    def copies(self, piece: Piece, dtype: torch.dtype) -> Tensor:
        """Of a piece that this process owns: a row for each process."""
        return self._copies.view(len(self._own), -1)[:, piece.offset : piece.offset + _nbytes(piece, dtype)].view(dtype)

    def start(self, to_owners: bool) -> dist.Work:
        if to_owners:
            work = dist.all_to_all_single(self._copies, self._lanes, self._own, self.bucket.lanes, async_op=True)
        else:
            work = dist.all_to_all_single(self._lanes, self._copies, self.bucket.lanes, self._own, async_op=True)
        assert work is not None, "the call was asynchronous"
        return work


class Exchange:
    def __init__(self, memory: Tensor, rank: int) -> None:
        """``memory`` has ``reserved_bytes`` bytes."""
        self._free, self._rank = list(memory.view(IN_USE, 2, -1)), rank
        self._flying: deque[tuple[Transfer, dist.Work, Callable[[Transfer], None]]] = deque()

    def open(self, bucket: Bucket) -> Transfer:
        if not self._free:
            self._land()
        return Transfer(bucket, self._free.pop(), self._rank)

    def send(self, transfer: Transfer, on_arrival: Callable[[Transfer], None], *, to_owners: bool) -> None:
        self._flying.append((transfer, transfer.start(to_owners), on_arrival))

    def finish(self) -> None:
        while self._flying:
            self._land()

    def _land(self) -> None:
        transfer, work, on_arrival = self._flying.popleft()
        self._free.append(transfer.memory)
        work.wait()  # with NCCL, only the stream waits
        on_arrival(transfer)


def connect(device: torch.device, processes: int) -> None:
    """NCCL takes buffers for each pair of processes at first use, and the planned floor must include them."""
    if device.type == "cuda":
        sent = torch.zeros(processes * 2**16, device=device)
        dist.all_to_all_single(torch.empty_like(sent), sent)


def _nbytes(piece: Piece, dtype: torch.dtype) -> int:
    return (piece.span.stop - piece.span.start) * dtype.itemsize
