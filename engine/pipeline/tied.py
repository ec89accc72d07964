"""Sum the gradients of weights that several stages hold.

Invariant: every holder ends with the same gradient, bit for bit, so that their copies of the weight stay equal.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..budget import MIB
from ..training.ranks import PATIENCE
from .layout import Layout

_BUCKET = 4 * MIB


class TiedWeights:
    def __init__(self, model: nn.Module, layout: Layout, stage: int) -> None:
        by_holders: dict[tuple[int, ...], list[nn.Parameter]] = {}
        for name, weight in model.named_parameters():
            if weight.requires_grad and len(layout.holders[name]) > 1:
                by_holders.setdefault(tuple(layout.holders[name]), []).append(weight)
        # Every process must take part in making every group, whether or not it belongs to it.
        groups: dict[Any, Any] = {holders: dist.new_group(list(holders), timeout=PATIENCE) for holders in by_holders}
        self._sets = [(groups[holders], weights) for holders, weights in by_holders.items() if stage in holders]
        # NCCL takes its buffers at a group's first collective, and the floor that is planned for must include them.
        for group, weights in self._sets:
            if weights[0].is_cuda:
                dist.all_reduce(torch.zeros(_BUCKET // 4, device=weights[0].device), group=group)

    def sum_gradients(self) -> None:
        for group, weights in self._sets:
            # A weight that no stage used keeps no gradient, so that the optimizer skips it as in one process.
            used = torch.tensor([weight.grad is not None for weight in weights], dtype=torch.int32)
            dist.all_reduce(used, group=group)
            for weight, users in zip(weights, used.tolist(), strict=True):
                if users:
                    self._sum(weight, group)

    def _sum(self, weight: nn.Parameter, group: dist.ProcessGroup) -> None:
        gradient = weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
        rows = gradient if gradient.dim() else gradient[None]
        for part in rows.split(max(1, _BUCKET * len(rows) // max(rows.nbytes, 1))):
            bucket = part.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(bucket, group=group)
            part.copy_(bucket)
