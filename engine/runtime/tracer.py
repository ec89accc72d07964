"""Run a pass with every operator measured, and shown to an observer that writes it down."""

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
    def __init__(self, storages: Storages, kernels: Kernels, observer: Observer, is_trial: bool = True) -> None:
        """A trial will be undone, so its results need not be exact."""
        super().__init__(storages, kernels)
        self._observer, self.is_trial = observer, is_trial

    def skips(self, name: str) -> bool:
        return False

    def advance(self, name: str, reads: Sequence[Value]) -> bool:
        return True

    def deliver(self, parameter: int, gradient: Tensor) -> None:
        self._observer.delivery(parameter, [] if gradient.is_sparse else [self.storages.value_of(gradient)])

    def before_write(self, value: Value) -> None:
        self._observer.before_write(value)

    def on_read(self) -> None:
        self._observer.escape()

    def on_share(self, value: Value) -> None:
        self.storages.linger(value)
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
        if event.generator:
            self._observer.before_draw(event.generator)
        return self.kernels.measure(event.info, event.args, event.kwargs, estimate, is_exact=not self.is_trial)

    def _recipe_to_keep(self, event: Event, estimate: Estimate) -> Recipe | None:
        """The observer learns what could be replayed. Nothing is, unless the slow tier runs short."""
        if event.info.is_random and self.kernels.are_real:
            keep_as_bits(event, estimate, self.storages, is_trial=True)
        if not ((recipe := event.recipe) and self.kernels.are_real and self.ledger.wants_recipes()):
            return None
        event.recipe = Recipe(list(recipe.inputs))  # The ledger changes its inputs where it writes in place.
        return recipe
