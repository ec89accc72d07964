"""See every operator of an unedited model: bring its inputs back, make room for its outputs, and note what it did."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import Unsupported
from ..planning.graph import Recipe, Value
from ..planning.ledger import Queue
from ..planning.trace import SMALLEST_MOVED
from .estimates import Estimate, Estimates, is_plain
from .follower import Follower
from .operators import OperatorInfo, describe, map_tensors, tensors_in
from .replay import Call, View
from .storages import Storages, storage_of

_NO_KWARGS: dict[str, Any] = {}


@dataclass(slots=True)
class Event:
    """One operator call, for an observer."""

    info: OperatorInfo
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: list[Value]
    result: Any = None
    written: Sequence[Value] = ()
    side_effects: Sequence[Value] = ()
    made: Sequence[Value] = ()
    recipe: Recipe | None = None
    estimate: Estimate | None = None


class Observer(Protocol):
    def before_write(self, value: Value) -> None: ...

    def before_draw(self, generator: torch.Generator) -> None: ...

    def operator(self, event: Event) -> None: ...

    def delivery(self, parameter: int, gradient: Sequence[Value]) -> None: ...

    def escape(self) -> None:
        """The model read a tensor's contents into Python."""


class Substitute(Protocol):
    def __call__(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A stand-in for the operator's result, or NotImplemented to have it run."""


class PlainMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The wrapper that hides a mode from the compiler would cost more than the mode itself.
        return False


class Interceptor(PlainMode):
    def __init__(self, storages: Storages) -> None:
        super().__init__()
        self.storages, self.ledger = storages, storages.ledger
        self.estimates = Estimates()
        self.follower: Follower | None = None
        self.observer: Observer | None = None
        self.substitute: Substitute | None = None
        self.strangers: Queue | None = None  # where storages that were made elsewhere wait; None: they never leave
        self.updated: dict[Value, str] = {}  # weights that this pass has already stepped
        self.lingering: list[Value] = []  # locked until the next operator has run
        self.times_operators = False
        self.operator_seconds = 0.0
        self.busy = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if types and any(kind is not Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented  # The subclass runs first, and the operators that it calls come here.
        # A collection could free a storage between a decision about it and the act.
        collecting = gc.isenabled()
        gc.disable()
        self.busy = True
        try:
            return self._dispatch(describe(func), args, kwargs or _NO_KWARGS)
        finally:
            self.busy = False
            if collecting:
                gc.enable()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Work on the ledger and on tensors from outside an operator, unseen."""
        collecting, busy = gc.isenabled(), self.busy
        gc.disable()
        self.busy = True
        try:
            with torch._C._DisableTorchDispatch(), torch._C._DisableAutocast(), torch.no_grad():
                self.storages.bury()
                yield
        finally:
            self.busy = busy
            if collecting:
                gc.enable()

    def let_go(self) -> None:
        self.ledger.unlock(self.lingering)
        self.lingering.clear()

    def _dispatch(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ledger = self.ledger
        if self.storages.dead:
            self.storages.bury()
        event = Event(info, args, kwargs, [])
        is_simple = self._collect(args, event.reads)
        if kwargs:
            is_simple &= self._collect(kwargs.values(), event.reads)
        record = self.follower.advance(info.name) if self.follower else self.observer is not None
        if self.updated and not self.updated.keys().isdisjoint(event.reads):
            self._refuse_stale_read(event.reads)
        ledger.acquire(event.reads)
        try:
            if info.is_view:
                event.result = info.func(*args, **kwargs)
            else:
                self._run(event, record and is_simple and info.replayable)
        finally:
            ledger.unlock(event.reads)
            if self.lingering:
                self.let_go()
        if self.observer:
            self.observer.operator(event)
        return event.result

    def _collect(self, items: Any, values: list[Value]) -> bool:
        """List the values among an operator's arguments, and say whether a replay could rebuild all of those."""
        is_simple = True
        for item in items:
            if isinstance(item, Tensor):
                try:
                    storage = storage_of(item)
                except (NotImplementedError, RuntimeError):  # sparse, or another layout with no one storage
                    is_simple = False
                    continue
            elif type(item) in (list, tuple):
                if item and type(item[0]) is not int:
                    is_simple &= self._collect(item, values)
                continue
            elif isinstance(item, UntypedStorage):
                storage = item
            else:
                continue
            value = self.storages.find(storage) or self.storages.enter(storage, self.strangers)
            if value not in values:
                values.append(value)
        return is_simple

    def _run(self, event: Event, record: bool) -> None:
        info, args, kwargs, ledger = event.info, event.args, event.kwargs, self.ledger
        in_backward = torch._C._current_graph_task_id() != -1 and not torch.is_grad_enabled()
        if info.writes or info.statistics:
            self._prepare_writes(event, keep_copy=not in_backward)
        if self.observer and (generator := self._generator(event)):
            self.observer.before_draw(generator)
        event.estimate = estimate = self.estimates.before(info, args, kwargs)
        ledger.make_room(estimate.nbytes, estimate.workspace)
        # Gradients are not replayed: they are used at once, and their recipes would pin the whole forward pass.
        if record and not in_backward:
            event.recipe = self._recipe(event)
        event.result = self._call(info, args, kwargs, estimate)
        ledger.clock += estimate.seconds or 0.0
        if info.allocates:
            self._enter_outputs(event, estimate)
        if event.recipe:
            outputs = (*event.made, *event.written)
            # A small result costs little to keep, and the loss's recipe would keep every other one alive.
            if max((value.nbytes for value in outputs), default=0) < SMALLEST_MOVED or not all(
                value.nbytes or not value.payload.storage.nbytes() for value in outputs
            ):
                event.recipe = None
            else:
                event.recipe.seconds = estimate.seconds or 0.0
        ledger.finish(event.made, event.written, None if self.observer else event.recipe)
        for value in event.side_effects:
            ledger.wrote(value)

    def _prepare_writes(self, event: Event, keep_copy: bool) -> None:
        info, args = event.info, event.args
        event.written = self._values(info.written(args, event.kwargs))
        event.side_effects = self._values([args[index] for index in info.updated_statistics(args)])
        for value in (*event.written, *event.side_effects):
            if self.observer:
                self.observer.before_write(value)
            self.ledger.prepare_write(value, keep_copy)
            if info.resizes:
                self.storages.reclaim(value)

    def _values(self, tensors: Any) -> list[Value]:
        values: list[Value] = []
        self._collect(tensors, values)
        return values

    def _call(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], estimate: Estimate) -> Any:
        if self.substitute and (result := self.substitute(info, args, kwargs)) is not NotImplemented:
            return result
        device = self.storages.device
        if not self.times_operators and (estimate.seconds is not None or device.asynchronous):
            return info.func(*args, **kwargs)
        result, seconds = device.timed(lambda: info.func(*args, **kwargs))
        self.operator_seconds += seconds
        if estimate.seconds is None or (self.observer and seconds < estimate.seconds):
            estimate.seconds = seconds
        return result

    def _recipe(self, event: Event) -> Recipe | None:
        info, args, kwargs, find = event.info, event.args, event.kwargs, self.storages.find
        if statistics := info.updated_statistics(args):
            args = tuple(None if index in statistics else item for index, item in enumerate(args))
        tensors = list(tensors_in((args, tuple(kwargs.values()))))
        if any(tensor.is_conj() or tensor.is_neg() or not is_plain(tensor) for tensor in tensors):
            return None
        if any(value.payload.escaped for value in event.reads):
            return None
        replaced = info.overwrites and args[0].is_contiguous() and args[0].nbytes == event.written[0].nbytes
        inputs = self._values(tensors[1:] if replaced else tensors)
        places = {value: place for place, value in enumerate(dict.fromkeys((*inputs, *event.written)))}
        arguments = map_tensors((args, kwargs), lambda t: View.of(t, places[find(storage_of(t))]))  # type: ignore[index]
        call = Call(info, arguments, [places[value] for value in event.written], self._generator(event))
        return Recipe(inputs, call, event.estimate.workspace if event.estimate else 0)

    def _generator(self, event: Event) -> torch.Generator | None:
        if not event.info.is_random:
            return None
        given = (item for item in (*event.args, *event.kwargs.values()) if isinstance(item, torch.Generator))
        return next(given, None) or self.storages.device.generator()

    def _enter_outputs(self, event: Event, estimate: Estimate) -> None:
        storages, made, nbytes = self.storages, [], 0
        result = event.result
        for position, tensor in enumerate((result,) if isinstance(result, Tensor) else tensors_in(result)):
            if not is_plain(tensor):
                self._pin_parts(event)
            elif storages.find(storage := storage_of(tensor)) is None:
                made.append(storages.enter(storage, self.ledger.passing))
                nbytes += made[-1].nbytes
                if event.recipe:
                    event.recipe.call.made.append(position)
        for value in event.written:
            if value.nbytes != (size := value.payload.storage.nbytes()) and value.payload.storage.device == (
                storages.device.torch_device
            ):
                nbytes += max(size - value.nbytes, 0)
                self.ledger.resize(value, size)
        if nbytes != estimate.nbytes:
            self.estimates.correct(event.info, estimate, nbytes)
        event.made = made
        if self.follower:
            self.follower.bind(made)

    def _pin_parts(self, event: Event) -> None:
        """A sparse or nested result may hold its inputs' storages, where no later operator shows them."""
        event.recipe = None
        for value in event.reads:
            value.payload.escaped = True
            self.ledger.requeue(value, None)

    def _refuse_stale_read(self, values: list[Value]) -> None:
        name = next(self.updated[value] for value in values if value in self.updated)
        raise Unsupported(
            f"{name} was used after its gradient was complete, which the profiled steps did not do, so updating "
            "it during backward is not exact. Rerun with strategy.step_in_backward=false."
        )
