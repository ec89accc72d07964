"""Learn a script's passes from running them once, and run the later ones under a plan.

A pass is a forward and its backward. The script's own calls say where one begins and ends, and its key says which
earlier pass it is likely to repeat. A wrong guess costs time only: the follower falls back to eviction on demand.

``.grad`` is left to PyTorch, so a pass that adds to gradients runs other operators than one that makes them, and has
a plan of its own. The optimizer's step is not traced: it is planned as one update for each parameter, in its order.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor
from torch.optim import Optimizer

from ..planning.baseline import ordinary_peak
from ..planning.step import StepShape, deliveries
from ..profiling.profiler import weight_storages
from ..profiling.recorder import Recorder
from ..profiling.units import find_regions, find_units
from ..profiling.unsplit import recorder_for
from ..residency.graph import Value
from ..residency.trace import DELIVER, Kind, Parameter, Storage, Trace
from ..runtime.follower import Follower
from ..runtime.rows.rule import ChainFinder, Rule
from ..runtime.tracer import Tracer
from ..spec.errors import BudgetTooSmall
from ..spec.options import MemoryOptions
from ..strategies.problem import Problem
from . import plan_report
from .controller import COUNTED_STEPS, Controller
from .decision import Decision, decide
from .roster import Roster
from .splitting import LearnedRules

# Passes in a row that leave their plan before another is traced. It doubles, since a model may never repeat itself.
_PATIENCE = 2
_MOST_PATTERNS = 16
# State below this share of its weight's size, such as Adafactor's, is not planned for.
_NEGLIGIBLE_STATE = 1 / 8
_ASSUMED_STATES = 2


@dataclass
class _Pattern:
    """What is known of the passes with one key."""

    size: int  # of the traced pass's inputs
    layout: tuple[list[int], list[bool]]  # the roster's sizes, and which parameters are trained
    trained: list[int]  # the roster's index of each parameter of the trace
    summed: list[int]  # the roster's index of each gradient that the trace has after its weights
    patience: int
    rule: Rule | ChainFinder | None  # of the row-wise chains that run in pieces
    trace: Trace = field(init=False)
    calls: int = 0  # of modules
    misses: int = 0
    is_decided: bool = False
    decision: Decision | None = None
    follower: Follower | None = None
    named: list[Value] = field(default_factory=list)  # the trace's first storages, in the pass under way
    absent_states: Counter[int] = field(default_factory=Counter)  # by the roster's index


class Learner:
    def __init__(self, controller: Controller, roster: Roster, options: MemoryOptions) -> None:
        self._controller, self._roster, self._options = controller, roster, options
        self._runtime, self._enforcer = controller.runtime, controller.enforcer
        self._rows, self._rules = controller.runtime.interceptor.rows, LearnedRules(controller.splitting)
        self._rows.follow(self._rules.between_passes())
        self._patterns: dict[Hashable, _Pattern] = {}
        self._attempts: Counter[Hashable] = Counter()
        self._stepped: set[int] = set()  # the optimizers, since the last pass
        self._passes = self._steps = 0
        self._stepped_at = self._passes_per_step = 0  # in passes: when the last step came, and after how many
        self._followed: Decision | None = None
        self._hooks, self._executor = ExitStack(), ExitStack()
        self._hooked: list[int] | None = None
        self._left_over: set[Value] = set()  # what the script held when the last planned pass began
        # The pass under way
        self._key: Hashable = None
        self._entry: Hashable = None
        self._size = 0
        self._pattern: _Pattern | None = None
        self._recorder: Recorder | None = None
        self._last_traced: _Pattern | None = None

    @property
    def has_seen_a_pass(self) -> bool:
        return self._passes > 0

    @property
    def calls(self) -> float:
        """How many calls of modules the pass under way is expected to make."""
        return self._pattern.calls if self._pattern else math.inf

    def prepare(self, entry: Hashable, size: int, may_refuse: bool) -> bool:
        """Before a pass whose first module is ``entry``. Says whether it can run with no watch on its operators."""
        roster, enforcer = self._roster, self._enforcer
        with self._runtime.interceptor.paused():
            self._runtime.interceptor.update_plan.clear()
            roster.refresh()
            has_gradients = any(weight.grad is not None for weight in roster.parameters)
            self._key, self._size = (entry, has_gradients, frozenset(self._stepped)), size
            self._entry = entry
            self._stepped.clear()
            self._pattern = pattern = self._expected()
            if pattern is None or not self._runtime.kernels.are_real:
                return False
            if self._followed is not None and may_refuse:
                enforcer.check()
            # Until an optimizer has stepped, its state is unknown.
            if not pattern.is_decided and (self._steps or not roster.optimizers):
                self._plan(pattern, may_refuse)
            if pattern.decision is None:
                return False
            self._follow(pattern.decision)
            return pattern.decision.plan.is_empty and enforcer.may_look_away()

    def look_away(self) -> bool:
        """Bring every tensor back and remove the hooks. Says whether all are on the device."""
        runtime = self._runtime
        with runtime.interceptor.paused():
            away = [value for value in runtime.storages.values() if value.live and (value.saved or not value.resident)]
        runtime.rehome(dict.fromkeys(away, False), reclaim=True)
        self._hooks.close()
        self._hooked = None
        return runtime.is_all_resident()

    def begin(self) -> None:
        """Trace or follow the prepared pass. Call with the runtime on."""
        runtime, pattern = self._runtime, self._pattern
        runtime.ledger.replay_seconds = 0.0
        with runtime.interceptor.paused():
            if pattern is None:
                if self._is_worth_tracing():
                    self._start_tracing()
                return
            self._rows.follow(pattern.rule)
            if pattern.follower is not None and runtime.kernels.are_real:
                self._hook(pattern.trained)
                self._arrange(pattern, kept=self._kept_by_script())
                is_last = self._passes - self._stepped_at + 1 >= self._passes_per_step
                states = self._roster.states
                pattern.follower.begin_pass((lambda number: states[pattern.trained[number]]) if is_last else None)
                self._executor.enter_context(runtime.interceptor.using(pattern.follower))
                self._executor.callback(self._stop_following, pattern, is_last)

    def note_backward(self) -> None:
        if self._recorder is not None:
            self._recorder.in_backward = True

    def end(self, calls: int, is_whole: bool) -> None:
        """However the pass ended, every live tensor can be read afterwards. Only a whole one is learnt from."""
        runtime, recorder, pattern = self._runtime, self._recorder, self._pattern
        self._recorder = self._pattern = None
        with runtime.interceptor.paused():
            self._executor.close()
            runtime.storages.end_pass()
            if recorder is not None and pattern is not None:
                self._keep(pattern, recorder, calls, is_whole)
        self._rows.follow(self._rules.between_passes())
        self._enforcer.after_pass()
        self._passes += is_whole

    def note_step(self, optimizer: Optimizer) -> None:
        with self._runtime.interceptor.paused():
            self._runtime.interceptor.update_plan.after_step()
        if not self._stepped:
            self._steps += 1
            self._stepped_at, self._passes_per_step = self._passes, self._passes - self._stepped_at
        self._stepped.add(id(optimizer))
        if self._roster.note_step(optimizer):
            for pattern in self._patterns.values():
                pattern.is_decided = False

    def minimum(self) -> int:
        """The least budget that the strategy needs for the pass that was traced last, once gradients add up."""
        # Eviction on demand needs no more than one operator does.
        if self._options.strategy.name == "auto" or self._last_traced is None:
            return 0
        pattern, enforcer = self._last_traced, self._enforcer
        if max(pattern.trained, default=-1) >= len(self._roster.states):  # The model has lost weights since.
            return 0
        problem = self._problem(pattern, StepShape(passes=1 if pattern.summed else 2))
        enforcer.make_space_to_plan(problem.solver_bytes)
        try:
            return decide(problem, self._options.budget, enforcer.process_budget, math.inf, 0).minimum_bytes
        except BudgetTooSmall as refusal:
            return refusal.minimum_bytes or 0

    def describe(self) -> str:
        """The plan that was followed last."""
        if self._followed is None:
            return "There is no plan yet: tensors leave the device on demand."
        enforcer, usage = self._enforcer, self._controller.usage()
        usage.predicted_peak_bytes, usage.predicted_step_seconds = enforcer.predicted_peak, self._followed.step_seconds
        return plan_report.describe(self._followed, usage)

    def close(self) -> None:
        self._hooks.close()

    # Tracing

    def _expected(self) -> _Pattern | None:
        """None if the coming pass has to be traced."""
        pattern, roster = self._patterns.get(self._key), self._roster
        if pattern is None or pattern.layout != (roster.sizes, roster.trainable) or pattern.misses >= pattern.patience:
            return None
        if self._size <= pattern.size:
            return pattern
        if pattern.decision is None:
            return None
        self._follow(pattern.decision)
        # Under attention, activations grow with the square of the length.
        return pattern if self._enforcer.covers((self._size / max(pattern.size, 1)) ** 2) else None

    def _is_worth_tracing(self) -> bool:
        """Passes that nothing is kept of, such as those with no backward, are traced ever more rarely."""
        if self._key in self._patterns or not self._runtime.kernels.are_real:
            return True
        self._attempts[self._key] += 1
        return self._attempts[self._key].bit_count() == 1

    def _start_tracing(self) -> None:
        runtime, roster, strategy = self._runtime, self._roster, self._options.strategy
        if not self._patterns:
            roster.find_optimizers()
        roster.adopt()
        units = find_regions(roster.model) if strategy.name == "region" else find_units(roster.model)
        storages = weight_storages(runtime, roster.model, units)
        places = {value: place for place, value in enumerate(storages)}
        trained = roster.stepping_order()
        parameters, summed = [], []
        for number, index in enumerate(trained):
            weight = runtime.storages.value_of(roster.parameters[index])
            parameters.append(Parameter(places[weight], roster.parameters[index].nbytes, 0))
            if (gradient := roster.gradient(index)) is not None and gradient not in storages:
                storages[gradient] = replace(storages[weight], nbytes=gradient.nbytes, kind=Kind.GRADIENT, owner=number)
                summed.append(index)
        earlier = self._patterns.get(self._key)
        patience = earlier.patience * (2 if earlier.misses else 1) if earlier else _PATIENCE
        self._rows.follow(rule := self._rules.for_tracing(self._entry, self._size))
        self._pattern = _Pattern(self._size, (roster.sizes, roster.trainable), trained, summed, patience, rule)
        names = [unit.name for unit in units]
        self._recorder = recorder_for(runtime)(storages, names, parameters, None, lambda event: None)
        self._hook(trained, anew=True)
        self._executor.enter_context(
            runtime.interceptor.using(Tracer(runtime.storages, runtime.kernels, self._recorder, is_trial=False))
        )

    def _keep(self, pattern: _Pattern, recorder: Recorder, calls: int, is_whole: bool) -> None:
        trace = recorder.trace(()) if is_whole else None
        if trace is None or not any(operator.backward for operator in trace.operators):
            return
        if isinstance(finder := pattern.rule, ChainFinder):
            pattern.rule = None
            if finder.has_deferred:  # No later pass will run the same operators.
                return self._rules.learn(finder, self._entry, self._size)
        for each in filter(None, (trace, trace.whole)):
            each.number = 1
            for index, storage in enumerate(each.storages):
                if storage.owner is not None and (not each.touches[index] or index in each.deaths):
                    # The last step's gradient, which the script clears on its way. It leaves first, unplanned.
                    each.storages[index] = Storage(storage.nbytes if each.touches[index] else 0, Kind.INPUT)
        pattern.trace, pattern.calls = trace, calls
        self._last_traced = pattern
        if self._runtime.kernels.are_real:
            self._patterns.pop(self._key, None)
            self._patterns[self._key] = pattern
            if len(self._patterns) > _MOST_PATTERNS:
                del self._patterns[next(iter(self._patterns))]

    def _hook(self, trained: list[int], anew: bool = False) -> None:
        weights = [self._roster.parameters[index] for index in trained]
        if anew or self._hooked != list(map(id, weights)):
            self._hooks.close()
            self._hooked = list(map(id, weights))
            for number, weight in enumerate(weights):
                if weight.is_leaf:
                    self._hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(self._deliver, number)))

    def _deliver(self, number: int, weight: Tensor) -> None:
        interceptor = self._runtime.interceptor
        if weight.grad is not None and not interceptor.executor.skips(DELIVER):
            with interceptor.paused():
                interceptor.executor.deliver(number, weight.grad)

    # Planning

    def _problem(self, pattern: _Pattern, shape: StepShape) -> Problem:
        parameters = [
            replace(parameter, states=self._state_count(index, parameter.nbytes))
            for index, parameter in zip(pattern.trained, pattern.trace.parameters, strict=True)
        ]
        whole = pattern.trace.whole and replace(pattern.trace.whole, parameters=parameters)
        trace, name = replace(pattern.trace, parameters=parameters, whole=whole), type(self._roster.model).__name__
        return Problem(trace, shape, set(), self._controller.costs, self._options.strategy, name)

    def _state_count(self, index: int, nbytes: int) -> int:
        if not self._steps and not self._runtime.kernels.are_real:
            return _ASSUMED_STATES
        state = sum(value.nbytes for value in self._roster.states[index])
        return math.ceil(state / max(nbytes, 1) - _NEGLIGIBLE_STATE)

    def _plan(self, pattern: _Pattern, may_refuse: bool) -> None:
        runtime, enforcer, budget = self._runtime, self._enforcer, self._options.budget
        problem = self._problem(pattern, StepShape(holds_gradients=True))
        if budget.share is not None and (self._steps < COUNTED_STEPS or enforcer.share_bytes == math.inf):
            enforcer.share_bytes = budget.share * self._ordinary_peak()
        enforcer.measure_floor()
        pattern.decision = pattern.follower = None
        try:
            decision = self._controller.splitting.decide(problem, pattern.rule)
        except BudgetTooSmall:
            # A plan cannot move what an earlier pass made, so eviction on demand may do with less, as it just did.
            if may_refuse and (self._options.strategy.name != "auto" or budget.share is not None):
                raise
            pattern.is_decided = True
            return
        if pattern.rule and self._controller.splitting.is_whole_better(problem.plain, decision):
            self._rules.trace_whole(self._entry)
            self._pattern = None
            del self._patterns[self._key]
            return
        trace = problem.trace_of(decision.plan)
        absent = (trace.storages[index] for index in decision.plan.absent)
        pattern.absent_states = Counter(
            pattern.trained[storage.owner]
            for storage in absent
            if storage.kind is Kind.STATE and storage.owner is not None
        )
        for index, parameter in zip(pattern.trained, trace.parameters, strict=True):
            if 0 < parameter.states == pattern.absent_states[index]:  # The plan counts in tensors of a weight's size.
                pattern.absent_states[index] = len(self._roster.states[index])
        pattern.decision, pattern.is_decided = decision, True
        self._name(pattern)
        pattern.follower = Follower(runtime.storages, runtime.kernels, decision.plan, trace, pattern.named)
        self._follow(decision)
        self._arrange(pattern, reclaim=True)
        runtime.ledger.peak_bytes = runtime.ledger.resident_bytes

    def _ordinary_peak(self) -> int:
        peaks = []
        for pattern in self._patterns.values():
            if pattern.layout == (self._roster.sizes, self._roster.trainable):
                trace = self._problem(pattern, StepShape()).plain.one_pass
                stepped = deliveries(trace)
                others = (p.nbytes * p.states for number, p in enumerate(trace.parameters) if number not in stepped)
                peaks.append(ordinary_peak([trace], StepShape()) + sum(others))
        return max(peaks)

    # Following

    def _follow(self, decision: Decision) -> None:
        if decision is not self._followed:
            self._followed = decision
            self._enforcer.follow(decision, None)
            self._runtime.ledger.follow(decision.plan)

    def _name(self, pattern: _Pattern) -> None:
        gradients = (self._roster.gradient(index) or Value(0) for index in pattern.summed)
        pattern.named[:] = [*self._runtime.weights, *gradients]

    def _arrange(self, pattern: _Pattern, reclaim: bool = False, kept: Sequence[Value] = ()) -> None:
        """Put every tensor that outlives a pass where the plan wants it."""
        assert pattern.decision
        roster, plan, storages = self._roster, pattern.decision.plan, pattern.trace.storages
        self._name(pattern)
        homes = {
            value: index in plan.absent
            for index, value in enumerate(pattern.named)
            if value.nbytes and storages[index].kind is not Kind.INPUT
        }
        # State that any pass needs away stays away, or each step would bring it back only to send it off again.
        absent: Counter[int] = Counter()
        for other in self._patterns.values():
            absent |= other.absent_states
        for index, states in enumerate(roster.states):
            homes.update((value, number < absent[index]) for number, value in enumerate(states))
        gradients = (roster.gradient(index) for index in pattern.trained)
        unused = [value for value in gradients if value and value not in homes]
        for value in unused:
            self._runtime.storages.settle(value, self._runtime.ledger.streamed)
        self._set_aside([value for value in dict.fromkeys((*unused, *kept)) if value not in homes], pattern.decision)
        self._runtime.rehome(homes, reclaim)

    def _kept_by_script(self) -> list[Value]:
        """What has outlived a whole pass on the device, such as a copy of the best weights."""
        earlier, self._left_over = self._left_over, set(self._runtime.ledger.transient)
        return [value for value in self._runtime.ledger.transient if value in earlier]

    def _set_aside(self, unplanned: list[Value], decision: Decision) -> None:
        """Tensors that the pass does not use leave at once if the plan needs their room."""
        plan, ledger = decision.plan, self._runtime.ledger
        spare = plan.limit - (decision.outcome.peak_with_workspace if plan.counts_workspace else decision.outcome.peak)
        for value in unplanned:
            if value.resident and (spare := spare - value.nbytes) < 0:
                ledger.spill(value)

    def _stop_following(self, pattern: _Pattern, is_last: bool) -> None:
        assert pattern.follower
        pattern.follower.end_pass()
        pattern.misses = 0 if pattern.follower.has_kept_to_plan else pattern.misses + 1
        if is_last and pattern.follower.has_kept_to_plan and pattern.decision and pattern.decision.plan.actions:
            states, parameters = self._roster.states, pattern.trace.parameters
            updates = ((n, pattern.named[parameters[n].storage], states[i]) for n, i in enumerate(pattern.trained))
            self._runtime.interceptor.update_plan.expect(pattern.follower.reach_update, updates)
