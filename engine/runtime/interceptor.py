"""Receive every operator of an unedited model from the dispatch hook, and hand it to the current executor."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol
from weakref import WeakSet

import torch

from ..compat.dispatch import call_unseen, kernel_of, without_autocast, without_modes, without_torch_function
from ..compat.dispatch_hooks import HIDDEN_VIEWS, Handler, make_dispatch_hook
from ..compat.modes import are_modes_bypassed, without_transforms
from ..compat.operator_traits import FROM_PYTHON_DATA
from ..residency.graph import Value
from .executor import Executor
from .kernels import Kernels
from .launches import Launch
from .loans import Holder, Loans
from .operators import OperatorInfo, describe, is_plain, tensors_in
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
        self.loans = Loans(storages)
        self.launch: Launch | None = None
        self._after_launch: Handler = self._dispatch  # the handler that an open launch stands in front of
        self.thread: int | None = None  # the one that is watched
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
        self.storages.device.follow_stream()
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
        self.is_bypassing, self.hook.handler, self.thread = False, self._dispatch, threading.get_ident()

    # Kernels that are no operators

    def begin_launch(self) -> Launch:
        """The one that is open, or else a new one. It takes the handler's place, so no other operator pays for it."""
        if self.launch is None:
            self.launch, self._after_launch = Launch(self.executor, self.loans), self.hook.handler
            self.hook.handler = self._dispatch_in_launch
        return self.launch

    def end_launch(self, at_once: bool = False, for_good: bool = False) -> None:
        """Unless ``at_once``, one whose code is still running goes on."""
        if (launch := self.launch) and (at_once or not launch.is_running()):
            self.launch, self.hook.handler = None, self._after_launch
            with without_transforms(), self.paused():
                launch.end(for_good)
                if self.kernels.are_real:
                    self.loans.end_returned()

    def share(self, value: Value, holder: Holder | None = None) -> None:
        """Another library gets the memory itself, for as long as the holder lives or else for good."""
        self.storages.lock_for_next(value)
        # A weight moves out of the spill file, whose slot a later plan could free while the library still uses it. A
        # dataset keeps its slot, which a data loader's workers may read.
        if value.queue is not None and value.queue is not self.ledger.transient:
            self.storages.reclaim(value)
        self.executor.before_write(value)
        self.loans.lend(value, holder)

    def _dispatch_in_launch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        launch, info, handler = self.launch, describe(func), self._after_launch
        if launch is None or self.is_bypassing or are_modes_bypassed() or info.name in HIDDEN_VIEWS:
            return call_unseen(func, args, kwargs)
        if not launch.is_running():
            self.end_launch(for_good=info.base == FROM_PYTHON_DATA)  # as for a table of addresses
            return handler(func, args, kwargs)
        values_of = self.executor.values_of
        with self.paused():
            launch.before_operator()
            given = values_of([t for t in tensors_in((args, tuple(kwargs.values()))) if is_plain(t)])
            launch.include(given, values_of(info.written(args, kwargs)))
        result = handler(func, args, kwargs)
        with self.paused():
            made = [value for value in values_of(list(filter(is_plain, tensors_in(result)))) if value not in given]
            launch.made.update(made)
            launch.include((), made)
        return result

    def _on_current_stream(self, handler: Handler) -> Handler:
        """The fast path asks for the stream only once the slow path has seen a second one."""
        follow_stream = self.storages.device.follow_stream

        def following(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            follow_stream()
            return handler(func, args, kwargs)

        return following if self.storages.device.has_several_streams else handler

    @contextmanager
    def using(self, executor: Executor) -> Iterator[None]:
        self.end_launch(at_once=True)
        before = self.executor, self.hook.handler
        handler = self._on_current_stream(executor.dispatch_before(self._dispatch, self.tiler))
        self.executor, self.hook.handler = executor, handler
        try:
            with self.hook.hiding_views() if executor.hides_views else nullcontext():
                yield
        finally:
            try:
                self.end_launch(at_once=True)
            finally:
                self.executor, self.hook.handler = before

    @contextmanager
    def paused(self, in_launch: bool = False) -> Iterator[None]:
        """For the runtime's own work between operators: nothing is intercepted, and autograd and autocast are off.

        It ends an open launch, unless the work is ``in_launch``.
        """
        if self.launch and not (in_launch or self.busy):
            self.end_launch()
        collecting, busy = gc.isenabled(), self.busy
        gc.disable()
        self.busy = True
        try:
            with without_modes(), without_torch_function(), without_autocast(), torch.no_grad():
                self.storages.device.follow_stream()
                self.storages.collect()
                yield
        finally:
            self.busy = busy
            if collecting:
                gc.enable()


def _note_fork() -> None:
    """A data loader's worker inherits the dispatch hook, and must not write to the spill file that it shares."""
    for interceptor in _ALL:
        interceptor.launch = None
        interceptor.is_bypassing, interceptor.hook.handler = True, call_unseen


_ALL: WeakSet[Interceptor] = WeakSet()
os.register_at_fork(after_in_child=_note_fork)
