"""A layout's actions where copies run beside the kernels, found by walking through the step with its clocks.

A download starts as its gap does. The memory is freed once the download has ended, or sooner where an operator needs
it, and then the kernels wait. Uploads start in the order of their use, each as soon as it is due, the link is about to
be idle, and there is room for it until that use. Those from the disk have a queue of their own, since they take longer.
"""

from bisect import bisect_right, insort
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ...residency.plan import Action, Plan
from ...residency.trace import Kind
from ..clocks import Clocks
from ..profile import Floats
from .backlog import Backlog
from .layout import Gap, Layout, Way

# Real copies are not as regular as simulated ones, so each gets this many times its own time, and these seconds.
_ALLOWANCE, _LEAD = 1.25, 5e-4
# Uploads leave this share of the free memory to the downloads that need it.
_FOR_DOWNLOADS = 0.5


@dataclass(eq=False, slots=True)
class _Trip:
    """The part of a transferred gap that lies within one step."""

    gap: Gap
    start: int
    leave_by: int  # the last position before which it can still be spilled
    back: int | None  # the position before which it has to be fetched
    due: float = 0.0  # when its upload should start, if no kernel waits until then
    copied: float = 0.0  # when its last copy ends
    blocked_until: int = 0
    is_leaving: bool = False
    is_away: bool = False


def schedule(layout: Layout, level: int, seconds: Floats, waits: Floats, plan: Plan) -> float:
    """Fill in the actions of a plan that has its ``on_disk``, and return about how long its step takes.

    ``seconds`` has each operator's time, and ``waits`` how long kernels are expected to wait for the link before it.
    """
    return _Walk(layout, level, seconds, waits, plan).run()


class _Walk:
    def __init__(self, layout: Layout, level: int, seconds: Floats, waits: Floats, plan: Plan) -> None:
        self.layout, self.costs, self.plan, self.count = layout, layout.costs, plan, layout.count
        self.clocks = Clocks(self.costs)
        self.seconds, self.times = seconds.tolist(), [0.0, *np.cumsum(seconds).tolist()]
        self.free = level - layout.memory  # less what is fetched ahead
        self.starting: defaultdict[int, list[_Trip]] = defaultdict(list)
        self.ending: defaultdict[int, list[_Trip]] = defaultdict(list)
        self.leaving: list[_Trip] = []  # downloaded or on their way, and not yet freed
        self.leaving_bytes = 0
        self.leaving_by: defaultdict[int, list[_Trip]] = defaultdict(list)
        # Not yet fetched, in the order of their use: from RAM, and from the disk.
        self.awaited: tuple[list[_Trip], list[_Trip]] = [], []
        self.transfers = [gap for gap in layout.chosen if gap.way is Way.TRANSFER]
        self.saving: defaultdict[int, list[Gap]] = defaultdict(list)
        self.saved_at: dict[Gap, float] = {}  # when a download that has started ends
        # The CPU writes to the page cache itself, so nothing is gained by starting early.
        queued = (gap for gap in self.transfers if gap.downloads and (self.costs.overlaps or self._is_on_disk(gap)))
        self.downloads = sorted(queued, key=lambda gap: gap.start)
        for gap in self.downloads:
            self.saving[self._first_save(gap)].append(gap)
        self._cut_at_the_steps_end(seconds + waits)
        reserve = np.minimum(Backlog(layout, seconds, waits).leaving, _FOR_DOWNLOADS * np.maximum(self.free, 0))
        self.reserve = reserve.astype(np.int64)

    def run(self) -> float:
        layout, clocks, host = self.layout, self.clocks, self.costs.host
        dropped: defaultdict[int, list[int]] = defaultdict(list)
        for gap in layout.chosen:
            if gap.way is Way.REPLAY:
                dropped[gap.start].append(gap.storage)
        for position, operator in enumerate(layout.trace.operators):
            for index in dropped.get(position, ()):
                self._act(position, "drop", index)
            self._leave(position)
            self._fetch(position)
            for trip in self.ending.get(position, ()):
                clocks.wait(trip.copied)
            for index in layout.staged.get(position, ()):
                self._act(position, "replay", index)
            if replayed := layout.replayed.get(position):
                clocks.run(host.replay * len(replayed), layout.replay_seconds[position])
            if absent := [away for index in operator.streams if (away := layout.gap_at(index, position))]:
                on_disk = sum(gap.nbytes for gap in absent if self._is_on_disk(gap))
                clocks.stream((), [gap.nbytes for gap in absent], 2 * on_disk)
            recording = host.record * (position in layout.recorded)
            clocks.run(self.costs.issue_seconds(operator, True) + recording, operator.seconds)
        self._leave(self.count)
        self._fetch(self.count)
        self.plan.remove_useless_saves(layout.trace)
        return clocks.now

    def _is_on_disk(self, gap: Gap) -> bool:
        return gap.storage in self.plan.on_disk

    def _copy_seconds(self, gap: Gap, rate: float) -> float:
        """Over the link at this rate, or with half of the disk's time."""
        return self.costs.latency + gap.nbytes * max(1 / rate, 2 * self._is_on_disk(gap) / self.costs.disk)

    def _cut_at_the_steps_end(self, stalled_seconds: Floats) -> None:
        """A gap that runs on into the next step is absent between the two, or still leaving, or back already."""
        count, times = self.count, [0.0, *np.cumsum(stalled_seconds).tolist()]
        due, expected = self._latest_starts(self.times), self._latest_starts(times)
        wrapped = [gap for gap in self.transfers if gap.returns and gap.stop >= count]
        overruns = self._overruns(times)
        late = [g for g in reversed(overruns) if g.returns and g.stop > count and self._take(g, slice(g.start, count))]
        for gap in reversed(late):
            self._begin(self._trip(gap, 0, gap.stop - count, due[gap]), overruns[gap])
        self.clocks.download = max((overruns[gap] for gap in late if not self._is_on_disk(gap)), default=0.0)
        self.clocks.disk = max((overruns[gap] for gap in late if self._is_on_disk(gap)), default=0.0)
        room = self.free[0] - self.leaving_bytes
        for gap in sorted(set(wrapped) - set(late), key=lambda gap: (gap.stop, gap.storage)):
            is_wanted = expected[gap] < 0 and gap.start < count and not gap.streams and gap.nbytes <= room
            if is_wanted and self._take(gap, slice(0, gap.stop - count)):
                room -= gap.nbytes
                self.starting[gap.start].append(self._trip(gap, gap.start, count, due[gap] + self.times[-1]))
                continue
            self.plan.absent.add(gap.storage)
            self.starting[gap.start].append(_Trip(gap, gap.start, min((*self._later(gap), count)), None))
            trip = self._trip(gap, 0, gap.stop - count, due[gap])
            trip.is_away = True
            self._await(trip)
        for gap in self.transfers:
            if not gap.start:
                self.plan.absent.add(gap.storage)
            elif not (gap.returns and gap.stop >= count):
                back = gap.stop if gap.returns else None
                self.starting[gap.start].append(self._trip(gap, gap.start, back, due.get(gap, 0.0)))

    def _first_save(self, gap: Gap) -> int:
        """A storage that is last written well before its last use is downloaded while it is still being read.

        Not before an operator has read it, though: until then an extension may be filling it, unseen.
        """
        trace = self.layout.trace
        written = max((p for p in trace.writers[gap.storage] if p < gap.start), default=-1)
        if trace.storages[gap.storage].kind not in (Kind.WEIGHT, Kind.STATE):
            written = next((p for p in trace.touches[gap.storage] if p > written and self.costs.overlaps), gap.start)
        opaque = (p for p in trace.touches[gap.storage] if p < gap.start and trace.operators[p].is_opaque)
        written = max([written, *opaque, self.layout.replayed_until(gap.storage) or -1])
        wanted = self.times[gap.start] - _ALLOWANCE * self._copy_seconds(gap, self.costs.download)
        return min(max(bisect_right(self.times, wanted) - 1, written + 1), gap.start)

    def _trip(self, gap: Gap, start: int, back: int | None, due: float) -> _Trip:
        streams = [position for position in gap.streams if position >= start and (back is None or position < back)]
        trip = _Trip(gap, start, min(streams, default=self.count + 1), back, due)
        trip.blocked_until = max(streams, default=-1) + 1
        self.ending[gap.stop if back is None else back].append(trip)
        return trip

    def _later(self, gap: Gap) -> list[int]:
        return [position for position in gap.streams if position >= gap.start]

    def _take(self, gap: Gap, span: slice) -> bool:
        """Keep a gap's memory over a span, if that and the start of the step have it."""
        is_followed = self.layout.share_of_passes(gap) == 1  # Or the next pass would not act on it.
        may_stay = is_followed and not gap.streams
        fits = may_stay and min(self.free[span].min(initial=gap.nbytes), self.free[0]) >= gap.nbytes
        if fits:
            self.free[span] -= gap.nbytes
        return bool(fits)

    def _latest_starts(self, times: list[float]) -> dict[Gap, float]:
        starts, begins = {}, [np.inf, np.inf]
        for gap in sorted((gap for gap in self.transfers if gap.returns), key=lambda gap: -(gap.stop % self.count)):
            queue, seconds = self._is_on_disk(gap), _ALLOWANCE * self._copy_seconds(gap, self.costs.upload)
            starts[gap] = begins[queue] = min(begins[queue], times[gap.stop % self.count] - _LEAD) - seconds
        return starts

    def _overruns(self, times: list[float]) -> dict[Gap, float]:
        """The downloads that would end after the step does, in their order, and by how much."""
        overruns, ends = {}, [0.0, 0.0]
        for gap in self.downloads:
            queue = self._is_on_disk(gap)
            ends[queue] = max(ends[queue], times[gap.start]) + self._copy_seconds(gap, self.costs.download)
            if ends[queue] > times[-1]:
                overruns[gap] = ends[queue] - times[-1]
        return overruns

    def _leave(self, position: int) -> None:
        for gap in self.saving.get(position, ()):
            self._act(position, "save", gap.storage)
            self.saved_at[gap] = self.clocks.start_download(gap.nbytes, self._is_on_disk(gap))
        for trip in self.starting.get(position, ()):
            if trip.gap in self.saved_at:
                self._begin(trip, self.saved_at[trip.gap])
                continue
            if trip.gap.downloads:
                trip.copied = self.clocks.start_download(trip.gap.nbytes, False)
            self._spill(trip, position)
            self._await(trip)
        if not self.leaving:
            return
        for trip in self.ending.get(position, ()):
            if trip.is_leaving:
                self._stay(trip)
        for trip in self.leaving_by.get(position, ()):
            if trip.is_leaving:
                self._end_leaving(trip)
                self._spill(trip, position)
        while self.leaving and position < self.count:
            first = self.leaving[0]
            is_over = first.copied + _LEAD + self.costs.download_seconds(first.gap.nbytes) <= self.clocks.now
            if not is_over and self.leaving_bytes <= self.free[position]:
                break
            self._end_leaving(first)
            self._spill(first, position)

    def _fetch(self, position: int) -> None:
        for on_disk, awaited in zip((False, True), self.awaited, strict=True):
            while awaited:
                trip = awaited[0]
                assert trip.back is not None
                if trip.back > position and not self._may_fetch(trip, position):
                    break
                self.free[position : trip.back] -= trip.gap.nbytes
                if trip.is_away:
                    del awaited[0]
                    self._act(position, "fetch", trip.gap.storage)
                    trip.copied = self.clocks.start_upload(trip.gap.nbytes, trip.copied, on_disk)
                else:
                    self._stay(trip)

    def _may_fetch(self, trip: _Trip, position: int) -> bool:
        """This is the last chance before the operator ends."""
        clocks, nbytes = self.clocks, trip.gap.nbytes
        if position < trip.blocked_until or trip.due > self.times[position + 1]:
            return False
        busy_until = clocks.disk if self._is_on_disk(trip.gap) else clocks.upload
        if busy_until > clocks.now + _ALLOWANCE * self.seconds[position] + _LEAD:
            return False
        span = slice(position, trip.back)
        full = np.flatnonzero(self.free[span] - self.reserve[span] < nbytes)
        if len(full):
            trip.blocked_until = position + int(full[-1]) + 1
            return False
        while trip.is_away and self.leaving_bytes + nbytes > self.free[position]:
            if (first := self.leaving[0]).copied > clocks.now:
                return False
            self._end_leaving(first)
            self._spill(first, position)
        return True

    def _begin(self, trip: _Trip, copied: float) -> None:
        trip.copied, trip.is_leaving = copied, True
        self.leaving_by[trip.leave_by].append(trip)
        insort(self.leaving, trip, key=lambda other: other.copied)
        self.leaving_bytes += trip.gap.nbytes
        self._await(trip)

    def _await(self, trip: _Trip) -> None:
        if trip.back is not None:
            insort(self.awaited[self._is_on_disk(trip.gap)], trip, key=lambda other: (other.back, other.due))

    def _end_leaving(self, trip: _Trip) -> None:
        trip.is_leaving = False
        self.leaving.remove(trip)
        self.leaving_bytes -= trip.gap.nbytes

    def _stay(self, trip: _Trip) -> None:
        """There was room for it after all. Its download may still serve the storage's other gaps."""
        self._end_leaving(trip)
        trip.copied = 0.0
        if trip.back is not None:
            self.awaited[self._is_on_disk(trip.gap)].remove(trip)

    def _spill(self, trip: _Trip, position: int) -> None:
        trip.is_away = True
        self.clocks.wait(trip.copied)
        self._act(position, "spill", trip.gap.storage)

    def _act(self, position: int, action: Action, index: int) -> None:
        self.plan.actions.setdefault(position, []).append((action, index))
        self.clocks.host += self.costs.host.free * (action in ("drop", "spill"))
