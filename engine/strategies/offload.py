"""Slice offload: weights, gradients and optimizer state live on the slow tier, and are loaded by slices."""

from itertools import pairwise

from ..planning.partition import partition
from ..residency.plan import Plan
from ..residency.trace import Kind, Trace
from ..spec.budget import format_bytes
from ..spec.errors import ConfigError
from .problem import Problem, Room
from .segments import Segment, find_segments, place_copies, recompute_segments, stream_weights

_DEFAULT_SLICES = 3


def plan(problem: Problem, room: Room) -> Plan:
    return leanest(problem)


def leanest(problem: Problem) -> Plan:
    trace, options, result = problem.step, problem.options, problem.new_plan("offload")
    check_slices(options.slices, len(trace.units))
    weights = {index for index, storage in enumerate(trace.storages) if storage.kind is Kind.WEIGHT}
    sizes = [0] * len(trace.units)
    for index in weights:
        for unit in trace.storages[index].units:
            sizes[unit] += trace.storages[index].nbytes
    lengths = partition(sizes, options.slices or min(_DEFAULT_SLICES, len(sizes)))
    segments = find_segments(trace, [number for number, length in enumerate(lengths) for _ in range(length)])
    if options.checkpoint_activation:
        _spill_slice_inputs(result, trace, segments, recompute_segments(result, trace, segments))
        result.heuristic = "dtr_eq"  # where control flow leaves the plan
    _spill_partial_gradients(result, trace, segments)
    stream_weights(result, trace, segments, weights, lambda number: number - options.prefetch)
    place_copies(result, problem)
    result.lines = _describe(trace.units, sizes, lengths)
    return result


def check_slices(slices: int | None, units: int) -> None:
    if slices is not None and slices > units:
        raise ConfigError(f"slices={slices} is more than the model's {units} units. Use slices={units} or fewer.")


def _spill_slice_inputs(result: Plan, trace: Trace, segments: list[Segment], crossing: dict[int, Segment]) -> None:
    turn = next((segment for segment in segments if segment.backward), None)
    for index, reader in crossing.items():
        if turn and trace.storages[index].movable and reader.positions.stop < turn.positions.start:
            result.add(reader.positions.stop, "spill", index)
            back = next((segment for segment in segments if segment.backward and segment.group == reader.group), turn)
            result.add(back.positions.start, "fetch", index)


def _spill_partial_gradients(result: Plan, trace: Trace, segments: list[Segment]) -> None:
    """A tied weight's gradient waits for its other half, perhaps through all of backward."""
    number_at = [number for number, segment in enumerate(segments) for _ in segment.positions]
    for index, touches in enumerate(trace.touches):
        if trace.storages[index].kind is Kind.ACTIVATION and touches and trace.operators[touches[0]].backward:
            for used, again in pairwise(touches):
                if again < len(number_at) and number_at[again] - number_at[used] > 1:
                    result.add(used + 1, "spill", index)


def _describe(units: list[str], sizes: list[int], lengths: list[int]) -> list[str]:
    lines, start = [], 0
    for number, length in enumerate(lengths):
        names = units[start] if length == 1 else f"{units[start]} to {units[start + length - 1]}"
        lines.append(f"slice {number}: {names}, {format_bytes(sum(sizes[start : start + length]))} of weights")
        start += length
    return lines
