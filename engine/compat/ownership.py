"""Whose memory a tensor uses, and who holds the tensor."""

import torch
from torch import Tensor, UntypedStorage

from .tensors import storage_of


def owns_storage(tensor: Tensor) -> bool:
    """False inside ``vmap`` or ``grad``, for one, where asking for the storage raises."""
    return torch._C._has_storage(tensor)


def storage_key(tensor: Tensor) -> int:
    """Equal for tensors over one storage, also while that has no memory and so no address."""
    return storage_of(tensor)._cdata


def count_views(storage: UntypedStorage) -> int:
    """How many tensors use a storage, those that only autograd holds included. A NumPy array over it holds one."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # The Python object counts too.


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_held_by_cpp(tensor: Tensor) -> bool:
    """As by a view of it, or by autograd."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def has_unknown_holder(tensor: Tensor) -> bool:
    """Whether C++ holds it, and neither a view nor an autograd graph or DDP can be what does."""
    holders = tensor._use_count()  # type: ignore[attr-defined]
    if holders <= count_views(storage_of(tensor)):
        return False
    if not (tensor.requires_grad and tensor.is_leaf) or torch.is_inference_mode_enabled():
        return True
    edge = torch.autograd.graph.get_gradient_edge(tensor)  # It makes the leaf's node, unless a graph has one already.
    return bool(edge) and tensor._use_count() > holders  # type: ignore[attr-defined]


def count_holders(tensor: Tensor) -> int:
    """It rises when C++ keeps the tensor, or another over its storage."""
    return tensor._use_count() + count_views(storage_of(tensor))  # type: ignore[attr-defined]
