"""Trace a model by running real passes under the runtime, so within the budget, and undoing them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter

import torch
from torch import Tensor, nn

from ..errors import ConfigError
from ..planning.costs import Costs
from ..planning.graph import Value
from ..planning.trace import Kind, Parameter, Storage, Trace
from ..runtime.events import Event
from ..runtime.gradients import Gradients
from ..runtime.operators import is_plain, tensor_bytes
from ..runtime.runtime import Runtime
from .recorder import Recorder
from .undo import Undo
from .units import Unit

Forward = Callable[[], Tensor]
_MOST_PASSES = 3
# A first pass is slowed by cold caches. One that is shorter than this is run again, for its times.
_WORTH_REPEATING = 3.0


class Profiler:
    def __init__(
        self, runtime: Runtime, model: nn.Module, units: list[Unit], gradients: Gradients, costs: Costs, modelled: bool
    ) -> None:
        """With ``modelled``, operators' times come from their arithmetic and ``costs``, not from the clock."""
        self._runtime, self._model, self._gradients = runtime, model, gradients
        self._costs, self._modelled = costs, modelled
        self._units = units

    def profile(self, forwards: Sequence[Forward], sizes: Sequence[int] | None, warm: bool) -> list[Trace]:
        """Trace the passes with the largest inputs, as many as may differ. ``warm`` asks for careful times."""
        ranked = sorted(range(len(forwards)), key=lambda index: -sizes[index]) if sizes else range(len(forwards))
        traces: list[Trace] = []
        for index in list(ranked)[:_MOST_PASSES]:
            started = perf_counter()
            trace, reads_data = self._trace(forwards[index])
            repeats = bool(traces) and _outline(trace) == _outline(traces[-1])
            if repeats:
                traces.pop()
            traces.append(trace)
            if self._runtime.interceptor.substitute:
                break
            is_cold = warm and len(traces) == 1 and not repeats and perf_counter() - started < _WORTH_REPEATING
            if sizes and not is_cold and (repeats or not reads_data):
                break
        return traces

    def _trace(self, forward: Forward) -> tuple[Trace, bool]:
        runtime, undo = self._runtime, Undo(self._runtime)
        interceptor = runtime.interceptor
        with interceptor.paused():
            weights = self._weights()
            recorder = Recorder(weights, [u.name for u in self._units], self._parameters(), undo, self._seconds)
        timed = interceptor.times_operators
        with undo.afterwards(self._model), runtime.on(), self._gradients.collecting():
            interceptor.observer, interceptor.times_operators = recorder, True
            runtime.storages.on_death = recorder.death
            try:
                loss = forward()
                _check_loss(loss)
                recorder.in_backward = True
                loss.backward()
                del loss
                with interceptor.paused():
                    return recorder.trace(), recorder.reads_data
            finally:
                interceptor.observer = runtime.storages.on_death = None
                interceptor.times_operators = timed

    def _weights(self) -> dict[Value, Storage]:
        value_of = self._runtime.storages.value_of
        weights = {value: Storage(value.nbytes, Kind.WEIGHT) for value in self._runtime.weights}
        for name, tensor in (*self._model.named_buffers(), *self._model.named_parameters()):
            if is_plain(tensor) and (value := value_of(tensor)) in weights:
                weights[value].name = name
        for number, unit in enumerate(self._units):
            for value in {value_of(weight) for weight in unit.weights if is_plain(weight)} & weights.keys():
                weights[value] = replace(weights[value], units=(*weights[value].units, number))
        return weights

    def _parameters(self) -> list[Parameter]:
        indices = {value: index for index, value in enumerate(self._runtime.weights)}
        return [
            Parameter(
                indices[self._runtime.storages.value_of(weight)], weight.nbytes, self._gradients.state_count(weight)
            )
            for weight in self._gradients.weights
        ]

    def _seconds(self, event: Event) -> float | None:
        if not self._modelled and event.estimate and event.estimate.seconds is not None:
            return None
        from torch.utils.flop_counter import flop_registry

        count = flop_registry.get(event.info.func.overloadpacket)
        flops = count(*event.args, **event.kwargs, out_val=event.result) if count else 0
        touched = tensor_bytes((event.args, event.result))
        return self._costs.operator_seconds(flops, touched)


def initialize_lazy_modules(runtime: Runtime, model: nn.Module, forward: Forward) -> None:
    """A lazy module has no weights to plan for until it has seen an input."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        modes = {module: module.training for module in model.modules()}
        with runtime.on(), torch.no_grad():
            model.eval()
            forward()
        for module, training in modes.items():
            module.training = training


def _outline(trace: Trace) -> tuple[list[str], list[int]]:
    return [operator.name for operator in trace.operators], [storage.nbytes for storage in trace.storages]


def _check_loss(loss: object) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise ConfigError(f"The loss is {found}. It must be a tensor of one element: take its mean or its sum.")
    if not loss.requires_grad:
        raise ConfigError("The loss does not depend on any weight that needs a gradient. Check for detach or no_grad.")
