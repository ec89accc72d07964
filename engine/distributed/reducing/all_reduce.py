"""Give every process the sum of all their gradients, during the last backward pass of a step.

DistributedDataParallel keeps a flat copy of every gradient. Here only two buckets are beside the gradients, so it works
under any budget. Each sum is written over this process's own gradient. Where no tensor can leave the device, a large
one is reduced where it lies, with no copy at all.
"""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...compat.ownership import count_views
from ...compat.tensors import storage_of
from ...control.controller import Controller
from ...planning.sharding import all_reduce_bytes, with_buckets
from ...residency.trace import Trace
from ...runtime.gradients import Gradients
from ...runtime.operators import is_plain
from ..buckets import sum_gradients
from ..ranks import Ranks
from .exchange import IN_USE, Transfer
from .packer import Packer
from .reducer import BucketReducer
from .reduction import Reduction
from .schedule import Schedule, Span, aligned


class AllReducer(BucketReducer):
    def __init__(self, model: nn.Module, controller: Controller, ranks: Ranks, overlaps: bool) -> None:
        """Unless it ``overlaps``, the loop has the gradients to itself until the window ends."""
        super().__init__(controller, ranks, holds_passes=True)
        self._model, self._overlaps = model, overlaps
        self._bucket_bytes = 0
        self._due = 0  # The gradients in buckets before this place are to be sent.

    def divide(self) -> None:
        if self._bucket_bytes:
            return
        trained = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._weights = [weight for weight in trained if is_plain(weight) and weight.numel()]
        # A tensor subclass needs its own operators, which do not run while the runtime is paused.
        self._others = [weight for weight in trained if not (is_plain(weight) and weight.numel())]
        self._own = dict(enumerate(self._weights))
        is_gpu = self._controller.device.type != "cpu"
        self._bucket_bytes = aligned(all_reduce_bytes(sum(weight.nbytes for weight in self._weights), is_gpu))
        self.reserved_bytes = IN_USE * self._bucket_bytes

    def end_window(self) -> None:
        """Call with the tensors managed."""
        self._rounds_left = 0 if self._overlaps else 1
        if error := self._join_rounds(None):
            raise error
        super().end_window()
        if self._others:
            sum_gradients(self._others)

    def _new_packer(self, gradients: Gradients) -> Packer:
        return _Summer(self._weights, self._own, self._elements, gradients, self.sums)

    def _as_reduced(self, trace: Trace, gradients: Gradients) -> Trace:
        return with_buckets(trace, self.reserved_bytes)

    def _schedule_of(self, order: Iterable[int]) -> Schedule:
        groups = _groups(list(order), self._weights, self._bucket_bytes)
        spans = [[Span(0, 0, weight.numel())] for weight in self._weights]
        return Schedule(groups, spans, [weight.element_size() for weight in self._weights], 1, self._bucket_bytes)

    def _rounds_in_turn(self, is_last: bool) -> int:
        self._due = 0
        return int(is_last and self._overlaps)

    def _take(self, reduction: Reduction, index: int, gradient: Tensor) -> bool:
        """A gradient waits for the last one of its group, and then until autograd has let go of that one."""
        schedule, places = reduction.schedule, reduction.schedule.places
        if self._due:
            for due in sorted((i for i in self._waiting if places[i].start < self._due), key=lambda i: places[i].start):
                self._send(reduction, due, self._waiting.pop(due))
            self._due = 0
        if index in self._waiting or not reduction.accepts(index):
            return False
        self._waiting[index] = gradient
        if index == next(reversed(schedule.buckets[places[index][-1]].pieces)):
            self._due = places[index].stop
        return True


class _Summer(Packer):
    def put_gradient(self, transfer: Transfer, weight: int, gradient: Tensor) -> None:
        own = self._own[weight]
        # Autograd may hand over a view of a tensor that backward still reads, or that is another weight's gradient too.
        is_ours = gradient.stride() == self._layouts[own].strides and count_views(storage_of(gradient)) == 1
        if is_ours and own not in self._sums:
            self._sums[own] = gradient
        if self._sums.get(own) is gradient:
            transfer.replaced.add(weight)
            is_alone = len(transfer.bucket.pieces) == 1 and gradient.device == transfer.memory.device
            if is_alone and self._elements.stays(gradient):
                ((piece,),) = transfer.bucket.pieces.values()
                flat = gradient.permute(self._layouts[own].order).view(-1)
                transfer.in_place = flat[piece.span.start : piece.span.stop]
                return
        super().put_gradient(transfer, weight, gradient)

    def start(self, transfer: Transfer) -> None:
        pieces = transfer.bucket.pieces
        (first,), (last,) = pieces[next(iter(pieces))], pieces[next(reversed(pieces))]
        dtype = self._weights[first.weight].dtype
        elements = last.offset // dtype.itemsize + last.span.stop - last.span.start
        summed = transfer.lanes.view(dtype)[:elements] if transfer.in_place is None else transfer.in_place
        transfer.work = dist.all_reduce(summed, async_op=True)

    def add_gradients(self, transfer: Transfer) -> None:
        for weight, (piece,) in transfer.bucket.pieces.items() if transfer.in_place is None else ():
            received = transfer.in_lane(piece, self._weights[weight].dtype)
            self._store(weight, piece.span, received, replaces=weight in transfer.replaced)


def _groups(order: list[int], weights: Sequence[Tensor], bucket_bytes: int) -> list[list[int]]:
    """A large weight is a group by itself, and small ones of one type fill a bucket. Each goes with its last weight."""
    groups: list[list[int]] = []
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for index in order:
        nbytes, dtype = aligned(weights[index].nbytes), weights[index].dtype
        if 2 * nbytes > bucket_bytes:
            groups.append([index])
            continue
        group, taken = filling.get(dtype, ([], bucket_bytes))
        if taken + nbytes > bucket_bytes:
            groups.append(group := [])
            taken = 0
        group.append(index)
        filling[dtype] = group, taken + nbytes
    places = {index: place for place, index in enumerate(order)}
    return sorted(groups, key=lambda group: places[group[-1]])
