"""What every strategy is given."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..planning.costs import Costs
from ..planning.simulator import Outcome, simulate
from ..planning.step import StepShape, with_updates
from ..residency.plan import Plan
from ..residency.trace import Kind, Trace
from ..spec.options import Strategy

# What the solver's own tables take for each operator and each storage of a trace. 1.7 to 2.3 KiB were measured.
_SOLVER_BYTES = 2560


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
    # The strategy's plan for the least memory, once it has been asked for.
    leanest: tuple[Plan, Outcome] | None = field(default=None, init=False, repr=False, compare=False)
    _steps: dict[frozenset[int], Trace] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def step(self) -> Trace:
        """With each update as early as is exact."""
        return self.step_with(frozenset(self.early))

    @cached_property
    def ordinary(self) -> Outcome:
        """The step with no plan."""
        return self.simulate(Plan("none"))

    @cached_property
    def plain(self) -> "Problem":
        """The same with no operator in tiles, so that its ordinary step is plain training."""
        return replace(self, one_pass=self.one_pass.whole) if self.one_pass.whole else self

    @property
    def solver_bytes(self) -> int:
        """What planning takes of the device's memory, which is nothing on a GPU."""
        return (
            0 if self.costs.overlaps else _SOLVER_BYTES * (len(self.one_pass.operators) + len(self.one_pass.storages))
        )

    def needed_bytes(self, tensor_peak: float) -> float:
        """Beside the floor. While the solver works the tensors can leave, but Python keeps a third of its memory."""
        return max(self.solver_bytes, tensor_peak + self.solver_bytes / 3)

    @property
    def timings(self) -> tuple[bool, ...]:
        """Whether to step in backward, which saves memory, or after it, which is a little faster."""
        return (True, False) if self.early else (False,)

    def new_plan(self, name: str, step_in_backward: bool = True) -> Plan:
        return Plan(name, frozenset(self.early if step_in_backward else ()))

    def step_with(self, early: frozenset[int]) -> Trace:
        if early not in self._steps:
            self._steps[early] = with_updates(self.one_pass, self.shape, early, self.costs)
        return self._steps[early]

    def forget_steps(self, but: frozenset[int]) -> None:
        """Each is a copy of the trace, and is made again if it is asked for."""
        self._steps = {early: step for early, step in self._steps.items() if early == but}

    def trace_of(self, plan: Plan) -> Trace:
        return self.step_with(plan.early)

    def step_seconds(self, plan: Plan, outcome: Outcome) -> float:
        return self.whole_step(plan, outcome).seconds

    def whole_step(self, plan: Plan, outcome: Outcome) -> Outcome:
        """Add the time and copies of a step's other passes, which leave optimizer state where it is, to its last."""
        if self.shape.passes == 1:
            return outcome
        trace = self._earlier_pass
        actions = {
            position: [(action, index) for action, index in actions if trace.storages[index].kind is not Kind.STATE]
            for position, actions in plan.actions.items()
        }
        earlier = simulate(trace, replace(plan, actions=actions), self.costs)
        return outcome.after(earlier, self.shape.passes - 1)

    @cached_property
    def _earlier_pass(self) -> Trace:
        return with_updates(self.one_pass, self.shape, (), self.costs, is_last=False)

    def fastest(self, plans: Iterable[Plan], is_good: Callable[[Outcome], bool]) -> Plan | None:
        """Of the plans whose outcome is good, the first that takes the least time."""
        outcomes = ((self.simulate(plan), plan) for plan in plans)
        good = [(self.step_seconds(plan, outcome), plan) for outcome, plan in outcomes if is_good(outcome)]
        return min(good, key=lambda pair: pair[0])[1] if good else None

    def simulate(self, plan: Plan, explain: bool = False) -> Outcome:
        return simulate(self.trace_of(plan), plan, self.costs, explain)
