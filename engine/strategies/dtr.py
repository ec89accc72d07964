"""Dynamic tensor rematerialization: nothing is planned ahead, and a heuristic drops activations as room runs out."""

from dataclasses import replace

from ..budget import format_bytes
from ..planning.plan import Plan
from ..planning.simulator import Outcome
from .problem import Problem, Room

# Less room does not always mean more replays, so a limit that fails is tried again a little lower.
_RETREATS = (1.0, 0.99, 0.98, 0.96, 0.94, 0.92, 0.9, 0.87, 0.84)
_BISECTIONS = 6
# Operators' times differ from run to run, and with them the heuristic's choices: a named minimum leaves some spare.
_SPARE_RECOMPUTE, _SPARE_ROOM = 0.6, 1.06


def plan(problem: Problem, room: Room) -> Plan:
    for share in _RETREATS:
        result = within(problem, replace(room, nbytes=room.nbytes * share))
        if _succeeds(problem.simulate(result), room):
            return result
    return leanest(problem)


def leanest(problem: Problem) -> Plan:
    ample = problem.simulate(problem.new_plan("dtr")).peak_with_workspace
    fails, works = sum(problem.step.storages[index].nbytes for index in problem.step.lasting), ample
    for _ in range(_BISECTIONS):
        room = Room((fails + works) // 2, counts_workspace=True)
        trial = within(problem, room)
        trial.max_recompute *= _SPARE_RECOMPUTE
        fails, works = (
            (fails, int(room.nbytes)) if _succeeds(problem.simulate(trial), room) else (int(room.nbytes), works)
        )
    result = within(problem, Room(works, counts_workspace=True))
    result.spare_room = _SPARE_ROOM
    return result


def within(problem: Problem, room: Room) -> Plan:
    result = room.bound(problem.new_plan("dtr"))
    result.recorded, result.heuristic = None, problem.options.heuristic
    result.max_recompute = problem.options.max_recompute
    result.lines = [f"Past {format_bytes(room.nbytes)} of tensors, {result.heuristic} picks activations to recompute."]
    return result


def _succeeds(outcome: Outcome, room: Room) -> bool:
    return room.holds(outcome) and not outcome.forced_bytes
