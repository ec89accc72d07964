"""Collectives outside backward, over many tensors through one small bucket.

One tensor is resident at a time, so they work under any budget. Call these with the controller's tensors managed.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..compat.tensors import inner_tensors
from ..memory.slicing import byte_size, pieces
from ..spec.budget import MIB

BUCKET_BYTES = 2 * MIB
Collective = Callable[[Tensor], object]
Store = Callable[[Tensor, Tensor], object]  # what was received, into its tensor


def connect(device: torch.device, group: dist.ProcessGroup | None = None) -> None:
    """NCCL takes its buffers at a collective's first call, and the floor that is planned for must include them."""
    for nbytes in (4, BUCKET_BYTES) if device.type == "cuda" else ():
        bucket = torch.zeros(nbytes // 4, device=device)
        dist.all_reduce(bucket, group=group)
        if group is None:
            _from_first(bucket)


def sum_gradients(weights: Sequence[nn.Parameter], group: dist.ProcessGroup | None = None) -> None:
    """Every process ends with the same bits. A weight that none used keeps no gradient, as in one process."""
    users = torch.tensor([weight.grad is not None for weight in weights], dtype=torch.int32)
    dist.all_reduce(users, group=group)
    gradients = []
    for weight, count in zip(weights, users.tolist(), strict=True):
        if count:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
            gradients.append(weight.grad)
    _exchange(gradients, partial(dist.all_reduce, group=group), Tensor.copy_)


def take_from_first(tensors: Iterable[Tensor]) -> None:
    _exchange((inner for tensor in tensors for inner in inner_tensors(tensor)), _from_first, _copy_if_different)


def _exchange(tensors: Iterable[Tensor], collective: Collective, store: Store) -> None:
    dense = (tensor for tensor in tensors if tensor.layout == torch.strided and tensor.numel())
    ordered = sorted(dense, key=lambda tensor: str((tensor.dtype, tensor.device.type)))
    for _, alike in groupby(ordered, key=lambda tensor: (tensor.dtype, tensor.device.type)):
        waiting: list[Tensor] = []
        size = 0
        for piece in (piece for tensor in alike for piece in pieces(tensor.detach(), BUCKET_BYTES)):
            if size + byte_size(piece) > BUCKET_BYTES:
                _through_bucket(waiting, collective, store)
                waiting, size = [], 0
            waiting.append(piece)
            size += byte_size(piece)
        _through_bucket(waiting, collective, store)


def _from_first(bucket: Tensor) -> None:
    dist.broadcast(bucket.view(torch.uint8), 0)  # NCCL knows only some types


def _copy_if_different(part: Tensor, received: Tensor) -> None:
    """A weight that is written must go to the slow tier again, even a frozen one."""
    if not torch.equal(part.contiguous().view(-1).view(torch.uint8), received.view(-1).view(torch.uint8)):
        part.copy_(received)


def _through_bucket(parts: Sequence[Tensor], collective: Collective, store: Store) -> None:
    sizes = [part.numel() for part in parts]
    bucket = torch.empty(sum(sizes), dtype=parts[0].dtype, device=parts[0].device)
    slots = [slot.view(part.shape) for slot, part in zip(bucket.split(sizes), parts, strict=True)]
    for slot, part in zip(slots, parts, strict=True):
        slot.copy_(part)
    collective(bucket)
    for slot, part in zip(slots, parts, strict=True):
        store(part, slot)
