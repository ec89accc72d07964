"""The squared norm of a gradient, accurately and without a copy of it.

``(g * g).sum()`` allocates a second gradient and overflows in float16. One ``vector_norm`` over millions of float32
values loses digits, and the bits of a BLAS dot product depend on threads and alignment. So this takes the norms of
short rows, each of which one thread adds up in a fixed order, and combines those in float64.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..compat.gradient_kinds import uncoalesced_parts

_ROW = 2**12
_COPIED_ELEMENTS = 2**18  # per piece, where the piece must be widened or gathered first
_VIEWED_ELEMENTS = 2**28  # per piece otherwise: only a number per row is allocated


def squared_norm(tensor: Tensor) -> Tensor:
    """The sum of squares as a float64 scalar on the tensor's device; ``float()`` it when the host needs the value.

    Scratch memory is about 2 MiB at most. A sparse tensor with repeated indices also needs its indices sorted.
    """
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.layout == torch.strided and tensor.numel() <= _ROW:
        return _widened_norm(tensor, torch.float64).square_()
    squares = [_sum_squares(piece) for piece in _pieces(tensor)]
    return sum(squares[1:], squares[0])


def _widened_norm(tensor: Tensor, dtype: torch.dtype, dim: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(tensor, dim=dim, dtype=torch.promote_types(tensor.dtype, dtype))


def _sum_squares(flat: Tensor) -> Tensor:
    """``flat`` is whole rows, or less than one."""
    if flat.numel() > _ROW:
        flat = _widened_norm(flat.view(-1, _ROW), torch.float32, dim=1)
    return _widened_norm(flat, torch.float64).square_()


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Flat pieces that hold each value once."""
    if tensor.is_sparse and not tensor.is_coalesced():
        yield from _coalesced_pieces(tensor)
    elif tensor.layout != torch.strided:
        yield from _pieces(tensor.values())
    elif tensor.is_contiguous():
        yield from _flat_pieces(tensor.view(-1))
    else:
        yield from _strided_pieces(tensor)


def _flat_pieces(flat: Tensor) -> Iterator[Tensor]:
    size = flat.numel()
    whole = size - size % _ROW
    widened = flat.is_cpu and torch.promote_types(flat.dtype, torch.float32) != flat.dtype
    step = _COPIED_ELEMENTS if widened else _VIEWED_ELEMENTS
    for start in range(0, whole, step):
        yield flat[start : min(start + step, whole)]
    if whole < size or not size:
        yield flat[whole:]


def _strided_pieces(tensor: Tensor) -> Iterator[Tensor]:
    # In memory order, a transposed or channels-last tensor is contiguous.
    tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if tensor.is_contiguous() or tensor.numel() <= _COPIED_ELEMENTS:
        yield from _pieces(tensor.contiguous())
    else:
        longest = max(range(tensor.dim()), key=tensor.size)
        for half in tensor.chunk(2, longest):
            yield from _strided_pieces(half)


def _coalesced_pieces(tensor: Tensor) -> Iterator[Tensor]:
    """An embedding's gradient lists a row once per use. The copies must be added up before they are squared."""
    indices, values = uncoalesced_parts(tensor)
    values = values.flatten(1) if values.dim() > 1 else values.unsqueeze(1)
    for columns in values.split(max(1, _COPIED_ELEMENTS // 2 // max(1, len(values))), dim=1):
        shape = (*tensor.shape[: len(indices)], columns.shape[1])
        wide = columns.to(torch.promote_types(columns.dtype, torch.float32))
        yield from _pieces(torch.sparse_coo_tensor(indices, wide, shape, check_invariants=False).coalesce().values())
