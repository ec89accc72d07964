"""Profile a job and decide on its plan, with its row-wise chains in pieces or whole.

The pieces are profiled first. The whole operators would set the process's peak, so they run only once they are chosen.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from ..profiling.profiler import Forward
from ..residency.trace import Trace
from ..runtime.rows.rule import Rule, Survey
from ..runtime.rows.splitter import RowSplitter
from ..spec.budget import format_bytes
from ..spec.errors import BudgetTooSmall
from ..spec.options import MemoryOptions
from ..strategies import auto
from ..strategies.problem import Problem
from .decision import Decision, decide
from .enforcer import BudgetEnforcer

# The whole operators have not been measured when they are chosen, and their trial must not pass the budget.
_UNMEASURED = 1.1
_WORTH_NAMING = 0.95


class _Surveyed(Exception):
    """Ends a survey's pass after its forward."""


def plain_traces(traces: Sequence[Trace]) -> list[Trace]:
    """The same passes with no operator in pieces."""
    return [replace(trace.whole, number=trace.number) if trace.whole else trace for trace in traces]


@dataclass
class Splitting:
    rows: RowSplitter
    enforcer: BudgetEnforcer
    options: MemoryOptions
    pose: Callable[[list[Trace]], Problem]
    profile: Callable[[Sequence[Forward]], list[Trace]]

    def decide(self, forwards: Sequence[Forward]) -> Decision:
        """Or raise BudgetTooSmall. The splitter is left as the decision needs it."""
        if self.options.strategy.name != "auto" or self.rows.rule:  # A run that has needed pieces keeps them.
            return self.decide_on(self.profile(forwards))
        try:
            return self._choose(forwards)
        except BaseException:
            self.rows.follow(None)
            raise

    def decide_on(self, traces: list[Trace]) -> Decision:
        problem, enforcer = self.pose(traces), self.enforcer
        decision = decide(
            problem, self.options.budget, enforcer.process_budget, enforcer.share_bytes, enforcer.reached()
        )
        if problem.one_pass.whole and isinstance(rule := self.rows.rule, Rule):
            plan = decision.plan
            plan.lines = [rule.describe(), *([] if plan.is_empty and not plan.step_in_backward else plan.lines)]
            plan.by_rows = True
        return decision

    def is_whole_better(self, traces: list[Trace], in_pieces: Decision) -> bool:
        wholes = plain_traces(traces)
        if self._minimum(wholes, 0) * _UNMEASURED > self.enforcer.process_budget.size:
            return False
        try:
            whole = self.decide_on(wholes)
        except BudgetTooSmall:
            return False
        return whole.plan.is_empty or whole.step_seconds <= in_pieces.step_seconds

    def _choose(self, forwards: Sequence[Forward]) -> Decision:
        reached = self.enforcer.reached()
        traces = self._survey_and_profile(forwards, self.options.strategy.split_products)
        if (rule := self.rows.rule) is None:
            return self.decide_on(traces)
        try:
            in_pieces = self.decide_on(traces)
        except BudgetTooSmall as refusal:
            if rule.splits_products or not (advice := self._on_products(forwards, refusal, reached)):
                raise
            raise BudgetTooSmall(f"{refusal} {advice}", refusal.minimum_bytes) from None
        if not self.is_whole_better(traces, in_pieces):
            return in_pieces
        self.rows.follow(None)
        try:
            whole = self.decide_on(self.profile(forwards))
        except BudgetTooSmall:
            self.rows.follow(rule)
            return self.decide_on(traces)
        return replace(whole, minimum_bytes=min(whole.minimum_bytes, in_pieces.minimum_bytes))

    def _survey_and_profile(self, forwards: Sequence[Forward], splits_products: bool) -> list[Trace]:
        """A model with no large result is not disturbed by the survey, which is then its profile too."""
        self.rows.follow(survey := Survey(splits_products))
        with suppress(_Surveyed):
            traces = self.profile([partial(_surveyed, forward, survey) for forward in forwards])
            self.rows.follow(None)
            return traces
        self.rows.follow(survey.rule())
        return self.profile(forwards)

    def _on_products(self, forwards: Sequence[Forward], refusal: BudgetTooSmall, reached: int) -> str:
        """``reached`` is the process's peak before any logits were made."""
        minimum = self._minimum(self._survey_and_profile(forwards, splits_products=True), reached)
        if minimum > _WORTH_NAMING * (refusal.minimum_bytes or 0):
            return ""
        return (
            "With strategy.split_products=true the logits never exist, and the minimum is about "
            f"{format_bytes(minimum, round_up=True)}; the result then agrees to rounding."
        )

    def _minimum(self, traces: list[Trace], reached: int) -> int:
        problem = self.pose(traces)
        least = problem.simulate(auto.leanest(problem)).peak_with_workspace
        return self.enforcer.process_budget.budget_for(least, reached)


def _surveyed(forward: Forward, survey: Survey) -> Tensor:
    loss = forward()
    if survey.has_deferred:
        raise _Surveyed
    return loss
