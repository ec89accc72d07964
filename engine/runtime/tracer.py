"""The executor for a traced pass: it measures every operator, and reports it to the recorder."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, UntypedStorage

from ..residency.graph import Recipe, Value
from .estimates import Estimate
from .events import Event, Observer
from .executor import Executor
from .kernels import Kernels
from .operators import OperatorInfo
from .packed_masks import keep_as_bits
from .storages import Storages


class Tracer(Executor):
    def __init__(self, storages: Storages, kernels: Kernels, observer: Observer, is_dry_run: bool) -> None:
        """A dry run's results are thrown away, so they need not be exact."""
        super().__init__(storages, kernels)
        self._observer, self.is_dry_run = observer, is_dry_run

    def skips(self, name: str) -> bool:
        return False

    def advance(self, name: str, reads: Sequence[Value]) -> bool:
        return True

    def on_gradient_ready(self, parameter: int, gradient: Tensor) -> None:
        self._observer.gradient_ready(parameter, [] if gradient.is_sparse else [self.storages.value_of(gradient)])

    def before_write(self, value: Value) -> None:
        if self.is_dry_run:  # Its place on the slow tier may be that of the process that trains.
            self.storages.reclaim(value)

    def on_read(self) -> None:
        self._observer.escape()

    def on_share(self, value: Value) -> None:
        self.storages.lock_for_next(value)
        self.before_write(value)

    def on_death(self, value: Value) -> None:
        self._observer.death(value)

    def run(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Event:
        event = super().run(info, args, kwargs)
        self._observer.operator(event)
        return event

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
