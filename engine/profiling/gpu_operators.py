"""Have a pass on the CPU call the operators that a GPU would, for a plan that is made by shapes.

The results mean nothing, and none is used: only what is allocated, saved for backward and computed matters.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# A GPU's autocast runs these in float32, and the CPU's does not.
_IN_FLOAT32 = {
    *("layer_norm", "group_norm", "softmax", "log_softmax", "softplus", "normalize", "cosine_similarity"),
    *("pow", "__pow__", "exp", "expm1", "log", "log1p", "log2", "log10", "rsqrt", "reciprocal", "tan"),
    *("sum", "cumsum", "cumprod", "norm", "logsumexp"),
}
_HALVES = (torch.float16, torch.bfloat16)


class GpuOperators(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in _IN_FLOAT32 and torch.is_autocast_enabled("cpu"):
            args = tuple(item.float() if isinstance(item, Tensor) and item.dtype in _HALVES else item for item in args)
        return _STAND_INS.get(func, func)(*args, **(kwargs or {}))


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """One kernel, which saves a byte for each element. The CPU saves a mask of the input's own type."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return F.dropout(input, p, training, inplace)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """A GPU drops out inside its fused kernel, where the CPU would write out every score."""
    return F.scaled_dot_product_attention(query, key, value, attn_mask, 0.0, *args, **kwargs)


_STAND_INS: dict[Any, Callable[..., Tensor]] = {F.dropout: _dropout, F.scaled_dot_product_attention: _attention}
