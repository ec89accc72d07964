"""The buckets of a sharded job. Everything but ``connect`` runs with the runtime paused.

Both directions are one ``all_to_all_single``. It moves what a reduce-scatter or an all-gather would, and unlike those
it takes lanes of unequal lengths and mixed types, on gloo and on NCCL alike.

    towards the owners    lanes [0|1|2] of each process  ->  on process 1, copies [1|1|1], one from each
    from the owners       on process 1, copies [1|1|1]   ->  lanes [0|1|2] on each process
"""

from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor

from ...runtime.gradients import Gradients
from ..reducing.elements import Elements
from ..reducing.exchange import Transfer
from ..reducing.packer import Packer
from ..reducing.schedule import Piece
from .shards import Shards


def connect(device: torch.device, processes: int) -> None:
    """NCCL takes buffers for each pair of processes at first use, and the planned floor must include them."""
    if device.type == "cuda":
        sent = torch.zeros(processes * 2**16, device=device)
        dist.all_to_all_single(torch.empty_like(sent), sent)


class Share(Packer):
    def __init__(self, shards: Shards, elements: Elements, gradients: Gradients, sums: dict[Tensor, Tensor]) -> None:
        super().__init__(shards.weights, shards.own, elements, gradients, sums)
        self._rank, self._starts = shards.rank, shards.starts

    def start(self, transfer: Transfer) -> None:
        start_exchange(transfer, self._rank, to_owners=True)

    def add_gradients(self, transfer: Transfer) -> None:
        for piece in self._pieces(transfer, own=True):
            dtype, first = self._weights[piece.weight].dtype, self._starts[piece.weight]
            total = transfer.in_lane(piece, dtype)  # It has been sent, so its memory is free.
            torch.sum(copies_of(transfer, piece, dtype), 0, out=total)
            span = piece.span._replace(start=piece.span.start - first, stop=piece.span.stop - first)
            self._store(piece.weight, span, total)

    def send_weights(self, transfer: Transfer) -> None:
        for piece in self._pieces(transfer, own=True):
            weight = self._weights[piece.weight]
            copies = copies_of(transfer, piece, weight.dtype)
            for place, window in self._elements.of(weight, self._layouts[weight], piece.span, write=False):
                copies[:, place].copy_(window)
        start_exchange(transfer, self._rank, to_owners=False)

    def take_weights(self, transfer: Transfer) -> None:
        for piece in self._pieces(transfer, own=False):
            weight = self._weights[piece.weight]
            lane = transfer.in_lane(piece, weight.dtype)
            for place, window in self._elements.of(weight, self._layouts[weight], piece.span, write=True):
                window.copy_(lane[place])

    def _pieces(self, transfer: Transfer, *, own: bool) -> list[Piece]:
        """Those that this process owns, or the others."""
        pieces = chain.from_iterable(transfer.bucket.pieces.values())
        return [piece for piece in pieces if (piece.span.owner == self._rank) == own]


def start_exchange(transfer: Transfer, rank: int, *, to_owners: bool) -> None:
    sizes, copies = transfer.bucket.lanes, _copies(transfer, rank)
    own = [sizes[rank]] * len(sizes)
    if to_owners:
        transfer.work = dist.all_to_all_single(copies, transfer.lanes, own, sizes, async_op=True)
    else:
        transfer.work = dist.all_to_all_single(transfer.lanes, copies, sizes, own, async_op=True)


def copies_of(transfer: Transfer, piece: Piece, dtype: torch.dtype) -> Tensor:
    """Of a piece that this process owns: a row for each process."""
    rows = _copies(transfer, piece.span.owner).view(len(transfer.bucket.lanes), -1)
    return rows[:, piece.offset : piece.offset + piece.nbytes(dtype.itemsize)].view(dtype)


def _copies(transfer: Transfer, rank: int) -> Tensor:
    """They lie in the second half of the bucket's memory."""
    sizes = transfer.bucket.lanes
    return transfer.memory[len(transfer.memory) // 2 :][: sizes[rank] * len(sizes)]
