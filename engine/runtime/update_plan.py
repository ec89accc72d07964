"""Follow a pass's plan on through the optimizer step that a script takes itself.

A plan ends with an update for each parameter, and with the copies that run beside those. The script's step is not
traced, so it is recognised by its tensors: to touch a parameter's optimizer state is to reach its update.
"""

from collections.abc import Callable, Iterable

from ..residency.graph import Value

Reach = Callable[[int | None, Callable[[], None]], None]  # as ``Follower.reach_update``


class UpdatePlan:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._reach: Reach = lambda parameter, first: None
        self._by_weight: dict[Value, int] = {}
        self._by_state: dict[Value, int] = {}
        self._last: int | None = None
        self._has_reached_last = False

    def expect(self, reach: Reach, updates: Iterable[tuple[int, Value, list[Value]]]) -> None:
        """After a step's last pass. Each update is a parameter's number, weight and state, in the planned order."""
        self.clear()
        self._reach = reach
        for number, weight, states in updates:
            self._by_weight.setdefault(weight, number)
            self._by_state.update((state, number) for state in states if state not in self._by_state)
            self._last = number

    def before_update(self, weight: Value, first: Callable[[], None]) -> None:
        """``first`` is called before any copy starts, to finish the updates that wait in a group."""
        if (number := self._by_weight.get(weight)) is not None:
            self._has_reached_last |= number == self._last
            self._reach(number, first)

    def before_operator(self, reads: Iterable[Value]) -> None:
        """For an optimizer whose step shows only as operators."""
        for value in reads:
            if (number := self._by_state.get(value)) is not None:
                self._has_reached_last |= number == self._last
                self._reach(number, lambda: None)

    def after_step(self) -> None:
        """The rest of the plan waits, if another optimizer has yet to step."""
        if self._has_reached_last:
            self._reach(None, lambda: None)
            self.clear()
