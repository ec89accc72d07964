"""Give every replica the batch norm statistics that one process would have after seeing all their batches in turn.

k updates with momentum m turn a running value r into (1 - m)^k * r + s, where s depends on the batches alone. Each
replica's k and s follow from its values before and after, and the maps compose in rank order. Keeping only the first
replica's statistics, as DistributedDataParallel does, would leave the other batches out.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..compat.modules import BatchNorm


class RunningStats:
    """Use it inside ``managed()``."""

    def __init__(self, model: nn.Module) -> None:
        self._norms: list[Any] = [
            module
            for module in model.modules()
            if isinstance(module, BatchNorm) and module.training and module.running_mean is not None
        ]
        self._before = self._flat() if self._norms else torch.empty(0)

    def buffer_ids(self) -> set[int]:
        return {id(buffer) for norm in self._norms for buffer in _buffers(norm)}

    def merge(self, replicas: int) -> None:
        if not self._norms:
            return
        own = self._flat()
        everyone = [torch.empty_like(own) for _ in range(replicas)]
        dist.all_gather(everyone, own)
        start = 0
        for norm in self._norms:
            span = slice(start, start + 1 + 2 * norm.running_mean.numel())
            count, values = _compose(self._before[span], [after[span] for after in everyone], norm.momentum)
            norm.num_batches_tracked.fill_(count)
            for buffer, half in zip((norm.running_mean, norm.running_var), values.chunk(2), strict=True):
                buffer.copy_(half)
            start = span.stop
        self._before = self._flat()

    def _flat(self) -> Tensor:
        """Each norm's count, means and variances, on the host."""
        parts = [buffer.reshape(-1).double() for norm in self._norms for buffer in _buffers(norm)]
        return torch.cat(parts).cpu()


def _buffers(norm: Any) -> tuple[Tensor, Tensor, Tensor]:
    return norm.num_batches_tracked, norm.running_mean, norm.running_var


def _compose(before: Tensor, afters: list[Tensor], momentum: float | None) -> tuple[int, Tensor]:
    start_count, start = int(before[0]), before[1:]
    count, values = start_count, start
    for after in afters:
        updates = int(after[0]) - start_count
        if updates and momentum is None:  # a plain mean over all batches
            added = after[1:] * (start_count + updates) - start * start_count
            values = (values * count + added) / (count + updates)
        elif updates:
            values = after[1:] + (1 - momentum) ** updates * (values - start)  # type: ignore[operator]
        count += updates
    return count, values
