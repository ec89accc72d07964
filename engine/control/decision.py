"""Hold a strategy's plan to the budget: accept it with its predictions, or refuse and say what would work."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from ..planning.baseline import DRIFT
from ..planning.simulator import Outcome
from ..residency.plan import Plan
from ..residency.trace import Kind
from ..spec.budget import MIB, Budget
from ..spec.errors import BudgetTooSmall
from ..strategies import auto, checkpoint, dtr, none, offload, region
from ..strategies.problem import Problem, Room
from .budget import ProcessBudget
from .refusal import no_plan_fits, share_too_small

# Bytes set aside for tensors that are in no trace, such as earlier losses.
STRAYS = 32 * 1024
_GPU_SLACK = 768 * MIB
_STRANDED_BY_CACHE, _STRANDED_BY_DISK = 48 * MIB, 96 * MIB
_FAST_TIER = 3e9  # bytes per second


class Planner(Protocol):
    def plan(self, problem: Problem, room: Room) -> Plan:
        """The fastest plan that it finds for the room; one that does not fit, if it finds none."""

    def leanest(self, problem: Problem) -> Plan: ...


# A pipeline's stage is trained as an ordinary model.
_PLANNERS: dict[str, Planner] = {
    "auto": auto,
    "none": none,
    "checkpoint": checkpoint,
    "offload": offload,
    "region": region,
    "dtr": dtr,
    "gpipe": none,
}


@dataclass(frozen=True)
class Decision:
    problem: Problem
    plan: Plan
    outcome: Outcome
    minimum_bytes: int

    @property
    def staying_bytes(self) -> int:
        trace = self.problem.trace_of(self.plan)
        return sum(trace.storages[index].nbytes for index in trace.persistent if index not in self.plan.absent)

    @cached_property
    def absent_states(self) -> Counter[int]:
        """By the trace's parameters, how many tensors of optimizer state are off the device between steps."""
        return self._owners(self.plan.absent, Kind.STATE)

    @cached_property
    def absent_sums(self) -> Counter[int]:
        """The same for summed gradients."""
        return self._owners(self.plan.absent, Kind.GRADIENT)

    @cached_property
    def sums_on_disk(self) -> Counter[int]:
        return self._owners(self.plan.on_disk, Kind.GRADIENT)

    def _owners(self, indices: set[int], kind: Kind) -> Counter[int]:
        storages = map(self.problem.trace_of(self.plan).storages.__getitem__, indices)
        return Counter(storage.owner for storage in storages if storage.kind is kind and storage.owner is not None)

    @cached_property
    def stranded_bytes(self) -> int:
        """On the CPU, the freed memory that waits unused because activations are spilled.

        From the page cache they come back mapped, and use none of it. From the disk they come early, and split it up.
        """
        storages = self.problem.trace_of(self.plan).storages
        spilled = {index for actions in self.plan.actions.values() for action, index in actions if action == "spill"}
        activations = {index for index in spilled if storages[index].kind is Kind.ACTIVATION}
        most = _STRANDED_BY_DISK if activations & self.plan.on_disk else _STRANDED_BY_CACHE
        return 0 if self.problem.costs.overlaps else min(sum(storages[index].nbytes for index in activations), most)

    @cached_property
    def step(self) -> Outcome:
        """The prediction for a whole optimizer step. ``outcome`` is that for its last pass."""
        return self.problem.whole_step(self.plan, self.outcome)

    @property
    def step_seconds(self) -> float:
        return self.step.seconds

    @cached_property
    def replay_allowance(self) -> float:
        """Replays count at their timed seconds, which on a GPU include a launch that the trace leaves out."""
        trace = self.problem.trace_of(self.plan)
        launches = self.problem.costs.launch * sum(not operator.is_view for operator in trace.operators)
        return self.plan.max_recompute * (trace.seconds + launches)

    @property
    def slowdown(self) -> float:
        plain = self.problem.plain
        return self.step_seconds / plain.step_seconds(Plan("none"), plain.ordinary)


@dataclass(frozen=True)
class Leanest:
    """The strategy's plan for the least memory."""

    problem: Problem
    plan: Plan
    outcome: Outcome

    @classmethod
    def of(cls, problem: Problem) -> "Leanest":
        if problem.leanest is None:
            plan = _PLANNERS[problem.options.name].leanest(problem)
            problem.leanest = plan, problem.simulate(plan)
        return cls(problem, *problem.leanest)

    def minimum(self, process: ProcessBudget, reached: int = 0) -> int:
        """A budget that works. ``reached`` is the process's peak so far."""
        peak = self.outcome.peak_with_workspace
        least = min(peak * self.plan.spare_room, self.problem.ordinary.peak_with_workspace)
        return process.budget_for(self.problem.needed_bytes(max(least, peak, self._first_call_bytes)), reached)

    @property
    def _first_call_bytes(self) -> int:
        """The next run will not have measured any workspace yet, and has to make room for its bound."""
        trace = self.problem.trace_of(self.plan)
        measured = (operator for operator in trace.operators if operator.workspace_bound)
        return max((trace.bytes_of(operator) + operator.workspace_bound for operator in measured), default=0)

    @property
    def share_bytes(self) -> float:
        """The least that a share must come to."""
        return self.outcome.peak * self.plan.spare_room * (1 + DRIFT) + STRAYS

    def fits(self, process: ProcessBudget, share_bytes: float, reached: int) -> bool:
        has_room = self.outcome.peak_with_workspace <= process.room and self.outcome.peak <= share_bytes - STRAYS
        return has_room and reached <= process.size

    def refusal(self, budget: Budget, process: ProcessBudget, share_bytes: float, reached: int) -> BudgetTooSmall:
        problem, minimum = self.problem, self.minimum(process, reached)
        trace, lowest = problem.trace_of(self.plan), problem.simulate(self.plan, explain=True)
        if budget.share is not None and minimum <= process.size:
            return share_too_small(budget, problem, trace, lowest, minimum, self.share_bytes, share_bytes)
        return no_plan_fits(budget, process, problem, trace, lowest, minimum)


def decide(
    problem: Problem, budget: Budget, process_budget: ProcessBudget, share_bytes: float, reached: int
) -> Decision:
    """``share_bytes`` bounds the tensors; ``reached`` is the process's peak so far."""
    planner, leanest = _PLANNERS[problem.options.name], Leanest.of(problem)
    process = Room(process_budget.room, counts_workspace=True)
    if budget.share in (None, 1) and process.holds(problem.ordinary):
        rooms = [process]
    elif share_bytes < process_budget.room:
        rooms = [Room(share_bytes - STRAYS, counts_workspace=False)]
    else:
        # Spilling to the page cache costs less than faulting a heap back in; recomputing or crossing a bus costs more.
        reuse = 0.35 if planner is auto and problem.costs.download > _FAST_TIER and not problem.costs.overlaps else 0.1
        if problem.costs.overlaps:  # Compaction joins a GPU's free memory, so a large budget can spare a smaller share.
            reuse = min(max(_GPU_SLACK / max(process_budget.room, 1), reuse / 2), reuse)
        rooms = [
            Room(process_budget.comfortable_room(leanest.outcome.peak_with_workspace, reuse), counts_workspace=True),
            process,
        ]
    for room in rooms if max(reached, process_budget.floor + problem.solver_bytes) <= process_budget.size else ():
        plan = planner.plan(problem, room)
        outcome = problem.simulate(plan)
        if room.holds(outcome) and process.holds(outcome):
            _limit(plan, outcome, room)
            if plan.limit == share_bytes - STRAYS and not plan.heuristic:  # Or they would push a planned tensor out.
                plan.limit += STRAYS // 2
            return Decision(problem, plan, outcome, leanest.minimum(process_budget, reached))
    raise leanest.refusal(budget, process_budget, share_bytes, reached)


def _limit(plan: Plan, outcome: Outcome, room: Room) -> None:
    """The limit for eviction on demand. A strategy that ignores the budget's size is held to its own peak."""
    if plan.limit == math.inf:
        room.bound(plan)
        if plan.strategy in ("offload", "checkpoint"):
            plan.limit = min(room.nbytes, room.taken(outcome) * 1.01 + STRAYS)
