"""What every strategy is given."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from ..planning.costs import Costs
from ..planning.simulator import Outcome, simulate
from ..planning.step import StepShape, with_updates
from ..residency.plan import Plan
from ..residency.trace import Trace
from ..spec.options import Strategy


@dataclass(frozen=True)
class Room:
    """Bytes for the tensors. Under a size, kernels' hidden buffers must fit in them too; under a share, not."""

    nbytes: float
    counts_workspace: bool

    def taken(self, outcome: Outcome) -> int:
        return outcome.peak_with_workspace if self.counts_workspace else outcome.peak

    def holds(self, outcome: Outcome) -> bool:
        return outcome.finished and self.taken(outcome) <= self.nbytes

    def bound(self, plan: Plan) -> Plan:
        plan.limit, plan.counts_workspace = self.nbytes, self.counts_workspace
        return plan


@dataclass
class Problem:
    one_pass: Trace
    shape: StepShape
    early: Collection[int]  # the parameters that may be updated in backward
    costs: Costs
    options: Strategy
    model: str = "model"
    by_rows: Trace | None = None  # the same pass with its row-wise chains in pieces, if it has any

    @cached_property
    def ordinary_step(self) -> Trace:
        return with_updates(self.one_pass, self.shape, (), self.costs.update)

    @cached_property
    def step(self) -> Trace:
        """With each update as early as is exact."""
        return with_updates(self.one_pass, self.shape, self.early, self.costs.update)

    @cached_property
    def ordinary(self) -> Outcome:
        return self.simulate(Plan("none"))

    @property
    def timings(self) -> tuple[bool, ...]:
        """Whether to step in backward, which saves memory, or after it, which is a little faster."""
        return (True, False) if self.early else (False,)

    def new_plan(self, name: str, step_in_backward: bool = True) -> Plan:
        return Plan(name, frozenset(self.early if step_in_backward else ()))

    def trace_of(self, plan: Plan) -> Trace:
        return self.step if plan.step_in_backward else self.ordinary_step

    def fastest(self, plans: Iterable[Plan], is_good: Callable[[Outcome], bool]) -> Plan | None:
        """Of the plans whose outcome is good, the first that takes the least time."""
        outcomes = ((self.simulate(plan), plan) for plan in plans)
        good = [(outcome.seconds, plan) for outcome, plan in outcomes if is_good(outcome)]
        return min(good, key=lambda pair: pair[0])[1] if good else None

    def simulate(self, plan: Plan, explain: bool = False) -> Outcome:
        return simulate(self.trace_of(plan), plan, self.costs, explain)
