"""Have a pass on the CPU call the operators that a GPU would, for a plan that is made by shapes.

The results mean nothing, and none is used: only what is allocated, saved for backward and computed matters.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ..runtime.operators import map_tensors
from ..spec.cards import Card

# A GPU's autocast runs these in float32, and the CPU's does not.
_IN_FLOAT32 = {
    *("layer_norm", "group_norm", "softmax", "log_softmax", "softplus", "normalize", "cosine_similarity"),
    *("pow", "__pow__", "exp", "expm1", "log", "log1p", "log2", "log10", "rsqrt", "reciprocal", "tan"),
    *("sum", "cumsum", "cumprod", "norm", "logsumexp"),
}
_HALVES = (torch.float16, torch.bfloat16)


class GpuOperators(TorchFunctionMode):
    def __init__(self, card: Card | None) -> None:
        super().__init__()
        has_bfloat16 = card is None or card.is_ampere_or_later
        self._stand_ins: dict[Any, Callable[..., Tensor]] = {
            F.dropout: _dropout,
            F.scaled_dot_product_attention: _attention if has_bfloat16 else _attention_before_ampere,
        }

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _IN_FLOAT32 and torch.is_autocast_enabled("cpu"):
            args, kwargs = map_tensors((args, kwargs), lambda t: t.float() if t.dtype in _HALVES else t)
        return self._stand_ins.get(func, func)(*args, **kwargs)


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


def _attention_before_ampere(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """No fused kernel takes bfloat16 there, so PyTorch writes out every score."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    if dtype is not torch.bfloat16:
        return _attention(query, *args, **kwargs)
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, *args, **kwargs)
