"""Step out of the modes that see torch functions and operators, and back in."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from .tensors import storage_of

# What a function mode is given when code asks how a tensor is stored.
STORAGE_QUERIES = frozenset({Tensor.layout.__get__, Tensor.is_nested.__get__, storage_of})  # type: ignore[attr-defined]
without_subclass_functions = torch._C.DisableTorchFunctionSubclass


def off_the_stack(mode: TorchFunctionMode) -> AbstractContextManager[Any]:
    """Take a function mode off the stack for a block, if it is the top one."""
    return _pop_mode_temporarily() if _get_current_function_mode() is mode else nullcontext()


def without_transforms() -> AbstractContextManager[Any]:
    """Inside ``torch.func.grad`` or ``jvp``, each new tensor is otherwise a wrapper that has no storage."""
    return torch._C._DisableFuncTorch()


def are_modes_bypassed() -> bool:
    """Whether this is inside ``dispatch.without_modes``."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


def dispatching_as_now() -> Callable[[], AbstractContextManager[Any]]:
    """A way to return, for a block, to what the dispatcher now includes and bypasses."""
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return partial(torch._C._ForceDispatchKeyGuard, *keys)
