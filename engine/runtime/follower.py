"""Run a pass under its plan, at little more than a comparison and a count for most operators.

An operator's first call takes the slow path, and fills its row of the table. Later ones can take the fast path.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, UntypedStorage

from ..compat.dispatch import is_in_backward
from ..compat.dispatch_hooks import HIDDEN_VIEWS, Handler
from ..residency.graph import Recipe, Value
from ..residency.plan import Plan
from ..residency.trace import GRADIENT_READY, Trace
from .cursor import Cursor
from .estimates import Estimate
from .events import Event
from .executor import Executor
from .fast_path import NO_ROW, fast_path
from .kernels import Kernels
from .operators import OperatorInfo
from .packed_masks import keep_as_bits
from .storages import Storages
from .table import Entry, signature_of
from .tiling.tiler import Tiler


class Follower(Executor):
    runs_a_pass = True

    def __init__(
        self, storages: Storages, kernels: Kernels, plan: Plan, trace: Trace, weights: Sequence[Value]
    ) -> None:
        """``weights`` are the trace's first storages."""
        super().__init__(storages, kernels)
        self._plan = plan
        self._cursor = Cursor(self.ledger, plan, trace, weights)
        self._table: list[Entry | None] = [None] * (len(trace.operators) + 1)
        self._entries: dict[int, Entry] = {}  # by their estimate's id, so that like operators share one
        self._rows = [NO_ROW] * (len(trace.operators) + 2)  # of the operators that may take the fast path

    @property
    def has_kept_to_plan(self) -> bool:
        """Whether the last pass ran to the end of the plan, and had not lost its place in it."""
        return self._cursor.is_at_end

    @property
    def hides_views(self) -> bool:
        """A sparse or nested tensor's view runs other operators, which would be seen then and are in no trace."""
        return not self.storages.has_met_other_layouts

    def begin_pass(self, states_of: Callable[[int], Sequence[Value]] | None = None) -> None:
        self._cursor.begin(states_of)

    def reach_update(self, parameter: int | None, first: Callable[[], None]) -> None:
        self._cursor.reach_update(parameter, first)

    def end_pass(self) -> None:
        self._cursor.end()

    def forget_sizes(self) -> None:
        """After a pass that failed. Smaller calls ask for the room of the largest, which may be what did not fit."""
        self._table[:], self._rows[:] = [None] * len(self._table), [NO_ROW] * len(self._rows)

    # The fast path

    def skips(self, name: str) -> bool:
        cursor = self._cursor
        if cursor.is_lost:
            return True
        if cursor.uneventful[cursor.position] != name:
            return False
        cursor.position += 1
        return True

    def dispatch_before(self, slow_path: Handler, tiler: Tiler) -> Handler:
        return fast_path(self._rows, self._cursor, self.storages, self.kernels, tiler, slow_path)

    def shortcut(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if info.name in HIDDEN_VIEWS:
            return info.call(*args, **kwargs)
        position, result = self._cursor.position, super().shortcut(info, args, kwargs)
        if result is not NotImplemented and not self._cursor.is_lost:
            self._rows[position] = info.func, info.call, None, False, False
        return result

    # The slow path

    def advance(self, name: str, reads: Sequence[Value]) -> bool:
        return self._cursor.advance(name, reads)

    def on_gradient_ready(self, parameter: int, gradient: Tensor) -> None:
        self._cursor.advance(GRADIENT_READY, ())

    def _meet(self, storage: UntypedStorage) -> Value:
        return self._meet_in_pass(storage)

    def _estimate(self, event: Event) -> Estimate:
        info, position = event.info, self._cursor.position - 1
        if self._cursor.is_lost or not info.is_predictable:
            return super()._estimate(event)
        if (signature := signature_of((*event.args, *event.kwargs.values()), self.storages, False)) is None:
            return super()._estimate(event)
        if (entry := self._table[position]) and signature == entry.signature:
            return entry.estimate
        if entry and (signature == entry.admitted or entry.admits(signature, event.kwargs)):
            return replace(entry.estimate)  # A copy, which this call's smaller outputs may correct.
        estimate = super()._estimate(event)
        if (entry := self._entries.get(id(estimate))) is None or entry.signature != signature:
            entry = self._entries[id(estimate)] = Entry(info, signature, estimate)
        self._table[position] = entry
        is_recorded = info.replayable and self._plan.records(position) and not is_in_backward()
        if not is_recorded and position not in self._cursor.replays:
            self._rows[position] = (
                info.func,
                info.call,
                entry,
                position in self._plan.actions,
                position in self._cursor.makes,
            )
        return estimate

    def _pin_parts(self, event: Event, tensor: Tensor) -> list[Value]:
        self._table[self._cursor.position - 1], self._rows[self._cursor.position - 1] = None, NO_ROW
        return super()._pin_parts(event, tensor)

    def _enter_outputs(self, event: Event, estimate: Estimate) -> None:
        super()._enter_outputs(event, estimate)
        self._cursor.bind(event.made)

    def _recipe_to_keep(self, event: Event, estimate: Estimate) -> Recipe | None:
        if event.info.is_random and self._plan.packs_masks and self.kernels.are_real:
            keep_as_bits(event, estimate, self.storages, is_traced=False)
        return event.recipe
