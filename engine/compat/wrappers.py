"""Tensors that have a shape and no memory, and handle their operators themselves."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor

from .dispatch import without_autocast, without_modes


class Wrapper(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment, unused-ignore]

    @classmethod
    def like(cls, meta: Tensor, device: torch.device) -> Self:
        """With the type, the strides and the storage's size of a tensor on the meta device."""
        return Tensor._make_wrapper_subclass(  # type: ignore[return-value, unused-ignore]
            cls,
            meta.shape,
            strides=meta.stride(),
            storage_offset=meta.storage_offset(),
            dtype=meta.dtype,
            device=device,
            storage_size=torch._C.TensorBase.untyped_storage(meta).nbytes(),
        )

    def restride(self, like: Tensor) -> None:
        """Take another view's shape and strides, as ``transpose_`` and its like do."""
        with without_modes():
            self.as_strided_(like.shape, like.stride(), like.storage_offset())


def storing_leaf() -> Tensor | None:
    """The leaf into whose ``.grad`` autograd is about to put a tensor, if any."""
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined, unused-ignore]
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined, unused-ignore]


@cache
def is_composite(operator: Any) -> bool:
    """Whether it only calls other operators. Those such as ``linear`` reach a mode in inference mode alone."""
    keys, has = torch._C.DispatchKey, partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    if not torch._C._dispatch_has_kernel(operator.name()):
        return False
    own = (keys.CPU, keys.CUDA, keys.CompositeExplicitAutograd, keys.CompositeExplicitAutogradNonFunctional)
    return has(keys.CompositeImplicitAutograd) and not any(map(has, own))


def call_composite(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the C++ code that calls the other operators. ``decompose`` would prefer a Python one, with other bits."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@contextmanager
def as_kernel() -> Iterator[None]:
    """Call operators below autocast and autograd, as a kernel does."""
    with without_autocast(), torch._C._AutoDispatchBelowADInplaceOrView():  # type: ignore[attr-defined, unused-ignore]
        yield
