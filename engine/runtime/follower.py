"""Run a pass under its plan, at little more than a comparison and a count for most operators.

An operator takes the short way if nothing is planned before it, its inputs are resident, and what the table says it
allocates fits. Its outputs are then only counted. Anything else goes the executor's whole way.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, UntypedStorage

from ..compat.dispatch import is_in_backward
from ..residency.graph import Recipe, Value
from ..residency.plan import Plan
from ..residency.trace import DELIVER, Trace
from .cursor import Cursor
from .estimates import Estimate
from .events import Event
from .executor import Executor
from .kernels import Kernels
from .operators import SCALARS, OperatorInfo, tensors_in
from .packed_masks import keep_as_bits
from .storages import Storages
from .table import Entry, Signature


class Follower(Executor):
    def __init__(
        self, storages: Storages, kernels: Kernels, plan: Plan, trace: Trace, weights: Sequence[Value]
    ) -> None:
        """``weights`` are the trace's first storages."""
        super().__init__(storages, kernels)
        self._plan = plan
        self._cursor = Cursor(self.ledger, plan, trace, weights)
        self._table: list[Entry | None] = [None] * (len(trace.operators) + 1)

    @property
    def has_kept_to_plan(self) -> bool:
        """After a pass, whether it ended where the plan's pass does."""
        return self._cursor.is_at_end

    def begin_pass(self, states_of: Callable[[int], Sequence[Value]] | None = None) -> None:
        self._cursor.begin(states_of)

    def reach_update(self, parameter: int | None, first: Callable[[], None]) -> None:
        self._cursor.reach_update(parameter, first)

    def end_pass(self) -> None:
        self._cursor.end()

    # The short way

    def skips(self, name: str) -> bool:
        cursor = self._cursor
        if cursor.is_lost:
            return True
        if cursor.uneventful[cursor.position] != name:
            return False
        cursor.position += 1
        return True

    def shortcut(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cursor, storages = self._cursor, self.storages
        position = cursor.position
        if cursor.is_lost:
            return super().shortcut(info, args, kwargs)
        if cursor.uneventful[position] != info.name or storages.lingering:
            return NotImplemented
        if storages.dead:
            storages.bury()
        if info.is_lone_view:
            if not storages.is_ready(args[0], False):
                return NotImplemented
            cursor.position = position + 1
            return info.call(*args, **kwargs)
        entry, recorded = self._table[position], self._plan.recorded
        if entry is None or self.kernels.sees_all:
            return NotImplemented
        if info.replayable and (recorded is None or position in recorded) and not is_in_backward():
            return NotImplemented
        signature = self._signature((*args, *kwargs.values()) if kwargs else args, info.changes_arguments)
        if signature != entry.signature and (signature is None or not entry.bounds(signature, kwargs)):
            return NotImplemented
        estimate, ledger = entry.estimate, self.ledger
        needed = estimate.nbytes + estimate.workspace
        if ledger.resident_bytes + (needed if ledger.counts_workspace else estimate.nbytes) > ledger.limit:
            return NotImplemented
        if storages.device.shortfall(needed, ledger.resident_bytes) > 0:
            return NotImplemented
        cursor.position = position + 1
        result = info.call(*args, **kwargs)
        ledger.clock += estimate.seconds or 0.0
        if position in cursor.makes:
            cursor.bind([storages.value_of(tensor) for tensor in tensors_in(result) if storages.count(tensor)])
        elif type(result) is Tensor:
            storages.count(result)
        else:
            for tensor in tensors_in(result):
                storages.count(tensor)
        return result

    def _signature(self, items: Sequence[Any], are_written: bool) -> Signature | None:
        """None unless every tensor among the items is ready."""
        signature: Signature = []
        is_ready = self.storages.is_ready
        for item in items:
            if type(item) in SCALARS:
                signature.append(item)
            elif isinstance(item, Tensor):
                if not is_ready(item, are_written) or item.is_nested:
                    return None
                signature.append((item.shape, item.dtype))
            elif type(item) is list and (inner := self._signature(item, are_written)) is not None:
                signature.append(inner)
            else:
                return None
        return signature

    # The whole way

    def advance(self, name: str, reads: Sequence[Value]) -> bool:
        return self._cursor.advance(name, reads)

    def deliver(self, parameter: int, gradient: Tensor) -> None:
        self._cursor.advance(DELIVER, ())

    def _meet(self, storage: UntypedStorage) -> Value:
        return self._meet_in_pass(storage)

    def _estimate(self, event: Event) -> Estimate:
        info, position = event.info, self._cursor.position - 1
        if self._cursor.is_lost or not info.is_predictable:
            return super()._estimate(event)
        if (signature := self._signature((*event.args, *event.kwargs.values()), False)) is None:
            return super()._estimate(event)
        if (entry := self._table[position]) and signature == entry.signature:
            return entry.estimate
        if entry and entry.bounds(signature, event.kwargs):
            return replace(entry.estimate)  # A copy, which this call's smaller outputs may correct.
        entry = self._table[position] = Entry(info, signature, super()._estimate(event))
        return entry.estimate

    def _pin_parts(self, event: Event) -> None:
        super()._pin_parts(event)
        self._table[self._cursor.position - 1] = None

    def _enter_outputs(self, event: Event, estimate: Estimate) -> None:
        super()._enter_outputs(event, estimate)
        self._cursor.bind(event.made)

    def _recipe_to_keep(self, event: Event, estimate: Estimate) -> Recipe | None:
        if event.info.is_random and self._plan.packs_masks and self.kernels.are_real:
            keep_as_bits(event, estimate, self.storages, is_trial=False)
        return event.recipe
