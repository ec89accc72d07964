"""What a tensor is made of: its storage, its version, and the tensors inside a wrapper subclass or a container."""

from collections.abc import Iterator

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

_PLAIN_DISPATCH = Tensor.__torch_dispatch__
# This and ``address_of`` are the base classes' own, since the public ones are wrapped while the runtime is on.
storage_of = torch._C.TensorBase.untyped_storage


def address_of(storage: UntypedStorage) -> int:
    return torch._C.StorageBase.data_ptr(storage)  # type: ignore[attr-defined, unused-ignore]


def version_of(tensor: Tensor) -> int:
    """It rises with each in-place write."""
    return tensor._version


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it is autograd's stand-in for zeros, whose storage has a size and no memory."""
    return tensor._is_zerotensor()


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a subclass that runs operators itself, on tensors inside it, as a quantized weight does."""
    return type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH


def sparse_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """The indices and the values of a sparse tensor; nothing for any other."""
    if (layout := tensor.layout) is torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    if layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return ()


def inner_tensors(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors that hold the bytes: those inside a wrapper, or else the tensor itself."""
    if not is_wrapper(tensor):
        yield tensor
        return
    flatten = getattr(tensor, "__tensor_flatten__", None)
    parts = [getattr(tensor, name) for name in flatten()[0]] if flatten else tree_leaves(vars(tensor))
    for part in parts:
        if isinstance(part, Tensor):
            yield from inner_tensors(part)


def exchange(first: Tensor, second: Tensor) -> None:
    """Make each Python object the other tensor. ``torch.utils.swap_tensors`` refuses one that autograd has saved."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    torch._C._swap_tensor_impl(first, second)  # type: ignore[attr-defined, unused-ignore]
