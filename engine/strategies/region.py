"""Offload only the regions that the budget needs, as the region solver chooses.

The trace's units are the regions.
"""

import numpy as np

from ..planning.region.problem import Region, RegionChoice, RegionPlan, RegionProblem, Weight
from ..planning.region.simulator import simulate_syn
from ..planning.region.solver import REACH, lowest_peak, solve
from ..planning.timeline import live_bytes
from ..residency.plan import Plan
from ..residency.trace import GRADIENT_READY, Kind, Trace
from .problem import Problem, Room
from .segments import Segment, find_segments, place_copies, stream_weights

# The solver sees regions in one order, which a model that calls a unit twice does not keep. So its plan is checked
# operator by operator, and the aim lowered by what that finds.
_CORRECTIONS = 4


def plan(problem: Problem, room: Room) -> Plan:
    regions = _regions(problem, room.counts_workspace)
    if room.holds(problem.ordinary):
        return Plan("region", lines=solve(regions, 2**62, problem.options.solver).lines(problem.model))
    aim, lowest = int(room.nbytes), lowest_peak(regions)
    for _ in range(_CORRECTIONS):
        result = _schedule(problem, solve(regions, max(aim, lowest), problem.options.solver))
        excess = room.taken(problem.simulate(result)) - room.nbytes
        if excess <= 0:
            return result
        aim -= int(excess) + 1
    return leanest(problem)


def leanest(problem: Problem) -> Plan:
    regions = _regions(problem, workspace=True)
    return _schedule(problem, simulate_syn(regions, [RegionChoice(need_offload=True)] * len(regions.regions)))


def _schedule(problem: Problem, solved: RegionPlan) -> Plan:
    trace, result = problem.step, problem.new_plan("region")
    segments = find_segments(trace, range(len(trace.units)))
    hosts = _hosts(segments, solved)
    weights = {index for index in solved.offloaded_weights if isinstance(index, int)}
    stream_weights(result, trace, segments, weights, lambda number: hosts.get(number, number))
    place_copies(result, problem)
    result.lines = solved.lines(problem.model)
    return result


def _hosts(segments: list[Segment], solved: RegionPlan) -> dict[int, int]:
    hosts = {}
    for number, segment in enumerate(segments):
        choice = solved.choices[segment.group]
        target = (choice.backward_prefetch if segment.backward else choice.forward_prefetch, segment.backward)
        for later in range(number + 1, min(number + REACH + 1, len(segments))):
            if (segments[later].group, segments[later].backward) == target:
                hosts[later] = number
                break
    return hosts


def _regions(problem: Problem, workspace: bool) -> RegionProblem:
    trace = problem.step
    kept = _kept_gradients(trace)
    weights = _weights(problem, kept)
    covered = {*weights, *kept.values(), *(i for i in trace.persistent if trace.storages[i].owner is not None)}
    others = live_bytes(trace, workspace, without=covered)
    units = np.array([operator.unit for operator in trace.operators])
    backward = np.array([operator.backward for operator in trace.operators])
    seconds = np.array([operator.seconds for operator in trace.operators])
    held: list[list[Weight]] = [[] for _ in trace.units]
    for index, weight in weights.items():
        readers = {trace.operators[position].unit for position in trace.touches[index]}
        for unit in readers | set(trace.storages[index].units) or {0}:
            held[unit].append(weight)
    regions = []
    for unit, own in enumerate(held):
        masks = [(units == unit) & ~backward, (units == unit) & backward]
        times, peaks = [float(seconds[m].sum()) for m in masks], [int(others[m].max(initial=0)) for m in masks]
        regions.append(Region(tuple(own), times[0], times[1], peaks[0], peaks[1]))
    return RegionProblem(tuple(regions), problem.costs.upload, problem.costs.download)


def _weights(problem: Problem, kept: dict[int, int]) -> dict[int, Weight]:
    trace = problem.step
    state: dict[int, int] = {}
    for index in trace.persistent:
        if (owner := trace.storages[index].owner) is not None:
            weight = trace.parameters[owner].storage
            state[weight] = state.get(weight, 0) + trace.storages[index].nbytes
    return {
        index: Weight(
            index,
            storage.nbytes,
            gradient_bytes=storage.nbytes if index in kept else 0,
            state_bytes=state.get(index, 0),
            offload_seconds=(state[index] + storage.nbytes) / problem.costs.stream if index in state else 0.0,
        )
        for index, storage in enumerate(trace.storages)
        if storage.kind is Kind.WEIGHT
    }


def _kept_gradients(trace: Trace) -> dict[int, int]:
    """For each weight whose gradient outlives the hook that reports it ready, that gradient."""
    return {
        trace.parameters[operator.parameter].storage: index
        for position, operator in enumerate(trace.operators)
        if operator.name == GRADIENT_READY and operator.parameter is not None
        for index in operator.reads
        if trace.operators[trace.deaths.get(index, position)].unit < 0
    }
