"""Sum the gradients of weights that several stages hold.

Invariant: every holder ends with the same gradient, bit for bit, so that their copies of the weight stay equal.
"""

from typing import Any

import torch.distributed as dist
from torch import nn

from ...distributed.buckets import connect, sum_gradients
from ...distributed.ranks import PATIENCE
from ..layout import Layout


class TiedWeights:
    def __init__(self, model: nn.Module, layout: Layout, stage: int) -> None:
        by_holders: dict[tuple[int, ...], list[nn.Parameter]] = {}
        for name, weight in model.named_parameters():
            if weight.requires_grad and len(layout.holders[name]) > 1:
                by_holders.setdefault(tuple(layout.holders[name]), []).append(weight)
        # Every process must take part in making every group, whether or not it belongs to it.
        groups: dict[Any, Any] = {holders: dist.new_group(list(holders), timeout=PATIENCE) for holders in by_holders}
        self._sets = [(groups[holders], weights) for holders, weights in by_holders.items() if stage in holders]
        for group, weights in self._sets:
            connect(weights[0].device, group)

    def sum_gradients(self) -> None:
        for group, weights in self._sets:
            sum_gradients(weights, group)
