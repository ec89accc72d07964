"""The switches that a kernel's result depends on, and that a model may flip around a part of its forward."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from .dispatch import without_modes

_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.is_grad_enabled, torch._C._set_grad_enabled),  # Only then does the CPU's LSTM return its workspace.
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
    (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
    (torch._C._get_cudnn_benchmark, torch._C._set_cudnn_benchmark),
    (torch._C._get_cudnn_deterministic, torch._C._set_cudnn_deterministic),
    *(
        (partial(torch._C._get_fp32_precision_getter, *key), partial(torch._C._set_fp32_precision_setter, *key))
        for key in (("mkldnn", "matmul"), ("cuda", "matmul"), ("cuda", "conv"))
    ),
    # Autocast applies to the operators that a kernel calls, unless it has cast the kernel's own arguments.
    *(
        (partial(read, device), partial(write, device))
        for device in ("cpu", "cuda")
        for read, write in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        )
    ),
]


def kernel_settings() -> list[Any]:
    return [read() for read, _ in _SETTINGS]


@contextmanager
def with_kernel_settings(settings: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for (read, write), earlier in zip(_SETTINGS, settings, strict=True):
            if (now := read()) != earlier:
                stack.callback(write, now)
                write(earlier)
        yield


def native_half_types() -> list[torch.dtype]:
    """The half-precision types that this CPU has matrix arithmetic for."""
    if not torch.backends.mkldnn.is_available():
        return []
    with without_modes():
        native = {
            torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
            torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        }
    return [dtype for dtype, is_native in native.items() if is_native]
