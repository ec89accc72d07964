"""Cut a tensor into views that are small enough to copy within any budget."""

from collections.abc import Iterator

from torch import Tensor

from ..spec.budget import MIB

PIECE_BYTES = MIB


def byte_size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def pieces(tensor: Tensor, limit: int = PIECE_BYTES) -> Iterator[Tensor]:
    """Views of at most ``limit`` bytes that cover the tensor in row-major order, whatever its strides."""
    if byte_size(tensor) <= limit:
        yield tensor
    elif len(tensor) == 1:
        yield from pieces(tensor[0], limit)
    else:
        rows = max(1, limit // (byte_size(tensor) // len(tensor)))
        for start in range(0, len(tensor), rows):
            yield from pieces(tensor[start : start + rows], limit)
