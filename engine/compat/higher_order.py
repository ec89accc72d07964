"""Let operators that take functions, such as ``torch.cond`` and ``flex_attention``, run under a dispatch hook.

They are dispatched in Python, by tables that know neither our key nor our mode.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch._ops import HigherOrderOperator

from .dispatch import HOOK_KEY, modes_popped
from .dispatch_hooks import is_mode_hook_on_top
from .patching import replaced

_BELOW_AUTOGRAD = (torch._C.DispatchKey.Python, torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)


def higher_order_operators_allowed(call_whole: Callable[..., Any]) -> AbstractContextManager[None]:
    """Under a key, the hook sees the operators inside.

    They refuse to run under a mode, so there each is run unseen, by ``call_whole(function, *args, **kwargs)``.
    """
    own, call = HigherOrderOperator.dispatch, HigherOrderOperator.__call__

    def unseen(operator: HigherOrderOperator, /, *args: Any, **kwargs: Any) -> Any:
        with modes_popped():
            return call(operator, *args, **kwargs)

    def dispatch(operator: HigherOrderOperator, key: Any, /, *args: Any, **kwargs: Any) -> Any:
        if key == HOOK_KEY:
            operator.fallthrough(key)
            return call(operator, *args, **kwargs)
        if key in _BELOW_AUTOGRAD and is_mode_hook_on_top():
            return call_whole(partial(unseen, operator), *args, **kwargs)
        return own(operator, key, *args, **kwargs)

    return replaced(HigherOrderOperator, {"dispatch": dispatch})
