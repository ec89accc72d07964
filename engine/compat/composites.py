"""The composite operators that read or fill a CPU tensor by its address, where no dispatch hook sees it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

_DIRECT = (
    *((name, overload) for name in ("quantile", "nanquantile") for overload in ("", "out", "scalar", "scalar_out")),
    ("ctc_loss", "Tensor"),
    ("ctc_loss", "IntList"),
    ("tensor_split", "tensor_indices_or_sections"),
)


@contextmanager
def around_direct_composites(kernel: Callable[..., object]) -> Iterator[None]:
    """Have each call of one go to ``kernel(operator, *args, **kwargs)``, before autograd."""
    library = torch._C._dispatch_library("IMPL", "aten", "")
    try:
        for name, overload in _DIRECT:
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            library.impl(operator.name(), torch._C.DispatchKey.AutogradCPU, partial(kernel, operator))
        yield
    finally:
        library.reset()
