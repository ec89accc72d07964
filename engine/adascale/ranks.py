"""AdaScale's dealings with other ranks: one small all-reduce per window, and the sharding that it must refuse."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ..compat.gradient_kinds import is_sharded
from ..spec.errors import ConfigError, Unsupported


@dataclass(frozen=True)
class Sample:
    """One window's L and T by group, as the estimator takes them but for the loss scale."""

    local: list[float]
    total: list[float | None]
    gradients: int

    def unscaled(self, loss_scale: float) -> "Sample":
        factor = loss_scale**-2 if loss_scale else math.nan
        total = [None if value is None else value * factor for value in self.total]
        return Sample([value * factor for value in self.local], total, self.gradients)


def process_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def refuse_sharded(parameter: Tensor) -> None:
    """With gradients reduced straight into shards, no hook sees one rank's whole gradient, so L cannot be measured."""
    if is_sharded(parameter):
        raise Unsupported(
            "AdaScale cannot measure gradients that FSDP or tensor parallelism shards, so its gain would be wrong. "
            "Use DistributedDataParallel, with ZeroRedundancyOptimizer inside AdaScale to shard the optimizer's state."
        )


def gather_window(
    local: Sequence[list[Tensor]], total: Sequence[list[Tensor]], device: torch.device, ranks: int
) -> tuple[list[float], list[float | None]]:
    """Add up squared norms by group: the passes' over all ranks, and the reduced gradient's (None if it has none)."""
    figures = torch.stack([_sum(squares, device) for squares in (*local, *total)])
    groups, used = len(local), [float(bool(squares)) for squares in local]
    own = summed = figures.tolist() + used
    if ranks > 1:
        _check_process_count(ranks)
        figures = figures.new_tensor(own)
        dist.all_reduce(figures)
        summed = figures.tolist()
        _warn_if_unreduced(sum(own[groups : 2 * groups]), sum(summed[groups : 2 * groups]) / ranks)
    return summed[:groups], [own[groups + group] if summed[2 * groups + group] else None for group in range(groups)]


def average_gradients(parameters: Sequence[Tensor], ranks: int) -> None:
    """What DDP would have done in a window's last pass. It changes nothing where DDP already has."""
    _check_process_count(ranks)
    none, dense, sparse = range(3)
    own = [none if p.grad is None else sparse if p.grad.is_sparse else dense for p in parameters]
    kinds = torch.tensor(own, device=parameters[0].device)
    dist.all_reduce(kinds, dist.ReduceOp.MAX)
    for parameter, kind in zip(parameters, kinds.tolist(), strict=True):
        if kind == none:
            continue
        if parameter.grad is None:
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros.to_sparse(1) if kind == sparse else zeros
        dist.all_reduce(parameter.grad.div_(ranks))


def _sum(squares: list[Tensor], device: torch.device) -> Tensor:
    if not squares:
        return torch.zeros((), dtype=torch.float64, device=device)
    return torch.stack([square if square.device == device else square.to(device) for square in squares]).sum()


def _check_process_count(ranks: int) -> None:
    if ranks != process_count():
        raise ConfigError(
            f"AdaScale was given world_size={ranks}, but the default process group has {process_count()} rank(s). "
            "Call init_process_group first, and leave world_size out."
        )


def _warn_if_unreduced(own: float, mean: float) -> None:
    if math.isfinite(mean) and not math.isclose(own, mean, rel_tol=1e-3):
        warnings.warn(
            "The ranks hold different gradients at the end of a window, so AdaScale's gain means nothing. Use "
            "DistributedDataParallel, run a window's last pass outside no_sync(), and put AdaScale around any sharded "
            "optimizer, not inside it.",
            stacklevel=2,
        )
