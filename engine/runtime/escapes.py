"""Guard the Tensor methods that read memory without calling an operator, and so would miss an absent storage."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..planning.graph import Value
from .interceptor import Interceptor
from .operators import is_plain
from .storages import storage_of


def _read(interceptor: Interceptor, value: Value) -> None:
    interceptor.ledger.acquire([value])
    interceptor.ledger.unlock([value])


def _address(interceptor: Interceptor, value: Value) -> None:
    """The caller may read or write through the address, as a hand-launched kernel does, until the next operator."""
    slot = value.payload.slot
    if slot and slot.addressable and not (value.consumers or value.recipe):
        return
    interceptor.ledger.acquire([value])
    interceptor.lingering.append(value)
    interceptor.ledger.prepare_write(value, keep_copy=True)
    interceptor.ledger.wrote(value)


def _share(interceptor: Interceptor, value: Value) -> None:
    """Another library gets the memory itself, for as long as it likes."""
    _read(interceptor, value)
    _address(interceptor, value)
    if interceptor.observer:
        interceptor.ledger.acquire([value])
        interceptor.lingering.append(value)
        interceptor.observer.before_write(value)
    interceptor.storages.pin(value)


_GUARDS = {
    "tolist": _read,
    "__repr__": _read,
    "data_ptr": _address,
    **({"const_data_ptr": _address} if hasattr(Tensor, "const_data_ptr") else {}),
    "untyped_storage": _address,
    "numpy": _share,
    "__dlpack__": _share,
}


@contextmanager
def guarded(interceptor: Interceptor) -> Iterator[None]:
    own = {name: Tensor.__dict__.get(name) for name in _GUARDS}
    for name, guard in _GUARDS.items():
        setattr(Tensor, name, _wrap(getattr(Tensor, name), guard, interceptor))
    try:
        yield
    finally:
        for name, method in own.items():
            if method is None:
                delattr(Tensor, name)
            else:
                setattr(Tensor, name, method)


def _wrap(method: Any, guard: Callable[[Interceptor, Value], None], interceptor: Interceptor) -> Any:
    @functools.wraps(method)
    def wrapper(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Other threads, such as a data loader's, have no mode and only tensors of their own.
        if not interceptor.busy and torch._C._len_torch_dispatch_stack() and (value := _find(interceptor, tensor)):
            with interceptor.paused():
                guard(interceptor, value)
            if interceptor.observer:
                interceptor.observer.escape()
        return method(tensor, *args, **kwargs)

    return wrapper


def _find(interceptor: Interceptor, tensor: Tensor) -> Value | None:
    if interceptor.is_forked or torch.nn.parameter.is_lazy(tensor) or not is_plain(tensor):
        return None
    return interceptor.storages.find(storage_of(tensor))
