"""Extend a pass's trace to an optimizer step: summed gradients, optimizer state and the updates."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ..residency.trace import GRADIENT_READY, UPDATE, Kind, Operator, Storage, Trace, piece_bytes
from .costs import Costs


@dataclass(frozen=True)
class StepShape:
    """What an optimizer step is made of, as far as memory goes."""

    passes: int = 1  # forward and backward passes per step, in this process
    whole_gradients: bool = False  # the caller reads or changes .grad before the step (clip, unscale, reduce)
    gradient_copies: int = 1  # sets of gradients alive at once (2: a batch's sum beside the window's)
    updates: bool = True  # False: the optimizer never steps
    reduces: bool = False  # gradients leave as they arrive, and the step's sums are tensors of their own
    update_bytes: int = 0  # what the largest operator takes, of an optimizer that does not step in pieces
    holds_gradients: bool = False  # they outlive their updates, as in a script that clears them after its step


def early_parameters(traces: Sequence[Trace]) -> set[int]:
    """The parameters that can be updated in backward: their gradient arrives once, and nothing reads them after."""
    safe: set[int] = set()
    unsafe: set[int] = set()
    for trace in traces:
        holders = Counter(parameter.storage for parameter in trace.parameters)
        for index, positions in gradient_ready_positions(trace).items():
            storage = trace.parameters[index].storage
            read_later = max(trace.touches[storage], default=-1) > positions[0]
            (unsafe if len(positions) > 1 or read_later or holders[storage] > 1 else safe).add(index)
    return safe - unsafe


def with_updates(
    trace: Trace, shape: StepShape, early: Collection[int], costs: Costs, idle_too: bool = True, is_last: bool = True
) -> Trace:
    """The step's last pass and what follows it, or else an earlier pass. Positions and storages keep their numbers.

    ``idle_too`` also gives state and a gradient to parameters that got none in this pass, as they may in another.
    """
    operators = [replace(operator) for operator in trace.operators]
    step = Trace(list(trace.storages), operators, trace.units, trace.parameters, whole=trace.whole)
    ready_at = gradient_ready_positions(trace)
    largest = max(trace.parameters, key=lambda parameter: parameter.nbytes, default=None)
    for index, parameter in enumerate(trace.parameters):
        positions = ready_at.get(index, [])
        if not (positions or idle_too):
            continue
        states = _add(step, index, Kind.STATE, parameter.states if shape.updates else ())
        is_summed = shape.reduces or shape.passes > 1 or len(positions) != 1
        sums = _add(step, index, Kind.GRADIENT, [parameter.nbytes] * shape.gradient_copies if is_summed else ())
        for ready in (operators[position] for position in positions if sums):
            ready.streams = ready.writes = sums[:1]
            ready.seconds += costs.kernel_seconds(0, 3 * parameter.nbytes)
        if not is_last:
            continue
        if index in early and positions:
            update = operators[positions[0]]
            update.host_seconds = costs.host.piece
        else:
            update = Operator(UPDATE, host_seconds=costs.host.batched_update, parameter=index, unit=-1, backward=True)
            operators.append(update)
            update.streams = sums or _keep_gradient(step, trace, positions[0])
        if shape.updates:
            update.streams += (parameter.storage, *states)
            update.writes += (parameter.storage, *states)
            update.seconds += costs.kernel_seconds(0, 3 * parameter.nbytes + 2 * sum(parameter.states))
            update.workspace = 2 * min(parameter.nbytes, piece_bytes(parameter.nbytes, costs.overlaps))
            if parameter is largest:  # All of its operands, since a plan may have sent any of them away.
                update.workspace = max(update.workspace, shape.update_bytes)
    if shape.holds_gradients:
        for update in operators[len(trace.operators) : -1]:
            update.frees, operators[-1].frees = (), operators[-1].frees + update.frees
    return step


def gradient_ready_positions(trace: Trace) -> dict[int, list[int]]:
    """For each parameter that gets a gradient, the positions at which one arrives."""
    found: dict[int, list[int]] = {}
    for position, operator in enumerate(trace.operators):
        if operator.name == GRADIENT_READY and operator.parameter is not None:
            found.setdefault(operator.parameter, []).append(position)
    return found


def _add(step: Trace, index: int, kind: Kind, sizes: Sequence[int]) -> tuple[int, ...]:
    weight, first = step.storages[step.parameters[index].storage], len(step.storages)
    step.storages += [Storage(nbytes, kind, weight.name, weight.units, index) for nbytes in sizes]
    return tuple(range(first, len(step.storages)))


def _keep_gradient(step: Trace, trace: Trace, ready_at: int) -> tuple[int, ...]:
    """Move the death of a ready gradient to the step's newest operator."""
    gradients = trace.operators[ready_at].reads
    for gradient in gradients:
        # Several parameters' gradients may be views of one storage, whose death has then moved before.
        earlier = step.operators[len(trace.operators) :] if gradient in trace.deaths else []
        holders = [step.operators[trace.deaths[gradient]], *earlier] if earlier else []
        for holder in holders:
            if gradient in holder.frees:
                holder.frees = tuple(index for index in holder.frees if index != gradient)
                step.operators[-1].frees += (gradient,)
                break
    return gradients
