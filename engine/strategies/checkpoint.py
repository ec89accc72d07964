"""Keep what passes between units, and recompute the rest in backward."""

from ..residency.plan import Plan
from .problem import Problem, Room
from .segments import find_segments, recompute_segments


def plan(problem: Problem, room: Room) -> Plan:
    return leanest(problem)


def leanest(problem: Problem) -> Plan:
    trace, result = problem.step, problem.new_plan("checkpoint")
    recompute_segments(result, trace, find_segments(trace, range(len(trace.units))))
    result.heuristic = "dtr_eq"  # where control flow leaves the plan
    result.lines = [f"Each of {len(trace.units)} units keeps its input, and is recomputed in backward."]
    return result
