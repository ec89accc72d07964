"""A quick stand-in, for dry runs, for half-precision matrix products on a CPU that has no such arithmetic.

PyTorch's own kernel is then up to a hundred times slower than float32's, and tracing GPT-2 would take minutes.
The stand-in agrees with it to rounding, and the real kernel is measured on a few rows.
"""

from functools import cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..compat.kernel_settings import native_half_types
from ..memory.device import Device
from .estimates import Estimate
from .operators import OperatorInfo, is_plain

_SMALLEST = 2**26  # multiplications
_TILE = 512
_TILES_BYTES = 4 * 4 * _TILE**2
_SAMPLED_SHARE = 16


def is_emulated(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if info.name not in ("aten.mm.default", "aten.addmm.default") or kwargs or not all(map(is_plain, args)):
        return False
    left, right = args[-2:]
    is_valid = left.dim() == right.dim() == 2 and left.shape[1] == len(right) and left.dtype == right.dtype
    return is_valid and left.is_cpu and left.dtype in _emulated_types() and len(left) * right.numel() >= _SMALLEST


def stand_in(info: OperatorInfo, args: tuple[Tensor, ...], estimate: Estimate, device: Device) -> Tensor:
    *bias, left, right = args
    bias = [term.expand(len(left), right.shape[1]) for term in bias]
    if estimate.seconds is None:
        rows = max(len(left) // _SAMPLED_SHARE, 1)
        sample = partial(info.func, *(term[:rows] for term in (*bias, left)), right)
        (_, seconds), hidden = device.probed(partial(device.timed, sample))
        estimate.seconds = seconds * len(left) / rows
        if hidden is not None:
            estimate.workspace = min(hidden * len(left) // rows, estimate.workspace)
        estimate.workspace = max(estimate.workspace, _TILES_BYTES)
    result = left.new_empty(len(left), right.shape[1])
    for down, across in product(_tiles(len(left)), _tiles(right.shape[1])):
        total = bias[0][down, across].float() if bias else torch.zeros_like(result[down, across], dtype=torch.float32)
        for inner in _tiles(len(right)):
            total.addmm_(left[down, inner].float(), right[inner, across].float())
        result[down, across] = total
    return result


def _tiles(length: int) -> list[slice]:
    return [slice(start, start + _TILE) for start in range(0, length, _TILE)]


@cache
def _emulated_types() -> list[torch.dtype]:
    return [dtype for dtype in (torch.float16, torch.bfloat16) if dtype not in native_half_types()]
