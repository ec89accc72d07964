"""Run a plan over a trace, through the ledger that training uses, with clocks in place of the tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..residency.graph import Recipe, Value
from ..residency.ledger import Ledger
from ..residency.plan import Plan
from ..residency.trace import Kind, Operator, Trace, window_bytes
from .clocks import Clocks
from .costs import Costs

_SUMMED = ("seconds", "stalled_seconds", "uploaded_bytes", "downloaded_bytes", "disk_read_bytes", "disk_write_bytes")


@dataclass(frozen=True)
class Outcome:
    peak: int  # bytes of tensors
    peak_with_workspace: int
    seconds: float
    recompute: float  # time spent in replays, as a multiple of the operators' own
    forced_bytes: int  # spilled on demand, though the plan keeps them on the device
    timeline: list[int]  # resident bytes at each operator
    at_peak: dict[Kind, int]
    peak_position: int
    evaluations: int  # of the heuristic
    finished: bool  # False if it stopped for passing the plan's recompute ratio
    stalled_seconds: float  # for which kernels wait for copies
    uploaded_bytes: int
    downloaded_bytes: int
    host_bytes: int  # the peak of the copies in RAM
    disk_bytes: int  # and of those on the disk
    disk_read_bytes: int  # the part of ``uploaded_bytes`` that comes from the disk
    disk_write_bytes: int

    def after(self, earlier: "Outcome", times: int) -> "Outcome":
        """With the time and the copies of so many earlier passes added."""
        return replace(self, **{name: getattr(self, name) + times * getattr(earlier, name) for name in _SUMMED})


def simulate(trace: Trace, plan: Plan, costs: Costs, explain: bool = False) -> Outcome:
    """``explain`` also fills ``at_peak``, at some cost in time."""
    outcome = _Simulation(trace, plan, costs).run(None)
    return _Simulation(trace, plan, costs).run(outcome.peak_position) if explain else outcome


def resident_by_kind(trace: Trace, plan: Plan, costs: Costs, positions: Sequence[int]) -> list[dict[Kind, int]]:
    """The bytes that are on the device at each of these operators."""
    simulation = _Simulation(trace, plan, costs)
    simulation.samples = {position: {} for position in positions}
    simulation.run(None)
    return list(simulation.samples.values())


class _Simulation:
    """The ledger's backend. As in the runtime, memory is freed once the kernels have waited for its copies."""

    def __init__(self, trace: Trace, plan: Plan, costs: Costs) -> None:
        self.trace, self.plan, self.costs = trace, plan, costs
        self.ledger, self.clocks = Ledger(self), Clocks(costs)
        self.copies_replays = costs.copies_replays
        self.is_watched = not plan.is_empty or plan.step_in_backward or trace.whole is not None
        self.highest = self.uploaded = self.downloaded = 0
        self.homes: dict[Value, bool] = {}  # for each value that has a copy, whether that is on the disk
        self.stored, self.most_stored = [0, 0], [0, 0]  # bytes in RAM and on the disk
        self.disk_read = self.disk_written = 0
        self.copied: dict[Value, float] = {}  # when a value's last copy, either way, ends
        self.samples: dict[int, dict[Kind, int]] = {}  # to be filled, by position
        self.values = [self._new_value(index) for index in range(len(trace.storages))]
        self.ledger.follow(plan)
        for index in trace.persistent:
            self._enter(index)

    def run(self, explain_at: int | None) -> Outcome:
        try:
            return self._steady_step(explain_at)
        finally:  # Without its cycles it is freed now, and not at the garbage collector's next full round.
            for value in self.values:
                value.queue = value.recipe = None
            del self.ledger

    def _steady_step(self, explain_at: int | None) -> Outcome:
        """A step inherits copies from the one before, both finished and under way, so the second is the one to time."""
        first = self._step(explain_at)
        if not first.finished or (self.plan.absent | self.plan.named).isdisjoint(self.trace.persistent):
            return first
        self._turn_over()
        second = self._step(explain_at)
        higher = max(first, second, key=lambda outcome: outcome.peak_with_workspace)
        return replace(
            second,
            peak=max(first.peak, second.peak),
            peak_with_workspace=higher.peak_with_workspace,
            peak_position=higher.peak_position,
            at_peak=higher.at_peak,
        )

    def _new_value(self, index: int) -> Value:
        value = Value(self.trace.storages[index].nbytes)
        value.to_disk = index in self.plan.on_disk
        return value

    def _enter(self, index: int) -> None:
        value = self.values[index]
        if index in self.plan.absent:
            value.saved, value.queue = True, self.ledger.streamed
            self._is_on_disk(value)
        else:
            self.ledger.add(value, self.ledger.persistent if self.trace.storages[index].movable else None)

    def _turn_over(self) -> None:
        ledger, persistent = self.ledger, set(self.trace.persistent)
        for index, value in enumerate(self.values):
            if index not in persistent and value.live:
                ledger.release(value)
        ledger.end_pass()
        for index, value in enumerate(self.values):
            if not value.live:
                self.values[index] = self._new_value(index)
                if index in persistent:
                    self._enter(index)
        self.clocks.synchronize()  # The loop reads the loss.

    def _step(self, explain_at: int | None) -> Outcome:
        ledger, clocks, own = self.ledger, self.clocks, max(self.trace.seconds, 1e-12)
        started, timeline, at_peak, peak_position, finished = clocks.now, [], {}, 0, True
        self.highest = self.uploaded = self.downloaded = self.disk_read = self.disk_written = ledger.forced_bytes = 0
        ledger.replay_seconds = clocks.stalled = 0.0
        self._arrange()
        for position, operator in enumerate(self.trace.operators):
            ledger.peak_bytes, before = 0, self.highest
            if position in self.plan.actions:
                self._act(position)
            is_recorded = self.plan.records(position) and not operator.is_view
            if is_recorded or not self._runs_plainly(operator):
                self._operator(operator, is_recorded)
            timeline.append(nbytes := max(ledger.peak_bytes, ledger.resident_bytes))
            if nbytes > self.highest or self.highest > before:
                self.highest, peak_position = max(self.highest, nbytes), position
            if position == explain_at:
                at_peak = self._by_kind()
            if position in self.samples:
                self.samples[position] = self._by_kind()
            for index in operator.frees:
                ledger.release(self.values[index])
            if ledger.replay_seconds > self.plan.max_recompute * own:
                finished = False
                break
        self._act(len(self.trace.operators))
        return Outcome(
            peak=max(timeline, default=0),
            peak_with_workspace=self.highest,
            seconds=clocks.now - started,
            recompute=ledger.replay_seconds / own,
            forced_bytes=ledger.forced_bytes,
            timeline=timeline,
            at_peak=at_peak,
            peak_position=peak_position,
            evaluations=ledger.candidates.evaluations if ledger.candidates else 0,
            finished=finished,
            stalled_seconds=clocks.stalled,
            uploaded_bytes=self.uploaded,
            downloaded_bytes=self.downloaded,
            host_bytes=self.most_stored[False],
            disk_bytes=self.most_stored[True],
            disk_read_bytes=self.disk_read,
            disk_write_bytes=self.disk_written,
        )

    def _arrange(self) -> None:
        """Each step starts with every persistent value at its home."""
        for index in self.plan.absent:
            self.ledger.spill(self.values[index])
        for index in self.trace.persistent:
            if index not in self.plan.absent and not self.values[index].resident:
                self.ledger.acquire([self.values[index]])
                self.ledger.unlock([self.values[index]])

    def _act(self, position: int) -> None:
        for action, index in self.plan.actions.get(position, ()):
            getattr(self.ledger, action)(self.values[index])

    def _runs_plainly(self, operator: Operator) -> bool:
        """The fast path, for an operator whose inputs are resident and stay as they are, and whose outputs fit."""
        ledger, values, storages = self.ledger, self.values, self.trace.storages
        if operator.writes or operator.streams or operator.waits:
            return False
        needed = ledger.resident_bytes + operator.workspace
        for index in operator.makes:
            needed += values[index].nbytes
        for index in operator.reads:
            if not (value := values[index]).resident or value.pending:
                return False
        if needed > ledger.limit:
            return False
        for index in operator.makes:
            ledger.add(values[index], ledger.transient if storages[index].movable else None)
        ledger.clock += operator.seconds
        for index in operator.reads:
            ledger.touch(values[index])
        self.highest = max(self.highest, needed)
        self.clocks.run(self.costs.issue_seconds(operator, self.is_watched), operator.seconds)
        return True

    def _operator(self, operator: Operator, recorded: bool) -> None:
        ledger, values = self.ledger, self.values
        reads, made = [values[i] for i in operator.reads], [values[i] for i in operator.makes]
        ledger.acquire(reads)
        for index in operator.writes:
            ledger.prepare_write(values[index], keep_copy=not operator.backward)
        if operator.streams:
            self._stream(operator)
        elif made or operator.writes:
            ledger.make_room(sum(value.nbytes for value in made), operator.workspace)
        for index in operator.makes:
            ledger.add(values[index], ledger.transient if self.trace.storages[index].movable else None)
        self.highest = max(self.highest, ledger.resident_bytes + operator.workspace)
        self.clocks.run(self.costs.issue_seconds(operator, self.is_watched), operator.seconds)
        if operator.waits:
            self.clocks.synchronize()
        if made or operator.writes:
            self._finish(operator, made, recorded)
        ledger.clock += operator.seconds
        ledger.unlock(reads)

    def _finish(self, operator: Operator, made: list[Value], recorded: bool) -> None:
        ledger, values = self.ledger, self.values
        recipe = bits = None
        if recorded and operator.packing and self.plan.packs_masks:
            bits = Value(operator.packing.nbytes)
            ledger.make_room(bits.nbytes)
            ledger.add(bits, ledger.transient)
            recipe = Recipe([bits])
            recipe.seconds = operator.packing.seconds
        elif recorded and operator.needs is not None:
            recipe = Recipe([values[index] for index in operator.needs], workspace=operator.workspace)
            recipe.seconds = operator.seconds
        if recipe:
            self.clocks.run(self.costs.host.record, recipe.seconds if bits else 0.0)
        written = [values[i] for i in operator.writes if i not in operator.side_effects and values[i].resident]
        ledger.finish(made, written, recipe)
        ledger.finish((), [values[index] for index in operator.side_effects], None)
        if bits:
            ledger.release(bits)

    def _stream(self, operator: Operator) -> None:
        values = {index: self.values[index] for index in operator.streams}
        held = [value for value in values.values() if value.resident]
        absent = {index: value for index, value in values.items() if not value.resident}
        windows = sum(window_bytes(value.nbytes, self.costs.overlaps) for value in absent.values())
        self.ledger.acquire(held)
        self.ledger.borrow(windows, operator.workspace)
        self.highest = max(self.highest, self.ledger.resident_bytes + windows + operator.workspace)
        self.ledger.unlock(held)
        read = [value.nbytes for index, value in absent.items() if index not in operator.writes]
        written = [value.nbytes for index, value in absent.items() if index in operator.writes]
        on_disk = {index: value.nbytes for index, value in absent.items() if self._is_on_disk(value)}
        disk_read, disk_written = sum(on_disk.values()), sum(on_disk.get(index, 0) for index in operator.writes)
        after = max((self.copied.get(value, 0.0) for value in absent.values()), default=0.0)
        self.clocks.stream(read, written, disk_read + disk_written, after)
        self.uploaded += sum(read) + sum(written)
        self.downloaded += sum(written)
        self.disk_read += disk_read
        self.disk_written += disk_written

    def _is_on_disk(self, value: Value) -> bool:
        """A value takes its place at its first copy, and keeps it while it lives. What RAM cannot hold overflows."""
        if (on_disk := self.homes.get(value)) is None:
            on_disk = self.homes[value] = value.to_disk or self.stored[False] + value.nbytes > self.costs.host_bytes
            self.stored[on_disk] += value.nbytes
            self.most_stored[on_disk] = max(self.most_stored[on_disk], self.stored[on_disk])
        return on_disk

    def _by_kind(self) -> dict[Kind, int]:
        totals = dict.fromkeys(Kind, 0)
        for value, storage in zip(self.values, self.trace.storages, strict=True):
            if value.resident:
                totals[storage.kind] += value.nbytes
        return totals

    # The ledger's backend

    def shortfall(self, nbytes: int) -> int:
        return 0

    def spill_room(self) -> float:
        return self.costs.host_bytes - self.stored[False]

    def save(self, value: Value) -> None:
        self.copied[value] = self.clocks.start_download(value.nbytes, self._is_on_disk(value))
        self.downloaded += value.nbytes
        self.disk_written += value.nbytes * self._is_on_disk(value)

    def spill(self, value: Value) -> None:
        if not value.saved:
            self.save(value)
        self.wait(value)
        self.drop(value)

    def fetch(self, value: Value) -> None:
        after = self.copied.get(value, 0.0)
        self.copied[value] = self.clocks.start_upload(value.nbytes, after, self._is_on_disk(value))
        self.uploaded += value.nbytes
        self.disk_read += value.nbytes * self._is_on_disk(value)

    def yet_to_take(self, value: Value) -> int:
        return 0

    def wait(self, value: Value) -> None:
        self.clocks.wait(until := self.copied.get(value, 0.0))
        if self.homes.get(value):  # No stream can wait for the disk, so the host does.
            self.clocks.host = max(self.clocks.host, until)

    def drop(self, value: Value) -> None:
        self.clocks.run(self.costs.host.free, 0.0)

    def forget(self, value: Value) -> None:
        if value.resident:
            self.wait(value)
        if value in self.homes:
            self.stored[self.homes.pop(value)] -= value.nbytes

    def replay(self, recipe: Recipe, missing: Sequence[Value], consumed: Sequence[Value]) -> None:
        made = sum(value.nbytes for value in recipe.outputs) - sum(value.nbytes for value in consumed)
        self.highest = max(self.highest, self.ledger.resident_bytes + made + self.ledger.replay_workspace(recipe))
        refilled = sum(value.nbytes for value in missing if value.live)
        self.clocks.run(self.costs.host.replay, recipe.seconds + self.costs.refill_seconds(refilled))

    def _free_of_charge(self, *args: object) -> None:
        pass

    before_eviction = exhausted = copy = hold = _free_of_charge
