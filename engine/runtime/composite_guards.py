"""Guard the torch functions that call several operators, and between those use their tensors' memory directly."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..compat.operator_traits import DIRECT_COMPOSITES
from ..compat.patching import replaced
from ..compat.tensors import storage_of
from ..residency.graph import Value
from .interceptor import Interceptor
from .operators import is_plain, tensors_in


@contextmanager
def composites_guarded(interceptor: Interceptor) -> Iterator[None]:
    functions, methods = (
        {name: _holding(getattr(owner, name), interceptor) for name in DIRECT_COMPOSITES} for owner in (torch, Tensor)
    )
    with replaced(torch, functions), replaced(Tensor, methods):
        yield


def _holding(function: Callable[..., Any], interceptor: Interceptor) -> Callable[..., Any]:
    """Whatever its operators read or make stays resident until it returns."""

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if not interceptor.is_watching:
            return function(*args, **kwargs)
        tap, handler = interceptor.tap, interceptor.tap.handler
        held: list[Value] = []

        def hold_after(func: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
            result = handler(func, inputs, options)
            with interceptor.paused():
                found = (interceptor.storages.find(storage_of(t)) for t in tensors_in((inputs, result)) if is_plain(t))
                interceptor.ledger.acquire(values := list(filter(None, found)))
                held.extend(values)
            return result

        tap.handler = hold_after
        try:
            return function(*args, **kwargs)
        finally:
            tap.handler = handler
            interceptor.ledger.unlock(held)

    return guarded
