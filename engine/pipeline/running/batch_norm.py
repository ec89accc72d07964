"""Deferred batch norm: one update of the running statistics per batch, where micro-batches would make several.

Each micro-batch is still normalized by its own statistics. The modules keep their class, weights and names.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...compat.modules import BatchNorm
from ...compat.patching import shadowed
from ..partial.absent import Absent
from ..partial.module_hooks import ModuleHooks


class _Moments:
    """Count, mean and squared deviations per channel. Sums of plain squares would cancel when the mean is large."""

    def __init__(self, x: Tensor) -> None:
        self.count = x.numel() // x.shape[1]
        wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
        variance, self.mean = torch.var_mean(wide, [0, *range(2, x.dim())], correction=0)
        self.squares = variance * self.count

    def merge(self, other: "_Moments") -> None:
        gap, total = other.mean - self.mean, self.count + other.count
        self.squares = self.squares + other.squares + gap.square() * (self.count * other.count / total)
        self.mean = self.mean + gap * (other.count / total)
        self.count = total


class DeferredBatchNorm:
    """Takes over the running statistics of those batch norms among ``modules`` that this stage holds."""

    def __init__(self, modules: Sequence[nn.Module], hooks: ModuleHooks) -> None:
        self._hooks = hooks
        self._moments: dict[Any, _Moments] = {}
        self._counting = False
        tracking = (module for module in modules if isinstance(module, BatchNorm) and module.track_running_stats)
        self._norms = [norm for norm in tracking if not isinstance(norm.running_mean, Absent)]

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Around any pass. A norm still reads its statistics in eval mode, but does not write them in training."""
        with contextlib.ExitStack() as changes:
            for norm in self._norms:
                changes.enter_context(shadowed(norm, "track_running_stats", False))
                changes.enter_context(norm.register_forward_pre_hook(self._count, with_kwargs=True))
            yield

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Count the samples of this pass. Recomputation and dry runs stay outside."""
        self._counting = True
        try:
            yield
        finally:
            self._counting = False

    def commit(self) -> None:
        """Update as one call on the whole batch would have."""
        for norm, moments in self._moments.items():
            norm.num_batches_tracked += 1
            rate = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            norm.running_mean.mul_(1 - rate).add_(moments.mean, alpha=rate)
            norm.running_var.mul_(1 - rate).add_(moments.squares / max(moments.count - 1, 1), alpha=rate)
        self._moments.clear()

    def _count(self, norm: nn.Module, args: tuple, kwargs: dict) -> None:
        if self._counting and norm.training:
            with self._hooks.unwatched():
                moments = _Moments(args[0] if args else kwargs["input"])
                if self._moments.setdefault(norm, moments) is not moments:
                    self._moments[norm].merge(moments)
