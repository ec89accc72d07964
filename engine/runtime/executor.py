"""Run one operator within the budget: bring its inputs back, make room for its outputs, and note what it did.

``Executor`` does no more than that, so tensors leave on demand. Each phase of a job is a subclass: ``Builder``,
``Tracer`` and ``Follower``. The interceptor hands every operator to the one that is at work.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..compat.dispatch import is_in_backward
from ..compat.dispatch_hooks import Handler
from ..compat.operator_traits import CUDNN_DROPOUT_STATE
from ..compat.tensors import is_zero_tensor, storage_of
from ..residency.graph import Recipe, Value
from ..residency.trace import SMALLEST_MOVED
from ..spec.errors import Unsupported
from ..spec.spelling import setting
from .estimates import Estimate
from .events import Event
from .kernels import Kernels
from .operators import SCALARS, OperatorInfo, is_plain, tensors_in
from .replay import make_recipe
from .storages import Storages
from .tiling.tiler import Tiler


class Executor:
    # True in a dry run, where gradients are recorded and then dropped.
    is_dry_run = False

    def __init__(self, storages: Storages, kernels: Kernels) -> None:
        self.storages, self.ledger, self.kernels = storages, storages.ledger, kernels

    # What a subclass may override

    @property
    def hides_views(self) -> bool:
        """Whether common view operators may stay in C++, without reaching this executor. Traces leave them out."""
        return False

    def dispatch_before(self, slow_path: Handler, tiler: Tiler) -> Handler:
        """The function that PyTorch calls for each operator, given the interceptor's own."""
        return slow_path

    def skips(self, name: str) -> bool:
        """Move past the next operator if there is nothing to do for it. Otherwise ``advance`` must."""
        return True

    def advance(self, name: str, reads: Sequence[Value]) -> bool:
        """Do what is due before the next operator, and say whether to record it for replay."""
        return False

    def on_gradient_ready(self, parameter: int, gradient: Tensor) -> None:
        """A parameter's gradient is ready, and ``skips`` has returned False. The runtime is paused."""

    def before_write(self, value: Value) -> None:
        """A locked value is about to change."""

    def on_read(self) -> None:
        """Python has read a tensor's contents without an operator."""

    def on_share(self, value: Value) -> None:
        """Another library gets a value's memory, and may write to it."""

    def on_death(self, value: Value) -> None:
        """The last reference to a value's storage is gone."""

    def _meet(self, storage: UntypedStorage) -> Value:
        """Register a storage that no intercepted operator made. It may be a whole dataset, so it is not counted."""
        return self.storages.enter(storage, None, is_counted=False)

    def _estimate(self, event: Event) -> Estimate:
        return self.kernels.estimates.before(event.info, event.args, event.kwargs)

    def _call(self, event: Event, estimate: Estimate) -> Any:
        return self.kernels.call(event.info, event.args, event.kwargs, estimate)

    def _recipe_to_keep(self, event: Event, estimate: Estimate) -> Recipe | None:
        return event.recipe

    # One operator

    def shortcut(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a view of a resident tensor with no bookkeeping. NotImplemented for any other operator."""
        storages = self.storages
        if not info.is_lone_view or storages.locked_for_next:
            return NotImplemented
        if storages.dead:
            storages.collect()
        if storages.is_ready(args[0], False) and self.skips(info.name):
            return info.call(*args, **kwargs)
        return NotImplemented

    def run(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Event:
        ledger, storages = self.ledger, self.storages
        if storages.dead:
            storages.collect()
        event = Event(info, args, kwargs, [])
        is_simple = self._list_values(args, event.reads)
        if kwargs:
            is_simple &= self._list_values(kwargs.values(), event.reads)
        record = self.advance(info.name, event.reads)
        if storages.updated and not storages.updated.keys().isdisjoint(event.reads):
            self._refuse_stale_read(event.reads)
        ledger.acquire(event.reads)
        try:
            if info.is_view:
                event.result = info.call(*args, **kwargs)
            else:
                self._compute(event, record and is_simple and info.replayable)
        finally:
            ledger.unlock(event.reads)
            if storages.locked_for_next:
                storages.unlock_after_operator()
        return event

    def _list_values(self, items: Any, values: list[Value]) -> bool:
        """List the values among an operator's arguments, and say whether a replay could rebuild all of those."""
        is_simple = True
        for item in items:
            if type(item) in SCALARS:
                continue
            if isinstance(item, Tensor):
                try:
                    storage = storage_of(item)
                except (NotImplementedError, RuntimeError):  # sparse, or another layout with no one storage
                    is_simple, self.storages.has_met_other_layouts = False, True
                    continue
            elif type(item) in (list, tuple):
                if item and type(item[0]) is not int:
                    is_simple &= self._list_values(item, values)
                continue
            elif isinstance(item, UntypedStorage):
                storage = item
            else:
                continue
            if (value := self.storages.find(storage)) is None:
                if isinstance(item, Tensor) and is_zero_tensor(item):
                    is_simple = False
                    continue
                value = self._meet(storage)
            if value not in values:
                values.append(value)
        return is_simple

    def _meet_in_pass(self, storage: UntypedStorage) -> Value:
        if storage.device == self.storages.device.torch_device:
            self.ledger.admit(storage.nbytes())
        value = self.storages.enter(storage, None)
        # Borrowed memory, such as a NumPy array's, can change unseen before a replay reads it.
        value.payload.exposed = not storage.resizable()
        return value

    def _compute(self, event: Event, record: bool) -> None:
        info, args, kwargs, ledger = event.info, event.args, event.kwargs, self.ledger
        if info.changes_arguments:
            self._prepare_writes(event, keep_copy=not is_in_backward())
        if info.is_random:
            given = (item for item in (*args, *kwargs.values()) if isinstance(item, torch.Generator))
            event.generator = next(given, None) or self.storages.device.generator()
        event.estimate = estimate = self._estimate(event)
        ledger.make_room(estimate.nbytes, estimate.workspace)
        # Gradients are not replayed: they are used at once, and their recipes would pin the whole forward pass.
        if record and not is_in_backward():
            event.recipe = make_recipe(event, self.storages.value_of_argument)
        event.result = self._call(event, estimate)
        ledger.clock += estimate.seconds or 0.0
        if info.allocates:
            self._enter_outputs(event, estimate)
        if event.recipe and _is_worth_recording(event):
            event.recipe.seconds, event.recipe.workspace = estimate.seconds or 0.0, estimate.workspace
        else:
            event.recipe = None
        if event.recipe or event.written:
            ledger.finish(event.made, event.written, self._recipe_to_keep(event, estimate))
        for value in event.side_effects:
            ledger.wrote(value)

    def _prepare_writes(self, event: Event, keep_copy: bool) -> None:
        info, args = event.info, event.args
        event.written = self._values(info.written(args, event.kwargs))
        event.side_effects = self._values([args[index] for index in info.updated_statistics(args)])
        for value in (*event.written, *event.side_effects):
            self.before_write(value)
            self.ledger.prepare_write(value, keep_copy)
            if info.resizes:
                self.storages.reclaim(value)
            elif value.saved and (value.payload.slot.addressable or value.payload.slot.is_copying):
                value.payload.slot.expect_write()

    def _values(self, tensors: Sequence[Any]) -> list[Value]:
        values: list[Value] = []
        self._list_values(tensors, values)
        return values

    def _enter_outputs(self, event: Event, estimate: Estimate) -> None:
        storages, made, nbytes = self.storages, [], 0
        result = event.result
        for position, tensor in enumerate((result,) if isinstance(result, Tensor) else tensors_in(result)):
            if not is_plain(tensor):
                self._pin_parts(event)
            elif storages.find(storage := storage_of(tensor)) is None:
                made.append(storages.enter(storage, self.ledger.transient))
                nbytes += made[-1].nbytes
                if event.info.base == CUDNN_DROPOUT_STATE:
                    storages.pin(made[-1])
                if event.recipe:
                    event.recipe.call.made.append(position)
        if event.info.resizes:
            nbytes += sum(map(storages.remeasure, event.written))
        if nbytes != estimate.nbytes:
            self.kernels.estimates.correct(event.info, estimate, nbytes)
        event.made = made

    def _pin_parts(self, event: Event) -> None:
        """A sparse or nested result may hold its inputs' storages, where no later operator shows them."""
        event.recipe, self.storages.has_met_other_layouts = None, True
        for value in event.reads:
            self.storages.pin(value)

    def _refuse_stale_read(self, values: list[Value]) -> None:
        name = next(self.storages.updated[value] for value in values if value in self.storages.updated)
        raise Unsupported(
            f"{name} was used after its gradient was complete, which the traced steps did not do, so updating "
            f"it during backward is not exact. Rerun with {setting('strategy.step_in_backward', False)}."
        )


def _is_worth_recording(event: Event) -> bool:
    is_large = False
    for value in (*event.made, *event.written):
        nbytes = value.payload.storage.nbytes()
        # The sizes differ for an output on another device. A small one, such as attention's seed, does no harm.
        if nbytes != value.nbytes and (nbytes >= SMALLEST_MOVED or value in event.written):
            return False
        is_large |= value.nbytes >= SMALLEST_MOVED
    # A small result costs little to keep, and the loss's recipe would keep every other one alive.
    return is_large
