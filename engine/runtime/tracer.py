"""The executor for a traced pass: it measures every operator, and reports it to the recorder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..compat.dispatch import is_in_backward
from ..residency.graph import Recipe, Value
from .estimates import Estimate
from .events import Event, Observer
from .executor import Executor
from .kernels import Kernels
from .operators import OperatorInfo
from .packed_masks import keep_as_bits
from .storages import Holding, Storages
from .writes import as_words


class Tracer(Executor):
    runs_a_pass = True

    def __init__(self, storages: Storages, kernels: Kernels, observer: Observer, is_dry_run: bool) -> None:
        """A dry run's results are thrown away, so they need not be exact."""
        super().__init__(storages, kernels)
        self._observer, self.is_dry_run = observer, is_dry_run
        self._unfilled: set[Value] = set()  # made by ``empty``, for a kernel to fill
        self._checksums: dict[Value, int | None] = {}

    def skips(self, name: str) -> bool:
        return False

    def advance(self, name: str, reads: Sequence[Value]) -> bool:
        return True

    def on_gradient_ready(self, parameter: int, gradient: Tensor) -> None:
        self._observer.gradient_ready(parameter, [] if gradient.is_sparse else [self.storages.value_of(gradient)])

    def before_write(self, value: Value) -> None:
        self._checksums.pop(value, None)
        if self.is_dry_run:  # Its place on the slow tier may be that of the process that trains.
            self.storages.reclaim(value)

    def on_read(self) -> None:
        self._observer.escape()

    def would_keep(self, value: Value) -> bool:
        """A copy may find no room now and have it under the plan, so the trace must not depend on one."""
        return False

    def before_unseen_write(self, value: Value) -> None:
        self.before_write(value)
        is_dying = is_in_backward() and value.queue is self.ledger.transient
        if value.nbytes and not (is_dying or value in self._unfilled):
            self._checksums[value] = self._checksum(value)

    def on_launch(self, event: Event) -> None:
        # Its time is modelled, from the bytes that it reads.
        event.args = ([torch.empty(value.nbytes, dtype=torch.uint8, device="meta") for value in event.reads],)
        self._report(event)

    def on_death(self, value: Value) -> None:
        self._observer.death(value)

    def run(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Event:
        event = super().run(info, args, kwargs)
        self._report(event)
        return event

    def _report(self, event: Event) -> None:
        copies = self._leave_out_unchanged(event) if event.info.may_write_unseen else []
        self._unfilled.difference_update((*event.written, *event.side_effects))
        if event.info.is_unfilled:
            self._unfilled.update(event.made)
        self._observer.operator(replace(event, made=[*event.made, *copies]) if copies else event)
        for value in copies:
            self._observer.death(value)

    def _leave_out_unchanged(self, event: Event) -> list[Value]:
        """Tell the planner what a kernel seems only to read. Returns the copies that later passes check it by."""
        copies = []
        for value in dict.fromkeys((*event.written, *event.side_effects)):
            if value in self._checksums and value.resident and value.payload.storage is not None:
                before = self._checksums.pop(value)
                if before is not None and before == self._checksum(value):
                    event.written = [other for other in event.written if other is not value]
                    event.side_effects = [other for other in event.side_effects if other is not value]
                elif before is not None:
                    continue
                if value.queue is self.ledger.transient:
                    copies.append(Value(value.nbytes, Holding()))
        return copies

    def _checksum(self, value: Value) -> int | None:
        if not self.kernels.are_real:
            return None
        words = as_words(value)
        return int(torch.sum(words, 0, dtype=words.dtype, out=words.new_zeros(())))

    def _meet(self, storage: UntypedStorage) -> Value:
        return self._meet_in_pass(storage)

    def _call(self, event: Event, estimate: Estimate) -> Any:
        return self.kernels.measure(event.info, event.args, event.kwargs, estimate, is_exact=not self.is_dry_run)

    def _recipe_to_keep(self, event: Event, estimate: Estimate) -> Recipe | None:
        """The trace notes what could be recomputed. The ledger gets the recipe only if the slow tier runs short."""
        if event.info.is_random and self.kernels.are_real:
            keep_as_bits(event, estimate, self.storages, is_traced=True)
        if not ((recipe := event.recipe) and self.kernels.are_real and self.ledger.wants_recipes()):
            return None
        event.recipe = Recipe(list(recipe.inputs))  # The ledger changes its inputs where it writes in place.
        return recipe
