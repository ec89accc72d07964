"""Let a pass see the calls to the model's units, and the torch functions between them, without editing the model."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

_STORAGE_QUERIES = {Tensor.layout.__get__, Tensor.is_nested.__get__, torch._C.TensorBase.untyped_storage}  # type: ignore[attr-defined]


def _is_housekeeping(func: Any) -> bool:
    """What the residency runtime calls in the middle of a pass, which differs from one process to the next."""
    return func in _STORAGE_QUERIES or torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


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
        on_top = _get_current_function_mode() is self
        try:
            with _pop_mode_temporarily() if on_top else contextlib.nullcontext():
                yield
        finally:
            self.blind = was_blind


class ModuleHooks:
    """Hooks on every unit's modules, which do nothing unless a pass is being watched."""

    def __init__(self, units: Sequence[Sequence[nn.Module]]) -> None:
        self._watcher: Watcher | None = None
        for unit, modules in enumerate(units):
            for module in modules:
                if not isinstance(module, torch.jit.ScriptModule):
                    # Ahead of the model's own hooks, which may compute with the unit's weights.
                    module.register_forward_pre_hook(functools.partial(self._enter, unit), prepend=True)
                vars(module)["forward"] = self._gated(unit, module)

    @contextlib.contextmanager
    def watched_by(self, watcher: Watcher) -> Iterator[None]:
        self._watcher = watcher
        try:
            with watcher:
                yield
        finally:
            self._watcher = None

    def unwatched(self) -> contextlib.AbstractContextManager[None]:
        """For work of our own in the middle of a pass."""
        return contextlib.nullcontext() if self._watcher is None else self._watcher.paused()

    def _enter(self, unit: int, *_: Any) -> None:
        watcher = self._watcher
        # Forward-mode gradients are off only inside an autograd.Function, whose backward cannot be split.
        if watcher is not None and watcher.depth == 0 and torch._C._is_fwd_grad_enabled():
            with watcher.paused():
                watcher.on_entry(unit)

    def _gated(self, unit: int, module: nn.Module) -> Callable:
        forward = module.forward

        @functools.wraps(forward)
        def gated(*args: Any, **kwargs: Any) -> Any:
            watcher = self._watcher
            if watcher is None or watcher.blind:
                return forward(*args, **kwargs)
            self._enter(unit)  # for code that calls `forward` itself, past the hooks
            watcher.depth += 1
            try:
                return watcher.on_unit(unit, module, forward, args, kwargs)
            finally:
                watcher.depth -= 1

        return gated
