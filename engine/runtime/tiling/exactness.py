"""Which kernels give a row the same bits in a tile as in the whole. Where the build decides, a probe finds out."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...compat.dispatch import without_modes
from ...compat.row_operators import CAST
from ..operators import OperatorInfo, map_tensors

aten = torch.ops.aten

# Each rounds once or not at all, so every correct kernel gives the same bits.
_ROUNDED_ONCE = {
    *("add", "sub", "rsub", "mul", "div", "neg", "abs", "sgn", "relu", "threshold_backward", "clone", CAST),
    *("clamp", "clamp_min", "clamp_max", "hardtanh", "hardtanh_backward", "where", "masked_fill"),
    *("eq", "ne", "ge", "gt", "le", "lt", "logical_and", "logical_or", "logical_not"),
}
# A CPU runs the end of each thread's share through scalar code, which for some of these rounds in its own way.
_TRIED = {
    *("tanh", "tanh_backward", "exp", "log", "log1p", "sqrt", "pow", "sigmoid", "sigmoid_backward"),
    *("silu", "silu_backward", "gelu", "gelu_backward", "softplus", "softplus_backward"),
}
ELEMENTWISE = _ROUNDED_ONCE | _TRIED
_SAMPLES = 2**15
# Past this, a GPU shares a row's sum among blocks, whose number depends on how many rows there are.
_WIDEST_GPU_SUM = 255 * 512


def is_elementwise_exact(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    # A factor makes an addition a fused multiply-add in vector code alone.
    factor = info.argument(info.argument_names.index("alpha"), args, kwargs) if "alpha" in info.argument_names else 1
    if factor not in (None, 1, -1) or kwargs.get("rounding_mode") is not None:
        return False
    if info.base in _ROUNDED_ONCE:
        return True
    kinds = map_tensors(args, lambda tensor: _Kind(tensor.dtype, tensor.device, tensor.dim() > 0))
    return _is_same_anywhere(info.func, kinds, tuple(kwargs.items()))


def is_sum_exact(operand: Tensor) -> bool:
    """For a sum along the last dimension."""
    return operand.is_contiguous() and (operand.is_cpu or operand.shape[-1] <= _WIDEST_GPU_SUM)


@cache
def weighs_before_adding(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether ``nll_loss`` rounds each weighted term, where a fused multiply-add would round only the sum."""
    if device.type != "cpu":
        return False
    with without_modes():
        generator = torch.Generator().manual_seed(0)
        labels = torch.arange(3)
        for scores, weight in torch.randn(64, 2, 3, generator=generator).to(dtype):
            weighted = aten.nll_loss_forward(scores.diag(), labels, weight, 2, -100)[0]
            if weighted != aten.nll_loss_forward((scores * weight).diag(), labels, None, 2, -100)[0]:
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
