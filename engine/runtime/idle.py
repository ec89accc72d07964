"""Run at plain speed, and still to the same bits as under the runtime.

Some of PyTorch's formulas (the gradient of ``prod``, for one) take another route while any dispatch mode is on,
and round differently there. So a mode stays on the stack, and the dispatcher is told not to call it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .interceptor import PlainMode, has_own_dispatch

_KEYS = (torch._C.DispatchKey.Python, torch._C.DispatchKey.PythonTLSSnapshot)


class _PassThrough(PlainMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if has_own_dispatch(types):
            return NotImplemented
        with torch._C._DisableTorchDispatch():
            return func(*args, **(kwargs or {}))


@contextmanager
def idle() -> Iterator[None]:
    # `detach` calls the top mode directly, taking it off the stack meanwhile. Putting it back on an empty stack
    # would switch dispatch on again, hence the second one.
    with _PassThrough(), _PassThrough():
        for key in _KEYS:
            torch._C._dispatch_tls_set_dispatch_key_included(key, False)
        yield
