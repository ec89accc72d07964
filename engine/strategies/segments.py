"""Plans in terms of groups of units: a segment is a run of operators in one group, in one direction."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import groupby

from ..planning.homes import disk_homes
from ..residency.plan import Plan
from ..residency.trace import GRADIENT_READY, Kind, Trace
from .problem import Problem


@dataclass(frozen=True)
class Segment:
    group: int
    backward: bool
    positions: range


def find_segments(trace: Trace, group_of_unit: Sequence[int]) -> list[Segment]:
    segments, start = [], 0
    for (group, backward), run in groupby(
        (group_of_unit[op.unit], op.backward) for op in trace.operators if op.unit >= 0
    ):
        stop = start + len(list(run))
        segments.append(Segment(group, backward, range(start, stop)))
        start = stop
    return segments


def stream_weights(
    plan: Plan, trace: Trace, segments: Sequence[Segment], weights: Collection[int], host: Callable[[int], int]
) -> None:
    """Keep weights on the slow tier, with their state and gradients, except for the segments that read them.

    ``host`` maps a segment to the one at whose start its upload begins.
    """
    moved = {index for index in weights if trace.storages[index].movable}
    plan.absent |= moved
    _stream_companions(plan, trace, weights)
    needs = [{i for p in segment.positions for i in trace.operators[p].reads} & moved for segment in segments]
    in_forward: defaultdict[int, set[int]] = defaultdict(set)
    for segment, needed in zip(segments, needs, strict=True) if plan.recorded else ():
        if segment.backward:  # A replay reads what the group's forward read.
            needed |= in_forward[segment.group]
        else:
            in_forward[segment.group] |= needed
    present: dict[int, set[int]] = {index: set() for index in moved}
    for number, needed in enumerate(needs):
        for index in needed:
            present[index].update(range(max(host(number), 0), number + 1))
    for index, numbers in present.items():
        for number in sorted(numbers):
            if number - 1 not in numbers:
                plan.add(segments[number].positions.start, "fetch", index)
            if number + 1 not in numbers:
                plan.add(segments[number].positions.stop, "spill", index)


def place_copies(plan: Plan, problem: Problem) -> None:
    """Choose each copy's tier. One that is written beside the kernels starts early, so that its spill need not wait."""
    trace, costs = problem.trace_of(plan), problem.costs
    plan.on_disk = disk_homes(trace, plan, costs.host_bytes, problem.shape.passes)
    spills = [(p, index) for p, actions in plan.actions.items() for action, index in actions if action == "spill"]
    saves = {}
    for position, index in spills:
        is_early = costs.overlaps or (index in plan.on_disk and trace.storages[index].kind is not Kind.ACTIVATION)
        if is_early and (place := bisect_left(trace.writers[index], position)):
            saves[trace.writers[index][place - 1] + 1, index] = position
    for (start, index), position in saves.items():
        if start < position:
            plan.add(start, "save", index)


def _stream_companions(plan: Plan, trace: Trace, weights: Collection[int]) -> None:
    owners = {number for number, parameter in enumerate(trace.parameters) if parameter.storage in weights}
    companions = {i for i in trace.persistent if trace.storages[i].owner in owners and trace.storages[i].movable}
    plan.absent |= companions
    for index in companions:
        for position in trace.touches[index]:
            plan.add(position + 1, "spill", index)
    for position, operator in enumerate(trace.operators):
        if operator.name == GRADIENT_READY and operator.parameter in owners:
            for index in operator.reads:
                if trace.deaths.get(index, position) > position:
                    plan.add(position + 1, "spill", index)


def recompute_segments(plan: Plan, trace: Trace, segments: Sequence[Segment]) -> dict[int, Segment]:
    """Drop what each forward segment makes for itself alone, to be replayed in backward.

    Returns what crosses from one segment to another, and so is kept, with the last forward segment that reads it.
    """
    forward = [segment for segment in segments if not segment.backward]
    segment_at = [segment for segment in forward for _ in segment.positions]
    crossing: dict[int, Segment] = {}
    inner: dict[int, int] = {}
    for index, storage in enumerate(trace.storages):
        touches = [position for position in trace.touches[index] if position < len(segment_at)]
        if storage.kind is not Kind.ACTIVATION or not touches:
            continue
        if segment_at[touches[0]] is not segment_at[touches[-1]]:
            crossing[index] = segment_at[touches[-1]]
        elif segment_at[touches[0]] is not forward[-1]:  # Backward starts with the last segment at once.
            inner[index] = touches[-1]
    plan.recorded = recorded = {
        position
        for position, operator in enumerate(trace.operators[: forward[-1].positions.start])
        if operator.needs is not None and crossing.keys().isdisjoint((*operator.makes, *operator.writes))
    }
    for index, last_touch in inner.items():
        is_kept_for_backward = trace.deaths.get(index, len(segment_at)) >= len(segment_at)
        if is_kept_for_backward and trace.storages[index].movable and _is_replayable(trace, index, recorded):
            plan.add(last_touch + 1, "drop", index)
    return crossing


def _is_replayable(trace: Trace, index: int, recorded: set[int]) -> bool:
    return all(position in recorded for position in trace.recipe(index, len(trace.operators)) or [-1])
