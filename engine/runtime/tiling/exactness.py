"""Which kernels give a row the same bits in a tile as in the whole. Where the build decides, a probe finds out."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...compat.dispatch import without_modes
from ...compat.row_operators import CAST, UNEVEN_SOFTMAX
from ..operators import OperatorInfo, map_tensors
from .chains import Grid

# Each rounds once or not at all, so every correct kernel gives the same bits.
_ROUNDED_ONCE = {
    *("add", "sub", "rsub", "mul", "div", "neg", "abs", "sgn", "relu", "threshold_backward", "clone", CAST),
    *("clamp", "clamp_min", "clamp_max", "hardtanh", "hardtanh_backward", "where", "masked_fill"),
    *("eq", "ne", "ge", "gt", "le", "lt", "logical_and", "logical_or", "logical_not"),
}
# A CPU runs the end of each thread's share through scalar code, which for some of these rounds in its own way.
_TRIED = {
    *("tanh", "tanh_backward", "exp", "log", "log1p", "sqrt", "rsqrt", "pow", "sigmoid", "sigmoid_backward"),
    *("silu", "silu_backward", "gelu", "gelu_backward", "softplus", "softplus_backward"),
    *("leaky_relu", "leaky_relu_backward", "elu", "elu_backward", "mish", "mish_backward"),
    *("hardswish", "hardswish_backward", "hardsigmoid", "hardsigmoid_backward"),
}
ELEMENTWISE = _ROUNDED_ONCE | _TRIED
_SAMPLES = 2**15
# Past this, a GPU shares a row's sum among blocks, whose number depends on how many rows there are.
_WIDEST_GPU_SUM = 255 * 512
# No CPU kernel takes more elements in one vector step. With over 64 positions, a GPU gives each one a single thread.
_LANES, _GPU_POSITIONS = 64, 128


def is_elementwise_exact(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    # A factor makes an addition a fused multiply-add in vector code alone.
    factor = info.argument(info.argument_names.index("alpha"), args, kwargs) if "alpha" in info.argument_names else 1
    if factor not in (None, 1, -1) or kwargs.get("rounding_mode") is not None:
        return False
    if info.base in _ROUNDED_ONCE:
        return True
    kinds = map_tensors(args, lambda tensor: _Kind(tensor.dtype, tensor.device, tensor.dim() > 0))
    # A kernel for 16 bits computes in float32, and its last rounding hides most differences from a probe, but not all.
    widened = map_tensors(kinds, lambda kind: _Kind(torch.promote_types(kind[0], torch.float32), *kind[1:]), _Kind)
    return all(_is_same_anywhere(info.func, each, tuple(kwargs.items())) for each in (kinds, widened))


def is_sum_exact(operand: Tensor) -> bool:
    """For a sum along the last dimension."""
    return operand.is_contiguous() and (operand.is_cpu or operand.shape[-1] <= _WIDEST_GPU_SUM)


def channel_step(device: torch.device) -> int:
    """A softmax over channels is cut at multiples of so many positions.

    A CPU runs scalar code, which rounds in its own way, on the positions that are left at the end of a sample.
    """
    return _LANES * torch.get_num_threads() if device.type == "cpu" else _GPU_POSITIONS


def is_channel_softmax_exact(info: OperatorInfo, grid: Grid, device: torch.device) -> bool:
    """One kernel also runs scalar code on what is left of each thread's share, so nothing may be left."""
    is_shared_out = device.type == "cpu" and info.base == UNEVEN_SOFTMAX and torch.get_num_threads() > 1
    return not (is_shared_out and grid.sample % grid.step)


@cache
def weighs_before_adding(nll_loss: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether ``nll_loss`` rounds each weighted term, where a fused multiply-add would round only the sum."""
    if device.type != "cpu":
        return False
    with without_modes():
        generator = torch.Generator().manual_seed(0)
        places = (1, 1) if "2d" in str(nll_loss) else ()
        labels = torch.arange(3).view(3, *places)
        for scores, weight in torch.randn(64, 2, 3, generator=generator).to(dtype):
            weighted = nll_loss(scores.diag().view(3, 3, *places), labels, weight, 2, -100)[0]
            if weighted != nll_loss((scores * weight).diag().view(3, 3, *places), labels, None, 2, -100)[0]:
                return False
    return True


class _Kind(tuple[torch.dtype, torch.device, bool]):
    def __new__(cls, *parts: Any) -> "_Kind":
        return super().__new__(cls, parts)


@cache
def _is_same_anywhere(operator: Any, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> bool:
    """Run it on one long row, and on the same values in rows that are too short for vector code."""
    generator = torch.Generator().manual_seed(0)

    def sample(kind: _Kind) -> Tensor:
        dtype, device, has_rows = kind
        values = torch.randn(_SAMPLES if has_rows else (), generator=generator, dtype=torch.float64, device="cpu")
        return (2 * values).to(device, dtype)

    def spaced(tensor: Tensor) -> Tensor:
        return tensor.new_empty(_SAMPLES // 2, 3)[:, :2].copy_(tensor.view(-1, 2)) if tensor.dim() else tensor

    with without_modes():
        samples = map_tensors(args, sample, _Kind)
        long, short = (operator(*given, **dict(kwargs)).flatten() for given in (samples, map_tensors(samples, spaced)))
        return torch.allclose(long, short, rtol=0, atol=0, equal_nan=True)
