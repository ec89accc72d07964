"""What a share is a share of: the tensors' peak over the first steps of ordinary training, and never more than that."""

from collections.abc import Sequence
from dataclasses import replace

from ..residency.trace import Kind, Trace
from .costs import FREE
from .step import StepShape, gradient_ready_positions, with_updates
from .timeline import live_bytes

# Where the operators depend on the data, updated weights lead to somewhat other passes than the traced ones.
DRIFT = 0.02


def ordinary_peak(traces: Sequence[Trace], shape: StepShape) -> int:
    peaks = []
    traces = [replace(trace.whole, number=trace.number) if trace.whole else trace for trace in traces]
    for trace in traces:
        step = trace.number // shape.passes
        earlier = [other for other in traces if other.number // shape.passes < step] or ([trace] if step else [])
        peaks.append(_peak(trace, shape, {index for other in earlier for index in gradient_ready_positions(other)}))
    return max(peaks) if len(traces) == 1 else int(max(peaks) * (1 - DRIFT))


def _peak(trace: Trace, shape: StepShape, stepped: set[int]) -> int:
    """Only the parameters in ``stepped`` have optimizer state yet, and a step's first pass starts with no sums."""
    step, ready_at = with_updates(trace, shape, (), FREE, idle_too=False), gradient_ready_positions(trace)
    memory = live_bytes(step, workspace=False)
    updates = {operator.parameter: position for position, operator in enumerate(step.operators)}
    for storage in step.storages[len(trace.storages) :]:
        assert storage.owner is not None
        if storage.kind is Kind.STATE and storage.owner not in stepped:
            memory[: updates[storage.owner]] -= storage.nbytes
        elif storage.kind is Kind.GRADIENT and trace.number % shape.passes == 0:
            memory[: ready_at[storage.owner][0] + 1] -= storage.nbytes
    idle = [trace.parameters[index] for index in stepped - ready_at.keys() if shape.updates]
    return int(memory.max()) + sum(sum(parameter.states) for parameter in idle)
