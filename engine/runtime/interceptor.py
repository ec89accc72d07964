"""See every operator of an unedited model, and hand it to the executor that is at work."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol
from weakref import WeakSet

import torch

from ..compat.dispatch import (
    DispatchMode,
    call_unseen,
    dispatching_to,
    has_own_dispatch,
    without_autocast,
    without_modes,
    without_torch_function,
)
from .executor import Executor
from .kernels import Kernels
from .operators import OperatorInfo, describe
from .rows.splitter import RowSplitter
from .storages import Storages

_NO_KWARGS: dict[str, Any] = {}


class Splitter(Protocol):
    """Runs an operator as several smaller ones, which the executor then sees in its place."""

    def __call__(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The operator's result, or NotImplemented to have it run whole. Its own operators are offered to it too."""


class Interceptor(DispatchMode):
    def __init__(self, storages: Storages, kernels: Kernels) -> None:
        super().__init__()
        self.storages, self.ledger, self.kernels = storages, storages.ledger, kernels
        self.executor = Executor(storages, kernels)
        self.splitters: dict[str, Splitter] = {}  # by operator name, such as "aten.mm.default"
        self.rows = RowSplitter(storages, self)
        self.busy = False
        self.looks_away = False
        storages.on_death = lambda value: self.executor.on_death(value)
        _ALL.add(self)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if types and has_own_dispatch(types):
            return NotImplemented  # The subclass runs first, and the operators that it calls come here.
        kwargs = kwargs or _NO_KWARGS
        if self.looks_away:
            return call_unseen(func, args, kwargs)
        info = describe(func)
        if self.rows.is_on and (result := self.rows.intercept(info, args, kwargs)) is not NotImplemented:
            return result
        if splitter := self.splitters.get(info.name):
            with self:
                if (result := splitter(info, args, kwargs)) is not NotImplemented:
                    return result
        if (result := self.executor.shortcut(info, args, kwargs)) is not NotImplemented:
            return result
        # A collection could free a storage between a decision about it and the act.
        collecting = gc.isenabled()
        gc.disable()
        self.busy = True
        try:
            return self.executor.run(info, args, kwargs).result
        finally:
            self.busy = False
            if collecting:
                gc.enable()

    @contextmanager
    def using(self, executor: Executor) -> Iterator[None]:
        before, self.executor = self.executor, executor
        try:
            with dispatching_to(self, executor.dispatch_before(Interceptor.__torch_dispatch__)):
                yield
        finally:
            self.executor = before

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Work on the ledger and on tensors from outside an operator, unseen."""
        collecting, busy = gc.isenabled(), self.busy
        gc.disable()
        self.busy = True
        try:
            with without_modes(), without_torch_function(), without_autocast(), torch.no_grad():
                self.storages.bury()
                yield
        finally:
            self.busy = busy
            if collecting:
                gc.enable()


def _note_fork() -> None:
    """A data loader's worker inherits the mode, and must not write to the spill file that it shares."""
    for interceptor in _ALL:
        interceptor.looks_away = True
        vars(interceptor).pop("__torch_dispatch__", None)


_ALL: WeakSet[Interceptor] = WeakSet()
os.register_at_fork(after_in_child=_note_fork)
