"""Decide which regions to offload, and where to prefetch them, for the shortest step within an aim in bytes.

1. A greedy cover gives a set of regions that fits. ``asyn`` also tries sets that leave room for prefetches.
2. A bounded search takes moves back and swaps them, judged by the simulator.
3. A prefetch is placed only where it fits; otherwise that upload stays on demand.

Invariant: both solvers succeed exactly when the aim is at least ``lowest_peak``, and ``asyn`` is never the slower.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from ...spec.budget import format_bytes
from ...spec.errors import BudgetTooSmall, ConfigError
from .cover import Cover
from .problem import RegionPlan, RegionProblem
from .simulator import Prefetches, Traffic
from .timeline import Mask, Timeline

REACH = 3  # an upload starts at most this many regions ahead
_SEARCH_WORK = 6000  # sets tried times regions: a count and not a clock, so that plans are reproducible
_OFF_STRIDE_PENALTY = 8


@dataclass(frozen=True)
class _Candidate:
    traffic: Traffic
    prefetches: Prefetches
    memory: list[int]
    seconds: float

    @property
    def rank(self) -> tuple[float, float]:
        """The faster step, then the less traffic. Rounding keeps the order of a sum from deciding."""
        return round(self.seconds, 9), self.traffic.transfer_seconds


def lowest_peak(problem: RegionProblem) -> int:
    """The smallest aim that either solver can meet."""
    return _lowest_peak(Timeline(problem))


def solve(problem: RegionProblem, aim_bytes: int, solver: str = "asyn") -> RegionPlan:
    """The plan for ``syn`` or ``asyn``. Raises BudgetTooSmall if the aim is below ``lowest_peak``."""
    if solver not in ("syn", "asyn"):
        raise ConfigError(f"strategy.solver={solver} is not a solver. Use asyn or syn.")
    timeline = Timeline(problem)
    if (lowest := _lowest_peak(timeline)) > aim_bytes:
        raise BudgetTooSmall(
            f"No plan fits the tensors in {format_bytes(max(aim_bytes, 0))}: with every region offloaded they peak at "
            f"{format_bytes(lowest, round_up=True)}. Raise the budget, or lower batch_size."
        )
    search = _Search(timeline, int(min(aim_bytes, timeline.all_kept.max(initial=0))))
    best = search.syn()
    if solver == "asyn" and best.traffic.regions.any():
        best = search.asyn(best.traffic.regions)
    return best.traffic.plan(best.prefetches, best.memory, best.seconds)


def _lowest_peak(timeline: Timeline) -> int:
    return int(timeline.memory(np.ones(len(timeline.users), bool)).max(initial=0))


class _Search:
    def __init__(self, timeline: Timeline, aim: int) -> None:
        self._timeline, self._aim, self._cover = timeline, aim, Cover(timeline, aim)

    def syn(self) -> _Candidate:
        return self._improve(self._in_line(self._seed(lead=0, stride=1)), self._in_line)

    def asyn(self, syn_regions: Mask) -> _Candidate:
        # When an upload takes longer than one region's compute, it hides only if the offloaded regions are spread out.
        seeds = [syn_regions] + [self._seed(lead, stride=lead) for lead in range(1, REACH + 1)]
        return self._improve(min(map(self._overlapped, seeds), key=lambda c: c.rank), self._overlapped)

    def _seed(self, lead: int, stride: int) -> Mask:
        """A set that fits, with room to prefetch ``lead`` regions ahead, mostly of every ``stride``-th region."""
        timeline = self._timeline
        costs = timeline.costs * np.where(timeline.users[:, ::stride].any(1), 1, _OFF_STRIDE_PENALTY)
        cover = Cover(timeline, self._aim, lead) if lead else self._cover
        regions = cover.extend(np.zeros(timeline.region_count, bool), costs)
        assert regions is not None
        regions = self._cover.extend(cover.trim(regions, costs), costs)
        assert regions is not None
        return regions

    def _improve(self, best: _Candidate, judge: Callable[[Mask], _Candidate]) -> _Candidate:
        """Move to a better neighbour until there is none, or the work is spent."""
        tries = _SEARCH_WORK // max(self._timeline.region_count, 1)
        seen = {best.traffic.regions.tobytes()}
        while best.traffic.regions.any():
            for regions in self._neighbours(best.traffic.regions):
                if (tries := tries - 1) < 0:
                    return best
                if regions is None or regions.tobytes() in seen:
                    continue
                seen.add(regions.tobytes())
                if (candidate := judge(regions)).rank < best.rank:
                    best = candidate
                    break
            else:
                break
        return best

    def _neighbours(self, regions: Mask) -> Iterator[Mask | None]:
        """Sets that fit and differ a little, or None for a try that gave none."""
        timeline, cover, costs = self._timeline, self._cover, self._timeline.costs
        offloaded = np.flatnonzero(regions).tolist()
        moves = timeline.users[~timeline.bundles_of(regions)]
        alone = np.eye(len(regions), dtype=bool)
        for region in offloaded:
            yield cover.extend(regions & ~alone[region], costs, keep=region)
        for move in moves:
            yield cover.trim(regions | move, costs, spare=int(np.argmax(move & ~regions)))
            yield regions | move
        for region, move in product(offloaded, moves):
            yield cover.extend((regions | move) & ~alone[region], costs, keep=region)

    def _in_line(self, regions: Mask) -> _Candidate:
        traffic = Traffic(self._timeline, self._cover.trim(regions, self._timeline.costs))
        return _Candidate(traffic, {}, *traffic.in_line())

    def _overlapped(self, regions: Mask) -> _Candidate:
        timeline = self._timeline
        traffic = Traffic(timeline, timeline.regions_of(timeline.bundles_of(regions)))
        placements = [_place_prefetches(traffic, self._aim, reach) for reach in range(1, REACH + 1)]
        candidates = [_Candidate(traffic, p, *traffic.overlapped(p, self._aim)) for p in [*placements, {}]]
        return min(candidates, key=lambda c: c.rank)


def _place_prefetches(traffic: Traffic, aim: int, reach: int) -> Prefetches:
    """Start each upload at the earliest host within reach that is free and has room, in the order they are needed."""
    memory, turn = list(traffic.memory), traffic.timeline.region_count
    prefetches: Prefetches = {}
    first_free = 0
    for needed_at, size in enumerate(traffic.uploads):
        if not size:
            continue
        host, earliest = needed_at, max(first_free, needed_at - reach, turn if needed_at >= turn else 0)
        while host > earliest and memory[host - 1] + size <= aim:
            host -= 1
            memory[host] += size
        if host < needed_at:
            prefetches[host] = needed_at
        first_free = min(host + 1, needed_at)
    return prefetches
