"""What it takes to make a storage again: the operators to run, what they read, and the memory that they take."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from ...residency.trace import SMALLEST_MOVED, Kind, Trace
from ..costs import Costs

# Of operators in a row whose results are all dead.
_DEEPEST = 12
# So many operators may lie between a unit's input and what backward keeps anyway, as the end of a norm does.
_NEAR = 2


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

    def chains(self, reads: Sequence[int], dropped: dict[int, Replay]) -> Iterator[list[int]]:
        """The operators that bring dropped storages back, in the ledger's order: a chain for each one that is read."""
        missing = dict(dropped)
        for target in (*reads, *dropped):
            positions, todo = set[int](), [target]
            while todo:
                if replay := missing.pop(todo.pop(), None):
                    positions |= replay.positions
                    todo += replay.inputs
            if positions:
                yield sorted(positions)

    def transient_bytes(self, chains: Sequence[list[int]], restored: Collection[int], workspace: bool) -> int:
        """The most that replays take at once, beyond the memory of the ``restored`` storages that they are run for."""
        operators, storages = self._trace.operators, self._trace.storages
        missing, most = {index: storages[index].nbytes for index in restored}, 0
        for chain in chains:
            last_read = {index: position for position in chain for index in self._needs(position)}
            alive: dict[int, int] = {}
            for position in chain:
                operator = operators[position]
                outputs = [index for index in (*operator.makes, *operator.writes) if index not in operator.side_effects]
                alive.update((index, storages[index].nbytes) for index in outputs if index not in restored)
                copied = sum(storages[i].nbytes for i in outputs if i in restored) * self._costs.copies_replays
                for index in outputs:
                    missing.pop(index, None)
                taken = sum(alive.values()) + max(operator.workspace, copied) * workspace
                most = max(most, taken - sum(missing.values()))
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
                elif is_unchanged and self._is_checkpoint(needed, at):
                    inputs.add(needed)
                    held.add(needed)
                elif not self._collect(needed, position, at, depth + 1, positions, inputs, held):
                    return False
        return True

    def _is_live(self, index: int, at: int) -> bool:
        return self._trace.deaths.get(index, at) >= at

    def _is_checkpoint(self, index: int, at: int) -> bool:
        """Whether a recipe keeps this dead storage. A replay through it would go on through every earlier unit."""
        if self._trace.recipe(index, 2**62) is None:
            return True
        return self._crosses_units(index) and not self._is_near_live(index, at, _NEAR)

    def _crosses_units(self, index: int) -> bool:
        operators, touches = self._trace.operators, self._trace.touches[index]
        return operators[touches[0]].unit != operators[touches[-1]].unit

    def _is_near_live(self, index: int, at: int, depth: int) -> bool:
        """Whether so many operators make it of live activations alone."""
        if not depth or (recipe := self._trace.recipe(index, 2**62)) is None:
            return False
        return all(
            self._trace.storages[needed].kind is Kind.ACTIVATION
            and (
                self._is_live(needed, at)
                or (not self._crosses_units(needed) and self._is_near_live(needed, at, depth - 1))
            )
            for position in recipe
            for needed in self._needs(position)
            if needed != index
        )
