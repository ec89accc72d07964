"""The operators that do one thing to each tensor of a list. PyTorch's optimizers, clipping and scaling call them."""

from functools import cache

import torch

_FUSED_STEPS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


@cache
def fused_step_names() -> tuple[str, ...]:
    """Elementwise, in place. Their lists are the weights, the gradients, and then the state."""
    return _overloads(*_FUSED_STEPS)


@cache
def foreach_names() -> tuple[str, ...]:
    """They return nothing, or a tensor for each item."""
    return _overloads(_UNSCALE, *(name for name in dir(torch) if name.startswith("_foreach_")))


def _overloads(*names: str) -> tuple[str, ...]:
    operators = ((name, getattr(torch.ops.aten, name, None)) for name in names)
    return tuple(f"aten.{name}.{way}" for name, operator in operators if operator for way in operator.overloads())
