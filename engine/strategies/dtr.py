"""Dynamic tensor rematerialization: nothing is planned ahead, and a heuristic drops activations as room runs out."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ..planning.simulator import Outcome
from ..residency.plan import Plan
from ..spec.budget import format_bytes
from .problem import Problem, Room

# Less room does not always mean more replays, so a limit that fails is tried again a little lower.
_RETREATS = (1.0, 0.99, 0.98, 0.96, 0.94, 0.92, 0.9, 0.87, 0.84)
_BISECTIONS = 6
# Operators' times differ from run to run, and with them the heuristic's choices: a named minimum leaves some spare.
_SPARE_RECOMPUTE, _SPARE_ROOM = 0.6, 1.06


def plan(problem: Problem, room: Room) -> Plan:
    for share in _RETREATS:
        lower = replace(room, nbytes=room.nbytes * share)
        if best := problem.fastest(ways(problem, lower), lambda outcome: _succeeds(outcome, room)):
            return best
    return leanest(problem)


def leanest(problem: Problem) -> Plan:
    ample = problem.simulate(problem.new_plan("dtr")).peak_with_workspace
    fails, works = sum(problem.step.storages[index].nbytes for index in problem.step.persistent), ample
    for _ in range(_BISECTIONS):
        room = Room((fails + works) // 2, counts_workspace=True)
        trial = _within(problem, room)
        trial.max_recompute *= _SPARE_RECOMPUTE
        fails, works = (
            (fails, int(room.nbytes)) if _succeeds(problem.simulate(trial), room) else (int(room.nbytes), works)
        )
    result = _within(problem, Room(works, counts_workspace=True))
    result.spare_room = _SPARE_ROOM
    return result


def ways(problem: Problem, room: Room) -> Iterator[Plan]:
    """Masks that are kept as bits come back faster, and take a little of the room."""
    for early, packs in product(problem.timings, problem.one_pass.packings):
        result = _within(problem, room, early)
        result.packs_masks = packs
        result.lines += ["Dropout masks are kept as one bit per element, and not drawn again."] * packs
        yield result


def _within(problem: Problem, room: Room, early: bool = True) -> Plan:
    result = room.bound(problem.new_plan("dtr", early))
    result.recorded, result.heuristic = None, problem.options.heuristic
    result.max_recompute = problem.options.max_recompute
    result.lines = [f"Past {format_bytes(room.nbytes)} of tensors, {result.heuristic} picks activations to recompute."]
    return result


def _succeeds(outcome: Outcome, room: Room) -> bool:
    return room.holds(outcome) and not outcome.forced_bytes
