"""The fastest exact plan that fits: the joint solver's, unless a single strategy's simulates faster."""

from collections import Counter
from collections.abc import Iterator
from itertools import product

from ..planning import joint
from ..residency.plan import Plan
from ..residency.trace import Kind
from ..spec.budget import format_bytes
from . import checkpoint, dtr, offload, region
from .problem import Problem, Room

_LEAVING = ("spill", "drop")
_NAMES = {Kind.WEIGHT: "weights", Kind.STATE: "optimizer state", Kind.GRADIENT: "gradients"}


def plan(problem: Problem, room: Room) -> Plan:
    if room.holds(problem.ordinary):
        return Plan("auto", lines=["Everything fits, so nothing leaves the device."])
    best = problem.fastest(map(room.bound, _candidates(problem, room)), room.holds) or leanest(problem)
    if best.strategy == "auto":
        best.lines = _explain(problem, best)
    else:
        best.lines = [f"The plan of strategy={best.strategy} is the fastest here."]
    return best


def leanest(problem: Problem) -> Plan:
    return _joint(problem, Room(0, counts_workspace=True), early=True, recompute=False)


def _candidates(problem: Problem, room: Room) -> Iterator[Plan]:
    for early, recompute in product(problem.timings, (False, True)):
        yield _joint(problem, room, early, recompute)
    for plan in (checkpoint.leanest(problem), offload.leanest(problem), region.plan(problem, room)):
        if room.holds(problem.simulate(plan)):
            yield plan
    yield from dtr.ways(problem, room)


def _joint(problem: Problem, room: Room, early: bool, recompute: bool) -> Plan:
    result = problem.new_plan("auto", early)
    joint.solve(problem.trace_of(result), problem.costs, room.nbytes, room.counts_workspace, result, recompute)
    return result


def _explain(problem: Problem, result: Plan) -> list[str]:
    storages = problem.trace_of(result).storages
    ways = {index: action for actions in result.actions.values() for action, index in actions if action in _LEAVING}
    moved: Counter[tuple[str, str]] = Counter()
    for index, action in (ways | dict.fromkeys(result.absent, "spill")).items():
        moved[_NAMES.get(storages[index].kind, "activations"), action] += storages[index].nbytes
    lines = ["Each weight is updated during backward, which frees its gradient."] if result.step_in_backward else []
    for (what, action), nbytes in sorted(moved.items()):
        how = "recomputed in backward" if action == "drop" else "kept on the slow tier between uses"
        lines.append(f"{format_bytes(nbytes)} of {what}: {how}.")
    return lines
