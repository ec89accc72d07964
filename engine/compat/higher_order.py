"""Operators that take functions, such as ``torch.cond`` and ``flex_attention``, which only run compiled."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch._ops import HigherOrderOperator

from .patching import replaced


def noticing_higher_order_operators(notice: Callable[[str], None]) -> AbstractContextManager[None]:
    """``notice`` gets each one's name before it runs."""
    call = HigherOrderOperator.__call__

    def noticed(operator: HigherOrderOperator, /, *args: Any, **kwargs: Any) -> Any:
        notice(operator.name())
        return call(operator, *args, **kwargs)

    return replaced(HigherOrderOperator, {"__call__": noticed})
