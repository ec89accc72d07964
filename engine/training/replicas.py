"""Keep data-parallel replicas equal: the same start, summed gradients and common buffers.

DistributedDataParallel keeps a flat copy of every gradient. Here they pass through one small bucket, one tensor
resident at a time, so that data parallelism works under any budget.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..budget import MIB
from ..fitter import Fitter
from .ranks import Ranks
from .running_stats import RunningStats
from .tensor_file import byte_size, pieces

BUCKET_BYTES = 2 * MIB


class Replicas:
    """For a job whose every process has the whole model."""

    def __init__(self, model: nn.Module, fitter: Fitter, ranks: Ranks, warn: Callable[[str], None]) -> None:
        self._model, self._fitter, self._ranks, self._warn = model, fitter, ranks, warn
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._warned = False
        # The seed makes them equal already, unless the model's factory has another source of chance.
        self._exchange([*model.parameters(), *model.buffers()], _from_first)
        with fitter.managed():
            self._stats = RunningStats(model)
        self._marks = self._buffer_marks()

    def end_round(self) -> None:
        """Call after each replica has had its turn at a batch, also on one that got none."""
        with self._fitter.managed():
            self._stats.merge(self._ranks.size)

    def end_window(self) -> None:
        self._sum_gradients()
        self._share_buffers()

    def _sum_gradients(self) -> None:
        """A parameter that no replica used keeps no gradient, so the optimizer skips it as it does in one process."""
        used = self._ranks.max([parameter.grad is not None for parameter in self._trained])
        gradients = []
        for parameter, anywhere in zip(self._trained, used, strict=True):
            with self._fitter.managed():
                if anywhere and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                elif parameter.grad is not None and parameter.grad.layout != torch.strided:
                    parameter.grad = parameter.grad.to_dense()
            if parameter.grad is not None:
                gradients.append(parameter.grad)
        self._exchange(gradients, dist.all_reduce)

    def _share_buffers(self) -> None:
        """There is no rule for merging an arbitrary buffer, so the first replica's wins."""
        marks = self._buffer_marks()
        changed = self._ranks.max([mark != self._marks.get(name) for name, mark in marks.items()]) if marks else []
        names = [name for name, anywhere in zip(marks, changed, strict=True) if anywhere]
        if not names:
            return
        self._exchange([self._model.get_buffer(name) for name in names], _from_first)
        self._marks = self._buffer_marks()
        if not self._warned:
            self._warned = True
            self._warn(
                f"The buffer {names[0]} changes in training. With nproc, every process takes the first one's after "
                "each step, so the result differs from one process's."
            )

    def _buffer_marks(self) -> dict[str, tuple[int, int]]:
        merged = self._stats.buffer_ids()
        return {name: (id(b), b._version) for name, b in self._model.named_buffers() if id(b) not in merged}

    def _exchange(self, tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
        dense = (tensor for tensor in tensors if tensor.layout == torch.strided and tensor.numel())
        ordered = sorted(dense, key=lambda tensor: str((tensor.dtype, tensor.device.type)))
        for _, alike in groupby(ordered, key=lambda tensor: (tensor.dtype, tensor.device.type)):
            with self._fitter.managed():
                waiting: list[Tensor] = []
                size = 0
                for piece in (piece for tensor in alike for piece in pieces(tensor.detach(), BUCKET_BYTES)):
                    if size + byte_size(piece) > BUCKET_BYTES:
                        _through_bucket(waiting, collective)
                        waiting, size = [], 0
                    waiting.append(piece)
                    size += byte_size(piece)
                _through_bucket(waiting, collective)


def connect(device: torch.device) -> None:
    """NCCL takes its buffers at a collective's first call, and the floor that is planned for must include them."""
    for nbytes in (4, BUCKET_BYTES):
        bucket = torch.zeros(nbytes // 4, device=device)
        dist.all_reduce(bucket)
        _from_first(bucket)


def _from_first(bucket: Tensor) -> None:
    dist.broadcast(bucket.view(torch.uint8), 0)  # NCCL knows only some types


def _through_bucket(parts: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
    sizes = [part.numel() for part in parts]
    bucket = torch.empty(sum(sizes), dtype=parts[0].dtype, device=parts[0].device)
    slots = [slot.view(part.shape) for slot, part in zip(bucket.split(sizes), parts, strict=True)]
    for slot, part in zip(slots, parts, strict=True):
        slot.copy_(part)
    collective(bucket)
    for slot, part in zip(slots, parts, strict=True):
        part.copy_(slot)
