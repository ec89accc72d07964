"""Receive every operator of an unedited model from the dispatch hook, and hand it to the current executor."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol
from weakref import WeakSet

import torch

from ..compat.dispatch import call_unseen, kernel_of, without_autocast, without_modes, without_torch_function
from ..compat.dispatch_hooks import make_dispatch_hook
from ..compat.modes import are_modes_bypassed
from .executor import Executor
from .kernels import Kernels
from .operators import OperatorInfo, describe
from .storages import Storages
from .tiling.tiler import Tiler
from .update_plan import UpdatePlan


class Splitter(Protocol):
    """Runs an operator as several smaller ones, which the executor then sees in its place."""

    def __call__(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The operator's result, or NotImplemented to have it run whole. Its own operators are offered to it too."""


class Interceptor:
    def __init__(self, storages: Storages, kernels: Kernels) -> None:
        self.storages, self.ledger, self.kernels = storages, storages.ledger, kernels
        self.executor = Executor(storages, kernels)
        self.splitters: dict[str, Splitter] = {}  # by operator name, such as "aten.mm.default"
        self.hook = make_dispatch_hook(self._dispatch)
        self.tiler = Tiler(storages, self.hook)
        self.update_plan = UpdatePlan()
        self.busy = False
        self.is_bypassing = False
        storages.on_death = lambda value: self.executor.on_death(value)
        _ALL.add(self)

    @property
    def is_watching(self) -> bool:
        """Whether an operator that is called here is seen. On other threads, such as a data loader's, none is."""
        return not self.busy and self.hook.is_on() and not self.is_bypassing

    def _dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_bypassing:
            return call_unseen(func, args, kwargs)
        if are_modes_bypassed():  # So PyTorch works on a wrapper or a fake tensor as if it were a plain one.
            return kernel_of(func)(*args, **kwargs)
        info = describe(func)
        if self.tiler.is_on and (result := self.tiler.intercept(info, args, kwargs)) is not NotImplemented:
            return result
        if splitter := self.splitters.get(info.name):
            with self.hook.reentered():
                if (result := splitter(info, args, kwargs)) is not NotImplemented:
                    return result
        if (result := self.executor.shortcut(info, args, kwargs)) is not NotImplemented:
            return result
        # Python's garbage collector could free a storage between the ledger's decision about it and the action.
        collecting = gc.isenabled()
        gc.disable()
        self.busy = True
        try:
            return self.executor.run(info, args, kwargs).result
        finally:
            self.busy = False
            if collecting:
                gc.enable()

    def resume_after_fork(self) -> None:
        self.is_bypassing, self.hook.handler = False, self._dispatch

    @contextmanager
    def using(self, executor: Executor) -> Iterator[None]:
        before = self.executor, self.hook.handler
        self.executor, self.hook.handler = executor, executor.dispatch_before(self._dispatch, self.tiler)
        try:
            with self.hook.hiding_views() if executor.hides_views else nullcontext():
                yield
        finally:
            self.executor, self.hook.handler = before

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the runtime's own work between operators: nothing is intercepted, and autograd and autocast are off."""
        collecting, busy = gc.isenabled(), self.busy
        gc.disable()
        self.busy = True
        try:
            with without_modes(), without_torch_function(), without_autocast(), torch.no_grad():
                self.storages.collect()
                yield
        finally:
            self.busy = busy
            if collecting:
                gc.enable()


def _note_fork() -> None:
    """A data loader's worker inherits the dispatch hook, and must not write to the spill file that it shares."""
    for interceptor in _ALL:
        interceptor.is_bypassing, interceptor.hook.handler = True, call_unseen


_ALL: WeakSet[Interceptor] = WeakSet()
os.register_at_fork(after_in_child=_note_fork)
