"""Dispatch hooks: two ways to have PyTorch's dispatcher hand each of a thread's operators to a Python function.

A fallback on a dispatch key of our own costs the least, and PyTorch computes under it as it does without. A
``TorchDispatchMode`` serves where that key is not available.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from .dispatch import (
    HOOK_KEY,
    DispatchMode,
    call_unseen,
    count_modes,
    has_own_dispatch,
    is_inside_backward,
    modes_popped,
    never_compiled,
)
from .memory import CAN_SWAP
from .modes import are_modes_bypassed
from .operator_traits import BARE_VIEWS
from .patching import replaced

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # takes an operator, its arguments and its keywords

# A view is checked against its storage's size, so an absent storage has to keep that.
HIDDEN_VIEWS = BARE_VIEWS if CAN_SWAP else frozenset()

_MODE_KEYS = (torch._C.DispatchKey.Python, torch._C.DispatchKey.PythonTLSSnapshot)
_include = torch._C._dispatch_tls_set_dispatch_key_included
_exclude = torch._C._dispatch_tls_set_dispatch_key_excluded
_is_included = torch._C._dispatch_tls_is_dispatch_key_included
_is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded


class DispatchHook(ABC):
    """The handler gets operators on plain tensors, after autograd and autocast. Its own operators are not seen."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler
        self._compiled_calls = 0  # that are under way

    @abstractmethod
    def on(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def bypassed(self, on_need: Callable[[], None]) -> AbstractContextManager[Any]:
        """Like ``on``, at plain speed and to the same bits, with no call of the handler until ``resume``."""

    def resume(self) -> bool:
        """End a bypass, and say whether that lasts: backward, inference mode and compiled calls restore the keys."""
        self._resume()
        return not (is_inside_backward() or torch.is_inference_mode_enabled() or self._compiled_calls)

    @contextmanager
    def hidden_from_dynamo(self) -> Iterator[None]:
        """Around a call of a compiled function. Operators still reach the handler, and no guard can tell."""
        self._compiled_calls += 1
        try:
            with self._as_mode():
                yield
        finally:
            self._compiled_calls -= 1

    @contextmanager
    def off(self) -> Iterator[None]:
        with modes_popped(), torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(HOOK_KEY)):
            yield

    def dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the handler as the dispatcher would, for an operator that the dispatcher does not know."""
        with torch._C._PreserveDispatchKeyGuard(), modes_popped() if count_modes() else nullcontext():
            return self._dispatch(func, args, kwargs)

    @abstractmethod
    def reentered(self) -> AbstractContextManager[Any]:
        """Within the handler: have the operators that it calls sent to it as well."""

    @abstractmethod
    def hiding_views(self) -> AbstractContextManager[Any]:
        """Keep ``HIDDEN_VIEWS`` from the handler."""

    @abstractmethod
    def is_on(self) -> bool:
        """Whether it is on for this thread, and this is outside the handler. A bypassed hook may say either."""

    @abstractmethod
    def may_switch(self, is_on: bool) -> bool:
        """Whether it can now be switched off, if ``is_on``, or else on until further notice."""

    @abstractmethod
    def _resume(self) -> None: ...

    def _as_mode(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.handler(func, args, kwargs)


class KeyHook(DispatchHook):
    """A fallback on a key just below ``Python``. So modes and subclasses run first, and what they call comes here."""

    def on(self) -> AbstractContextManager[Any]:
        return self._receiving(is_included=True)

    def bypassed(self, on_need: Callable[[], None]) -> AbstractContextManager[Any]:
        return self._receiving(is_included=False)

    def reentered(self) -> AbstractContextManager[Any]:
        return torch._C._SetExcludeDispatchKeyGuard(HOOK_KEY, False)

    @contextmanager
    def hiding_views(self) -> Iterator[None]:
        """They then stay in C++. ``torch.library.Library`` would take several times as long to register them."""
        library = torch._C._dispatch_library("IMPL", "aten", "")
        try:
            for name in _HIDDEN_NAMES:
                library.impl(name, HOOK_KEY, torch.library.fallthrough_kernel)
            yield
        finally:
            library.reset()

    def is_on(self) -> bool:
        is_included = _is_included(HOOK_KEY) or (self._compiled_calls > 0 and _is_on_stack(_KEY_MODE))
        return _receiver is self and is_included and (not _is_excluded(HOOK_KEY) or are_modes_bypassed())

    def may_switch(self, is_on: bool) -> bool:
        return not self._compiled_calls

    def _resume(self) -> None:
        if not self._compiled_calls:
            _include(HOOK_KEY, True)

    @contextmanager
    def _as_mode(self) -> Iterator[None]:
        """Dynamo's guards compare the thread's dispatch keys, and leave out only those of modes."""
        if not _is_included(HOOK_KEY) or _is_excluded(HOOK_KEY):
            yield
            return
        _include(HOOK_KEY, False)
        try:
            with _KEY_MODE:
                yield
        finally:
            _include(HOOK_KEY, True)

    def _dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _include(HOOK_KEY, True)
        return _fallback(func, *args, **kwargs)

    @contextmanager
    def _receiving(self, is_included: bool) -> Iterator[None]:
        global _receiver
        before, was_included = _receiver, _is_included(HOOK_KEY)
        _receiver = self
        _include(HOOK_KEY, is_included)
        try:
            yield
        finally:
            _include(HOOK_KEY, was_included)
            _receiver = before


class ModeHook(DispatchHook):
    """Some of PyTorch's formulas (the gradient of ``prod``, for one) round differently while any mode is on."""

    def __init__(self, handler: Handler) -> None:
        super().__init__(handler)
        self._mode = _Mode(self)

    def on(self) -> AbstractContextManager[Any]:
        return self._mode

    @contextmanager
    def bypassed(self, on_need: Callable[[], None]) -> Iterator[None]:
        """The mode is on the stack, for those formulas, and the dispatcher calls no mode."""
        if count_modes():  # The caller's own would not be called either.
            with self._mode:
                on_need()
                yield
            return
        enter = TorchDispatchMode.__enter__

        def entering(other: TorchDispatchMode) -> Any:
            on_need()
            return enter(other)

        # `detach` calls the top mode directly, taking it off the stack meanwhile. Putting it back on an empty stack
        # would switch dispatch on again, hence the one below.
        with _Mode(ModeHook(call_unseen)), self._mode, replaced(TorchDispatchMode, {"__enter__": entering}):
            for key in _MODE_KEYS:
                _include(key, False)
            yield

    def reentered(self) -> AbstractContextManager[Any]:
        return self._mode

    def hiding_views(self) -> AbstractContextManager[Any]:
        return replaced(self._mode, {"hidden": _hidden_ids()})

    def is_on(self) -> bool:
        return _is_on_stack(self._mode)

    def may_switch(self, is_on: bool) -> bool:
        """Modes form a stack, so ours can only leave or return while no other is on it."""
        return count_modes() == is_on and not self._compiled_calls

    def _resume(self) -> None:
        for key in _MODE_KEYS:
            _include(key, True)


class _UnderDynamo(DispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Under any other mode, Dynamo would compile nothing."""
        return True


class _KeyMode(_UnderDynamo):
    """Includes the key for the length of each operator."""

    supports_higher_order_operators = True

    @never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C._IncludeDispatchKeyGuard(HOOK_KEY):
            return func(*args, **kwargs or {})


_KEY_MODE = _KeyMode()


class _Mode(_UnderDynamo):
    hidden: frozenset[int] = frozenset()

    def __init__(self, hook: DispatchHook) -> None:
        super().__init__()
        self._hook = hook

    @never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if types and has_own_dispatch(types):
            return NotImplemented  # The subclass runs first, and the operators that it calls come here.
        if id(func) in self.hidden:
            return func._op(*args, **kwargs or {})
        return self._hook.handler(func, args, kwargs or {})


def is_mode_hook_on_top() -> bool:
    return count_modes() > 0 and isinstance(_get_current_dispatch_mode_stack()[-1], _Mode)


def _is_on_stack(mode: TorchDispatchMode) -> bool:
    return any(other is mode for other in _get_current_dispatch_mode_stack())


def make_dispatch_hook(handler: Handler) -> DispatchHook:
    return KeyHook(handler) if _claim_key() else ModeHook(handler)


# The result of these becomes a Parameter or another subclass, which it cannot once Python has seen it.
_NEVER_SEEN = {"detach", "alias"}
_HIDDEN_NAMES = {name.removeprefix("aten.").removesuffix(".default") for name in HIDDEN_VIEWS} - _NEVER_SEEN


def _switch_off(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A guard that outlives a dispatch hook, as ``inference_mode(False)`` may, includes the key again when it ends."""
    _include(HOOK_KEY, False)
    return func._op(*args, **kwargs)


_receiver: DispatchHook = KeyHook(_switch_off)


@never_compiled
def _fallback(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    _exclude(HOOK_KEY, True)
    try:
        return _receiver.handler(func, args, kwargs)
    finally:
        _exclude(HOOK_KEY, False)


@cache
def _claim_key() -> list[torch.library.Library]:
    """Register the fallback for the life of the process, or return [] if the key is not available.

    Other code does not notice: the key is off on every thread until a dispatch hook includes it.
    """
    both = torch._C.DispatchKeySet(HOOK_KEY).add(torch._C.DispatchKey.Python)
    # Older releases have it above `Python`, where it would be off while a subclass runs.
    if both.highestPriorityTypeId() == HOOK_KEY or torch._C._dispatch_has_backend_fallback(HOOK_KEY):
        return []
    every, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every.fallback(_fallback, "Fake")
    for name in _NEVER_SEEN:
        aten.impl(name, torch.library.fallthrough_kernel, "Fake")
    return [every, aten]


@cache
def _hidden_ids() -> frozenset[int]:
    return frozenset(id(attrgetter(name)(torch.ops)) for name in HIDDEN_VIEWS)
