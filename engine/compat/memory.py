"""A storage's memory and the allocators behind it: repointing, barring, settings and caches."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

# Torch 2.11 has neither.
CAN_SWAP = hasattr(UntypedStorage, "_swap_data_ptr_")
CAN_BAR = hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg")


def swap(first: UntypedStorage, second: UntypedStorage) -> None:
    """Exchange the memory of two storages, without a copy."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined, unused-ignore]


def hollow(nbytes: int, device: torch.device) -> UntypedStorage:
    """A storage that has a size and no memory."""
    return torch._C._construct_storage_from_data_pointer(0, device, nbytes)  # type: ignore[return-value, unused-ignore]


def bar_access(storage: UntypedStorage, error: str | None) -> None:
    """Have a read of a freed storage raise this error, where it would follow a null pointer; None lifts the bar."""
    if CAN_BAR and error:
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, error)
    elif CAN_BAR:
        torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)  # type: ignore[attr-defined, unused-ignore]


def bar_address(meta: Tensor) -> None:
    """Have ``data_ptr`` raise for a tensor on the meta device. A foreign kernel would follow its null pointer."""
    torch._C._set_throw_on_mutable_data_ptr(meta)  # type: ignore[attr-defined, unused-ignore]


def allocator_settings() -> str | None:
    """The GPU allocator's settings, or None where torch does not tell."""
    read = getattr(torch._C, "_accelerator_getAllocatorSettings", None)
    return str(read()) if read else None


def set_allocator_settings(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)


def release_pinned_cache() -> None:
    """PyTorch keeps pinned memory locked after its tensors are gone, for the next request."""
    getattr(torch.accelerator, "empty_host_cache", _empty_host_cache)()


def _empty_host_cache() -> None:
    torch._C._host_emptyCache()


def convolution_backend(image: Tensor, weight: Tensor, options: tuple[Any, ...]) -> str:
    """The name of the kernel that ``aten.convolution`` would pick. ``options`` are its arguments after the bias."""
    return str(torch._C._select_conv_backend(image, weight, None, *options).name)  # type: ignore[attr-defined, unused-ignore]


def set_compiler_memory_budget(share: float) -> None:
    """The share of its activations that a model under ``torch.compile`` keeps, which the benchmarks compare with."""
    from torch._functorch import config

    config.activation_memory_budget = share


def current_stream_handle(index: int) -> int:
    """Many times faster than ``torch.cuda.current_stream``."""
    return torch._C._cuda_getCurrentRawStream(index)
