"""Decide whether a job's row-wise chains run in pieces or whole.

The pieces are profiled first. The whole operators would set the process's peak, so they run only once they are chosen.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from torch import Tensor

from ..profiling.profiler import Forward
from ..residency.trace import Trace
from ..runtime.rows.rule import ChainFinder, Rule
from ..runtime.runtime import Runtime
from ..spec.budget import format_bytes
from ..spec.errors import BudgetTooSmall
from ..spec.options import MemoryOptions
from ..strategies import auto
from ..strategies.problem import Problem
from .decision import Decision, decide
from .enforcer import BudgetEnforcer

Profile = Callable[[Sequence[Forward]], list[Trace]]
Pose = Callable[[list[Trace]], Problem]

# The whole operators have not been measured when they are chosen, and their trial must not pass the budget.
_UNMEASURED = 1.1
_WORTH_NAMING = 0.95


class _Found(Exception):
    """Ends a pass after its forward, which has shown its chains."""


def plain_traces(traces: Sequence[Trace]) -> list[Trace]:
    """The same passes with no operator in pieces."""
    return [replace(trace.whole, number=trace.number) if trace.whole else trace for trace in traces]


class Splitting:
    def __init__(self, runtime: Runtime, enforcer: BudgetEnforcer, options: MemoryOptions) -> None:
        self._runtime, self._enforcer, self._options = runtime, enforcer, options
        self._rows = runtime.interceptor.rows

    def finder(self) -> ChainFinder | None:
        """For work whose chains are not known yet; None under a strategy that splits nothing."""
        strategy = self._options.strategy
        return self._finder(strategy.split_products) if strategy.name == "auto" else None

    @contextmanager
    def unplanned(self) -> Iterator[None]:
        """Around work such as validation, which may need pieces where training does not. Call with the runtime on."""
        before = self._rows.rule
        self._rows.follow(before or self.finder())
        try:
            yield
        finally:
            self._rows.let_go()
            self._rows.follow(before)

    def decide(self, problem: Problem, rule: Rule | ChainFinder | None) -> Decision:
        """For a pass that was traced under ``rule``; or raise BudgetTooSmall."""
        budget, enforcer = self._options.budget, self._enforcer
        enforcer.make_space_to_plan(problem.solver_bytes)
        decision = decide(problem, budget, enforcer.process_budget, enforcer.share_bytes, enforcer.reached())
        if isinstance(rule, Rule):
            plan = decision.plan
            plan.lines = [rule.describe(), *([] if plan.is_empty and not plan.step_in_backward else plan.lines)]
            plan.by_rows = True
        return decision

    def is_whole_better(self, whole: Problem, in_pieces: Decision) -> bool:
        if self._minimum(whole, 0) * _UNMEASURED > self._enforcer.process_budget.size:
            return False
        try:
            decision = self.decide(whole, None)
        except BudgetTooSmall:
            return False
        return decision.plan.is_empty or decision.step_seconds <= in_pieces.step_seconds

    def plan(self, forwards: Sequence[Forward], profile: Profile, pose: Pose) -> Decision:
        """For passes that can be tried and undone. The splitter is left as the decision needs it."""
        before = self._rows.rule
        if isinstance(before, Rule) or self._options.strategy.name != "auto":  # A run that needed pieces keeps them.
            return self.decide(pose(profile(forwards)), before)
        try:
            return self._choose(forwards, profile, pose)
        except BaseException:
            self._rows.follow(before)
            raise

    def _choose(self, forwards: Sequence[Forward], profile: Profile, pose: Pose) -> Decision:
        reached = self._enforcer.reached()
        traces = self._find_and_profile(forwards, profile, self._options.strategy.split_products)
        if (rule := self._rows.rule) is None:
            return self.decide(pose(traces), None)
        try:
            in_pieces = self.decide(pose(traces), rule)
        except BudgetTooSmall as refusal:
            if rule.splits_products:
                raise
            lower = self._minimum(pose(self._find_and_profile(forwards, profile, splits_products=True)), reached)
            raise _with_advice(refusal, lower) from None
        if not self.is_whole_better(pose(plain_traces(traces)), in_pieces):
            return in_pieces
        self._rows.follow(None)
        try:
            whole = self.decide(pose(profile(forwards)), None)
        except BudgetTooSmall:
            self._rows.follow(rule)
            return self.decide(pose(traces), rule)
        return replace(whole, minimum_bytes=min(whole.minimum_bytes, in_pieces.minimum_bytes))

    def _find_and_profile(self, forwards: Sequence[Forward], profile: Profile, splits_products: bool) -> list[Trace]:
        """A model with no large result runs as ever under the finder, so that it is profiled only once."""
        self._rows.follow(finder := self._finder(splits_products))
        with suppress(_Found):
            traces = profile([partial(_until_found, forward, finder) for forward in forwards])
            self._rows.follow(None)
            return traces
        self._rows.follow(finder.found)
        return profile(forwards)

    def _finder(self, splits_products: bool) -> ChainFinder:
        floor = self._runtime.device.used_bytes() - self._runtime.ledger.resident_bytes
        # What a share comes to is not known yet.
        room = 0 if self._options.budget.share else self._enforcer.process_budget.size - max(floor, 0)
        return ChainFinder(splits_products, room)

    def _minimum(self, problem: Problem, reached: int) -> int:
        self._enforcer.make_space_to_plan(problem.solver_bytes)
        least = problem.simulate(auto.leanest(problem)).peak_with_workspace
        return self._enforcer.process_budget.budget_for(problem.needed_bytes(least), reached)


class LearnedRules:
    """For a script's own passes, which run only once: one shows the chains, and the next is traced in pieces."""

    def __init__(self, splitting: Splitting) -> None:
        self._splitting = splitting
        self._found: Rule | None = None
        self._without_chains: dict[Hashable, int] = {}  # by a pass's first module, the largest input that showed none
        self._better_whole: set[Hashable] = set()

    def between_passes(self) -> Rule | ChainFinder | None:
        return self._found or self._splitting.finder()

    def for_tracing(self, entry: Hashable, size: int) -> Rule | ChainFinder | None:
        if entry in self._better_whole or size <= self._without_chains.get(entry, -1):
            self._better_whole.discard(entry)  # A larger pass that comes later may not fit whole.
            return None
        return self.between_passes()

    def learn(self, finder: ChainFinder, entry: Hashable, size: int) -> None:
        self._found = finder.found
        if finder.found is None:
            self._without_chains[entry] = size

    def trace_whole(self, entry: Hashable) -> None:
        self._better_whole.add(entry)


def _until_found(forward: Forward, finder: ChainFinder) -> Tensor:
    loss = forward()
    if finder.has_deferred:
        raise _Found
    return loss


def _with_advice(refusal: BudgetTooSmall, with_products: int) -> BudgetTooSmall:
    if with_products > _WORTH_NAMING * (refusal.minimum_bytes or 0):
        return refusal
    gain = f"and the minimum is about {format_bytes(with_products, round_up=True)}"
    return BudgetTooSmall(f"{refusal}{on_products(gain)}", refusal.minimum_bytes)


def on_products(gain: str) -> str:
    """A sentence for the end of a refusal."""
    return f" With strategy.split_products=true the logits never exist, {gain}; the result then agrees to rounding."
