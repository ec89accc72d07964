"""What it takes to make a storage again: the operators to run, what they read, and the memory that they take."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ...residency.trace import SMALLEST_MOVED, Kind, Trace
from ..costs import Costs

# Of operators in a row whose results are all dead.
_DEEPEST = 8


@dataclass(frozen=True)
class Replay:
    positions: frozenset[int]  # of its operators, which forward has to record
    inputs: frozenset[int]  # storages that must be resident for it
    held: frozenset[int]  # those of the inputs that would be dead by then, and that the recipe keeps alive


class Replays:
    def __init__(self, trace: Trace, costs: Costs) -> None:
        self._trace, self._costs = trace, costs
        masks = [(op.seconds, op.packing.seconds) for op in trace.operators if op.packing]
        self.packs_masks = 2 * sum(packing for _, packing in masks) < sum(drawing for drawing, _ in masks)
        self._known: dict[tuple[int, int, int], Replay | None] = {}

    def find(self, index: int, version: int, at: int) -> Replay | None:
        """Of a storage's contents as they are before position ``version``, run before position ``at``."""
        key = index, version, at
        if key not in self._known:
            found: tuple[set[int], set[int], set[int]] = set(), set(), set()
            is_possible = self._trace.storages[index].kind is Kind.ACTIVATION and self._collect(*key, 0, *found)
            self._known[key] = Replay(*map(frozenset, found)) if is_possible else None
        return self._known[key]

    def kernel_seconds(self, position: int) -> float:
        operator = self._trace.operators[position]
        return operator.packing.seconds if operator.packing and self.packs_masks else operator.seconds

    def packing(self, position: int) -> tuple[int, float]:
        """The bytes that recording an operator keeps, and the seconds of kernels that it adds."""
        packing = self._trace.operators[position].packing
        return packing if packing and self.packs_masks else (0, 0.0)

    def transient_bytes(self, positions: Iterable[int], restored: Collection[int], workspace: bool) -> int:
        """The most that replays take at once, beside the ``restored`` storages that they are run for."""
        operators, storages, order = self._trace.operators, self._trace.storages, sorted(positions)
        last_read = {index: position for position in order for index in self._needs(position)}
        alive: dict[int, int] = {}
        most = 0
        for position in order:
            operator = operators[position]
            outputs = [index for index in (*operator.makes, *operator.writes) if index not in operator.side_effects]
            alive.update((index, storages[index].nbytes) for index in outputs if index not in restored)
            copied = sum(storages[i].nbytes for i in outputs if i in restored) if self._costs.copies_replays else 0
            most = max(most, sum(alive.values()) + (max(operator.workspace, copied) if workspace else 0))
            alive = {index: nbytes for index, nbytes in alive.items() if last_read.get(index, -1) > position}
        return most

    def _needs(self, position: int) -> tuple[int, ...]:
        operator = self._trace.operators[position]
        return () if operator.packing and self.packs_masks else operator.needs or ()

    def _collect(
        self, index: int, version: int, at: int, depth: int, positions: set[int], inputs: set[int], held: set[int]
    ) -> bool:
        trace = self._trace
        recipe = trace.recipe(index, version)
        if recipe is None or depth > _DEEPEST:
            return False
        for position in (position for position in recipe if position not in positions):
            positions.add(position)
            if depth:  # An operator's other results come back with it.
                inputs.update(i for i in trace.operators[position].makes if i != index and self._is_live(i, at))
            for needed in set(self._needs(position)) - {index}:
                is_unchanged = not any(position < writer <= at for writer in trace.writers[needed])
                if is_unchanged and self._is_live(needed, at):
                    inputs.add(needed)
                elif is_unchanged and trace.storages[needed].nbytes < SMALLEST_MOVED:
                    continue  # The recipe keeps it, for next to nothing.
                elif is_unchanged and self._crosses_units(needed):
                    inputs.add(needed)
                    held.add(needed)
                elif not self._collect(needed, position, at, depth + 1, positions, inputs, held):
                    return False
        return True

    def _is_live(self, index: int, at: int) -> bool:
        return self._trace.deaths.get(index, at) >= at

    def _crosses_units(self, index: int) -> bool:
        """Such a storage is a checkpoint: a replay that went through it would go on through every earlier unit."""
        operators, touches = self._trace.operators, self._trace.touches[index]
        return operators[touches[0]].unit != operators[touches[-1]].unit or self._trace.recipe(index, 2**62) is None
