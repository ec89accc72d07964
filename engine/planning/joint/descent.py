"""Lower a step's peak greedily, level by level, by the move that frees the most there for the time that it costs.

A move recomputes a gap, transfers it, or lets the kernels wait for the link. A replay costs its kernels. A transfer
costs the part of it that the link has no idle time for, and a price on the rest, which a later choice could have
used. Both cost the host's time, so that few large moves win over many small ones.

Once the RAM is full, a transfer also costs the replay of the activation that has to make way for it there. Only when
nothing is left to replay does the disk take the rest. A chain of replays that does not fit the device is cut in two.

Moves are made many at a time: those of about the same price, and their like in the model's other blocks. So the
number of rounds does not grow with a model's depth.

The memory levels do not depend on the budget. So a larger budget has every layout of a smaller one to choose from.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from ..clocks import Clocks, stream_host_seconds
from ..profile import Floats, Integers, highest_in
from .backlog import Backlog
from .layout import Gap, Layout, Way
from .moves import OPEN, TRANSFERRED, Moves, Policy
from .serial import idle_seconds

_LEVEL_RATIO = 0.98
# Operators within this share of the peak will be the peak soon, so a gap that spans more of them is worth more.
_NEAR_THE_PEAK = 0.9
_SAME_PRICE = 1.1
# Gaps that are given back at a level, and one more for every 200 operators. The next level takes most of them again.
_MOST_PRUNED = 8
# Where replays are part of the peak, their chain is cut before a move is made that costs this many times its bytes'
# time on the link. Otherwise hundreds of small tensors would leave, only to keep one cheap replay. A cut takes RAM, so
# where the disk is to be spared it stays the last resort.
_DEARER_THAN_A_CUT = 5
# Replays and waits undo one another's effects, so nothing else proves that they come to an end.
_MOST_ROUNDS = 5000
# A replay spares the disk unless its share of the step's time is this many times its share of the step's memory.
_WORTH_REPLAYING = 16
# A storage is kept even in a full RAM if that spares a replay this many times its bytes.
_WORTH_ITS_RAM = 8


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
        host_weight = min(max((self._issuing / ends[-1]) ** 2, 0.05), 1.0) if costs.overlaps else 1.0
        self._spare_seconds = 0.0 if costs.overlaps else sum(idle_seconds(layout.trace, costs))
        self._moves = Moves(layout, policy, host_weight, self._spare_seconds > 0 and not policy.queues)
        # Seconds for each byte, up to which a replay is preferred to the disk.
        average = ends[-1] / max(layout.memory.max(), 1)
        self._dearest_replay = _WORTH_REPLAYING * average if policy.spares_disk else 1 / costs.disk
        shapes = [(op.name, *(layout.trace.storages[i].nbytes for i in (*op.reads, *op.makes))) for op in operators]
        numbers = {shape: number for number, shape in enumerate(shapes)}
        self._likeness = np.array([numbers[shape] for shape in shapes])  # equal for like operators of repeated blocks
        self._paid: dict[Gap, float] = {}
        self._rounds = 0

    @property
    def needs_disk(self) -> bool:
        return bool(self.layout.stored.max() > self._costs.host_bytes)

    def levels(self) -> Iterator[int]:
        """Each level that the layout has been brought down to, as far as the lowest that it can."""
        level = reached = int(self.layout.memory.max())
        yield level
        while reached <= level and level:
            level = int(level * _LEVEL_RATIO)
            yield (reached := self.go_to(level, _MOST_PRUNED + self.layout.count // 200))

    def go_to(self, level: int, most_pruned: float = math.inf) -> int:
        """Returns the level that it has reached."""
        reached = self._lower(level)
        return self._lower(reached) if self._prune(reached, most_pruned) else reached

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
        if not self._policy.queues:
            return self.layout.memory.astype(float), None
        backlog = Backlog(self.layout, self.seconds, self.waits)
        return self.layout.memory + backlog.arrived + backlog.leaving, backlog

    def _lower(self, level: int) -> int:
        while True:
            self._fit_ram()
            memory, backlog = self._memory()
            peak = int(memory.argmax())
            if memory[peak] < level + 1:
                return level
            self._rounds += 1
            is_circling = self._rounds > _MOST_ROUNDS and (self._policy.recompute_cap or backlog)
            if is_circling or not (
                self._move(peak, memory, backlog, level) or self._shorten_replays(peak, memory - level)
            ):
                return int(memory[peak])

    def _prune(self, level: int, most: float) -> bool:
        """Give back the dearest gaps that later choices made needless."""
        layout, moves, memory, pruned = self.layout, self._moves, self._memory()[0], 0
        rows, peak = np.flatnonzero(moves["state"] > OPEN), int(memory.argmax())
        fits = highest_in(memory, moves["start"][rows], moves["stop"][rows]) + moves["nbytes"][rows] <= level
        offers = [moves.gaps[row] for row in rows[fits]]
        for gap in sorted(offers, key=lambda gap: -self._paid.get(gap, gap.nbytes / self._costs.upload)):
            if not gap.way or (memory[peak] + gap.nbytes > level and gap.covers(peak, layout.count)):
                continue
            if all(memory[span].max(initial=0) + gap.nbytes <= level for span in gap.spans(layout.count)):
                layout.keep(gap)
                for span in gap.spans(layout.count):
                    memory[span] += gap.nbytes
                if (pruned := pruned + 1) >= most:
                    break
        return pruned > 0

    # The RAM

    def _fit_ram(self) -> None:
        """Replay the cheapest of the activations that are transferred, until the others fit."""
        self._moves.update()
        while (excess := self.layout.stored - np.float64(self._costs.host_bytes)).max() > 0:
            rows, prices = self._ways_out_of_ram(int(excess.argmax()))
            if not len(rows):
                return
            self._take(_cheapest(rows, prices), Way.REPLAY, self._moves["replay"], excess)
            self._moves.update()

    def _ways_out_of_ram(self, position: int) -> tuple[Integers, Floats]:
        """The transferred gaps around a position that could be replayed, and that price for each byte."""
        rows = self._moves.around(position, TRANSFERRED)
        prices = self._moves["replay"][rows] / self._moves["nbytes"][rows]
        return rows[prices <= self._dearest_replay], prices[prices <= self._dearest_replay]

    def _ram_prices(self, rows: Integers) -> Floats | float:
        """What it costs to make room in RAM for each of these gaps."""
        moves, stored, size = self._moves, self.layout.stored, self._costs.host_bytes
        if stored.max() + moves["new_copy"][rows].max(initial=0) <= size:
            return 0.0
        taken = highest_in(stored, moves["start"][rows], moves["stop"][rows])
        taken[moves["is_persistent"][rows]] = stored.max()
        overflows = moves["new_copy"][rows] > np.maximum(size - taken, 0)
        if len(prices := self._ways_out_of_ram(int(stored.argmax()))[1]):
            return overflows * moves["nbytes"][rows] * prices.min()
        if (moves["replay"][rows] <= self._dearest_replay * moves["nbytes"][rows]).any():
            return np.where(overflows, np.inf, 0.0)
        return overflows * moves["nbytes"][rows] / self._costs.disk

    # The device

    def _move(self, peak: int, memory: Floats, backlog: Backlog | None, level: int) -> bool:
        moves, count = self._moves, self.layout.count
        rows = moves.around(peak, OPEN)
        starts, stops = moves["start"][rows], moves["stop"][rows]
        near = np.concatenate([[0], np.cumsum(memory > _NEAR_THE_PEAK * memory[peak])])
        reach = near[np.minimum(stops, count)] - near[starts] + near[np.maximum(stops - count, 0)]
        freed = moves["nbytes"][rows] * np.sqrt(reach / reach.max(initial=1))
        transfer = moves["transfer"] * moves["share"]
        transfer[rows] += self._ram_prices(rows) + (self._link_prices(rows, peak, backlog) if backlog else 0)
        options = {Way.TRANSFER: transfer, Way.REPLAY: moves["replay"]}
        best = {way: (seconds[rows] / freed).min(initial=np.inf) for way, seconds in options.items()}
        way = min(best, key=best.__getitem__)
        is_copying = backlog and backlog.arrived[peak] + backlog.leaving[peak] >= 1
        if backlog and is_copying and 1 / min(backlog.costs.upload, backlog.costs.download) < best[way]:
            self._stall(peak, memory - level, backlog)
            return True
        may_cut = not self._policy.spares_disk and self.layout.returning.get(peak)
        if best[way] >= (_DEARER_THAN_A_CUT / backlog.costs.upload if backlog and may_cut else np.inf):
            return False
        cheapest, excess = _cheapest(rows, options[way][rows] / freed), memory - level
        self._take(cheapest, way, options[way], excess)
        self._take(self._like(cheapest[0], way, rows), way, options[way], excess)
        return True

    def _link_prices(self, rows: Integers, peak: int, backlog: Backlog) -> Floats:
        moves, link, costs = self._moves, backlog.costs, self._costs
        up, down = (
            moves["upload"][rows] * costs.upload / link.upload,
            moves["download"][rows] * costs.download / link.download,
        )
        streams = moves["streamed"][rows] / min(link.upload, link.download)
        laps = self.layout.count * (moves["start"][rows] > peak)
        late = np.maximum(up - backlog.idle_until(peak, moves["stop"][rows] - laps), 0)
        late += np.maximum(down - backlog.idle_since(moves["start"][rows] - laps, peak), 0)
        return moves["share"][rows] * (self._policy.transfer_price * (up + down) + streams) + late

    def _like(self, row: int, way: Way, around_peak: Integers) -> Integers:
        """The gaps that are in other blocks what this one is in its own, but for those around the peak."""
        moves = self._moves
        prices = moves["replay"] if way is Way.REPLAY else moves["transfer"] * moves["share"]
        is_like = (moves["likeness"] == moves["likeness"][row]) & (moves["state"] == OPEN)
        is_like &= (prices <= _SAME_PRICE * prices[row]) & (moves["new_copy"] <= moves["new_copy"][row])
        is_like[around_peak] = False
        rows = np.flatnonzero(is_like)
        return rows[np.argsort(moves["start"][rows] - moves["stop"][rows], kind="stable")]

    def _take(self, rows: Integers, way: Way, prices: Floats, excess: Floats) -> None:
        """Choose each of these gaps in turn if it still lowers the ``excess`` at some operator, and lower that."""
        moves, positions = self._moves, np.flatnonzero(excess >= 1)
        left, laps = excess[positions], np.concatenate([positions, positions + self.layout.count])
        firsts, lasts = np.searchsorted(laps, moves["start"][rows]), np.searchsorted(laps, moves["stop"][rows])
        useful = firsts < lasts
        for row, first, last in zip(*(part[useful].tolist() for part in (rows, firsts, lasts)), strict=True):
            gap, span = moves.gaps[row], np.arange(first, last) % len(left) if last > len(left) else slice(first, last)
            if left[span].max() < 1:
                if left.max() < 1:
                    break
            elif moves.choose(gap, way):
                self._paid[gap] = prices[row]
                left[span] -= gap.nbytes
        excess[positions] = left

    def _stall(self, peak: int, excess: Floats, backlog: Backlog) -> None:
        """Let the kernels wait at the peak, and at its like in other blocks.

        Waiting before an operator lets downloads end, and waiting after it lets uploads start later. For as long as
        the link stays busy, the first also serves the operators that follow, and the second those that came before.
        """
        uploads = backlog.arrived > backlog.leaving
        is_after = bool(uploads[peak])
        queued, wait = (backlog.arrived, backlog.wait_after) if is_after else (backlog.leaving, backlog.wait_before)
        is_like = (self._likeness == self._likeness[peak]) & (uploads == is_after) & (excess >= 1) & (queued > 0)
        positions = np.flatnonzero(is_like)[:: -1 if is_after else 1]
        needs = wait(positions, np.minimum(excess, queued)[positions])
        waited: defaultdict[int, float] = defaultdict(float)  # by the link's busy period
        for position, period, need in zip(positions, np.cumsum(queued <= 0)[positions], needs, strict=True):
            if need > waited[period]:
                self.waits[(position + is_after) % self.layout.count] += need - waited[period]
                waited[period] = need

    def _shorten_replays(self, peak: int, excess: Floats) -> bool:
        """Nothing else is worth moving, so the replays before the peak's operator take too much, as do its like's."""
        if not self.layout.returning.get(peak):
            return False
        ram = self._costs.host_bytes - self.layout.stored.max()
        for position in np.flatnonzero(
            (self._likeness == self._likeness[peak]) & (excess >= excess[peak] / 2)
        ).tolist():
            if gaps := self.layout.returning.get(position):
                self._cut_chain(position, {gap.storage: gap for gap in gaps}, ram)
        return True

    def _cut_chain(self, position: int, gaps: dict[int, Gap], ram: float) -> None:
        """Transfer the link that spares the most for its size. If RAM is short, replay half of the chain early."""
        layout, storages = self.layout, self.layout.trace.storages
        staged = layout.staged.get(position, [])
        targets = *staged, *layout.trace.operators[position].reads

        def needed_bytes(targets: Iterable[int], cut: Gap | None) -> int:
            needed, todo = set[int](), list(targets)
            while todo:
                if (index := todo.pop()) not in needed:
                    needed.add(index)
                    todo += gap.replay.inputs if (gap := gaps.get(index)) and gap.replay and gap is not cut else ()
            return sum(storages[index].nbytes for index in needed)

        whole, after = needed_bytes(targets, None), {gap: needed_bytes(targets, gap) for gap in gaps.values()}
        cut = max(after, key=lambda gap: ((whole - after[gap]) / gap.nbytes, gap.storage))
        if cut.nbytes > ram and whole - after[cut] < _WORTH_ITS_RAM * cut.nbytes:
            early = (gap for gap in after if gap.start < position - 1 and gap.storage not in staged)
            halves = {gap: max(after[gap], needed_bytes([gap.storage], None)) for gap in early}
            if (half := min(halves, key=halves.__getitem__, default=None)) and halves[half] < whole:
                return layout.stage(half)
        self._moves.choose(cut, Way.TRANSFER)


def _cheapest(rows: Integers, prices: Floats) -> Integers:
    """Those of about the lowest price, the cheapest first."""
    places = np.flatnonzero(prices <= _SAME_PRICE * prices.min())
    return rows[places[np.argsort(prices[places], kind="stable")]]
