"""The gaps that are vacated, and the memory, copies and replays that follow from them.

Invariant: all of those are a function of the choices alone, in whatever order they were made and taken back.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from heapq import heappop, heappush
from itertools import accumulate, pairwise

import numpy as np

from ...residency.trace import Kind, Trace, window_bytes
from ..costs import Costs
from ..timeline import live_bytes
from .replays import Replay, Replays


class Way(Enum):
    TRANSFER = "transfer"
    REPLAY = "replay"


@dataclass(eq=False, slots=True)
class Gap:
    """Positions past the step's last one are those of the next step."""

    storage: int
    nbytes: int
    start: int  # the first position at which it can be absent
    stop: int
    returns: bool  # whether it is used at ``stop``
    streams: tuple[int, ...] = ()  # the positions within it at which the storage is updated in pieces
    is_update: bool = False  # it stands for one update: choosing it runs that in pieces, and joins the gaps around it
    is_current: bool = False  # whether the storage's uses still leave this gap
    way: Way | None = None
    downloads: bool = False  # False: the slow tier's copy is current
    replay: Replay | None = None

    def spans(self, count: int) -> tuple[slice, ...]:
        if self.stop <= count:
            return (slice(self.start, self.stop),)
        return slice(self.start, count), slice(0, self.stop - count)

    def covers(self, position: int, count: int) -> bool:
        return self.start <= position < self.stop or position + count < self.stop


class Layout:
    """A replay uses its inputs, which cuts their gaps in two. So a choice for one storage changes those upstream."""

    def __init__(
        self, trace: Trace, costs: Costs, replays: Replays, workspace: bool, fetches_state: bool, passes: int = 1
    ) -> None:
        """With ``fetches_state`` an update's tensors come whole and ahead, unless it is chosen to go in pieces."""
        self.trace, self.costs, self.replays, self.count = trace, costs, replays, len(trace.operators)
        self._workspace, self._passes = workspace, passes
        self.memory = live_bytes(trace, workspace)  # at each operator, were every copy to take no time
        self.uploads = np.zeros(self.count, np.int64)  # bytes that are due before each operator
        self.downloads = np.zeros(self.count, np.int64)  # bytes that can start to leave there
        self.replay_seconds = np.zeros(self.count)  # of kernels, before each operator
        self.replayed: dict[int, set[int]] = {}  # by position, the operators that run again before it
        self.returning: defaultdict[int, dict[Gap, None]] = defaultdict(dict)  # and the gaps that they end
        self.recorded: Counter[int] = Counter()
        self.chosen: dict[Gap, None] = {}
        self.ways: dict[int, Way] = {}  # One storage has one way: once saved it would be reloaded, never replayed.
        self.changed: list[Gap] = []  # for whoever keeps an index of the gaps
        self._persistent = set(trace.persistent)
        self._busy = [0, *accumulate(not op.is_view or bool(op.streams) for op in trace.operators * 2)]
        self._streams: defaultdict[int, list[int]] = defaultdict(list)
        for position, operator in enumerate(trace.operators):
            for index in operator.streams:
                self._streams[index].append(position)
        # By storage, the updates for which it is fetched whole. The runtime fetches no summed gradient.
        self._fetchable = {i: set(at) for i, at in self._streams.items() if fetches_state and not self._is_sum(i)}
        self._in_pieces: defaultdict[int, set[int]] = defaultdict(set)
        self._starts: defaultdict[int, set[int]] = defaultdict(set)  # by storage, those of its chosen gaps
        self._reads: defaultdict[int, Counter[int]] = defaultdict(Counter)  # by storage, where replays read it
        self._holds: defaultdict[int, Counter[int]] = defaultdict(Counter)  # and until where recipes keep it
        self._ends: dict[int, int] = {}  # the last position of a storage that recipes keep past its death
        self._transient: dict[int, int] = {}
        self._gaps: defaultdict[int, list[Gap]] = defaultdict(list)
        self._made: dict[tuple[object, ...], Gap] = {}
        self._stale: list[tuple[int, int]] = []
        self._stale_positions: set[int] = set()
        for index, storage in enumerate(trace.storages):
            if storage.movable:
                self._lay_out(index)

    def choose(self, gap: Gap, way: Way) -> None:
        index = gap.storage
        self.ways[index] = way
        if gap.is_update:
            self._in_pieces[index].add(gap.start)
            gap = next(other for other in self._find_gaps(index) if gap.start in other.streams)
        self._starts[index].add(gap.start)
        self._update(index)

    def keep(self, gap: Gap) -> None:
        """Take a choice back."""
        self._starts[gap.storage].discard(gap.start)
        self._in_pieces[gap.storage].difference_update(gap.streams)
        self._update(gap.storage)

    def choose_everything(self) -> None:
        for index in list(self._gaps):
            self.ways[index] = Way.TRANSFER
            self._in_pieces[index] = {gap.start for gap in self._gaps[index] if gap.is_update}
            self._starts[index] = {gap.start for gap in self._find_gaps(index) if not gap.is_update}
            self._update(index)

    def gap_at(self, index: int, position: int) -> Gap | None:
        """The chosen gap in which a storage is absent there."""
        return next((g for g in self._gaps.get(index, ()) if g.way and g.covers(position, self.count)), None)

    def share_of_passes(self, gap: Gap) -> float:
        """In how many of a step's passes it is moved: optimizer state only in the last."""
        return 1 / self._passes if self.trace.storages[gap.storage].kind is Kind.STATE else 1.0

    def replay_of(self, gap: Gap) -> Replay | None:
        """A storage that is never used again needs its recipe all the same, in case the model leaves its plan."""
        if gap.is_update or gap.streams or gap.storage in self._persistent or gap.storage in self._ends:
            return None
        if not gap.returns and gap.storage not in self.trace.deaths:
            return None
        replay = self.replays.find(gap.storage, gap.start, gap.stop if gap.returns else gap.stop - 1)
        return None if replay and replay.held and not gap.returns else replay

    def _is_sum(self, index: int) -> bool:
        storage = self.trace.storages[index]
        return storage.kind is Kind.GRADIENT and storage.owner is not None

    def _update(self, index: int) -> None:
        """Downstream first, so that each storage is laid out once."""
        self._lay_out(index)
        while self._stale:
            entry = heappop(self._stale)
            if not self._stale or self._stale[0] != entry:
                self._lay_out(entry[1])
        while self._stale_positions:
            self._sum_replays(self._stale_positions.pop())

    def _lay_out(self, index: int) -> None:
        before = self._replay_ends(index)
        for gap in self._gaps[index]:
            if gap.way:
                self._count(gap, -1)
            gap.is_current, gap.way, gap.downloads = False, None, False
        self.changed += self._gaps[index]
        self._extend_life(index)
        gaps = self._gaps[index] = list(self._find_gaps(index))
        for gap in gaps:
            gap.is_current = True
            if gap.start in self._starts.get(index, ()) and not gap.is_update:
                gap.replay = self.replay_of(gap) if self.ways[index] is Way.REPLAY else None
                gap.way = self.ways[index] if gap.replay or self.ways[index] is Way.TRANSFER else None
        chosen = [gap for gap in gaps if gap.way]
        self._starts[index] = {gap.start for gap in chosen}
        if not chosen:
            self.ways.pop(index, None)
        self._mark_downloads(index, chosen)
        for gap in chosen:
            self._count(gap, 1)
        self.changed += gaps
        for _, replay in before ^ self._replay_ends(index):
            for needed in replay.inputs:
                if self.trace.storages[needed].movable:
                    birth = -1 if needed in self._persistent else self.trace.writers[needed][0]
                    heappush(self._stale, (-birth, needed))

    def _replay_ends(self, index: int) -> set[tuple[int, Replay]]:
        return {(g.stop, g.replay) for g in self._gaps[index] if g.way is Way.REPLAY and g.returns and g.replay}

    def _extend_life(self, index: int) -> None:
        if index in self._holds:
            death, nbytes = self.trace.deaths[index], self.trace.storages[index].nbytes
            self.memory[death + 1 : self._ends.pop(index, death) + 1] -= nbytes
            if holds := +self._holds[index]:
                self._ends[index] = max(holds)
                self.memory[death + 1 : self._ends[index] + 1] += nbytes

    def _find_gaps(self, index: int) -> Iterator[Gap]:
        trace, count, nbytes = self.trace, self.count, self.trace.storages[index].nbytes
        needed = {*trace.touches[index], *+self._reads.get(index, Counter())}
        fetched = self._fetchable.get(index, set()) - self._in_pieces.get(index, set()) - needed
        uses = sorted(needed | fetched)
        bounds = [(a + 1, b, True) for a, b in pairwise(uses)]
        if index in self._persistent and index not in trace.deaths:
            bounds.append((uses[-1] + 1, uses[0] + count, True) if uses else (0, count, False))
        elif uses:
            bounds.append((uses[-1] + 1, self._ends.get(index, trace.deaths.get(index, count - 1)) + 1, False))
        for start, stop, returns in bounds:
            if self._busy[stop] > self._busy[start]:
                streams = tuple(u for u in self._streams.get(index, ()) if start <= u < stop or u + count < stop)
                yield self._gap(index, nbytes, start, stop, returns, streams, False)
        if (saved := nbytes - window_bytes(nbytes, self.costs.overlaps)) > 0:
            for position in sorted(fetched):
                yield self._gap(index, saved, position, position + 1, False, (position,), True)

    def _gap(self, *fields: object) -> Gap:
        if fields not in self._made:
            self._made[fields] = Gap(*fields)  # type: ignore[arg-type]
        return self._made[fields]

    def _mark_downloads(self, index: int, chosen: list[Gap]) -> None:
        """The first gap after each write that finds the storage resident."""
        if chosen and chosen[0].way is Way.TRANSFER:
            wrapped = chosen[0] if index in self._persistent else None
            for written in self.trace.writers[index]:
                is_resident = not any(written in gap.streams for gap in chosen)
                if is_resident and (first := next((gap for gap in chosen if gap.start > written), wrapped)):
                    first.downloads = True

    def _count(self, gap: Gap, sign: int) -> None:
        for span in gap.spans(self.count):
            self.memory[span] -= sign * gap.nbytes
        for position in gap.streams:
            self.memory[position] += sign * window_bytes(gap.nbytes, self.costs.overlaps)
        _toggle(self.chosen, gap, sign)
        if gap.way is Way.TRANSFER:
            self.uploads[gap.stop % self.count] += sign * gap.nbytes * gap.returns
            self.downloads[gap.start % self.count] += sign * gap.nbytes * gap.downloads
            return
        assert gap.replay
        for position in gap.replay.positions:
            self._record(position, sign)
        if gap.returns:
            _toggle(self.returning[gap.stop], gap, sign)
            self._stale_positions.add(gap.stop)
            for needed in gap.replay.inputs:
                self._reads[needed][gap.stop] += sign
            for needed in gap.replay.held:
                self._holds[needed][self.trace.deaths.get(gap.storage, self.count - 1)] += sign

    def _record(self, position: int, sign: int) -> None:
        self.recorded[position] += sign
        if self.recorded[position] == (sign > 0) and (bits := self.replays.packing(position)[0]):
            operator = self.trace.operators[position]
            death = max(self.trace.deaths.get(index, self.count) for index in (*operator.makes, *operator.writes))
            self.memory[position : death + 1] += sign * bits
        if not self.recorded[position]:
            del self.recorded[position]

    def _sum_replays(self, position: int) -> None:
        gaps, operator = self.returning[position], self.trace.operators[position]
        positions = self.replayed[position] = {p for gap in gaps if gap.replay for p in gap.replay.positions}
        refills = self.costs.refill_seconds(sum(gap.nbytes for gap in gaps))
        self.replay_seconds[position] = sum(map(self.replays.kernel_seconds, positions)) + refills
        # They are over before the operator takes its own memory.
        own = sum(self.trace.storages[i].nbytes for i in operator.makes) + operator.workspace * self._workspace
        transient = self.replays.transient_bytes(positions, {gap.storage for gap in gaps}, self._workspace)
        extra = max(transient - own, 0)
        self.memory[position] += extra - self._transient.get(position, 0)
        self._transient[position] = extra


def _toggle(members: dict[Gap, None], gap: Gap, sign: int) -> None:
    if sign > 0:
        members[gap] = None
    else:
        del members[gap]
