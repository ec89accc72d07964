"""PyTorch's dispatcher: modes that see every operator, and ways to work unseen by them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

Function = TypeVar("Function", bound=Callable[..., Any])

# PyTorch sets this key aside for fake tensors written in C++, and has no kernel on it.
HOOK_KEY: Any = torch._C._parse_dispatch_key("Fake")
_KEY, _Keys = torch._C.DispatchKey, torch._C.DispatchKeySet
_SEEING = _Keys(HOOK_KEY).add(_KEY.Python).add(_KEY.PythonTLSSnapshot).add(_KEY.PreDispatch)
# A key is a bit, and higher ones come first.
_ABOVE_PYTHON = _Keys.from_raw_repr(torch._C._dispatch_keyset_full().raw_repr() & -2 * _Keys(_KEY.Python).raw_repr())
_PLAIN_TYPES = (Tensor,)  # what a mode is told of the arguments of `detach`, though none is of a subclass

# Context managers. They are classes of PyTorch's own, which cost less to enter than a wrapper would.
without_modes = partial(torch._C._ExcludeDispatchKeyGuard, _SEEING)  # hides operators from our hook and subclasses too
kernels_only = partial(torch._C._ExcludeDispatchKeyGuard, _ABOVE_PYTHON)  # no autograd, autocast or vmap
without_autocast = torch._C._DisableAutocast
without_torch_function = torch._C.DisableTorchFunction


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The wrapper that hides a mode from the compiler would cost more than the mode itself.
        return False


def never_compiled(function: Function) -> Function:
    """Dynamo skips it and whatever it calls. Unlike ``torch.compiler.disable``, this costs a call nothing."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def schema_of(operator: Any) -> Any:
    return operator._schema


def parse_schema(text: str) -> Any:
    return torch._C.parse_schema(text)


def kernel_of(operator: Any) -> Callable[..., Any]:
    """What calling the operator calls, with one Python frame fewer."""
    return operator._op if type(operator) is torch._ops.OpOverload else operator


def has_own_dispatch(types: Any) -> bool:
    """Whether a tensor subclass among an operator's arguments handles operators itself."""
    return types != _PLAIN_TYPES and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types)


def count_modes() -> int:
    return torch._C._len_torch_dispatch_stack()


@contextmanager
def modes_popped() -> Iterator[None]:
    """Unlike ``without_modes``, this leaves tensor subclasses and a hook on a key at work."""
    with torch._C._PreserveDispatchKeyGuard():
        modes = [_pop_mode() for _ in range(count_modes())]
        try:
            yield
        finally:
            for mode in reversed(modes):
                _push_mode(mode)


def is_inside_backward() -> bool:
    """Whether autograd's engine has called what runs now, be it to run a forward again."""
    return torch._C._current_graph_task_id() != -1


def is_in_backward() -> bool:
    """Whether autograd is computing gradients, and not running a forward again or building a graph of its own."""
    return torch._C._current_graph_task_id() != -1 and not torch.is_grad_enabled()


def call_unseen(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with without_modes():
        return kernel_of(func)(*args, **kwargs)
