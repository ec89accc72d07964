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
from ..compat.tensors import is_zero_tensor, sparse_parts, storage_of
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
from .writes import UnseenWrites


class Executor:
    # True in a dry run, where gradients are recorded and then dropped.
    is_dry_run = False
    runs_a_pass = False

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

    def before_unseen_write(self, value: Value) -> None:
        """A locked value is about to be given to a kernel that may change it without saying so."""

    def on_read(self) -> None:
        """Python has read a tensor's contents without an operator."""

    def would_keep(self, value: Value) -> bool:
        """Whether it is worth finding out that a kernel has not changed a value."""
        if is_in_backward() and value.queue is self.ledger.transient:  # It is about to die.
            return False
        return bool(value.recipe or value.consumers or (value.saved and not value.payload.slot.addressable))

    def on_launch(self, event: Event) -> None:
        """A kernel that is no operator has run, at the place for which ``advance`` was called."""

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
        if storages.updated:
            self.check_not_updated(event.reads)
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
                    for part in self.values_of(sparse_parts(item)):  # Some constructors show them to no operator.
                        self.storages.pin(part)
                        values += [part] * (part not in values)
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
                value.payload.is_outsider = value.queue is None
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
        unseen = self._expect_unseen_writes(event) if info.may_write_unseen else None
        event.estimate = estimate = self._estimate(event)
        ledger.make_room(estimate.nbytes, estimate.workspace)
        # Gradients are not replayed: they are used at once, and their recipes would pin the whole forward pass.
        if record and not (is_in_backward() or self._may_change_unseen(event.reads)):
            event.recipe = make_recipe(event, self.storages.value_of_argument)
        event.result = self._call(event, estimate)
        ledger.clock += estimate.seconds or 0.0
        if info.allocates:
            self._enter_outputs(event, estimate)
        if unseen:
            event.side_effects = unseen.finish()
        if event.recipe and _is_worth_recording(event):
            event.recipe.seconds, event.recipe.workspace = estimate.seconds or 0.0, estimate.workspace
        else:
            event.recipe = None
        if event.recipe or event.written:
            ledger.finish(event.made, event.written, self._recipe_to_keep(event, estimate))
        for value in event.side_effects:
            ledger.wrote(value)

    def _may_change_unseen(self, values: list[Value]) -> bool:
        """An extension may have kept a tensor from before the block, and write to it in any call."""
        return self.kernels.has_called_extension and any(value.payload.is_outsider for value in values)

    def _prepare_writes(self, event: Event, keep_copy: bool) -> None:
        info, args = event.info, event.args
        event.written = self.values_of(info.written(args, event.kwargs))
        event.side_effects = self.values_of([args[index] for index in info.updated_statistics(args)])
        for value in (*event.written, *event.side_effects):
            self.before_write(value)
            self.ledger.prepare_write(value, keep_copy)
            if info.resizes:
                self.storages.reclaim(value)
            elif value.saved and (value.payload.slot.addressable or value.payload.slot.is_copying):
                value.payload.slot.expect_write()

    def _expect_unseen_writes(self, event: Event) -> UnseenWrites:
        unseen = UnseenWrites(self.storages, self.would_keep)
        for value in event.reads:
            if value not in event.written:
                self.before_unseen_write(value)
                unseen.expect(value)
        return unseen

    def values_of(self, tensors: Sequence[Any]) -> list[Value]:
        values: list[Value] = []
        self._list_values(tensors, values)
        return values

    def _enter_outputs(self, event: Event, estimate: Estimate) -> None:
        storages, made = self.storages, []
        result = event.result
        for position, tensor in enumerate((result,) if isinstance(result, Tensor) else tensors_in(result)):
            if not is_plain(tensor):
                made += self._pin_parts(event, tensor)
            elif storages.find(storage := storage_of(tensor)) is None:
                made.append(storages.enter(storage, self.ledger.transient))
                if event.info.base == CUDNN_DROPOUT_STATE:
                    storages.pin(made[-1])
                if event.recipe:
                    event.recipe.call.made.append(position)
        nbytes = sum(value.nbytes for value in made)
        if event.info.resizes:
            nbytes += sum(map(storages.remeasure, event.written))
        if nbytes != estimate.nbytes:
            self.kernels.estimates.correct(event.info, estimate, nbytes)
        event.made = made

    def _pin_parts(self, event: Event, tensor: Tensor) -> list[Value]:
        """No later operator shows the storages in a sparse or nested result, so they stay. Returns the new ones."""
        storages, made = self.storages, []
        event.recipe, storages.has_met_other_layouts = None, True
        parts = list(map(storage_of, sparse_parts(tensor)))
        for part in parts:
            if storages.find(part) is None:
                made.append(storages.enter(part, None))
        for value in filter(None, map(storages.find, parts) if parts else event.reads):
            storages.pin(value)
        return made

    def check_not_updated(self, values: list[Value]) -> None:
        for name in filter(None, map(self.storages.updated.get, values)):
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
