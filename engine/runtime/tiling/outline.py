"""Enough about an operator to tell whether it starts a chain, found much faster than by its shape function."""

from enum import Enum, auto
from itertools import cycle
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat.row_operators import CAST, SOFTMAX_GRADIENTS, SOFTMAXES
from ..operators import OperatorInfo
from ..workspace import convolution_workspace

NORMALIZING = {*SOFTMAXES, "logsumexp"}
SOFTMAX_LIKE = {*NORMALIZING, *SOFTMAX_GRADIENTS, "log_softmax", "softmax", "cross_entropy_loss"}
# A product widens or narrows its rows if one side of its weight is this many times the other.
MUCH = 1.5


class Kind(Enum):
    PRODUCT = auto()
    CONVOLUTION = auto()  # or its gradients
    SOFTMAX = auto()  # or its gradient
    OTHER = auto()


# Run whole, a chain needs room for this many float32 tensors of its size. A block has several casts, as in its norms
# and adapters, and recomputing it brings back what all of them have saved.
_AT_ONCE = {Kind.PRODUCT: 5, Kind.OTHER: 8}


Key = tuple[Kind, Any]  # with the width of the rows, or the shape of a convolution's weight


class Outline(NamedTuple):
    kind: Kind
    shape: tuple[int, ...]  # of its result
    dim: int | None = -1  # along which its rows lie, from the end; None if that may be its last or its channels
    # If tiles would spare memory even with no softmax to follow: what it is known by in any batch, and the bytes that
    # it needs without them.
    key: Key | None = None
    need: int = 0


def outline_of(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outline | None:
    base, tensors = info.base, [item for item in args if isinstance(item, Tensor) and not item.is_nested and item.dim()]
    if base in ("new_zeros", "slice_backward"):
        return Outline(Kind.OTHER, tuple(args[1]), None if base == "new_zeros" else -1)
    if not tensors or any(tensor.layout is not torch.strided for tensor in tensors):
        return None
    if base in ("mm", "addmm", "matmul", "linear") and len(tensors) > 1:
        left, width = (tensors[0], len(tensors[1])) if base == "linear" else (tensors[-2], tensors[-1].shape[-1])
        # A weight's gradient has its left operand transposed.
        widens = width >= MUCH * left.shape[-1] and left.stride(-1) == 1
        return _sized(Kind.PRODUCT, (*left.shape[:-1], width), -1, widens)
    if base in ("convolution", "convolution_backward"):
        return _convolution(args, base == "convolution")
    largest = max(tensors, key=Tensor.numel)
    shape = tuple(largest.shape)
    if base in SOFTMAX_LIKE or base.startswith("nll_loss"):
        given = dict(zip(info.argument_names, args, strict=False)) | kwargs
        dim = dims[0] if isinstance(dims := given.get("dim", 1), list | tuple) and dims else dims
        kind = Kind.SOFTMAX if base in SOFTMAX_LIKE else Kind.OTHER
        return Outline(kind, shape, dim % len(shape) - len(shape)) if isinstance(dim, int) else None
    dtype = next((item for item in (*args, *kwargs.values()) if isinstance(item, torch.dtype)), largest.dtype)
    widens = base in (CAST, "to") and dtype.is_floating_point and dtype.itemsize > largest.element_size() > 1
    widens |= largest.stride(-1) == 0 and shape[-1] > 1  # as the gradient of a mean does
    is_permuted = not (largest.is_contiguous() or 0 in largest.stride())
    return _sized(Kind.OTHER, shape, innermost(largest) if is_permuted else None, widens)


def innermost(tensor: Tensor, stride: int = 1) -> int:
    """The dimension with this stride, from the end, or else the last."""
    dims = range(-1, -tensor.dim() - 1, -1)
    return next((dim for dim in dims if tensor.stride(dim) == stride and tensor.shape[dim] > 1), -1)


def _sized(kind: Kind, shape: tuple[int, ...], dim: int | None, widens: bool) -> Outline:
    return (
        Outline(kind, shape, dim, (kind, shape[dim or -1]), _AT_ONCE[kind] * 4 * prod(shape))
        if widens
        else Outline(kind, shape, dim)
    )


def _convolution(args: tuple[Any, ...], is_forward: bool) -> Outline | None:
    """The same for a convolution and for its gradients, which need the more."""
    image, weight, _, *options = args[:9] if is_forward else args[1:10]
    if image.dim() != weight.dim() or image.dim() < 3 or not weight.numel():
        return None
    stride, _, _, is_transposed, _, groups = options
    try:
        sizes = [n * step if is_transposed else -(-n // step) for n, step in zip(image.shape[2:], cycle(stride))]
        shape = len(image), weight.shape[1] * groups if is_transposed else len(weight), *sizes
        result = prod(shape) * image.element_size()
        workspace = convolution_workspace(image, weight, tuple(options), result, True) if image.is_cpu else 0
    except (RuntimeError, ZeroDivisionError):  # The kernel will say what is wrong with its arguments.
        return None
    need = 2 * (image.nbytes + result + max(workspace, image.nbytes + result))
    return Outline(Kind.CONVOLUTION, shape, 1 - len(shape), (Kind.CONVOLUTION, tuple(weight.shape)), need)
