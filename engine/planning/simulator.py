"""Run a plan over a trace, through the ledger that training uses, with a clock in place of the tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..residency.graph import Recipe, Value
from ..residency.ledger import Ledger
from ..residency.plan import Plan
from ..residency.trace import PIECE, Kind, Operator, Trace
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


def simulate(trace: Trace, plan: Plan, costs: Costs, explain: bool = False) -> Outcome:
    """``explain`` also fills ``at_peak``, at some cost in time."""
    outcome = _Simulation(trace, plan, costs).run(None)
    return _Simulation(trace, plan, costs).run(outcome.peak_position) if explain else outcome


class _Simulation:
    """The ledger's backend. Uploads and downloads each have a queue, where the hardware overlaps them."""

    def __init__(self, trace: Trace, plan: Plan, costs: Costs) -> None:
        self.trace, self.plan, self.costs = trace, plan, costs
        self.ledger = Ledger(self)
        self.copies_replays = costs.copies_replays
        self.now = self.uploads_end = self.downloads_end = 0.0
        self.highest = 0
        self.arrivals: dict[Value, float] = {}
        self.values = [Value(storage.nbytes) for storage in trace.storages]
        for index in trace.persistent:
            value, movable = self.values[index], trace.storages[index].movable
            if index in plan.absent:
                value.saved, value.queue = True, self.ledger.streamed
            else:
                self.ledger.add(value, self.ledger.persistent if movable else None)
        self.ledger.follow(plan)

    def run(self, explain_at: int | None) -> Outcome:
        ledger, own = self.ledger, max(self.trace.seconds, 1e-12)
        timeline, at_peak, peak_position, finished = [], {}, 0, True
        peak = 0
        for position, operator in enumerate(self.trace.operators):
            ledger.peak_bytes, before = 0, self.highest
            for action, index in self.plan.actions.get(position, ()):
                getattr(ledger, action)(self.values[index])
            self._operator(operator, self.plan.recorded is None or position in self.plan.recorded)
            timeline.append(max(ledger.peak_bytes, ledger.resident_bytes))
            peak, self.highest = max(peak, timeline[-1]), max(self.highest, timeline[-1])
            if self.highest > before:
                peak_position = position
            if position == explain_at:
                at_peak = self._by_kind()
            for index in operator.frees:
                ledger.release(self.values[index])
            if ledger.replay_seconds > self.plan.max_recompute * own:
                finished = False
                break
        return Outcome(
            peak=peak,
            peak_with_workspace=self.highest,
            seconds=max(self.now, self.downloads_end),
            recompute=ledger.replay_seconds / own,
            forced_bytes=ledger.forced_bytes,
            timeline=timeline,
            at_peak=at_peak,
            peak_position=peak_position,
            evaluations=ledger.candidates.evaluations if ledger.candidates else 0,
            finished=finished,
        )

    def _operator(self, operator: Operator, recorded: bool) -> None:
        ledger, values = self.ledger, self.values
        reads, made = [values[i] for i in operator.reads], [values[i] for i in operator.makes]
        ledger.acquire(reads)
        for index in operator.writes:
            ledger.prepare_write(values[index], keep_copy=not operator.backward)
        self._stream([values[index] for index in operator.streams], operator.workspace)
        if made or operator.writes:
            ledger.make_room(sum(value.nbytes for value in made), operator.workspace)
        for index in operator.makes:
            ledger.add(values[index], ledger.transient if self.trace.storages[index].movable else None)
        self.highest = max(self.highest, ledger.resident_bytes + operator.workspace)
        recipe = bits = None
        if recorded and operator.packing and self.plan.packs_masks:
            bits = Value(operator.packing.nbytes)
            ledger.make_room(bits.nbytes)
            ledger.add(bits, ledger.transient)
            recipe = Recipe([bits])
            recipe.seconds = operator.packing.seconds
            self.now += recipe.seconds
        elif recorded and operator.needs is not None:
            recipe = Recipe([values[index] for index in operator.needs], workspace=operator.workspace)
            recipe.seconds = operator.seconds
        written = [values[i] for i in operator.writes if i not in operator.side_effects and values[i].resident]
        ledger.finish(made, written, recipe)
        ledger.finish((), [values[index] for index in operator.side_effects], None)
        if bits:
            ledger.release(bits)
        ledger.clock += operator.seconds
        self.now += operator.seconds + self.costs.overhead
        ledger.unlock(reads)

    def _stream(self, values: list[Value], workspace: int) -> None:
        if not values:
            return
        held = [value for value in values if value.resident]
        absent = [value.nbytes for value in values if not value.resident]
        pieces = sum(min(nbytes, PIECE) for nbytes in absent)
        self.ledger.acquire(held)
        self.ledger.borrow(pieces, workspace)
        self.highest = max(self.highest, self.ledger.resident_bytes + pieces + workspace)
        self.ledger.unlock(held)
        self.now += sum(map(self.costs.stream_seconds, absent))

    def _by_kind(self) -> dict[Kind, int]:
        totals = dict.fromkeys(Kind, 0)
        for value, storage in zip(self.values, self.trace.storages, strict=True):
            totals[storage.kind] += value.nbytes if value.resident else 0
        return totals

    def shortfall(self, nbytes: int) -> int:
        return 0

    def save(self, value: Value) -> None:
        self.downloads_end = max(self.now, self.downloads_end) + self.costs.download_seconds(value.nbytes)
        self.arrivals[value] = self.downloads_end

    def spill(self, value: Value) -> None:
        if not value.saved:
            self.save(value)
        if not self.costs.overlaps:
            self.now = max(self.now, self.arrivals.get(value, 0.0))

    def fetch(self, value: Value) -> None:
        start = max(self.now, self.uploads_end, self.arrivals.get(value, 0.0))
        self.arrivals[value] = self.uploads_end = start + self.costs.upload_seconds(value.nbytes)
        if not self.costs.overlaps:
            self.now = self.uploads_end

    def wait(self, value: Value) -> None:
        self.now = max(self.now, self.arrivals[value])

    def replay(self, recipe: Recipe, missing: Sequence[Value], consumed: Sequence[Value]) -> None:
        made = sum(value.nbytes for value in recipe.outputs) - sum(value.nbytes for value in consumed)
        self.highest = max(self.highest, self.ledger.resident_bytes + made + self.ledger.replay_workspace(recipe))
        self.now += recipe.seconds + 3 * self.costs.overhead

    def _free_of_charge(self, *args: object) -> None:
        pass

    before_eviction = exhausted = drop = copy = hold = forget = _free_of_charge
