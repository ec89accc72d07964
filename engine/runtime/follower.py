"""Walk a plan beside the running pass, for as long as the operators are those that were planned for."""

from collections.abc import Sequence

from torch import Tensor, UntypedStorage

from ..residency.graph import Recipe, Value
from ..residency.plan import Plan
from ..residency.trace import DELIVER, Trace
from .estimates import Estimate
from .events import Event
from .executor import Executor
from .kernels import Kernels
from .packed_masks import keep_as_bits
from .storages import Storages


class Follower(Executor):
    def __init__(
        self, storages: Storages, kernels: Kernels, plan: Plan, trace: Trace, weights: Sequence[Value]
    ) -> None:
        """``weights`` are the trace's first storages."""
        super().__init__(storages, kernels)
        self._plan, self._operators, self._weights = plan, trace.operators, weights
        self._actions = {
            position: [(getattr(self.ledger, action), index) for action, index in actions]
            for position, actions in plan.actions.items()
        }
        # By position, the operators that nothing is planned before.
        self._uneventful = {p: op.name for p, op in enumerate(trace.operators) if p not in plan.actions}
        named = {index for actions in plan.actions.values() for _, index in actions}
        self._makes = {p: op.makes for p, op in enumerate(trace.operators) if not named.isdisjoint(op.makes)}
        self._named: dict[int, Value] = {}
        self._position = -1
        self._on_plan = False

    def begin_pass(self) -> None:
        self._named = dict(enumerate(self._weights))
        self._position, self._on_plan = -1, bool(self._actions)

    def skips(self, name: str) -> bool:
        if self._on_plan and self._uneventful.get(self._position + 1) != name:
            return False
        self._position += 1
        return True

    def advance(self, name: str) -> bool:
        self._position = position = self._position + 1
        if self._on_plan and (position >= len(self._operators) or self._operators[position].name != name):
            self._on_plan = False
        if not self._on_plan:
            return self._plan.heuristic is not None
        if position in self._actions:
            self._act(position)
        return self._plan.recorded is None or position in self._plan.recorded

    def deliver(self, parameter: int, gradient: Tensor) -> None:
        self.advance(DELIVER)

    def end_pass(self) -> None:
        if self._on_plan:
            self._act(self._position + 1)
        self._named = {}

    def _meet(self, storage: UntypedStorage) -> Value:
        return self._meet_in_pass(storage)

    def _enter_outputs(self, event: Event, estimate: Estimate) -> None:
        super()._enter_outputs(event, estimate)
        if self._on_plan and self._position in self._makes:
            self._named.update(zip(self._makes[self._position], event.made, strict=False))

    def _recipe_to_keep(self, event: Event, estimate: Estimate) -> Recipe | None:
        if event.info.is_random and self._plan.packs_masks and self.kernels.are_real:
            keep_as_bits(event, estimate, self.storages, is_trial=False)
        return event.recipe

    def _act(self, position: int) -> None:
        for act, index in self._actions.get(position, ()):
            if (value := self._named.get(index)) is not None:
                act(value)
