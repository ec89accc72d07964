"""Lower a step's peak greedily, level by level, by the move that frees the most there for the time that it costs.

A move recomputes a gap, transfers it, or lets the kernels wait for the link. A replay costs its kernels. A transfer
costs the part of it that the link has no idle time for, and a price on the rest, which a later choice could have
used. Both cost the host's time, so that few large moves win over many small ones.

The memory levels do not depend on the budget. So a larger budget has every layout of a smaller one to choose from.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...residency.trace import Kind
from ..clocks import Clocks, stream_host_seconds
from .backlog import Backlog, Floats
from .layout import Gap, Layout, Way
from .serial import idle_seconds

_LEVEL_RATIO = 0.98
# Operators within this share of the peak will be the peak soon, so a gap that spans more of them is worth more.
_NEAR_THE_PEAK = 0.9
_MOST_MOVES = 4  # for one level, for each operator
_COLUMNS = START, STOP, BYTES, UPLOAD, DOWNLOAD, TRANSFER, REPLAY = range(7)


@dataclass(frozen=True)
class Policy:
    transfer_price: float = 1.0  # for a second of the link's idle time, in seconds of the step
    recompute_cap: float = 0.0  # the most bytes that replays may bring back before one operator; 0: no replays


class Descent:
    def __init__(self, layout: Layout, policy: Policy) -> None:
        self.layout, self._policy = layout, policy
        self._costs = costs = layout.costs
        operators = layout.trace.operators
        issuing = [costs.issue_seconds(operator, True) for operator in operators]
        clocks, ends = Clocks(costs), [0.0]
        for host_seconds, operator in zip(issuing, operators, strict=True):
            clocks.run(host_seconds, operator.seconds)
            ends.append(clocks.now)
        self._own_seconds, self._issuing = np.diff(ends), sum(issuing)
        self.waits = np.zeros(layout.count)  # for the link, before each operator
        # A host that is far ahead of the kernels has time to spare.
        self._host_weight = min(max((self._issuing / ends[-1]) ** 2, 0.05), 1.0) if costs.overlaps else 1.0
        self._spare_seconds = 0.0 if costs.overlaps else sum(idle_seconds(layout.trace, costs))
        self._gaps: list[Gap] = []
        self._rows: dict[Gap, int] = {}
        self._table = np.zeros((len(_COLUMNS), 64))
        self._paid: dict[Gap, float] = {}
        self._not_replayed: set[int] = set()

    def levels(self) -> Iterator[int]:
        """Each level that the layout has been brought down to, as far as the lowest that it can."""
        level = int(self.layout.memory.max())
        yield level
        while True:
            level = int(level * _LEVEL_RATIO)
            reached = self._lower(level)
            if self.prune(reached, self._memory()[0]):
                reached = self._lower(reached)
            yield reached
            if reached > level:
                return

    def prune(self, level: int, memory: Floats) -> bool:
        """Give back the dearest gaps that later choices made needless."""
        layout = self.layout
        peak, count, has_pruned = int(memory.argmax()), layout.count, False
        spare = level - memory[peak]
        offers = [gap for gap in layout.chosen if gap.nbytes <= spare or not gap.covers(peak, count)]
        for gap in sorted(offers, key=lambda gap: -self._paid.get(gap, gap.nbytes / self._costs.upload)):
            if gap.way and all(memory[span].max(initial=0) + gap.nbytes <= level for span in gap.spans(count)):
                memory -= layout.memory
                layout.keep(gap)
                memory += layout.memory
                has_pruned = True
        return has_pruned

    @property
    def seconds(self) -> Floats:
        """Of each operator, with the replays before it."""
        return self._own_seconds + self.layout.replay_seconds

    def least_seconds(self) -> float:
        """No schedule of the layout is faster."""
        layout, costs, host = self.layout, self._costs, self._costs.host
        python = host.record * len(layout.recorded) + host.replay * sum(map(len, layout.replayed.values()))
        kernels = self.seconds.sum() + sum(layout.replays.packing(p)[1] for p in layout.recorded)
        copies, streams = 0, defaultdict[int, tuple[list[int], list[int]]](lambda: ([], []))
        for gap in layout.chosen:
            python += host.free * bool(gap.start)
            copies += (gap.way is Way.TRANSFER) * (gap.returns + gap.downloads)
            for position in gap.streams:
                streams[position][gap.storage in layout.trace.operators[position].writes].append(gap.nbytes)
        python += host.transfer * copies + sum(stream_host_seconds(costs, *sizes) for sizes in streams.values())
        streamed = sum(sum(read) + sum(written) for read, written in streams.values())
        up, down = layout.uploads.sum() / costs.upload, layout.downloads.sum() / costs.download
        if costs.overlaps:
            return float(max(self._issuing + python, kernels, up + streamed / costs.upload, down))
        return float(kernels + python + up + max(down - self._spare_seconds, 0) + streamed / costs.stream)

    def _memory(self) -> tuple[Floats, Backlog | None]:
        if not self._costs.overlaps:
            return self.layout.memory.astype(float), None
        backlog = Backlog(self.layout, self.seconds, self.waits)
        return self.layout.memory + backlog.arrived + backlog.leaving, backlog

    def _lower(self, level: int) -> int:
        for moves in itertools.count():
            memory, backlog = self._memory()
            peak = int(memory.argmax())
            if memory[peak] < level + 1:
                return level
            # Moves undo one another's effects, so nothing else proves that they come to an end.
            is_circling = moves > _MOST_MOVES * self.layout.count
            if is_circling or not (self._move(peak, memory, backlog, level) or self._undo_replay(peak)):
                break
        return int(memory[peak])

    def _move(self, peak: int, memory: Floats, backlog: Backlog | None, level: int) -> bool:
        self._index_gaps()
        count, table = self.layout.count, self._table[:, : len(self._gaps)]
        is_around = ((table[START] <= peak) & (peak < table[STOP])) | (peak + count < table[STOP])
        rows = np.flatnonzero(is_around & (table[TRANSFER] < np.inf))
        table = table[:, rows]
        starts, stops = table[START].astype(np.int64), table[STOP].astype(np.int64)
        transfer = table[TRANSFER]
        stall = np.inf
        if backlog:
            laps = count * (starts > peak)
            transfer = transfer + np.maximum(table[UPLOAD] - backlog.idle_until(peak, stops - laps), 0)
            transfer += np.maximum(table[DOWNLOAD] - backlog.idle_since(starts - laps, peak), 0)
            if backlog.arrived[peak] + backlog.leaving[peak] >= 1:
                stall = 1 / min(self._costs.upload, self._costs.download)
        near = np.concatenate([[0], np.cumsum(memory > _NEAR_THE_PEAK * memory[peak])])
        reach = near[np.minimum(stops, count)] - near[starts] + near[np.maximum(stops - count, 0)]
        freed = table[BYTES] * np.sqrt(reach / reach.max(initial=1))
        prices = np.concatenate([transfer / freed, table[REPLAY] / freed, [stall]])
        while prices[best := int(prices.argmin())] < np.inf:
            if best == 2 * len(rows):
                assert backlog
                self._stall(peak, memory[peak] - level, backlog)
                return True
            place, way = best % len(rows), Way.TRANSFER if best < len(rows) else Way.REPLAY
            gap = self._gaps[rows[place]]
            if way is Way.TRANSFER or self._may_replay(gap):
                self._paid[gap] = prices[best] * freed[place]
                self._choose(gap, way)
                return True
            prices[best] = self._table[REPLAY, rows[place]] = np.inf
        return False

    def _choose(self, gap: Gap, way: Way) -> None:
        if way is Way.TRANSFER and self.layout.ways.get(gap.storage) is Way.REPLAY:
            self._not_replayed.add(gap.storage)
        self.layout.choose(gap, way)

    def _stall(self, peak: int, excess: float, backlog: Backlog) -> None:
        """Waiting before an operator lets downloads end, and waiting after it lets uploads start later."""
        arrived, leaving = backlog.arrived[peak], backlog.leaving[peak]
        if arrived > leaving:
            self.waits[(peak + 1) % self.layout.count] += backlog.wait_after(peak, min(excess, arrived))
        else:
            self.waits[peak] += backlog.wait_before(peak, min(excess, leaving))

    def _may_replay(self, gap: Gap) -> bool:
        """A replay first brings back those of its inputs that were dropped, and they theirs."""
        layout, position = self.layout, gap.stop
        operators = layout.trace.operators
        siblings = operators[layout.trace.writers[gap.storage][0]].makes
        if any(layout.ways.get(index) is Way.REPLAY for index in siblings if index != gap.storage):
            return False
        restored, todo = {gap.storage: gap.nbytes}, [gap] if gap.returns else []
        while todo:
            replay = layout.replays.find((last := todo.pop()).storage, last.start, position)
            for index in replay.inputs - restored.keys() if replay else ():
                if (other := layout.gap_at(index, position)) and other.way is Way.REPLAY:
                    restored[index] = other.nbytes
                    todo.append(other)
        together = sum(restored.values()) + sum(other.nbytes for other in layout.returning.get(position, ()))
        return together <= max(self._policy.recompute_cap, gap.nbytes)

    def _undo_replay(self, peak: int) -> bool:
        """Nothing else can leave, so the replays before the peak's operator take too much."""
        if not (gaps := self.layout.returning.get(peak)):
            return False
        self._choose(max(gaps, key=lambda gap: gap.storage), Way.TRANSFER)
        return True

    def _index_gaps(self) -> None:
        for gap in dict.fromkeys(self.layout.changed):
            if gap not in self._rows:
                self._rows[gap] = len(self._gaps)
                self._gaps.append(gap)
                if len(self._gaps) > self._table.shape[1]:
                    self._table = np.concatenate([self._table, np.zeros_like(self._table)], axis=1)
            if gap.is_current and not gap.way:
                self._table[:, self._rows[gap]] = gap.start, gap.stop, gap.nbytes, *self._prices(gap)
            else:
                self._table[TRANSFER, self._rows[gap]] = np.inf
        self.layout.changed.clear()

    def _prices(self, gap: Gap) -> tuple[float, float, float, float]:
        """The seconds of its upload and of its download, and what transferring and replaying it cost in any case."""
        layout, costs, host = self.layout, self._costs, self._costs.host
        way, writers = layout.ways.get(gap.storage), layout.trace.writers[gap.storage]
        is_written = way is not Way.TRANSFER and any(position not in gap.streams for position in writers)
        up, down = costs.upload_seconds(gap.nbytes) * gap.returns, costs.download_seconds(gap.nbytes) * is_written
        python = host.free + host.transfer * (gap.returns + is_written)
        python += len(gap.streams) * stream_host_seconds(costs, (), (gap.nbytes,))
        if costs.overlaps:
            link = self._policy.transfer_price * (up + down) + len(gap.streams) * gap.nbytes / min(
                costs.upload, costs.download
            )
        else:
            is_hidden = self._spare_seconds and layout.trace.storages[gap.storage].kind is Kind.ACTIVATION
            link = (
                up
                + down * (self._policy.transfer_price if is_hidden else 1)
                + len(gap.streams) * gap.nbytes / costs.stream
            )
        transfer = (self._host_weight * python + link) * (2 if way is Way.REPLAY else 1)
        transfer *= layout.share_of_passes(gap)
        return up, down, transfer, np.inf if way is Way.TRANSFER else self._replay_price(gap)

    def _replay_price(self, gap: Gap) -> float:
        layout, host = self.layout, self._costs.host
        may_replay = self._policy.recompute_cap and gap.storage not in self._not_replayed
        if not (may_replay and (replay := layout.replay_of(gap))):
            return np.inf
        python = host.free + len(replay.positions) * (host.record + host.replay * gap.returns)
        kernels = sum(layout.replays.packing(position)[1] for position in replay.positions)
        if gap.returns:
            kernels += sum(map(layout.replays.kernel_seconds, replay.positions))
            kernels += self._costs.refill_seconds(gap.nbytes)
        # What the recipe keeps alive is shared with other recipes, so this one answers for half.
        kept = sum(layout.trace.storages[index].nbytes for index in replay.held) / 2
        return (
            (self._host_weight * python + kernels) * gap.nbytes / (gap.nbytes - kept) if kept < gap.nbytes else np.inf
        )
