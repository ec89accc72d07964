"""PyTorch's dispatcher: modes that see every operator, and ways to work unseen by them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .patching import replaced, shadowed

_KEYS = (torch._C.DispatchKey.Python, torch._C.DispatchKey.PythonTLSSnapshot)
PLAIN_TYPES = (Tensor,)  # what a mode is told of the arguments of `detach`, though none is of a subclass

# Context managers. They are classes of PyTorch's own, which cost less to enter than a wrapper would.
without_modes = torch._C._DisableTorchDispatch
without_autocast = torch._C._DisableAutocast
without_torch_function = torch._C.DisableTorchFunction


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The wrapper that hides a mode from the compiler would cost more than the mode itself.
        return False


def dispatching_to(mode: DispatchMode, function: Callable[..., Any]) -> AbstractContextManager[None]:
    """Have PyTorch call a function in place of a mode's own method. It looks that up on the object, at each call."""
    return shadowed(mode, "__torch_dispatch__", MethodType(function, mode))


def schema_of(operator: Any) -> Any:
    return operator._schema


def kernel_of(operator: Any) -> Callable[..., Any]:
    """What calling the operator calls, with one Python frame fewer."""
    return operator._op if type(operator) is torch._ops.OpOverload else operator


def has_own_dispatch(types: Any) -> bool:
    """Whether a tensor subclass among an operator's arguments handles operators itself."""
    return types != PLAIN_TYPES and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types)


def is_any_mode_on() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def count_modes() -> int:
    return torch._C._len_torch_dispatch_stack()


def is_inside_backward() -> bool:
    """Whether autograd's engine has called what runs now, be it to run a forward again."""
    return torch._C._current_graph_task_id() != -1


def is_in_backward() -> bool:
    """Whether autograd is computing gradients, and not running a forward again or building a graph of its own."""
    return torch._C._current_graph_task_id() != -1 and not torch.is_grad_enabled()


def call_unseen(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with without_modes():
        return kernel_of(func)(*args, **kwargs)


class _PassThrough(DispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return NotImplemented if has_own_dispatch(types) else call_unseen(func, args, kwargs or {})


@contextmanager
def uncalled(mode: DispatchMode, on_other_mode: Callable[[], None]) -> Iterator[None]:
    """Have a mode on the stack, and the dispatcher not call it until ``call_modes``.

    Some of PyTorch's formulas (the gradient of ``prod``, for one) take another route while any mode is on, and round
    differently there. This runs at plain speed, and still to the same bits as under the mode.
    """
    enter = TorchDispatchMode.__enter__

    def entering(other: TorchDispatchMode) -> Any:
        on_other_mode()  # It would not be called either.
        return enter(other)

    # `detach` calls the top mode directly, taking it off the stack meanwhile. Putting it back on an empty stack
    # would switch dispatch on again, hence the one below.
    with _PassThrough(), mode, replaced(TorchDispatchMode, {"__enter__": entering}):
        _include_keys(False)
        yield


def call_modes() -> bool:
    """End what ``uncalled`` began, and say whether that lasts: backward and inference mode put the setting back."""
    _include_keys(True)
    return torch._C._current_graph_task_id() == -1 and not torch.is_inference_mode_enabled()


def _include_keys(included: bool) -> None:
    for key in _KEYS:
        torch._C._dispatch_tls_set_dispatch_key_included(key, included)
