"""The graph that autograd builds: the hooks on its tensors, and where it cannot be cut."""

from typing import Any

import torch
from torch import Tensor


def gradient_hooks(tensor: Tensor) -> dict[int, Any] | None:
    """The table that ``register_hook`` fills. Its first call makes it."""
    return tensor._backward_hooks


def accumulation_hooks(tensor: Tensor) -> dict[int, Any] | None:
    """The table that ``register_post_accumulate_grad_hook`` fills. Its first call makes it."""
    return tensor._post_accumulate_grad_hooks


def is_in_custom_function() -> bool:
    """Forward-mode gradients are off only inside the forward of an ``autograd.Function``."""
    return not torch._C._is_fwd_grad_enabled()


def is_checkpoint_anchor(tensor: Tensor) -> bool:
    """On torch 2.11 a checkpoint keeps its inputs in the history of an empty tensor."""
    return hasattr(tensor.grad_fn, "get_args") and tensor.numel() == 0
