"""Walk a plan beside the running pass, for as long as the operators are those that were planned for."""

from collections.abc import Sequence

from ..residency.graph import Value
from ..residency.ledger import Ledger
from ..residency.plan import Plan
from ..residency.trace import Trace


class Follower:
    def __init__(self, ledger: Ledger, plan: Plan, trace: Trace, weights: Sequence[Value]) -> None:
        """``weights`` are the trace's first storages."""
        self._plan, self._operators, self._weights = plan, trace.operators, weights
        self.packs_masks = plan.packs_masks
        self._actions = {
            position: [(getattr(ledger, action), index) for action, index in actions]
            for position, actions in plan.actions.items()
        }
        # By position, the operators that nothing is planned before.
        self._uneventful = {p: op.name for p, op in enumerate(trace.operators) if p not in plan.actions}
        named = {index for actions in plan.actions.values() for _, index in actions}
        self._makes = {p: op.makes for p, op in enumerate(trace.operators) if not named.isdisjoint(op.makes)}
        self._values: dict[int, Value] = {}
        self._position = -1
        self._on_plan = False

    def begin_pass(self) -> None:
        self._values = dict(enumerate(self._weights))
        self._position, self._on_plan = -1, bool(self._actions)

    def skips(self, name: str) -> bool:
        """Move past the next operator if there is nothing to do for it. Otherwise ``advance`` must."""
        if self._on_plan and self._uneventful.get(self._position + 1) != name:
            return False
        self._position += 1
        return True

    def advance(self, name: str) -> bool:
        """Do what is planned before the next operator, and say whether to record it for replay."""
        self._position = position = self._position + 1
        if self._on_plan and (position >= len(self._operators) or self._operators[position].name != name):
            self._on_plan = False
        if not self._on_plan:
            return self._plan.heuristic is not None
        if position in self._actions:
            self._act(position)
        return self._plan.recorded is None or position in self._plan.recorded

    def bind(self, made: Sequence[Value]) -> None:
        if self._on_plan and self._position in self._makes:
            self._values.update(zip(self._makes[self._position], made, strict=False))

    def end_pass(self) -> None:
        if self._on_plan:
            self._act(self._position + 1)
        self._values = {}

    def _act(self, position: int) -> None:
        for act, index in self._actions.get(position, ()):
            if (value := self._values.get(index)) is not None:
                act(value)
