"""Choose together, for every storage of a step, whether it stays, is spilled or is recomputed, and when it returns.

A gap is a stretch between two uses of a storage, which it can spend away from the device at a known cost.

1. Cover: while some operator is over the limit, vacate the gap around it that buys the most for its cost.
2. Prune: give back the dearest gaps that later choices made needless.
3. Recompute: turn a spill into a replay where that is cheaper and its inputs can be there in time.
4. Write behind: keep a storage a little longer, where an idle core can write it out meanwhile.
5. Prefetch: start each reload as early as its transfer needs and the limit allows.
"""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from ..residency.plan import Plan
from ..residency.trace import PIECE, SMALLEST_MOVED, Kind, Trace
from .costs import Costs
from .timeline import live_bytes

# The page cache may not hold what was spilled, so reloads start early enough for a disk of this speed.
_SLOWEST_UPLOAD = 1e9
_DEEPEST_REPLAY = 6
# How long OpenMP's threads spin, when they have no work, before they give up their cores.
_SPIN_SECONDS = 0.008
# Handing a smaller write to a thread costs about what it saves.
_WORTH_A_THREAD = 2**20


@dataclass(eq=False)
class _Gap:
    storage: int
    nbytes: int
    left: int | None  # the last use before it; None: the storage is not used in the step, or only in pieces
    back: int | None  # the next use; None: there is none
    spans: list[slice]  # the positions at which it is absent; two where it runs on into the next step
    seconds: float
    is_home: bool = False  # whether it makes the slow tier the storage's home between steps
    replay: list[int] = field(default_factory=list)  # positions to record, if it is recomputed
    is_input: bool = False  # whether a replay counts on reloading it
    save_at: int | None = None  # the position before which its write starts, if that is ahead of its leaving


def solve(trace: Trace, costs: Costs, limit: float, workspace: bool, plan: Plan, recompute: bool) -> None:
    """Fill in ``plan``. Where no plan meets the limit, it gets as low as one can."""
    solver = _Solver(trace, costs, limit, workspace)
    solver.cover()
    solver.prune()
    if recompute:
        solver.recompute()
    if not costs.overlaps:
        solver.write_behind()
    solver.write(plan)


class _Solver:
    def __init__(self, trace: Trace, costs: Costs, limit: float, workspace: bool) -> None:
        self.trace, self.costs, self.limit = trace, costs, limit
        self.memory = live_bytes(trace, workspace)
        self.gaps = [gap for index in range(len(trace.storages)) for gap in self._gaps_of(index)]
        self.chosen: list[_Gap] = []
        self._streamed_at: dict[int, list[int]] = {}
        for position, operator in enumerate(trace.operators):
            for index in operator.streams:
                self._streamed_at.setdefault(index, []).append(position)

    def _gaps_of(self, index: int) -> list[_Gap]:
        trace, storage, count = self.trace, self.trace.storages[index], len(self.trace.operators)
        if not storage.movable:
            return []
        touches, size = trace.touches[index], storage.nbytes
        load, save = self.costs.upload_seconds(size), self.costs.download_seconds(size)
        is_persistent = storage.kind in (Kind.WEIGHT, Kind.STATE) or storage.owner is not None
        if is_persistent and not trace.writers[index] and storage.kind is Kind.WEIGHT:
            save = 0.0  # Never written, so never written back.
        gaps = [_Gap(index, size, a, b, [slice(a + 1, b)], load + save) for a, b in pairwise(touches) if b > a + 1]
        if not touches:
            seconds = size / self.costs.stream if save else self.costs.latency
            gaps.append(_Gap(index, size, None, None, [slice(0, count)], seconds, is_home=True))
        elif is_persistent:
            spans = [slice(0, touches[0]), slice(touches[-1] + 1, count)]
            gaps.append(_Gap(index, size, touches[-1], touches[0], spans, load + save, is_home=True))
        elif (death := trace.deaths.get(index, count - 1)) > touches[-1]:
            gaps.append(_Gap(index, size, touches[-1], None, [slice(touches[-1] + 1, death + 1)], save))
        return gaps

    def _vacate(self, gap: _Gap, sign: int = 1) -> None:
        for span in gap.spans:
            self.memory[span] -= sign * gap.nbytes
            for position in self._streamed_at.get(gap.storage, ()):
                if span.start <= position < span.stop:
                    self.memory[position] += sign * min(gap.nbytes, PIECE)

    def cover(self) -> None:
        gaps = self.gaps
        starts = np.array([[gap.spans[0].start, gap.spans[-1].start] for gap in gaps], int).reshape(-1, 2)
        stops = np.array([[gap.spans[0].stop, gap.spans[-1].stop] for gap in gaps], int).reshape(-1, 2)
        twice = np.array([len(gap.spans) == 1 for gap in gaps], bool)
        stops[twice, 1] = starts[twice, 1]
        sizes, seconds = np.array([gap.nbytes for gap in gaps]), np.array([gap.seconds for gap in gaps])
        is_open, is_hopeless = np.ones(len(gaps), bool), np.zeros(len(self.memory), bool)
        while True:
            excess = np.where(is_hopeless, 0, self.memory - self.limit)
            worst = int(excess.argmax())
            if excess[worst] <= 0:
                return
            around = np.flatnonzero(is_open & ((starts <= worst) & (worst < stops)).any(1))
            if not len(around):
                is_hopeless[worst] = True
                continue
            over = np.concatenate([[0], np.cumsum(excess > 0)])
            reach = (over[stops[around]] - over[starts[around]]).sum(1)
            worth = np.minimum(sizes[around], excess[worst]) * np.sqrt(reach) / seconds[around]
            best = around[worth.argmax()]
            is_open[best] = False
            self.chosen.append(gaps[best])
            self._vacate(gaps[best])

    def prune(self) -> None:
        self.limit = max(self.limit, int(self.memory.max()))
        needed = []
        for gap in sorted(self.chosen, key=lambda gap: -gap.seconds):
            if any(self._headroom(span) < gap.nbytes for span in gap.spans):
                needed.append(gap)
            else:
                self._vacate(gap, -1)
        self.chosen = needed

    def _headroom(self, span: slice) -> float:
        return self.limit - self.memory[span].max(initial=0)

    def recompute(self) -> None:
        absences: dict[int, list[_Gap]] = {}
        for gap in self.chosen:
            absences.setdefault(gap.storage, []).append(gap)
        offers = []
        for gap in self.chosen:
            if gap.left is None or gap.back is None or gap.is_home or len(absences[gap.storage]) > 1:
                continue
            if found := self._closure(gap.storage, gap.back, gap.back, 0):
                seconds = sum(self.trace.operators[position].seconds + self.costs.host.replay for position in found[0])
                offers.append((seconds / gap.seconds, gap, gap.back, *found))
        for ratio, gap, back, positions, inputs in sorted(offers, key=lambda offer: offer[0]):
            away = [g for i in inputs for g in absences.get(i, ()) if any(s.start <= back < s.stop for s in g.spans)]
            if ratio < 1 and not gap.is_input and not any(g.replay or g.back is None or g.is_home for g in away):
                self._try_replay(gap, back, positions, away)

    def _closure(self, index: int, version: int, at: int, depth: int) -> tuple[set[int], set[int]] | None:
        """The operators that remake a storage's contents as of ``version``, and what they read that is live ``at``."""
        trace = self.trace
        recipe = trace.recipe(index, version)
        if recipe is None or depth > _DEEPEST_REPLAY:
            return None
        positions, inputs = set(recipe), set()
        for position in recipe:
            for needed in set(trace.operators[position].needs or ()) - {index}:
                unchanged = not any(position < writer <= at for writer in trace.writers[needed])
                if unchanged and trace.deaths.get(needed, at) >= at:
                    inputs.add(needed)
                elif unchanged and trace.storages[needed].nbytes < SMALLEST_MOVED:
                    continue  # The recipe keeps it.
                elif found := self._closure(needed, position, at, depth + 1):
                    positions |= found[0]
                    inputs |= found[1]
                else:
                    return None
        return positions, inputs

    def _try_replay(self, gap: _Gap, back: int, positions: set[int], away: list[_Gap]) -> None:
        """Inputs that are away return early, and stay until their own next use."""
        operators, storages = self.trace.operators, self.trace.storages
        before = self.memory.copy()
        for other in away:
            self.memory[back : other.spans[0].stop] += other.nbytes
        transient = sum(storages[index].nbytes for position in positions for index in operators[position].makes)
        self.memory[back] += max(transient - gap.nbytes, 0) + max(operators[p].workspace for p in positions)
        if self.memory.max() > self.limit:
            self.memory = before
            return
        gap.replay = sorted(positions)
        for other in away:
            other.back, other.spans, other.is_input = back, [slice(other.spans[0].start, back)], True

    def write_behind(self) -> None:
        idle = [
            op.seconds if self.costs.spare_core else max(op.seconds - _SPIN_SECONDS, 0) * op.takes_one_core
            for op in self.trace.operators
        ]
        before, taken = np.cumsum([0.0, *idle]), 0.0
        for gap in sorted(self.chosen, key=lambda gap: gap.spans[0].start):
            is_activation = self.trace.storages[gap.storage].kind is Kind.ACTIVATION
            if gap.replay or gap.back is None or gap.nbytes < _WORTH_A_THREAD or not is_activation:
                continue
            first = gap.spans[0].start
            begin = max(taken, before[first])
            end = begin + self.costs.download_seconds(gap.nbytes)
            leave = int(np.searchsorted(before, end))
            if leave < gap.back and self._headroom(slice(first, leave)) >= gap.nbytes:
                self.memory[first:leave] += gap.nbytes
                gap.save_at = int(np.searchsorted(before, begin, side="right")) - 1
                gap.spans, taken = [slice(leave, gap.back)], end

    def write(self, plan: Plan) -> None:
        elapsed = np.cumsum([0.0, *(operator.seconds for operator in self.trace.operators)])
        plan.recorded = {position for gap in self.chosen for position in gap.replay}
        for gap in sorted(self.chosen, key=lambda gap: gap.back or 0):
            if gap.is_home:
                plan.absent.add(gap.storage)
            if gap.save_at is not None:
                plan.add(gap.save_at, "save", gap.storage)
                plan.add(gap.spans[0].start, "spill", gap.storage)
            elif gap.left is not None:
                plan.add(gap.left + 1, "drop" if gap.replay else "spill", gap.storage)
            if gap.back is None or gap.replay:
                continue
            lead = 1.5 * gap.nbytes / min(self.costs.upload, float("inf") if self.costs.overlaps else _SLOWEST_UPLOAD)
            wanted = int(np.searchsorted(elapsed, elapsed[gap.back] - lead, side="right")) - 1
            earliest = max(wanted, gap.spans[0].start + (not gap.is_home), 0)
            full = np.flatnonzero(self.memory[earliest : gap.back] + gap.nbytes > self.limit)
            start = earliest + (int(full[-1]) + 1 if len(full) else 0)
            if start < gap.back:
                self.memory[start : gap.back] += gap.nbytes
                plan.add(start, "fetch", gap.storage)
