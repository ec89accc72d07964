"""See every operator of an unedited model: bring its inputs back, make room for its outputs, and note what it did."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from ..residency.graph import Value
from ..residency.ledger import Queue
from ..residency.trace import SMALLEST_MOVED
from ..spec.errors import Unsupported
from .estimates import Estimate, Estimates
from .events import Event, Observer, Substitute
from .follower import Follower
from .half_products import is_emulated, stand_in
from .operators import SCALARS, OperatorInfo, describe, is_plain, tensors_in
from .packed_masks import keep_as_bits
from .replay import make_recipe
from .storages import Storages, storage_of
from .workspace import measured_workspace

_WORTH_PROBING = 4 * 2**20
_NO_KWARGS: dict[str, Any] = {}


def has_own_dispatch(types: Any) -> bool:
    return any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types)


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
        self.is_forked = False
        _ALL.add(self)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if types and has_own_dispatch(types):
            return NotImplemented  # The subclass runs first, and the operators that it calls come here.
        if self.is_forked:
            return func(*args, **(kwargs or _NO_KWARGS))
        info = describe(func)
        if info.is_lone_view and not kwargs and self._needs_nothing(info, args[0]):
            return info.call(*args)
        # A collection could free a storage between a decision about it and the act.
        collecting = gc.isenabled()
        gc.disable()
        self.busy = True
        try:
            return self._dispatch(info, args, kwargs or _NO_KWARGS)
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
            with (
                torch._C._DisableTorchDispatch(),
                torch._C.DisableTorchFunction(),
                torch._C._DisableAutocast(),
                torch.no_grad(),
            ):
                self.storages.bury()
                yield
        finally:
            self.busy = busy
            if collecting:
                gc.enable()

    def let_go(self) -> None:
        self.storages.shed(self.lingering)
        self.ledger.unlock(self.lingering)
        self.lingering.clear()

    def _needs_nothing(self, info: OperatorInfo, viewed: Tensor) -> bool:
        """The short way for a view of a resident storage, which is about every second operator."""
        if self.observer or self.lingering:
            return False
        try:
            value = self.storages.find(storage_of(viewed))
        except (NotImplementedError, RuntimeError, TypeError):
            return False
        if value is None or not value.resident or value.pending or value in self.updated:
            return False
        if self.follower and not self.follower.skips(info.name):
            return False
        self.ledger.touch(value)
        return True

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
                event.result = info.call(*args, **kwargs)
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
            if type(item) in SCALARS:
                continue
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
            if (value := self.storages.find(storage)) is None:
                if isinstance(item, Tensor) and item._is_zerotensor():  # Its storage has a size and no memory.
                    is_simple = False
                    continue
                value = self._meet(storage)
            if value not in values:
                values.append(value)
        return is_simple

    def _meet(self, storage: UntypedStorage) -> Value:
        """Outside a pass, what was made elsewhere may be a whole dataset: part of the floor, not a job's tensor."""
        in_pass = bool(self.follower or self.observer)
        if in_pass and storage.device == self.storages.device.torch_device:
            self.ledger.admit(storage.nbytes())
        value = self.storages.enter(storage, self.strangers, in_pass or self.strangers is not None)
        # Borrowed memory, such as a NumPy array's, can change unseen before a replay reads it.
        value.payload.exposed = in_pass and not storage.resizable()
        return value

    def _run(self, event: Event, record: bool) -> None:
        info, args, kwargs, ledger = event.info, event.args, event.kwargs, self.ledger
        if info.writes or info.statistics:
            self._prepare_writes(event, keep_copy=not _in_backward())
        if info.is_random:
            given = (item for item in (*args, *kwargs.values()) if isinstance(item, torch.Generator))
            event.generator = next(given, None) or self.storages.device.generator()
            if self.observer:
                self.observer.before_draw(event.generator)
        event.estimate = estimate = self.estimates.before(info, args, kwargs)
        ledger.make_room(estimate.nbytes, estimate.workspace)
        # Gradients are not replayed: they are used at once, and their recipes would pin the whole forward pass.
        if record and not _in_backward():
            event.recipe = make_recipe(event, self.storages.value_of_argument)
        event.result = self._call(info, args, kwargs, estimate)
        ledger.clock += estimate.seconds or 0.0
        if info.allocates:
            self._enter_outputs(event, estimate)
        if event.recipe and _is_worth_recording(event):
            event.recipe.seconds, event.recipe.workspace = estimate.seconds or 0.0, estimate.workspace
        else:
            event.recipe = None
        if info.is_random and not self.substitute and (self.observer or (self.follower and self.follower.packs_masks)):
            keep_as_bits(event, estimate, self.storages, is_trial=self.observer is not None)
        if event.recipe or event.written:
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
        if self.observer and is_emulated(info, args, kwargs):
            return stand_in(info, args, estimate, device)
        if not self.times_operators and (estimate.seconds is not None or device.asynchronous):
            return info.call(*args, **kwargs)
        timed = partial(device.timed, lambda: info.call(*args, **kwargs))
        # While finding a minimum the bound stands, since the next run has to make room for it before it can measure.
        is_new = self.observer and estimate.seconds is None and not self.substitute
        if is_new and estimate.nbytes + estimate.workspace >= _WORTH_PROBING:
            (result, seconds), hidden = device.probed(timed)
            estimate.workspace = measured_workspace(info, estimate.workspace, hidden, device.asynchronous)
        else:
            result, seconds = timed()
        self.operator_seconds += seconds
        if estimate.seconds is None or (self.observer and seconds < estimate.seconds):
            estimate.seconds = seconds
        return result

    def _enter_outputs(self, event: Event, estimate: Estimate) -> None:
        storages, made, nbytes = self.storages, [], 0
        result = event.result
        for position, tensor in enumerate((result,) if isinstance(result, Tensor) else tensors_in(result)):
            if not is_plain(tensor):
                self._pin_parts(event)
            elif storages.find(storage := storage_of(tensor)) is None:
                made.append(storages.enter(storage, self.ledger.transient))
                nbytes += made[-1].nbytes
                if event.info.base == "_cudnn_init_dropout_state":  # cuDNN writes to it unseen, and it outlives the job
                    storages.pin(made[-1])
                if event.recipe:
                    event.recipe.call.made.append(position)
        if event.info.resizes:
            nbytes += sum(map(storages.remeasure, event.written))
        if nbytes != estimate.nbytes:
            self.estimates.correct(event.info, estimate, nbytes)
        event.made = made
        if self.follower:
            self.follower.bind(made)

    def _pin_parts(self, event: Event) -> None:
        """A sparse or nested result may hold its inputs' storages, where no later operator shows them."""
        event.recipe = None
        for value in event.reads:
            self.storages.pin(value)

    def _refuse_stale_read(self, values: list[Value]) -> None:
        name = next(self.updated[value] for value in values if value in self.updated)
        raise Unsupported(
            f"{name} was used after its gradient was complete, which the profiled steps did not do, so updating "
            "it during backward is not exact. Rerun with strategy.step_in_backward=false."
        )


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1 and not torch.is_grad_enabled()


def _is_worth_recording(event: Event) -> bool:
    is_large = False
    for value in (*event.made, *event.written):
        nbytes = value.payload.storage.nbytes()
        # It is on another device. A GPU's attention returns its seed on the host, which costs nothing to make again.
        if nbytes != value.nbytes and (nbytes >= SMALLEST_MOVED or value in event.written):
            return False
        is_large |= value.nbytes >= SMALLEST_MOVED
    # A small result costs little to keep, and the loss's recipe would keep every other one alive.
    return is_large


def _note_fork() -> None:
    """A data loader's worker inherits the mode, and must not write to the spill file that it shares."""
    for interceptor in _ALL:
        interceptor.is_forked = True


_ALL: WeakSet[Interceptor] = WeakSet()
os.register_at_fork(after_in_child=_note_fork)
