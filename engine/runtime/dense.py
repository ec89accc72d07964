"""PyTorch's fused optimizers ignore strides, so a weight that is cut from a larger tensor is stepped as a copy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .operators import is_plain


def has_gaps(weight: Tensor) -> bool:
    """Whether its elements are anything but one unbroken range of its storage."""
    if not is_plain(weight) or weight.is_contiguous():
        return False
    expected = 1
    for stride, size in sorted(zip(weight.stride(), weight.shape, strict=True)):
        if size != 1 and stride != expected:
            return True
        expected *= size
    return False


@contextmanager
def without_gaps(weights: Sequence[Tensor]) -> Iterator[None]:
    originals = [weight.data for weight in weights]
    for weight in weights:
        weight.data = weight.data.contiguous()
        if weight.grad is not None and is_plain(weight.grad):
            weight.grad = weight.grad.contiguous()
    try:
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            with torch.no_grad():
                weight.data = original.copy_(weight.data)
