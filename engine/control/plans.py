"""The plans of a job: one for each kind of pass, made from its traces, and the placing of tensors for it.

A pass's key says which earlier pass it is likely to repeat. A wrong guess costs time only: the follower falls back to
eviction on demand.
"""

import logging
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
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
from ..spec.budget import format_bytes
from ..spec.errors import BudgetTooSmall
from ..spec.options import MemoryOptions
from ..strategies.problem import Problem
from .decision import STRAYS, Decision, Leanest, decide
from .kinds import Drive, PassKind, Recording
from .limits import Limits
from .tensors import TensorRegistry
from .tiling import Chains, plain_traces, saving_by_products

log = logging.getLogger(__name__)

COUNTED_STEPS = 3  # a share refers to the peak of this many first steps

_MOST_KINDS = 16
# State below this share of its weight's size, such as Adafactor's, is not planned for.
_NEGLIGIBLE_STATE = 1 / 8
_ASSUMED_STATES = 2
# Untiled operators are chosen over tiles on estimates alone, and the pass that traces them must keep to the budget.
_UNMEASURED = 1.1
_GROWTH = 1.1  # of a share's bytes, each time that they turn out to have no plan
# What a process takes beside its tensors grows by about this in its first pass.
_FLOOR_TO_COME = 128 * 2**20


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
        self.script_steps: Counter[int] = Counter()  # by the id of each optimizer that a script steps itself
        self._coming_states: dict[int, int] | None = None  # set once a script's share was checked before an update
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
        room = self._limits.process.ceiling - max(floor, 0) - _FLOOR_TO_COME
        return ChainFinder(self.splits_products, room, self._options.budget.share)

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

    @contextmanager
    def advising(self) -> Iterator[None]:
        """Add to a refusal what ``split_products`` would save, where no dry run can try it."""
        try:
            yield
        except BudgetTooSmall as refusal:
            refusal.args = (f"{refusal}{saving_by_products(self.chains.found, self._runtime.interceptor.tiler)}",)
            raise

    def decide(self, kind: PassKind) -> None:
        """Give it a plan, or raise BudgetTooSmall. If it would be faster with no tiles, its next pass is traced so."""
        earlier, kind.decision, kind.follower = kind.earlier, None, None
        is_tried_whole = bool(earlier and earlier.needs_trace and earlier.rule and not kind.rule)
        try:
            problem = self.problem(kind)
            self._size_share(kind)
            if self._options.budget.share is None or is_tried_whole:
                decision = self._solve(problem, kind.rule)
            elif self._has_begun(kind):
                decision = self._solve_at_least(problem, kind.rule)
            else:
                self._check_other_entries(kind)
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
        kind.decision, kind.is_decided, kind.is_placed = decision, True, False
        self._name(kind)
        runtime = self._runtime
        kind.follower = Follower(runtime.storages, runtime.kernels, decision.plan, trace, kind.named)

    def check_feasible(self, kind: PassKind, has_overrun: bool) -> None:
        """Raise BudgetTooSmall if no plan could hold passes like these, or if one of their operators did not fit."""
        problem, limits = self.problem(kind), self._limits
        self._size_share(kind)
        limits.make_space(problem.solver_bytes)
        leanest, reached = Leanest.of(problem), max(limits.reached(), has_overrun * (limits.process.size + 1))
        if not leanest.fits(limits.process, math.inf if self._has_begun(kind) else limits.share_bytes, reached):
            raise leanest.refusal(self._options.budget, limits.process, limits.share_bytes, reached)

    def minimum(self, kind: PassKind, reached: int = 0) -> int:
        """The least budget that the strategy needs for passes like these, once their gradients add up."""
        if max(kind.trained, default=-1) >= len(self._tensors.states):  # The model has lost weights since.
            return 0
        problem = self.problem(kind) if kind.is_driven else self._script_problem(kind, passes=1 if kind.summed else 2)
        self._limits.make_space(problem.solver_bytes)
        return Leanest.of(problem).minimum(self._limits.process, reached)

    def problem(self, kind: PassKind) -> Problem:
        return self._driven_problem(kind) if kind.is_driven else self._script_problem(kind)

    def _solve(self, problem: Problem, rule: Rule | ChainFinder | None) -> Decision:
        limits = self._limits
        limits.make_space(problem.solver_bytes)
        problem.costs = limits.costs_for(problem)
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

    def _driven_problem(self, kind: PassKind) -> Problem:
        """The problem of the largest pass so far."""
        drive = self.drive
        assert drive
        strategy, gradients, shape = self._options.strategy, drive.gradients, drive.shape
        traces = drive.reducer.adapt(kind.traces, self._runtime, gradients) if drive.reducer else kind.traces
        if kind.earlier and kind.earlier.decision:
            traces = [*traces, kind.earlier.decision.problem.one_pass]
        may_be_early = strategy.step_in_backward and gradients.is_streamable and not shape.whole_gradients
        early = early_parameters(traces) & gradients.may_update_early if may_be_early and shape.updates else set()
        alike = [trace for trace in traces if bool(trace.whole) == bool(traces[0].whole)]
        largest = max(alike, key=lambda trace: live_bytes(trace, workspace=True).max())
        if shape.updates and not gradients.is_streamable:
            is_tight = not self._limits.process.is_ample(4 * elementwise_bytes(gradients.weights))
            shape = replace(shape, update_bytes=update_bytes(drive.optimizer, may_try_any=is_tight))
        return Problem(largest, shape, early, self._costs, strategy, drive.name)

    def _script_problem(self, kind: PassKind, passes: int = 1) -> Problem:
        """The optimizer's step is not traced: it is planned as one update for each parameter, in its order."""
        trace = kind.traces[0]
        parameters = [
            replace(parameter, states=(parameter.nbytes,) * self._state_count(index, parameter.nbytes))
            for index, parameter in zip(kind.trained, trace.parameters, strict=True)
        ]
        whole = trace.whole and replace(trace.whole, parameters=parameters)
        trace, name = replace(trace, parameters=parameters, whole=whole), type(self._tensors.model).__name__
        return Problem(trace, StepShape(passes, holds_gradients=True), set(), self._costs, self._options.strategy, name)

    def _state_count(self, index: int, nbytes: int) -> int:
        if not self.steps and not self._runtime.kernels.are_real:
            return _ASSUMED_STATES
        state = sum(value.nbytes for value in self._tensors.states[index])
        if self._coming_states and not self.steps:
            state = self._coming_states.get(index, state)
        return math.ceil(state / max(nbytes, 1) - _NEGLIGIBLE_STATE)

    # Shares

    def check_share(self, last: PassKind) -> None:
        """Before a script's first update: raise BudgetTooSmall if its passes so far have no plan in the share."""
        budget, limits = self._options.budget, self._limits
        if budget.share in (None, 1) or last.layout != self._tensors.layout:
            return
        self._coming_states = self._tensors.coming_states()
        if self._coming_states is None:
            return
        kinds = [last, *(kind for kind in self._script_kinds() if kind is not last)]
        problems = list(map(self.problem, kinds))
        limits.make_space(sum(problem.solver_bytes for problem in problems))
        given = budget.share * max(map(self._script_peak, kinds))
        # The largest comes first, so that a refusal names a share for all. The solver may get below its leanest plan.
        for leanest in sorted(map(Leanest.of, problems), key=lambda one: -one.share_bytes):
            if leanest.outcome.peak + STRAYS > given:
                limits.measure_floor()
                decide(leanest.problem, budget, limits.process, given, limits.reached())

    def _size_share(self, kind: PassKind) -> None:
        """A share's bytes follow the largest step so far."""
        if (share := self._options.budget.share) is not None:
            peak = self._driven_peak(kind) if kind.is_driven else max(map(self._script_peak, self._script_kinds()))
            known = self._limits.share_bytes
            self._limits.share_bytes = max(share * peak, known if known < math.inf else 0)

    def _driven_peak(self, kind: PassKind) -> int:
        """Of the tensors in plain training."""
        drive = self.drive
        assert drive
        plain = plain_traces(kind.traces)
        plain = drive.reducer.adapt(plain, self._runtime, drive.gradients) if drive.reducer else plain
        return drive.whole_peak or ordinary_peak(plain, drive.shape)

    def _script_peak(self, kind: PassKind) -> int:
        trace = self._script_problem(kind).plain.one_pass
        stepped = gradient_ready_positions(trace)
        others = (sum(p.states) for number, p in enumerate(trace.parameters) if number not in stepped)
        return ordinary_peak([trace], StepShape()) + sum(others)

    def _script_kinds(self) -> list[PassKind]:
        return [kind for kind in self.kinds.values() if not kind.is_driven and kind.layout == self._tensors.layout]

    def _has_begun(self, kind: PassKind) -> bool:
        """Whether it is too late to refuse a share. Some scripts show its size only in their first steps."""
        if kind.is_driven or self._coming_states is not None:
            return self.steps > 0
        return self._limits.decision is not None or max(self.script_steps.values(), default=0) > COUNTED_STEPS

    def _check_other_entries(self, kind: PassKind) -> None:
        """A refusal must name a share that also holds a script's other passes, such as a GAN's second."""
        latest = {other.entry: other for other in self._script_kinds()} | {kind.entry: kind}
        if len(latest) > 1:
            largest = max(latest.values(), key=lambda other: Leanest.of(self.problem(other)).share_bytes)
            self.check_feasible(largest, has_overrun=False)

    def _solve_at_least(self, problem: Problem, rule: Rule | ChainFinder | None) -> Decision:
        """Within the share, or else in the least that has a plan. Only the machine's own memory refuses that."""
        limits, given = self._limits, self._limits.share_bytes
        while True:
            try:
                decision = self._solve(problem, rule)
                break
            except BudgetTooSmall:
                if limits.share_bytes > min(problem.ordinary.peak + STRAYS, limits.process.room):
                    limits.share_bytes = given
                    raise
                limits.share_bytes = max(Leanest.of(problem).share_bytes, _GROWTH * limits.share_bytes)
        if limits.share_bytes > given:
            log.warning(
                "A step cannot run in budget=%s, which is %s of tensors. It gets the least that it can run in, %s.",
                *(self._options.budget, format_bytes(given), format_bytes(limits.share_bytes)),
            )
        return decision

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
        states = self._states(kind)
        homes.update((value, states.get(value) in plan.absent) for values in tensors.states for value in values)
        on_disk = self._on_disk(kind, states)
        # What any pass needs away stays away, or each step would bring it back only to send it off again.
        for other in self.kinds.values():
            if other is not kind and other.decision:
                theirs = self._states(other)
                homes.update((value, True) for value, index in theirs.items() if index in other.decision.plan.absent)
                on_disk |= self._on_disk(other, theirs)
        gradients = () if kind.is_driven else (tensors.gradient(index) for index in kind.trained)
        unused = [value for value in gradients if value and value not in homes]
        for value in unused:
            runtime.storages.settle(value, runtime.ledger.streamed)
        unplanned = dict.fromkeys((*unused, *self._kept_by_script()))
        self._set_aside([value for value in unplanned if value not in homes], kind.decision)
        # The slow tier's copy of a weight that the plan moves stays, so a frozen one is written only once.
        moved = () if kind.is_placed else {kind.named[index] for index in plan.named if index < len(kind.named)}
        with runtime.interceptor.paused():
            for value in [value for value in homes if value in on_disk]:  # These first, to leave room for the others.
                runtime.storages.assign(value, to_disk=True)
        runtime.rehome(homes, reclaim=not kind.is_placed, keeping_copies=moved)
        with runtime.interceptor.paused():
            for value, is_absent in homes.items():
                value.to_disk = value in on_disk
                if is_absent and not value.to_disk:
                    runtime.storages.assign(value, to_disk=False)
        kind.is_placed = True

    def _states(self, kind: PassKind) -> dict[Value, int]:
        """The number in the trace of each tensor of optimizer state. Smaller ones go with their parameter's last."""
        assert kind.decision
        known, trace = self._tensors.states, kind.decision.problem.trace_of(kind.decision.plan)
        return {
            value: indices[min(number, len(indices) - 1)]
            for parameter, indices in trace.states.items()
            if kind.trained[parameter] < len(known)
            for number, value in enumerate(known[kind.trained[parameter]])
        }

    @staticmethod
    def _on_disk(kind: PassKind, states: dict[Value, int]) -> set[Value]:
        assert kind.decision
        numbered = (*((value, index) for index, value in enumerate(kind.named)), *states.items())
        return {value for value, index in numbered if index in kind.decision.plan.on_disk}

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
