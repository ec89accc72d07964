"""A table with a row for each gap of a layout: where it is, and what it costs to transfer it or to replay it."""

import math
from dataclasses import dataclass

import numpy as np

from ...residency.trace import Kind
from ..clocks import stream_host_seconds
from ..profile import Integers
from .layout import Gap, Layout, Way

GONE, OPEN, TRANSFERRED, REPLAYED = range(4)
_STATES = {None: OPEN, Way.TRANSFER: TRANSFERRED, Way.REPLAY: REPLAYED}
# Storages that replays may bring back before one operator. A recurrent cell's would go back to the first time step.
_MOST_RESTORED = 64
_COLUMNS = {
    "state": np.int64,
    "start": np.int64,
    "stop": np.int64,
    "nbytes": np.int64,
    "likeness": np.int64,  # equal for the gaps that have the same place in a model's repeated blocks
    "is_persistent": np.bool_,
    "new_copy": np.int64,  # bytes that a transfer adds to RAM
    "streamed": np.int64,  # bytes that a transfer leaves to be updated in pieces
    "upload": np.float64,  # seconds on the link
    "download": np.float64,
    "share": np.float64,  # of the step's passes in which it is moved
    "transfer": np.float64,  # seconds that it costs whether or not the link is idle
    "replay": np.float64,
}


@dataclass(frozen=True)
class Policy:
    transfer_price: float = 1.0  # for a second of the link's idle time, in seconds of the step
    recompute_cap: float = 0.0  # the most bytes that replays may bring back before one operator; 0: no replays
    queues: bool = False  # whether copies are to run beside the kernels, for which they hold their memory
    spares_disk: bool = True  # False: a replay is preferred to the disk only where it is faster than the write


class Moves:
    def __init__(self, layout: Layout, policy: Policy, host_weight: float, has_idle_core: bool) -> None:
        """``host_weight`` is what a second of the host's own work costs the step."""
        self._layout, self._policy, self._host_weight, self._has_idle_core = layout, policy, host_weight, has_idle_core
        self.gaps: list[Gap] = []
        self._rows: dict[Gap, int] = {}
        self._columns: dict[str, np.ndarray] = {name: np.zeros(0, kind) for name, kind in _COLUMNS.items()}
        self._likenesses: dict[tuple[object, ...], int] = {}
        self._replay_prices: dict[Gap, float] = {}
        self._not_replayed: set[int] = set()

    def __getitem__(self, column: str) -> np.ndarray:
        return self._columns[column][: len(self.gaps)]

    def update(self) -> None:
        """Catch up with the layout."""
        changed = list(dict.fromkeys(self._layout.changed))
        self._layout.changed.clear()
        for gap in changed:
            if self._rows.setdefault(gap, len(self.gaps)) == len(self.gaps):
                self.gaps.append(gap)
        if len(self.gaps) > len(self._columns["state"]):
            self._columns = {name: np.resize(old, 2 * len(self.gaps)) for name, old in self._columns.items()}
        rows = np.array([self._rows[gap] for gap in changed], np.int64)
        for column, values in zip(self._columns.values(), zip(*map(self._row, changed), strict=True), strict=False):
            column[rows] = values

    def around(self, position: int, state: int) -> Integers:
        """The rows in that state whose gap covers a position."""
        start, stop = self["start"], self["stop"]
        covers = ((start <= position) & (position < stop)) | (position + self._layout.count < stop)
        return np.flatnonzero(covers & (self["state"] == state))

    def choose(self, gap: Gap, way: Way) -> bool:
        """Says whether it could be done. A storage whose replay is turned into a transfer never turns back."""
        if not gap.is_current or gap.way is way:
            return False
        if way is Way.REPLAY and not self._may_replay(gap):
            self._replay_prices[gap] = math.inf
            self._layout.changed.append(gap)
            return False
        if gap.way is Way.REPLAY:
            self._not_replayed.add(gap.storage)
        self._layout.choose(gap, way)
        return True

    def _row(self, gap: Gap) -> tuple[float, ...]:
        layout, costs, trace = self._layout, self._layout.costs, self._layout.trace
        if not gap.is_current or gap.way is Way.REPLAY:
            return (REPLAYED * gap.is_current, gap.start, gap.stop, gap.nbytes, *[0] * (len(_COLUMNS) - 4))
        storage, is_persistent = trace.storages[gap.storage], layout.is_persistent(gap.storage)
        names = trace.operators[gap.start - 1].name, trace.operators[gap.stop % layout.count].name
        like = *names, gap.stop >= layout.count, gap.is_update, gap.nbytes.bit_length()
        saved_from = layout.saved_from.get(gap.storage)
        is_new = saved_from is None or (gap.start < saved_from and not is_persistent)
        is_written = saved_from is None and any(at not in gap.streams for at in trace.writers[gap.storage])
        up, down = costs.upload_seconds(gap.nbytes) * gap.returns, costs.download_seconds(gap.nbytes) * is_written
        each = costs.transfer_host_seconds(on_disk=self._policy.queues)  # The CPU queues copies only for the disk.
        python, streamed = costs.host.free + each * (gap.returns + is_written), 0
        if gap.streams:
            python += len(gap.streams) * stream_host_seconds(costs, (), (gap.nbytes,))
            streamed = len(gap.streams) * gap.nbytes
        transfer = self._host_weight * python
        if not (costs.overlaps and self._policy.queues):
            is_hidden = self._has_idle_core and storage.kind is Kind.ACTIVATION
            transfer += up + down * (self._policy.transfer_price if is_hidden else 1) + streamed / costs.stream
        replay = self._replay_price(gap) if is_new or gap.start == saved_from else math.inf
        where = _STATES[gap.way], gap.start, gap.stop, gap.nbytes
        what = self._likenesses.setdefault(like, len(self._likenesses)), is_persistent, storage.nbytes * is_new
        return (*where, *what, streamed, up, down, layout.share_of_passes(gap), transfer, replay)

    def _replay_price(self, gap: Gap) -> float:
        if not self._policy.recompute_cap or gap.storage in self._not_replayed:
            return math.inf
        if gap not in self._replay_prices:
            self._replay_prices[gap] = self._replay_seconds(gap)
        return self._replay_prices[gap]

    def _replay_seconds(self, gap: Gap) -> float:
        layout, costs = self._layout, self._layout.costs
        if not (replay := layout.replay_of(gap)):
            return math.inf
        python = costs.host.free + len(replay.positions) * (costs.host.record + costs.host.replay * gap.returns)
        kernels = sum(layout.replays.packing(position)[1] for position in replay.positions)
        if gap.returns:
            kernels += sum(map(layout.replays.kernel_seconds, replay.positions)) + costs.refill_seconds(gap.nbytes)
        # What the recipe keeps alive is shared with other recipes, so this one answers for half.
        freed = gap.nbytes - sum(layout.trace.storages[index].nbytes for index in replay.held) / 2
        return (self._host_weight * python + kernels) * gap.nbytes / freed if freed > 0 else math.inf

    def _may_replay(self, gap: Gap) -> bool:
        """A replay first brings back those of its inputs that were dropped, and they theirs."""
        layout, position = self._layout, gap.stop
        is_saved = gap.start > layout.saved_from.get(gap.storage, gap.start)
        if is_saved or gap.storage in self._not_replayed or not layout.replay_of(gap):
            return False
        siblings = layout.trace.operators[layout.trace.writers[gap.storage][0]].makes
        if any(layout.replayed_until(index) for index in siblings if index != gap.storage):
            return False
        restored, todo = {gap.storage: gap.nbytes}, [gap] if gap.returns else []
        returning = layout.returning.get(position, {})
        while todo and len(restored) + len(returning) <= _MOST_RESTORED:
            replay = layout.replays.find((last := todo.pop()).storage, last.start, position)
            for index in replay.inputs - restored.keys() if replay else ():
                if (other := layout.gap_at(index, position)) and other.way is Way.REPLAY:
                    restored[index] = other.nbytes
                    todo.append(other)
        together = sum(restored.values()) + sum(other.nbytes for other in returning)
        return not todo and together <= max(self._policy.recompute_cap, gap.nbytes)
