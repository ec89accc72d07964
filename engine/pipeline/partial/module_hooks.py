"""Let a pass see the calls to the model's units, and the torch functions between them, without editing the model."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ...compat.graph import is_in_custom_function
from ...compat.modes import STORAGE_QUERIES, are_modes_bypassed, off_the_stack
from ...compat.patching import shadowed


def _is_housekeeping(func: Any) -> bool:
    """What the residency runtime calls in the middle of a pass, which differs from one process to the next."""
    return func in STORAGE_QUERIES or are_modes_bypassed()


class Watcher(TorchFunctionMode):
    """One pass through the model. Subclasses fill in the three handlers."""

    def __init__(self) -> None:
        super().__init__()
        self.depth = 0  # of calls to units
        self.blind = False

    def on_function(self, func: Any, args: tuple, kwargs: dict) -> Any:
        raise NotImplementedError

    def on_entry(self, unit: int) -> None:
        """A unit is about to be called, at a place where the pass could be cut."""
        raise NotImplementedError

    def on_unit(self, unit: int, module: nn.Module, forward: Callable, args: tuple, kwargs: dict) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.blind or _is_housekeeping(func):
            return func(*args, **(kwargs or {}))
        return self.on_function(func, args, kwargs or {})

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_blind, self.blind = self.blind, True
        # Leaving the stack of modes spares the units' own operators the trip through Python.
        try:
            with off_the_stack(self):
                yield
        finally:
            self.blind = was_blind


class ModuleHooks:
    """Hooks on every unit's modules, which are there only while a pass is being watched."""

    def __init__(self, units: Sequence[Sequence[nn.Module]]) -> None:
        self._watcher: Watcher | None = None
        self._modules = [(unit, module) for unit, modules in enumerate(units) for module in modules]

    @contextlib.contextmanager
    def watched_by(self, watcher: Watcher) -> Iterator[None]:
        self._watcher = watcher
        try:
            with self._installed(), watcher:
                yield
        finally:
            self._watcher = None

    def unwatched(self) -> contextlib.AbstractContextManager[None]:
        """For work of our own in the middle of a pass."""
        return contextlib.nullcontext() if self._watcher is None else self._watcher.paused()

    def _installed(self) -> contextlib.ExitStack:
        with contextlib.ExitStack() as hooks:
            for unit, module in self._modules:
                if not isinstance(module, torch.jit.ScriptModule):
                    # Ahead of the model's own hooks, which may compute with the unit's weights.
                    enter = functools.partial(self._enter, unit)
                    hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(shadowed(module, "forward", self._watched(unit, module)))
            return hooks.pop_all()

    def _enter(self, unit: int, *_: Any) -> None:
        watcher = self._watcher
        # The backward of an autograd.Function cannot be split.
        if watcher is not None and watcher.depth == 0 and not is_in_custom_function():
            with watcher.paused():
                watcher.on_entry(unit)

    def _watched(self, unit: int, module: nn.Module) -> Callable:
        forward = module.forward

        @functools.wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            watcher = self._watcher
            if watcher is None or watcher.blind:
                return forward(*args, **kwargs)
            self._enter(unit)  # for code that calls `forward` itself, past the hooks
            watcher.depth += 1
            try:
                return watcher.on_unit(unit, module, forward, args, kwargs)
            finally:
                watcher.depth -= 1

        return watched
