"""Trace a model by running real passes under the runtime, so within the budget, and undoing them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, UntypedStorage, nn

from ..compat.operator_traits import CUDNN_DROPOUT_STATE
from ..compat.tensors import inner_tensors, storage_of
from ..planning.costs import Costs
from ..residency.graph import Value
from ..residency.trace import Kind, Parameter, Storage, Trace
from ..runtime.events import Event
from ..runtime.gradients import Gradients
from ..runtime.operators import is_plain
from ..runtime.runtime import Runtime
from ..runtime.tracer import Tracer
from ..spec.errors import ConfigError
from .attributes import held_tensors
from .gpu_operators import GpuOperators
from .pricing import modelled_seconds
from .recorder import Recorder
from .rollback import Rollback, changing_only
from .trials import Trials
from .units import Unit

Forward = Callable[[], Tensor]
# A first pass is slowed by cold caches. One whose tensors add up to less than this is run again, for its times.
_WORTH_REPEATING = 2 * 2**30
# Of a timed call on a GPU, the kernel is taken to have had at least this share, and the launch the rest.
_LEAST_SHARE = 0.15


class Profiler:
    def __init__(
        self,
        runtime: Runtime,
        model: nn.Module,
        units: list[Unit],
        gradients: Gradients,
        costs: Costs,
        modelled: bool,
        recorder_type: Callable[..., Recorder] = Recorder,
    ) -> None:
        """With ``modelled``, operators' times come from their arithmetic and ``costs``, not from the clock."""
        self._runtime, self._model, self._gradients = runtime, model, gradients
        self._costs, self._modelled = costs, modelled
        self._units, self.recorder_type = units, recorder_type
        self._is_other_gpu = modelled and not runtime.kernels.are_real

    def profile(self, forwards: Sequence[Forward], sizes: Sequence[int] | None, passes: int, done: int) -> list[Trace]:
        """Trace as many of the coming passes as may differ. A step has ``passes``, and ``done`` have run before."""
        runtime, rollback = self._runtime, Rollback(self._runtime, self._model)
        trials = Trials(sizes or [0] * len(forwards), passes, done)
        with runtime.interceptor.paused():
            weights = weight_storages(runtime, self._model, self._units)
            parameters, held = self._parameters(), self._held()
        names = [unit.name for unit in self._units]
        traces: list[Trace] = []
        with rollback.afterwards() as snapshot:
            while trials.todo:
                place = trials.todo.pop(0)
                recorder = self.recorder_type(weights, names, parameters, rollback, self._seconds)
                with rollback.trial(forwards[place]):
                    trace = self._trace(forwards[place], recorder, held, rollback)
                repeats = bool(traces) and _outline(trace) == _outline(traces[-1])
                is_better = bool(traces) and _seeds_cudnn(traces[-1]) and (not sizes or sizes[place] >= sizes[0])
                traces[len(traces) - (repeats or is_better) :] = [trace]
                with runtime.interceptor.paused():
                    may_differ = not sizes or snapshot.has_changed() or (recorder.reads_data and not repeats)
                if not runtime.kernels.are_real:
                    trials.todo.clear()
                elif not may_differ:
                    is_quick = runtime.device.asynchronous or _bytes(trace) < _WORTH_REPEATING
                    trials.skip_the_like_of(place, again=place == 0 and is_quick)
                trace.number = trials.number(place)
        for operator in (operator for trace in traces for operator in trace.operators if not self._modelled):
            operator.seconds = max(operator.seconds - self._costs.launch, _LEAST_SHARE * operator.seconds)
        return traces

    def _trace(self, forward: Forward, recorder: Recorder, held: set[UntypedStorage], rollback: Rollback) -> Trace:
        runtime = self._runtime
        tracer = Tracer(runtime.storages, runtime.kernels, recorder)
        with runtime.on(), self._gradients.collecting(), runtime.interceptor.using(tracer):
            with GpuOperators() if self._is_other_gpu else nullcontext():
                loss = forward()
            _check_loss(loss)
            recorder.in_backward = True
            rollback.backward(loss)
            del loss
            with runtime.interceptor.paused():
                return recorder.trace({runtime.storages.find(storage) for storage in held - self._held()})

    def _held(self) -> set[UntypedStorage]:
        return set(map(storage_of, held_tensors(self._model)))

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
        return modelled_seconds(event, self._costs)


def weight_storages(runtime: Runtime, model: nn.Module, units: list[Unit]) -> dict[Value, Storage]:
    """The runtime's weights as a trace's first storages, each with its name and the units that hold it."""
    weights = {value: Storage(value.nbytes, Kind.WEIGHT) for value in runtime.weights}

    def values_of(tensor: Tensor) -> set[Value]:
        return {runtime.storages.value_of(part) for part in inner_tensors(tensor) if is_plain(part)} & weights.keys()

    for name, tensor in (*model.named_buffers(), *model.named_parameters()):
        for value in values_of(tensor):
            weights[value].name = name
    for number, unit in enumerate(units):
        for value in {value for weight in unit.weights for value in values_of(weight)}:
            weights[value].units += (number,)
    return weights


def initialize_lazy_modules(runtime: Runtime, model: nn.Module, forward: Forward) -> None:
    """A lazy module has no weights to plan for until it has seen an input."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        modes = {module: module.training for module in model.modules()}
        with runtime.on(), changing_only(model, runtime, forward), torch.no_grad():
            model.eval()
            forward()
        for module, training in modes.items():
            module.training = training


def _outline(trace: Trace) -> tuple[list[str], list[int]]:
    return [operator.name for operator in trace.operators], [storage.nbytes for storage in trace.storages]


def _seeds_cudnn(trace: Trace) -> bool:
    """Only a first pass does, so no later one would follow its plan."""
    return any(CUDNN_DROPOUT_STATE in operator.name for operator in trace.operators)


def _bytes(trace: Trace) -> int:
    return sum(storage.nbytes for storage in trace.storages)


def _check_loss(loss: object) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise ConfigError(f"The loss is {found}. It must be a tensor of one element: take its mean or its sum.")
    if not loss.requires_grad:
        raise ConfigError("The loss does not depend on any weight that needs a gradient. Check for detach or no_grad.")
