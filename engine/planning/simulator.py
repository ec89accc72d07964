"""Run a plan over a trace, through the ledger that training uses, with clocks in place of the tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..residency.graph import Recipe, Value
from ..residency.ledger import Ledger
from ..residency.plan import Plan
from ..residency.trace import Kind, Operator, Trace, window_bytes
from .clocks import Clocks
from .costs import Costs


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


def simulate(trace: Trace, plan: Plan, costs: Costs, explain: bool = False) -> Outcome:
    """``explain`` also fills ``at_peak``, at some cost in time."""
    outcome = _Simulation(trace, plan, costs).run(None)
    return _Simulation(trace, plan, costs).run(outcome.peak_position) if explain else outcome


class _Simulation:
    """The ledger's backend. As in the runtime, memory is freed once the kernels have waited for its copies."""

    def __init__(self, trace: Trace, plan: Plan, costs: Costs) -> None:
        self.trace, self.plan, self.costs = trace, plan, costs
        self.ledger, self.clocks = Ledger(self), Clocks(costs)
        self.copies_replays = costs.copies_replays
        self.is_watched = not plan.is_empty or plan.step_in_backward or trace.whole is not None
        self.highest = self.uploaded = self.downloaded = 0
        self.copied: dict[Value, float] = {}  # when a value's last copy, either way, ends
        self.values = [Value(storage.nbytes) for storage in trace.storages]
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

    def _enter(self, index: int) -> None:
        value = self.values[index]
        if index in self.plan.absent:
            value.saved, value.queue = True, self.ledger.streamed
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
                self.values[index] = Value(value.nbytes)
                if index in persistent:
                    self._enter(index)
        self.clocks.synchronize()  # The loop reads the loss.

    def _step(self, explain_at: int | None) -> Outcome:
        ledger, clocks, own = self.ledger, self.clocks, max(self.trace.seconds, 1e-12)
        started, timeline, at_peak, peak_position, finished = clocks.now, [], {}, 0, True
        self.highest = self.uploaded = self.downloaded = ledger.forced_bytes = 0
        ledger.replay_seconds = clocks.stalled = 0.0
        self._arrange()
        for position, operator in enumerate(self.trace.operators):
            if position not in self.plan.actions and self._passes_view(operator):
                timeline.append(ledger.resident_bytes)
                continue
            ledger.peak_bytes, before = 0, self.highest
            self._act(position)
            self._operator(operator, self.plan.records(position))
            timeline.append(max(ledger.peak_bytes, ledger.resident_bytes))
            self.highest = max(self.highest, timeline[-1])
            if self.highest > before:
                peak_position = position
            if position == explain_at:
                at_peak = self._by_kind()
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

    def _passes_view(self, operator: Operator) -> bool:
        """The fast path for a view, which changes nothing but the host's clock. Half of all operators are views."""
        if operator.makes or operator.writes or operator.streams or operator.frees or operator.waits:
            return False
        for index in operator.reads:
            if not (value := self.values[index]).resident or value.pending:
                return False
            self.ledger.touch(value)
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
        self.clocks.stream(read, written, max((self.copied.get(value, 0.0) for value in absent.values()), default=0.0))
        self.uploaded += sum(read) + sum(written)
        self.downloaded += sum(written)

    def _by_kind(self) -> dict[Kind, int]:
        totals = dict.fromkeys(Kind, 0)
        for value, storage in zip(self.values, self.trace.storages, strict=True):
            totals[storage.kind] += value.nbytes if value.resident else 0
        return totals

    # The ledger's backend

    def shortfall(self, nbytes: int) -> int:
        return 0

    def spill_room(self) -> float:
        return math.inf

    def save(self, value: Value) -> None:
        self.copied[value] = self.clocks.start_download(value.nbytes)
        self.downloaded += value.nbytes

    def spill(self, value: Value) -> None:
        if not value.saved:
            self.save(value)
        self.wait(value)
        self.drop(value)

    def fetch(self, value: Value) -> None:
        self.copied[value] = self.clocks.start_upload(value.nbytes, self.copied.get(value, 0.0))
        self.uploaded += value.nbytes

    def yet_to_take(self, value: Value) -> int:
        return 0

    def wait(self, value: Value) -> None:
        self.clocks.wait(self.copied.get(value, 0.0))

    def drop(self, value: Value) -> None:
        self.clocks.run(self.costs.host.free, 0.0)

    def forget(self, value: Value) -> None:
        if value.resident:
            self.wait(value)

    def replay(self, recipe: Recipe, missing: Sequence[Value], consumed: Sequence[Value]) -> None:
        made = sum(value.nbytes for value in recipe.outputs) - sum(value.nbytes for value in consumed)
        self.highest = max(self.highest, self.ledger.resident_bytes + made + self.ledger.replay_workspace(recipe))
        refilled = sum(value.nbytes for value in missing if value.live)
        self.clocks.run(self.costs.host.replay, recipe.seconds + self.costs.refill_seconds(refilled))

    def _free_of_charge(self, *args: object) -> None:
        pass

    before_eviction = exhausted = copy = hold = _free_of_charge
