"""Predict the memory and the time of a region plan, with transfers in line (``syn``) or overlapped (``asyn``).

``asyn`` has three serial queues. For one offloaded region r, prefetched at its neighbour:

    upload     | r  |
    compute    | r+1 backward | r backward | r-1 backward |
    download                               | r's gradient |

A gradient holds its memory until its download ends. Where that would pass the limit, compute waits for it, as it does
in a real run. So a plan with no prefetches fits under ``asyn`` whenever it fits under ``syn``.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from .problem import RegionChoice, RegionPlan, RegionProblem
from .timeline import Mask, Timeline

Prefetches = dict[int, int]  # the moment at which an upload starts -> the moment that needs it


class Traffic:
    """What one choice of offloaded regions holds and moves at each moment."""

    def __init__(self, timeline: Timeline, regions: Mask) -> None:
        self.timeline, self.regions, self.bundles = timeline, regions, timeline.bundles_of(regions)
        self.memory: list[int] = timeline.memory(self.bundles).tolist()
        self.uploads: list[int] = timeline.uploads[self.bundles].sum(0).tolist()
        self.downloads: list[int] = timeline.downloads[self.bundles].sum(0).tolist()
        self.transfer_seconds = float(timeline.costs[self.bundles].sum())

    def in_line(self) -> tuple[list[int], float]:
        """Memory at each moment, and the step's seconds, under ``syn``."""
        return self.memory, sum(self.timeline.seconds) + self.transfer_seconds

    def overlapped(self, prefetches: Prefetches, limit: float) -> tuple[list[int], float]:
        """Memory at each moment, and the step's seconds, under ``asyn``."""
        timeline, memory = self.timeline, self._memory_with(prefetches)
        now = upload_end = download_end = 0.0
        arrival: dict[int, float] = {}
        leaving: deque[tuple[float, int]] = deque()
        leaving_bytes = 0
        for moment, seconds in enumerate(timeline.seconds):
            while leaving and (leaving[0][0] <= now or memory[moment] + leaving_bytes > limit):
                end, size = leaving.popleft()
                now, leaving_bytes = max(now, end), leaving_bytes - size
            memory[moment] += leaving_bytes
            for needed_at in (moment, prefetches.get(moment, moment)):
                if self.uploads[needed_at] and needed_at not in arrival:
                    upload_end = max(upload_end, now) + self.uploads[needed_at] / timeline.upload_rate
                    arrival[needed_at] = upload_end
            now = max(now, arrival.get(moment, now)) + seconds
            if size := self.downloads[moment]:
                download_end = max(download_end, now) + size / timeline.download_rate
                leaving.append((download_end, size))
                leaving_bytes += size
        return memory, max(now, download_end) + float(timeline.extra_seconds[self.bundles].sum())

    def plan(self, prefetches: Prefetches, memory: list[int], seconds: float) -> RegionPlan:
        timeline = self.timeline
        targets = {host: min(moment, timeline.backward_of(moment)) for host, moment in prefetches.items()}
        choices = [
            RegionChoice(bool(offloaded), targets.get(region), targets.get(timeline.backward_of(region)))
            for region, offloaded in enumerate(self.regions)
        ]
        ids = frozenset(key for bundle in np.flatnonzero(self.bundles) for key in timeline.ids[bundle])
        return RegionPlan(tuple(choices), ids, tuple(memory), seconds, sum(timeline.seconds), self.transfer_seconds)

    def _memory_with(self, prefetches: Prefetches) -> list[int]:
        memory = list(self.memory)
        for host, needed_at in prefetches.items():
            for moment in range(host, needed_at):
                memory[moment] += self.uploads[needed_at]
        return memory


def simulate_syn(problem: RegionProblem, choices: Sequence[RegionChoice]) -> RegionPlan:
    """Every upload is on demand, and compute waits for every transfer. Prefetches are ignored."""
    traffic = Traffic(Timeline(problem), np.array([choice.need_offload for choice in choices], bool))
    return traffic.plan({}, *traffic.in_line())
