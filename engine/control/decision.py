"""Hold a strategy's plan to the budget: accept it with its predictions, or refuse and say what would work."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Protocol

from ..planning.baseline import DRIFT
from ..planning.simulator import Outcome
from ..residency.plan import Plan
from ..residency.trace import Kind, Trace
from ..spec.budget import MIB, Budget, format_bytes
from ..spec.errors import BudgetTooSmall
from ..strategies import auto, checkpoint, dtr, none, offload, region
from ..strategies.problem import Problem, Room
from .process_budget import ProcessBudget

# Tensors that no pass sees, such as earlier losses.
_STRAYS = 32 * 1024
_LARGE_FLOOR = 768 * MIB  # more than the libraries take
_GPU_SLACK = 768 * MIB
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
    def mapped_bytes(self) -> int:
        """Of the activations that go to the CPU's slow tier."""
        storages = self.problem.trace_of(self.plan).storages
        spilled = {index for actions in self.plan.actions.values() for action, index in actions if action == "spill"}
        sizes = (storages[index].nbytes for index in spilled if storages[index].kind is Kind.ACTIVATION)
        return 0 if self.problem.costs.overlaps else sum(sizes)

    @cached_property
    def step_seconds(self) -> float:
        return self.problem.step_seconds(self.plan, self.outcome)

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


def decide(
    problem: Problem, budget: Budget, process_budget: ProcessBudget, share_bytes: float, reached: int
) -> Decision:
    """``share_bytes`` bounds the tensors; ``reached`` is the process's peak so far."""
    planner = _PLANNERS[problem.options.name]
    leanest = planner.leanest(problem)
    lowest = problem.simulate(leanest)
    least = min(lowest.peak_with_workspace * leanest.spare_room, problem.ordinary.peak_with_workspace)
    minimum = process_budget.budget_for(problem.needed_bytes(max(least, lowest.peak_with_workspace)), reached)
    process = Room(process_budget.room, counts_workspace=True)
    if budget.share in (None, 1) and process.holds(problem.ordinary):
        rooms = [process]
    elif share_bytes < process_budget.room:
        rooms = [Room(share_bytes - _STRAYS, counts_workspace=False)]
    else:
        # Spilling to the page cache costs less than faulting a heap back in; recomputing or crossing a bus costs more.
        reuse = 0.35 if planner is auto and problem.costs.download > _FAST_TIER and not problem.costs.overlaps else 0.1
        if problem.costs.overlaps:  # Compaction joins a GPU's free memory, so a large budget can spare a smaller share.
            reuse = min(max(_GPU_SLACK / max(process_budget.room, 1), reuse / 2), reuse)
        rooms = [
            Room(process_budget.comfortable_room(lowest.peak_with_workspace, reuse), counts_workspace=True),
            process,
        ]
    for room in rooms if max(reached, process_budget.floor + problem.solver_bytes) <= process_budget.size else ():
        plan = planner.plan(problem, room)
        outcome = problem.simulate(plan)
        if room.holds(outcome) and process.holds(outcome):
            _limit(plan, outcome, room)
            return Decision(problem, plan, outcome, minimum)
    raise BudgetTooSmall(_refusal(problem, leanest, budget, process_budget, share_bytes, minimum), minimum)


def _limit(plan: Plan, outcome: Outcome, room: Room) -> None:
    """A strategy that does not adapt keeps to its own peak where control flow leaves its plan."""
    if plan.limit == math.inf:
        room.bound(plan)
        if plan.strategy in ("offload", "checkpoint"):
            plan.limit = min(room.nbytes, room.taken(outcome) * 1.01 + _STRAYS)


def _refusal(
    problem: Problem, leanest: Plan, budget: Budget, process_budget: ProcessBudget, share: float, least: int
) -> str:
    name, trace, lowest = problem.options.name, problem.trace_of(leanest), problem.simulate(leanest, explain=True)
    parts = _parts(lowest, process_budget.floor, least)
    given = f"auto ({format_bytes(process_budget.size)} is free)" if budget == Budget() else str(budget)
    as_share = ""
    if (
        budget.share is not None
        and process_budget.budget_for(problem.plain.ordinary.peak_with_workspace) <= process_budget.size
    ):
        needed = lowest.peak * leanest.spare_room * (1 + DRIFT) + _STRAYS
        as_share = f" (as a share, {min(math.ceil(100 * needed * budget.share / share), 100)}%)"
    is_data = process_budget.floor > max(process_budget.size, _LARGE_FLOOR) and not problem.costs.overlaps
    on_data = " The floor alone passes the budget: if the dataset is held in memory, read it from disk." * is_data
    other = "" if name == "auto" else "use strategy=auto, "
    return (
        f"budget={given} is too small for strategy={name}. The minimum is {format_bytes(least, round_up=True)}"
        f"{as_share}. At its peak that holds: {', '.join(f'{what} {n}MiB' for what, n in parts.items())}. "
        f"{_largest_unit(trace)} Rerun with budget={format_bytes(least, round_up=True)}, {other}or lower batch_size. "
        f"{_alternatives(problem, parts['activations and workspace'] * MIB)}{on_data}"
    )


def _parts(lowest: Outcome, floor: int, minimum: int) -> dict[str, int]:
    """In whole MiB that add up to the minimum as it is printed: each running total is rounded, not each part."""
    kinds = {"weights": Kind.WEIGHT, "gradients": Kind.GRADIENT, "optimizer state": Kind.STATE}
    held = {name: lowest.at_peak[kind] for name, kind in kinds.items()}
    parts = {
        "the floor (Python, PyTorch, data)": floor,
        **held,
        "activations and workspace": lowest.peak_with_workspace - sum(held.values()),
    }
    totals = [0, *(total // MIB for total in accumulate(parts.values())), math.ceil(minimum / MIB)]
    return {name: b - a for name, (a, b) in zip([*parts, "start-up and safety margin"], pairwise(totals), strict=True)}


def _largest_unit(trace: Trace) -> str:
    def working_set(position: int) -> int:
        operator = trace.operators[position]
        return operator.workspace + sum(trace.storages[index].nbytes for index in (*operator.reads, *operator.makes))

    position = max((p for p, op in enumerate(trace.operators) if op.unit >= 0), key=working_set)
    unit = trace.units[trace.operators[position].unit]
    return f"The largest unit, {unit}, needs {format_bytes(working_set(position))} for one operator."


def _alternatives(problem: Problem, activations: int) -> str:
    saving = f"save up to {format_bytes(activations / 2)}"
    if problem.one_pass.is_half:
        return f"Twice the microbatches would {saving}, but they change the result slightly."
    return f"Twice the microbatches, or precision=bf16, would each {saving}, but they change the result slightly."
