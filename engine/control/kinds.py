"""What is known of the passes that run the same operators (a *kind*), and how one of them is traced.

A pass is a forward and its backward. In a *driven* pass the controller runs backward and the update itself, as under
``launch`` and ``fitted.step``. Otherwise the script does, and ``.grad`` is left to PyTorch: a pass that adds to
gradients then runs other operators than one that makes them, and is of another kind.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from itertools import chain

from torch import Tensor
from torch.optim import Optimizer

from ..compat.tensors import inner_tensors
from ..planning.costs import Costs
from ..planning.step import StepShape, gradient_ready_positions
from ..profiling.recorder import Recorder
from ..profiling.units import Unit, find_regions, find_units
from ..profiling.untiled import TilingRecorder
from ..residency.graph import Value
from ..residency.trace import Kind, Parameter, Storage, Trace
from ..runtime.follower import Follower
from ..runtime.gradients import Gradients
from ..runtime.operators import is_plain
from ..runtime.reducer import Reducer
from ..runtime.runtime import Runtime
from ..runtime.tiling.rule import ChainFinder, Rule
from ..spec.options import MemoryOptions
from .decision import Decision
from .tensors import TensorRegistry

# Of a timed call on a GPU, the kernel is taken to have had at least this share, and the launch the rest.
_LEAST_SHARE = 0.15


@dataclass(frozen=True)
class Drive:
    """How the controller takes a step itself."""

    gradients: Gradients
    optimizer: Optimizer
    shape: StepShape
    reducer: Reducer | None
    whole_peak: int | None  # the peak that a share refers to, if the model is a part of a larger one
    name: str


@dataclass
class PassKind:
    key: Hashable
    entry: Hashable  # its first module, or its loss function
    size: float  # of the traced pass's inputs
    is_driven: bool
    rule: Rule | ChainFinder | None  # of the row-wise chains that run in tiles
    layout: tuple[list[int], list[bool]] = ([], [])  # the registry's, when it was traced
    trained: list[int] = field(default_factory=list)  # the registry's index of each parameter of a trace
    summed: list[int] = field(default_factory=list)  # the same, of each gradient that a trace has after its weights
    traces: list[Trace] = field(default_factory=list)
    earlier: "PassKind | None" = None  # the kind with the same key that this one replaces, until it is decided
    calls: int = 0  # of modules
    misses: int = 0  # passes in a row that left the plan
    patience: int = 2  # how many may, before another is traced. It doubles, since a model may never repeat itself.
    needs_trace: bool = False
    is_decided: bool = False
    decision: Decision | None = None
    follower: Follower | None = None
    is_placed: bool = False  # whether the tensors have been where the plan wants them
    named: list[Value] = field(default_factory=list)  # a trace's first storages, in the pass under way

    def __getstate__(self) -> dict[str, object]:
        """A dry run hands on what it has learnt, and none of its own process's tensors."""
        return vars(self) | {"earlier": None, "follower": None, "named": []}

    @property
    def moves_nothing(self) -> bool:
        """Whether its passes would run the same with the runtime bypassed."""
        plan = self.decision and self.decision.plan
        return bool(plan and plan.is_empty and not (plan.step_in_backward or self.needs_trace))


class Recording:
    """Makes the recorders of one kind's passes, which all name the same weights."""

    def __init__(
        self,
        runtime: Runtime,
        tensors: TensorRegistry,
        options: MemoryOptions,
        costs: Costs,
        kind: PassKind,
        drive: Drive | None,
    ) -> None:
        """Call with the runtime paused."""
        self._runtime, self.kind, self._costs = runtime, kind, costs
        self._is_modelled = options.hardware.is_other_gpu
        tensors.adopt()
        units = find_regions(tensors.model) if options.strategy.name == "region" else find_units(tensors.model)
        self._units, self._storages = [unit.name for unit in units], _weight_storages(runtime, tensors, units)
        kind.layout = tensors.layout
        kind.trained = tensors.indices_of(drive.gradients.weights) if drive else tensors.stepping_order()
        places = {value: place for place, value in enumerate(self._storages)}
        self._parameters = []
        for number, index in enumerate(kind.trained):
            weight = tensors.parameters[index]
            value, states = runtime.storages.value_of(weight), drive.gradients.state_sizes(weight) if drive else ()
            self._parameters.append(Parameter(places[value], weight.nbytes, states))
            if not drive and (gradient := tensors.gradient(index)) is not None and gradient not in self._storages:
                storage = replace(self._storages[value], nbytes=gradient.nbytes, kind=Kind.GRADIENT, owner=number)
                self._storages[gradient] = storage
                kind.summed.append(index)

    def recorder(self, on_peak: Callable[[int], None], is_dry_run: bool) -> Recorder:
        """The tiler must follow the kind's rule by now."""
        arguments = self._storages, self._units, self._parameters, self._costs, self._is_modelled
        rule = self.kind.rule
        if isinstance(rule, ChainFinder) and rule.share:
            return TilingRecorder(self._runtime, *arguments, on_peak=lambda n: on_peak(rule.note_peak(n)))
        # A driven pass that only finds the chains must still show whether the budget will do, before its update.
        if isinstance(rule, Rule) or (rule and self.kind.is_driven and not is_dry_run):
            return TilingRecorder(self._runtime, *arguments, on_peak=on_peak)
        return Recorder(*arguments, on_peak=on_peak)

    def finish(self, recorder: Recorder) -> Trace:
        """Call with the runtime paused."""
        trace, rule = recorder.trace(), self.kind.rule
        if isinstance(rule, ChainFinder) and not rule.has_deferred:
            trace.whole = None
        for each in filter(None, (trace, trace.whole)):
            if self.kind.is_driven:
                _free_ready_gradients(each)
            for index, storage in enumerate(each.storages):
                if storage.owner is not None and not each.touches[index]:
                    # The last step's gradient, which the script clears on its way. It leaves first, unplanned.
                    each.storages[index] = Storage(0, Kind.INPUT)
        for operator in trace.operators if not self._is_modelled else ():
            operator.seconds = max(operator.seconds - self._costs.launch, _LEAST_SHARE * operator.seconds)
        return trace


def _weight_storages(runtime: Runtime, tensors: TensorRegistry, units: list[Unit]) -> dict[Value, Storage]:
    """The runtime's weights as a trace's first storages, each with its name and the units that hold it."""
    weights = {value: Storage(value.nbytes, Kind.WEIGHT) for value in runtime.weights}

    def values_of(tensor: Tensor) -> set[Value]:
        return {runtime.storages.value_of(part) for part in inner_tensors(tensor) if is_plain(part)} & weights.keys()

    for name, tensor in (*tensors.model.named_buffers(), *tensors.model.named_parameters()):
        for value in values_of(tensor):
            weights[value].name = name
    for number, unit in enumerate(units):
        for value in {value for weight in unit.weights for value in values_of(weight)}:
            weights[value].units += (number,)
    return weights


def _free_ready_gradients(trace: Trace) -> None:
    """Mark gradients as freed in the trace. The traced pass kept them, but a plan chooses how long they live."""
    positions = chain.from_iterable(gradient_ready_positions(trace).values())
    ready = {index for position in positions for index in trace.operators[position].reads}
    freed = {index for operator in trace.operators for index in operator.frees}
    for index in sorted(ready - freed):
        if trace.storages[index].kind is Kind.GRADIENT:
            trace.operators[trace.touches[index][-1]].frees += (index,)
