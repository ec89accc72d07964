"""CPU tensors over the shadow that holds the card's bytes. Making one is the access whose order is checked."""

import torch
from torch import Tensor

from .. import library

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
# A kernel is below Python, and so below whatever the code under test has patched.
_storage_of, _address_of = torch._C.TensorBase.untyped_storage, torch._C.StorageBase.data_ptr
_size_of = torch._C.StorageBase.nbytes


def current_stream():
    return torch._C._cuda_getCurrentRawStream(0)


def on_host(tensor, operator_name, writes=False):
    """As in a real kernel, this raises for a storage whose address is barred."""
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return empty_like(tensor, CPU)
    storage, itemsize = _storage_of(tensor), tensor.element_size()
    address, offset, span = _address_of(storage), tensor.storage_offset() * itemsize, _extent(tensor) * itemsize
    if not address or offset + span > _size_of(storage):
        raise RuntimeError(f"CUDA error: an illegal memory access was encountered in {operator_name.decode()}")
    library.check_access(current_stream(), address + offset, span, writes, operator_name)
    shadow = torch._C._construct_storage_from_data_pointer(library.shadow_address(address), CPU, _size_of(storage))
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return view.set_(shadow, tensor.storage_offset(), tensor.shape, tensor.stride())


def to_card(tensor, operator_name):
    """A result, in memory from PyTorch's CUDA allocator. A meta tensor gives its shape and no values."""
    result = empty_like(tensor, GPU)
    view = on_host(result, operator_name, writes=True)
    if not tensor.is_meta and tensor.numel():
        flat = (_extent(tensor),), (1,)  # copy_ refuses a target whose elements overlap.
        view.as_strided(*flat).copy_(tensor.as_strided(*flat))
    return result


def empty_like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def map_tensors(function, item):
    if isinstance(item, Tensor):
        return function(item)
    return type(item)(map_tensors(function, part) for part in item) if type(item) in (list, tuple) else item


def tensors_in(item):
    if isinstance(item, Tensor):
        return [item]
    return [tensor for part in item for tensor in tensors_in(part)] if isinstance(item, list | tuple) else []


def _extent(tensor):
    """Elements from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
