"""Keep tensors resident for composite operators, such as ``quantile``, that read them directly in C++."""

import weakref
from contextlib import AbstractContextManager
from typing import Any

from ..compat.composites import around_direct_composites
from ..compat.tensors import storage_of
from ..compat.wrappers import call_composite
from ..residency.graph import Value
from .interceptor import Interceptor
from .operators import is_plain, tensors_in


def composites_guarded(interceptor: Interceptor) -> AbstractContextManager[None]:
    reference = weakref.ref(interceptor)  # PyTorch keeps a kernel alive after it is unregistered.

    def guard(func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (interceptor := reference()) and interceptor.is_watching:
            return _holding(interceptor, func, args, kwargs)
        return call_composite(func, args, kwargs)

    return around_direct_composites(guard)


def _holding(interceptor: Interceptor, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Its arguments, and whatever its operators make, stay resident until it returns."""
    interceptor.end_launch()
    hook, handler, storages = interceptor.hook, interceptor.hook.handler, interceptor.storages
    held: list[Value] = []

    def hold(items: Any) -> None:
        with interceptor.paused():
            values = [value for t in tensors_in(items) if is_plain(t) and (value := storages.find(storage_of(t)))]
            interceptor.ledger.acquire(values)
            held.extend(values)

    def hold_after(*call: Any) -> Any:
        hold(result := handler(*call))
        return result

    hook.handler = hold_after
    try:
        hold((*args, *kwargs.values()))
        return call_composite(func, args, kwargs)
    finally:
        hook.handler = handler
        interceptor.ledger.unlock(held)
