"""The gaps that are vacated, and the memory, copies and replays that follow from them.

Invariant: all of those are a function of the choices alone, in whatever order they were made and taken back.
"""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from heapq import heappop, heappush, nlargest
from itertools import accumulate, pairwise

import numpy as np

from ...residency.trace import Kind, Trace, window_bytes
from ..costs import Costs
from ..profile import Integers, Profile
from ..timeline import live_bytes
from .replays import Replay, Replays

# A storage that is used very often, as a recurrent cell's weight is, has only its longest gaps: so many, or fewer if it
# is below this share of the largest storage, as a table of positions is.
_MOST_GAPS, _FEW_GAPS, _SMALL = 256, 8, 1 / 64


class Way(Enum):
    TRANSFER = "transfer"
    REPLAY = "replay"


# A gap's ``is_current``, ``way`` and ``downloads``.
_State = tuple[bool, Way | None, bool]
_GONE: _State = False, None, False
_OPEN: _State = True, None, False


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
        self._memory, self._stored = Profile(live_bytes(trace, workspace)), Profile(np.zeros(self.count, np.int64))
        self.uploads = np.zeros(self.count, np.int64)  # bytes that are due before each operator
        self.downloads = np.zeros(self.count, np.int64)  # bytes that can start to leave there
        self.replay_seconds = np.zeros(self.count)  # of kernels, before each operator
        self.replayed: dict[int, list[int]] = {}  # by position, the operators that run again before it
        self.returning: defaultdict[int, dict[Gap, None]] = defaultdict(dict)  # and the gaps that they end
        self.recorded: Counter[int] = Counter()
        self.chosen: dict[Gap, None] = {}
        # By storage, the start of its first transferred gap. Once saved it is reloaded, so later ones are not replayed.
        self.saved_from: dict[int, int] = {}
        self.staged: defaultdict[int, list[int]] = defaultdict(list)  # by position, what is replayed ahead of its use
        self.changed: list[Gap] = []  # for whoever keeps an index of the gaps
        self._persistent = set(trace.persistent)
        self._busy = [0, *accumulate(not op.is_view or bool(op.streams) for op in trace.operators * 2)]
        self._streams: defaultdict[int, list[int]] = defaultdict(list)
        for position, operator in enumerate(trace.operators):
            for index in operator.streams:
                self._streams[index].append(position)
        # By storage, the updates for which it is fetched whole. The runtime fetches no summed gradient.
        self._fetchable = {i: set(at) for i, at in self._streams.items() if fetches_state and not self._is_sum(i)}
        self._in_pieces: dict[int, set[int]] = {}
        self._ways: dict[int, dict[int, Way]] = {}  # by storage, and by the start of each of its chosen gaps
        self._reads: dict[int, dict[int, int]] = {}  # by storage, how many replays read it at each position
        self._holds: dict[int, dict[int, int]] = {}  # and how many recipes keep it until there
        self._ends: dict[int, int] = {}  # the last position of a storage that recipes keep past its death
        self._copies: dict[int, tuple[int, int]] = {}  # by storage, the range over which it has a copy
        self._transient: dict[int, int] = {}
        self._gaps: dict[int, list[Gap]] = {}
        self._runs: dict[int, list[tuple[int, int]]] = {}  # by storage, the first and last position of each run of uses
        self._made: dict[tuple[object, ...], Gap] = {}
        self._stale: list[tuple[int, int]] = []
        self._stale_positions: set[int] = set()
        small = _SMALL * max(storage.nbytes for storage in trace.storages)
        for index, storage in enumerate(trace.storages):
            if storage.movable:
                self._runs[index] = _runs_of(trace.touches[index], _FEW_GAPS if storage.nbytes < small else _MOST_GAPS)
                self._lay_out(index)

    @property
    def memory(self) -> Integers:
        """On the device at each operator, were every copy to take no time."""
        return self._memory.totals

    @property
    def stored(self) -> Integers:
        """In RAM and on the disk at each operator."""
        return self._stored.totals

    def least_bytes(self) -> int:
        """The peak if every gap were transferred. Ask before the first choice."""
        memory = Profile(self.memory)
        for gap in (gap for gaps in self._gaps.values() for gap in gaps):
            self._vacate(memory, gap, 1)
        return int(memory.totals.max())

    def choose(self, gap: Gap, way: Way) -> None:
        index = gap.storage
        if gap.is_update:
            self._in_pieces.setdefault(index, set()).add(gap.start)
            gap = next(other for other in self._find_gaps(index) if gap.start in other.streams)
        self._ways.setdefault(index, {})[gap.start] = way
        self._update(index)

    def keep(self, gap: Gap) -> None:
        """Take a choice back."""
        del self._ways[gap.storage][gap.start]
        self._in_pieces.get(gap.storage, set()).difference_update(gap.streams)
        self._update(gap.storage)

    def stage(self, gap: Gap) -> None:
        """Replay a gap one operator early, so that what its replay has brought back can leave again before its use."""
        self.staged[gap.stop - 1].append(gap.storage)
        self._tally(self._reads, gap.storage, gap.stop - 1, 1)
        self._update(gap.storage)

    def replayed_until(self, index: int) -> int | None:
        """The end of a storage's last replayed gap."""
        return max((gap.stop for gap in self._gaps.get(index, ()) if gap.way is Way.REPLAY), default=None)

    def gap_at(self, index: int, position: int) -> Gap | None:
        """The chosen gap in which a storage is absent there."""
        return next((g for g in self._gaps.get(index, ()) if g.way and g.covers(position, self.count)), None)

    def is_persistent(self, index: int) -> bool:
        return index in self._persistent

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
        """Only the gaps that differ from before are counted again."""
        self._extend_life(index)
        before, gaps = self._gaps.get(index, ()), list(self._find_gaps(index))
        self._gaps[index], states = gaps, dict.fromkeys(before, _GONE) | dict.fromkeys(gaps, _OPEN)
        if index in self._ways:
            states.update(self._chosen_states(index))
        for gap, state in states.items():
            if state != (gap.is_current, gap.way, gap.downloads):
                if gap.way:
                    self._count(gap, -1)
                gap.is_current, gap.way, gap.downloads = state
                if gap.way:
                    gap.replay = self.replay_of(gap) if gap.way is Way.REPLAY else None
                    self._count(gap, 1)
                self.changed.append(gap)

    def _chosen_states(self, index: int) -> dict[Gap, _State]:
        """Also drops the choices that no longer have a gap, and gives the storage's copy its place."""
        ways, replays, transfers = self._ways[index], list[Gap](), list[Gap]()
        for gap in (gap for gap in self._gaps[index] if gap.start in ways and not gap.is_update):
            if transfers or ways[gap.start] is Way.TRANSFER:
                transfers.append(gap)
            elif self.replay_of(gap):
                replays.append(gap)
        downloads, saved_from = self._downloads(index, transfers), self.saved_from.pop(index, None)
        states: dict[Gap, _State] = {gap: (True, Way.REPLAY, False) for gap in replays}
        states |= {gap: (True, Way.TRANSFER, gap in downloads) for gap in transfers}
        self._ways[index] = {gap.start: way for gap, (_, way, _) in states.items() if way}
        nbytes, (birth, death) = self.trace.storages[index].nbytes, self._life(index)
        self._stored.add(*self._copies.pop(index, (0, 0)), -nbytes)
        if transfers:  # A copy keeps its place for as long as the storage lives.
            self.saved_from[index] = transfers[0].start
            self._copies[index] = replays[-1].stop if replays else birth, death
            self._stored.add(*self._copies[index], nbytes)
        if saved_from != self.saved_from.get(index):
            self.changed += self._gaps[index]
        return states

    def _extend_life(self, index: int) -> None:
        if index in self._holds:
            death, nbytes = self.trace.deaths[index], self.trace.storages[index].nbytes
            self._memory.add(death + 1, self._ends.pop(index, death) + 1, -nbytes)
            if self._holds[index]:
                self._ends[index] = max(self._holds[index])
                self._memory.add(death + 1, self._ends[index] + 1, nbytes)

    def _life(self, index: int) -> tuple[int, int]:
        birth = 0 if index in self._persistent else self.trace.writers[index][0]
        return birth, self._ends.get(index, self.trace.deaths.get(index, self.count - 1)) + 1

    def _find_gaps(self, index: int) -> Iterator[Gap]:
        count, nbytes, runs = self.count, self.trace.storages[index].nbytes, self._runs[index]
        reads, updates, fetched = self._reads.get(index, ()), self._streams.get(index, ()), []
        if index in self._fetchable:
            whole = self._fetchable[index].difference(self._in_pieces.get(index, ()), reads)
            fetched = sorted(position for position in whole if not _is_in(runs, position))
        if reads or fetched:
            runs = sorted([*runs, *((position, position) for position in (*reads, *fetched))])
        bounds = [(earlier[1] + 1, later[0], True) for earlier, later in pairwise(runs)]
        if index in self._persistent and index not in self.trace.deaths:
            bounds.append((runs[-1][1] + 1, runs[0][0] + count, True) if runs else (0, count, False))
        elif runs:
            bounds.append((runs[-1][1] + 1, self._life(index)[1], False))
        for start, stop, returns in bounds:
            if self._busy[stop] > self._busy[start]:
                streams = tuple(u for u in updates if start <= u < stop or u + count < stop) if updates else ()
                yield self._gap(index, nbytes, start, stop, returns, streams, False)
        if fetched and (saved := nbytes - window_bytes(nbytes, self.costs.overlaps)) > 0:
            for position in fetched:
                yield self._gap(index, saved, position, position + 1, False, (position,), True)

    def _gap(self, *fields: object) -> Gap:
        if fields not in self._made:
            self._made[fields] = Gap(*fields)  # type: ignore[arg-type]
        return self._made[fields]

    def _downloads(self, index: int, chosen: list[Gap]) -> set[Gap | None]:
        """The first gap after each write that finds the storage resident."""
        starts, streamed = [gap.start for gap in chosen], {position for gap in chosen for position in gap.streams}
        following = [*chosen, chosen[0] if chosen and index in self._persistent else None]
        return {following[bisect_right(starts, at)] for at in self.trace.writers[index] if at not in streamed}

    def _vacate(self, memory: Profile, gap: Gap, sign: int) -> None:
        memory.add(gap.start, gap.stop, -sign * gap.nbytes)
        for position in () if gap.is_update else gap.streams:
            memory.add(position, position + 1, sign * window_bytes(gap.nbytes, self.costs.overlaps))

    def _count(self, gap: Gap, sign: int) -> None:
        self._vacate(self._memory, gap, sign)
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
                if needed in self._runs and not _is_in(self._runs[needed], gap.stop):
                    self._tally(self._reads, needed, gap.stop, sign)
            for needed in gap.replay.held:
                self._tally(self._holds, needed, self.trace.deaths.get(gap.storage, self.count - 1), sign)

    def _tally(self, tallies: dict[int, dict[int, int]], index: int, position: int, sign: int) -> None:
        """Count a replay that uses a storage. The first one at a position changes that storage's gaps."""
        counts = tallies.setdefault(index, {})
        counts[position] = count = counts.get(position, 0) + sign
        if not count:
            del counts[position]
        if count == (sign > 0) and index in self._runs:
            heappush(self._stale, (-self._life(index)[0], index))

    def _record(self, position: int, sign: int) -> None:
        self.recorded[position] += sign
        if self.recorded[position] == (sign > 0) and (bits := self.replays.packing(position)[0]):
            operator = self.trace.operators[position]
            death = max(self.trace.deaths.get(index, self.count) for index in (*operator.makes, *operator.writes))
            self._memory.add(position, min(death + 1, self.count), sign * bits)
        if not self.recorded[position]:
            del self.recorded[position]

    def _sum_replays(self, position: int) -> None:
        gaps, operator = self.returning[position], self.trace.operators[position]
        dropped = {gap.storage: gap.replay for gap in gaps if gap.replay}
        chains = list(self.replays.chains((*self.staged.get(position, ()), *operator.reads), dropped))
        positions = self.replayed[position] = [p for chain in chains for p in chain]
        refills = self.costs.refill_seconds(sum(gap.nbytes for gap in gaps))
        self.replay_seconds[position] = sum(map(self.replays.kernel_seconds, positions)) + refills
        # They are over before the operator takes its own memory.
        own = sum(self.trace.storages[i].nbytes for i in operator.makes) + operator.workspace * self._workspace
        transient = self.replays.transient_bytes(chains, dropped, self._workspace)
        extra = max(transient - own, 0)
        self._memory.add(position, position + 1, extra - self._transient.get(position, 0))
        self._transient[position] = extra


def _runs_of(uses: list[int], most: int) -> list[tuple[int, int]]:
    if len(uses) <= most:
        return [(position, position) for position in uses]
    too_short = nlargest(most, (later - earlier for earlier, later in pairwise(uses)))[-1]
    breaks = [position for pair in pairwise(uses) if pair[1] - pair[0] > too_short for position in pair]
    ends = [uses[0], *breaks, uses[-1]]
    return list(zip(ends[::2], ends[1::2], strict=True))


def _is_in(runs: list[tuple[int, int]], position: int) -> bool:
    place = bisect_right(runs, (position, math.inf))
    return place > 0 and position <= runs[place - 1][1]


def _toggle(members: dict[Gap, None], gap: Gap, sign: int) -> None:
    if sign > 0:
        members[gap] = None
    else:
        del members[gap]
