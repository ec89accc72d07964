"""The plans of a job: one for each kind of pass, made from its traces, and the placing of tensors for it.

A pass's key says which earlier pass it is likely to repeat. A wrong guess costs time only: the follower falls back to
eviction on demand.
"""

import math
import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ..planning.baseline import ordinary_peak
from ..planning.costs import Costs
from ..planning.step import StepShape, early_parameters, gradient_ready_positions
from ..planning.timeline import live_bytes
from ..profiling.update_size import elementwise_bytes, update_bytes
from ..residency.graph import Value
from ..residency.trace import Kind
from ..runtime.follower import Follower
from ..runtime.runtime import Runtime
from ..runtime.tiling.rule import ChainFinder, Rule
from ..spec.errors import BudgetTooSmall
from ..spec.options import MemoryOptions
from ..strategies.problem import Problem
from .decision import Decision, Leanest, decide
from .kinds import Drive, PassKind, Recording
from .limits import Limits
from .tensors import TensorRegistry
from .tiling import Chains, plain_traces

COUNTED_STEPS = 3  # a share refers to the peak of this many first steps

_MOST_KINDS = 16
# State below this share of its weight's size, such as Adafactor's, is not planned for.
_NEGLIGIBLE_STATE = 1 / 8
_ASSUMED_STATES = 2
# Untiled operators are chosen over tiles on estimates alone, and the pass that traces them must keep to the budget.
_UNMEASURED = 1.1


class Plans:
    """Use it with the runtime paused."""

    def __init__(
        self, runtime: Runtime, limits: Limits, tensors: TensorRegistry, options: MemoryOptions, costs: Costs
    ) -> None:
        self._runtime, self._limits, self._tensors, self._options = runtime, limits, tensors, options
        self._costs = costs
        self.kinds: dict[Hashable, PassKind] = {}
        self.chains = Chains()
        self.splits_products = options.strategy.split_products
        self.drive: Drive | None = None
        self.traces_larger = False  # driven passes too, whose caller otherwise says when a batch is larger
        self.steps = 0  # of the optimizer, so far
        self._left_over: set[Value] = set()  # what was on the device when the last planned pass began

    # Tracing

    def expected(self, key: Hashable, size: float) -> PassKind | None:
        """The kind whose plan the coming pass can follow, or None if it has to be traced."""
        kind = self.kinds.get(key)
        if kind is None or kind.needs_trace:
            return None
        if kind.is_driven and not self.traces_larger:
            return kind
        if not kind.is_driven and (kind.layout != self._tensors.layout or kind.misses >= kind.patience):
            return None
        # Under attention, activations grow with the square of the length.
        growth = (size / max(kind.size, 1)) ** 2
        return kind if size <= kind.size or (kind.decision and self._limits.covers(kind.decision, growth)) else None

    def recording(self, key: Hashable, entry: Hashable, size: float, is_driven: bool) -> Recording:
        """For passes of a kind that is new, or that replaces the one with its key."""
        rule = None if self.chains.runs_whole(entry, size) else self.tiling()
        kind = PassKind(key, entry, size, is_driven, rule, earlier=self.kinds.get(key))
        if kind.earlier:
            kind.earlier.earlier = None
            kind.patience = kind.earlier.patience * (2 if kind.earlier.misses else 1)
        drive = self.drive if is_driven else None
        return Recording(self._runtime, self._tensors, self._options, self._costs, kind, drive)

    def tiling(self) -> Rule | ChainFinder | None:
        """The tiling rule for work that has no plan; None under a strategy that tiles nothing."""
        if self._options.strategy.name != "auto" or self.chains.found:
            return self.chains.found
        floor = self._runtime.device.used_bytes() - self._runtime.ledger.resident_bytes
        # A share's size in bytes is not known yet.
        room = 0 if self._options.budget.share else self._limits.process.size - max(floor, 0)
        return ChainFinder(self.splits_products, room)

    def keep(self, kind: PassKind) -> bool:
        """Register a kind that was traced, and return True.

        A pass that deferred operators to find its chains is like no later one, so only the chains are kept of it.
        """
        if isinstance(finder := kind.rule, ChainFinder):
            kind.rule = None
            if finder.has_deferred:
                self.chains.learn(finder, kind.entry, kind.size)
                return False
        self.kinds.pop(kind.key, None)
        self.kinds[kind.key] = kind
        if len(self.kinds) > _MOST_KINDS:
            del self.kinds[next(iter(self.kinds))]
        return True

    def take_back(self, kind: PassKind) -> None:
        """Forget a kind that was refused. The one that it was to replace stands."""
        self.kinds.pop(kind.key, None)
        if kind.earlier:
            self.kinds[kind.key], kind.earlier.needs_trace = kind.earlier, False

    # Deciding

    def decide(self, kind: PassKind) -> None:
        """Give it a plan, or raise BudgetTooSmall. If it would be faster with no tiles, its next pass is traced so."""
        earlier, kind.decision, kind.follower = kind.earlier, None, None
        is_tried_whole = bool(earlier and earlier.needs_trace and earlier.rule and not kind.rule)
        try:
            problem = self.problem(kind)
            decision = self._solve(problem, kind.rule)
        except BudgetTooSmall:
            if not (earlier and is_tried_whole):
                raise
            return self.take_back(kind)
        kind.earlier = None
        if earlier and earlier.decision and is_tried_whole:
            decision = replace(decision, minimum_bytes=min(decision.minimum_bytes, earlier.decision.minimum_bytes))
        if kind.rule and self._is_whole_better(problem.plain, decision):
            self.chains.trace_whole(kind.entry, kind.size)
            kind.needs_trace = True
        self.accept(kind, decision)

    def accept(self, kind: PassKind, decision: Decision) -> None:
        trace = decision.problem.trace_of(decision.plan)
        absent = [trace.storages[index] for index in decision.plan.absent]
        states = Counter(s.owner for s in absent if s.kind is Kind.STATE and s.owner is not None)
        # The plan counts state in tensors of a weight's size, and an optimizer may have smaller ones.
        kind.absent_states = Counter(
            {
                kind.trained[n]: count if count < trace.parameters[n].states else sys.maxsize
                for n, count in states.items()
            }
        )
        kind.decision, kind.is_decided, kind.is_placed = decision, True, False
        self._name(kind)
        runtime = self._runtime
        kind.follower = Follower(runtime.storages, runtime.kernels, decision.plan, trace, kind.named)

    def check_feasible(self, kind: PassKind, has_overrun: bool) -> None:
        """Raise BudgetTooSmall if no plan could hold passes like these, or if one of their operators did not fit."""
        problem, limits = self.problem(kind), self._limits
        limits.make_space(problem.solver_bytes)
        leanest, reached = Leanest.of(problem), max(limits.reached(), has_overrun * (limits.process.size + 1))
        if not leanest.fits(limits.process, limits.share_bytes, reached):
            raise leanest.refusal(self._options.budget, limits.process, limits.share_bytes, reached)

    def minimum(self, kind: PassKind, reached: int = 0) -> int:
        """The least budget that the strategy needs for passes like these, once their gradients add up."""
        if max(kind.trained, default=-1) >= len(self._tensors.states):  # The model has lost weights since.
            return 0
        problem = self.problem(kind) if kind.is_driven else self._script_problem(kind, passes=1 if kind.summed else 2)
        self._limits.make_space(problem.solver_bytes)
        return Leanest.of(problem).minimum(self._limits.process, reached)

    def problem(self, kind: PassKind) -> Problem:
        """The planning problem for a kind of pass. This also settles a share's size in bytes."""
        limits, share = self._limits, self._options.budget.share
        problem, peak = self._driven_problem(kind) if kind.is_driven else (self._script_problem(kind), 0)
        if share is not None and (self.steps < COUNTED_STEPS or limits.share_bytes == math.inf):
            known = limits.share_bytes if kind.is_driven and limits.share_bytes < math.inf else 0
            limits.share_bytes = max(known, share * (peak or self._script_peak()))
        return problem

    def _solve(self, problem: Problem, rule: Rule | ChainFinder | None) -> Decision:
        limits = self._limits
        limits.make_space(problem.solver_bytes)
        decision = decide(problem, self._options.budget, limits.process, limits.share_bytes, limits.reached())
        if isinstance(rule, Rule):
            plan = decision.plan
            plan.lines = [rule.describe(), *([] if plan.is_empty and not plan.step_in_backward else plan.lines)]
            plan.by_rows = True
        return decision

    def _is_whole_better(self, whole: Problem, in_tiles: Decision) -> bool:
        self._limits.make_space(whole.solver_bytes)
        if Leanest.of(whole).minimum(self._limits.process) * _UNMEASURED > self._limits.process.size:
            return False
        try:
            decision = self._solve(whole, None)
        except BudgetTooSmall:
            return False
        return decision.plan.is_empty or decision.step_seconds <= in_tiles.step_seconds

    def _driven_problem(self, kind: PassKind) -> tuple[Problem, int]:
        """The problem of the largest pass so far, and the tensors' peak in plain training."""
        drive = self.drive
        assert drive
        strategy, gradients, shape = self._options.strategy, drive.gradients, drive.shape
        traces, plain = kind.traces, plain_traces(kind.traces)
        if drive.reducer:
            traces, plain = (drive.reducer.adapt(each, self._runtime, gradients) for each in (traces, plain))
        if kind.earlier and kind.earlier.decision:
            traces = [*traces, kind.earlier.decision.problem.one_pass]
        may_be_early = strategy.step_in_backward and gradients.is_streamable and not shape.whole_gradients
        early = early_parameters(traces) & gradients.may_update_early if may_be_early and shape.updates else set()
        alike = [trace for trace in traces if bool(trace.whole) == bool(traces[0].whole)]
        largest = max(alike, key=lambda trace: live_bytes(trace, workspace=True).max())
        if shape.updates and not gradients.is_streamable:
            is_tight = not self._limits.process.is_ample(4 * elementwise_bytes(gradients.weights))
            shape = replace(shape, update_bytes=update_bytes(drive.optimizer, may_try_any=is_tight))
        problem = Problem(largest, shape, early, self._costs, strategy, drive.name)
        return problem, (drive.whole_peak or ordinary_peak(plain, drive.shape)) if self._options.budget.share else 0

    def _script_problem(self, kind: PassKind, passes: int = 1) -> Problem:
        """The optimizer's step is not traced: it is planned as one update for each parameter, in its order."""
        trace = kind.traces[0]
        parameters = [
            replace(parameter, states=self._state_count(index, parameter.nbytes))
            for index, parameter in zip(kind.trained, trace.parameters, strict=True)
        ]
        whole = trace.whole and replace(trace.whole, parameters=parameters)
        trace, name = replace(trace, parameters=parameters, whole=whole), type(self._tensors.model).__name__
        return Problem(trace, StepShape(passes, holds_gradients=True), set(), self._costs, self._options.strategy, name)

    def _state_count(self, index: int, nbytes: int) -> int:
        if not self.steps and not self._runtime.kernels.are_real:
            return _ASSUMED_STATES
        state = sum(value.nbytes for value in self._tensors.states[index])
        return math.ceil(state / max(nbytes, 1) - _NEGLIGIBLE_STATE)

    def _script_peak(self) -> int:
        peaks = []
        for kind in self.kinds.values():
            if not kind.is_driven and kind.layout == self._tensors.layout:
                trace = self._script_problem(kind).plain.one_pass
                stepped = gradient_ready_positions(trace)
                others = (p.nbytes * p.states for number, p in enumerate(trace.parameters) if number not in stepped)
                peaks.append(ordinary_peak([trace], StepShape()) + sum(others))
        return max(peaks)

    # Placing

    def place(self, kind: PassKind) -> None:
        """Put every tensor that outlives a pass where the plan wants it."""
        assert kind.decision
        runtime, tensors, plan = self._runtime, self._tensors, kind.decision.plan
        self._name(kind)
        storages = kind.decision.problem.one_pass.storages
        homes = {
            value: index in plan.absent
            for index, (value, storage) in enumerate(zip(kind.named, storages, strict=False))
            if value.nbytes and storage.kind is not Kind.INPUT
        }
        # State that any pass needs away stays away, or each step would bring it back only to send it off again.
        absent: Counter[int] = Counter()
        for other in self.kinds.values():
            absent |= other.absent_states
        for index, states in enumerate(tensors.states):
            homes.update((value, number < absent[index]) for number, value in enumerate(states))
        gradients = () if kind.is_driven else (tensors.gradient(index) for index in kind.trained)
        unused = [value for value in gradients if value and value not in homes]
        for value in unused:
            runtime.storages.settle(value, runtime.ledger.streamed)
        unplanned = dict.fromkeys((*unused, *self._kept_by_script()))
        self._set_aside([value for value in unplanned if value not in homes], kind.decision)
        # The slow tier's copy of a weight that the plan moves stays, so a frozen one is written only once.
        moved = () if kind.is_placed else {kind.named[index] for index in plan.named if index < len(kind.named)}
        runtime.rehome(homes, reclaim=not kind.is_placed, keeping_copies=moved)
        kind.is_placed = True

    def _name(self, kind: PassKind) -> None:
        gradients = (self._tensors.gradient(index) or Value(0) for index in kind.summed)
        kind.named[:] = [*self._runtime.weights, *gradients]

    def _kept_by_script(self) -> list[Value]:
        """What has outlived a whole pass on the device, such as a copy of the best weights."""
        earlier, self._left_over = self._left_over, set(self._runtime.ledger.transient)
        return [value for value in self._runtime.ledger.transient if value in earlier]

    def _set_aside(self, unplanned: Sequence[Value], decision: Decision) -> None:
        """Tensors that the pass does not use leave at once if the plan needs their room."""
        plan, ledger = decision.plan, self._runtime.ledger
        spare = plan.limit - (decision.outcome.peak_with_workspace if plan.counts_workspace else decision.outcome.peak)
        for value in unplanned:
            if value.resident and (spare := spare - value.nbytes) < 0:
                ledger.spill(value)
