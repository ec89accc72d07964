"""Track which operator of its plan a running pass has reached, and carry out the actions that are planned there."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from ..compat.dispatch import is_in_backward
from ..residency.graph import Value
from ..residency.ledger import Ledger
from ..residency.plan import Plan
from ..residency.trace import UPDATE, Trace


class Cursor:
    """Counts operators, and does what the plan has before each.

    At an operator that the plan does not expect it is lost, and tensors leave on demand. It finds its place again
    where a weight is read as planned, so a mask that only some batches have costs a few operators and not the plan.
    """

    def __init__(self, ledger: Ledger, plan: Plan, trace: Trace, weights: Sequence[Value]) -> None:
        """``weights`` are the trace's first storages."""
        self._ledger, self._plan, self._weights = ledger, plan, weights
        self._names = [operator.name for operator in trace.operators]
        self._actions: dict[int, list[tuple[Callable[[Value], None], int]]] = {
            position: [(getattr(ledger, action), index) for action, index in actions]
            for position, actions in plan.actions.items()
        }
        named = plan.named
        # By parameter, its optimizer state's storages if the plan names any, and the position of a late update.
        self._states = {owner: states for owner, states in trace.states.items() if not named.isdisjoint(states)}
        self._updates = {op.parameter: p for p, op in enumerate(trace.operators) if op.name == UPDATE}
        # By position, the storages that an operator makes, if the plan names any of them.
        self.makes = {p: op.makes for p, op in enumerate(trace.operators) if not named.isdisjoint(op.makes)}
        # By position, the operator's name if nothing is planned before it. One more, for a pass that runs on.
        self.uneventful = [None if p in plan.actions else name for p, name in enumerate(self._names)] + [None]
        # The positions before which the plan replays something, which takes the slow path.
        self.replays = {p for p, actions in plan.actions.items() if any(action == "replay" for action, _ in actions)}
        self._landmarks: dict[tuple[str, Value, bool], list[int]] = {}
        for position, operator in enumerate(trace.operators):
            for index in operator.reads:
                if index < len(weights):
                    self._landmarks.setdefault((operator.name, weights[index], operator.backward), []).append(position)
        self._values: dict[int, Value] = {}
        self.position = 0  # of the next operator
        self.is_lost = False

    @property
    def is_at_end(self) -> bool:
        return not self.is_lost and all(name == UPDATE for name in self._names[self.position :])

    def begin(self, states_of: Callable[[int], Sequence[Value]] | None) -> None:
        """``states_of`` gives a parameter's optimizer state, in a pass that ends a step."""
        self._values = dict(enumerate(self._weights))
        for owner, indices in self._states.items():
            self._values.update(zip(indices, states_of(owner) if states_of else (), strict=False))
        self.position, self.is_lost = 0, False

    def advance(self, name: str, reads: Sequence[Value]) -> bool:
        """Move past an operator that is about to run, and say whether to record it for replay."""
        if self.is_lost or self.position >= len(self._names) or self._names[self.position] != name:
            self.is_lost = not self._find_place(name, reads)
            if self.is_lost:
                ledger = self._ledger
                return self._plan.heuristic is not None or (ledger.has_spilled_on_demand and ledger.wants_recipes())
        self.act(self.position)
        self.position += 1
        return self._plan.records(self.position - 1)

    def bind(self, made: Sequence[Value]) -> None:
        """Tie the last operator's outputs to their numbers in the trace, by which the plan refers to them."""
        if not self.is_lost and (indices := self.makes.get(self.position - 1)):
            for index, value in zip(indices, made, strict=False):
                self._values[index], value.to_disk = value, index in self._plan.on_disk

    def end(self) -> None:
        if not self.is_lost:
            self.act(self.position)
            self.position += 1

    def reach_update(self, parameter: int | None, first: Callable[[], None]) -> None:
        """After backward, do what is planned up to a parameter's update, or with None to the end of the step.

        ``first`` is called before any action, to finish the updates that wait in a batch.
        """
        stop = len(self._names) if parameter is None else self._updates.get(parameter, -1)
        while not self.is_lost and self.position <= stop:
            if self.position in self._actions:
                first()
                self.act(self.position)
            self.position += 1

    def _find_place(self, name: str, reads: Sequence[Value]) -> bool:
        for value in reads:
            positions = self._landmarks.get((name, value, is_in_backward()), ())
            if (place := bisect_left(positions, self.position)) < len(positions):
                for skipped in range(self.position, positions[place]):
                    self.act(skipped)
                self.position = positions[place]
                return True
        return False

    def act(self, position: int) -> None:
        """Do what is planned before a position. Doing it again changes nothing."""
        for act, index in self._actions.get(position, ()):
            if (value := self._values.get(index)) is not None:
                act(value)
