"""Two ways to have PyTorch's dispatcher hand each of a thread's operators to Python.

A dispatch key of our own costs the least, and PyTorch computes under it as it does without. A dispatch mode serves
where that key cannot be had.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from .dispatch import TAP_KEY, DispatchMode, call_unseen, count_modes, has_own_dispatch, is_inside_backward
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


class Tap(ABC):
    """The handler gets operators on plain tensors, after autograd and autocast. Its own operators are not seen."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    @abstractmethod
    def on(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def idle(self, on_need: Callable[[], None]) -> AbstractContextManager[Any]:
        """Like ``on``, at plain speed and to the same bits, with no call of the handler until ``wake``."""

    def wake(self) -> bool:
        """Say whether that lasts: backward and inference mode put the dispatcher's settings back when they end."""
        self._wake()
        return not (is_inside_backward() or torch.is_inference_mode_enabled())

    @abstractmethod
    def reentered(self) -> AbstractContextManager[Any]:
        """For a handler that calls operators which it wants to get in turn."""

    @abstractmethod
    def hiding_views(self) -> AbstractContextManager[Any]:
        """Keep ``HIDDEN_VIEWS`` from the handler."""

    @abstractmethod
    def is_on(self) -> bool:
        """Whether it is on for this thread, and this is outside the handler. An idle tap may say either."""

    @abstractmethod
    def may_switch(self, is_on: bool) -> bool:
        """Whether it can now be switched off, if ``is_on``, or else on until further notice."""

    @abstractmethod
    def _wake(self) -> None: ...


class KeyTap(Tap):
    """A fallback on a key just below ``Python``. So modes and subclasses run first, and what they call comes here."""

    def on(self) -> AbstractContextManager[Any]:
        return self._receiving(is_included=True)

    def idle(self, on_need: Callable[[], None]) -> AbstractContextManager[Any]:
        return self._receiving(is_included=False)

    def reentered(self) -> AbstractContextManager[Any]:
        return torch._C._SetExcludeDispatchKeyGuard(TAP_KEY, False)

    @contextmanager
    def hiding_views(self) -> Iterator[None]:
        """They then stay in C++. ``torch.library.Library`` would take several times as long to register them."""
        library = torch._C._dispatch_library("IMPL", "aten", "")
        try:
            for name in _HIDDEN_NAMES:
                library.impl(name, TAP_KEY, torch.library.fallthrough_kernel)
            yield
        finally:
            library.reset()

    def is_on(self) -> bool:
        return _receiver is self and _is_included(TAP_KEY) and (not _is_excluded(TAP_KEY) or are_modes_bypassed())

    def may_switch(self, is_on: bool) -> bool:
        return True

    def _wake(self) -> None:
        _include(TAP_KEY, True)

    @contextmanager
    def _receiving(self, is_included: bool) -> Iterator[None]:
        global _receiver
        before, was_included = _receiver, _is_included(TAP_KEY)
        _receiver = self
        _include(TAP_KEY, is_included)
        try:
            yield
        finally:
            _include(TAP_KEY, was_included)
            _receiver = before


class ModeTap(Tap):
    """Some of PyTorch's formulas (the gradient of ``prod``, for one) round differently while any mode is on."""

    def __init__(self, handler: Handler) -> None:
        super().__init__(handler)
        self._mode = _Mode(self)

    def on(self) -> AbstractContextManager[Any]:
        return self._mode

    @contextmanager
    def idle(self, on_need: Callable[[], None]) -> Iterator[None]:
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
        with _Mode(ModeTap(call_unseen)), self._mode, replaced(TorchDispatchMode, {"__enter__": entering}):
            for key in _MODE_KEYS:
                _include(key, False)
            yield

    def reentered(self) -> AbstractContextManager[Any]:
        return self._mode

    def hiding_views(self) -> AbstractContextManager[Any]:
        return replaced(self._mode, {"hidden": _hidden_ids()})

    def is_on(self) -> bool:
        return any(mode is self._mode for mode in _get_current_dispatch_mode_stack())

    def may_switch(self, is_on: bool) -> bool:
        """Modes leave in the order in which they came."""
        return count_modes() == is_on

    def _wake(self) -> None:
        for key in _MODE_KEYS:
            _include(key, True)


class _Mode(DispatchMode):
    hidden: frozenset[int] = frozenset()

    def __init__(self, tap: Tap) -> None:
        super().__init__()
        self._tap = tap

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if types and has_own_dispatch(types):
            return NotImplemented  # The subclass runs first, and the operators that it calls come here.
        if id(func) in self.hidden:
            return func._op(*args, **kwargs or {})
        return self._tap.handler(func, args, kwargs or {})


def open_tap(handler: Handler) -> Tap:
    return KeyTap(handler) if _claim_key() else ModeTap(handler)


# The result of these becomes a Parameter or another subclass, which it cannot once Python has seen it.
_NEVER_SEEN = {"detach", "alias"}
_HIDDEN_NAMES = {name.removeprefix("aten.").removesuffix(".default") for name in HIDDEN_VIEWS} - _NEVER_SEEN


def _switch_off(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A guard that outlives a tap, as ``inference_mode(False)`` may, includes the key again when it ends."""
    _include(TAP_KEY, False)
    return func._op(*args, **kwargs)


_receiver: Tap = KeyTap(_switch_off)


def _fallback(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    _exclude(TAP_KEY, True)
    try:
        return _receiver.handler(func, args, kwargs)
    finally:
        _exclude(TAP_KEY, False)


@cache
def _claim_key() -> list[torch.library.Library]:
    """For good, which other code does not notice: the key is off on every thread until a tap includes it."""
    both = torch._C.DispatchKeySet(TAP_KEY).add(torch._C.DispatchKey.Python)
    # Older releases have it above `Python`, where it would be off while a subclass runs.
    if both.highestPriorityTypeId() == TAP_KEY or torch._C._dispatch_has_backend_fallback(TAP_KEY):
        return []
    every, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every.fallback(_fallback, "Fake")
    for name in _NEVER_SEEN:
        aten.impl(name, torch.library.fallthrough_kernel, "Fake")
    return [every, aten]


@cache
def _hidden_ids() -> frozenset[int]:
    return frozenset(id(attrgetter(name)(torch.ops)) for name in HIDDEN_VIEWS)
