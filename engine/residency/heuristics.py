"""DTR's choice of what to drop: the candidate with the lowest score goes (Kirisame et al., ICLR 2021)."""

import random
from collections.abc import Callable, Iterator
from time import perf_counter

from .graph import Value

# Scoring a fixed number of candidates keeps the cost of a search independent of the graph's size.
SAMPLE = 48


class _Component:
    """A union-find set of dropped values, with their summed cost."""

    __slots__ = ("cost", "parent")

    def __init__(self, cost: float) -> None:
        self.cost = cost
        self.parent: _Component | None = None

    def root(self) -> "_Component":
        node = self
        while node.parent is not None:
            node.parent = node.parent.parent or node.parent
            node = node.parent
        return node


class Candidates:
    """The resident values that have a recipe."""

    def __init__(self, heuristic: str) -> None:
        self._values: list[Value] = []
        self._random = random.Random(0)
        self._score: Callable[[Value, float], float] = getattr(self, f"_{heuristic}_score")
        self._keeps_components = heuristic == "dtr_eq"
        self.evaluations = 0
        self.scoring_seconds = 0.0

    def add(self, value: Value) -> None:
        if value.place < 0:
            value.place = len(self._values)
            self._values.append(value)

    def remove(self, value: Value) -> None:
        if value.place >= 0:
            last = self._values.pop()
            if last is not value:
                self._values[value.place], last.place = last, value.place
            value.place = -1

    def restart(self) -> None:
        """Draw the same samples in every pass, so that a simulation foretells a run."""
        self._random.seed(0)

    def choose(self, now: float) -> Value | None:
        values = self._values
        sample = values if len(values) <= SAMPLE else self._random.choices(values, k=SAMPLE)
        free = _unused(sample) or _unused(values)
        started = perf_counter()
        victim = min(free, key=lambda value: self._score(value, now - value.used), default=None)
        self.scoring_seconds += perf_counter() - started
        self.evaluations += len(free)
        return victim

    def note_dropped(self, value: Value) -> None:
        if self._keeps_components:
            value.component = merged = _Component(_cost(value))
            for root in _adjacent_components(value):
                root.parent = merged
                merged.cost += root.cost

    def note_restored(self, value: Value) -> None:
        if value.component is not None:
            value.component.root().cost -= _cost(value)
            value.component = None

    def _dtr_score(self, value: Value, stale: float) -> float:
        around = _dropped_cost(value, _parents) + _dropped_cost(value, _children)
        return _ratio(_cost(value) + around, value.nbytes * stale)

    def _dtr_eq_score(self, value: Value, stale: float) -> float:
        return _ratio(_cost(value) + sum(root.cost for root in _adjacent_components(value)), value.nbytes * stale)

    def _dtr_local_score(self, value: Value, stale: float) -> float:
        return _ratio(_cost(value), value.nbytes * stale)

    def _lru_score(self, value: Value, stale: float) -> float:
        return _ratio(1, stale)

    def _size_score(self, value: Value, stale: float) -> float:
        return _ratio(1, value.nbytes)

    def _msps_score(self, value: Value, stale: float) -> float:
        return _ratio(_cost(value) + _dropped_cost(value, _parents), value.nbytes)

    def _random_score(self, value: Value, stale: float) -> float:
        return self._random.random()


def _unused(values: list[Value]) -> list[Value]:
    # Dropping what a replay under way has yet to read could make that replay start over for ever.
    return [value for value in values if not (value.locks or value.wanted)]


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom > 0 else float("inf")


def _cost(value: Value) -> float:
    return value.recipe.seconds if value.recipe else 0.0


def _parents(value: Value) -> Iterator[Value]:
    return iter(value.recipe.inputs if value.recipe else ())


def _children(value: Value) -> Iterator[Value]:
    return (output for recipe in value.consumers for output in recipe.outputs)


def _adjacent_components(value: Value) -> dict[_Component, None]:
    return {near.component.root(): None for near in (*_parents(value), *_children(value)) if near.component}


def _dropped_cost(value: Value, neighbours: Callable[[Value], Iterator[Value]]) -> float:
    """The summed cost of what can be reached from a value through dropped values only."""
    seen, stack, total = {value}, [value], 0.0
    while stack:
        for near in neighbours(stack.pop()):
            if near.dropped and near not in seen:
                seen.add(near)
                stack.append(near)
                total += _cost(near)
    return total
