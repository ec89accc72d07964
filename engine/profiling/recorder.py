"""Write down a pass as it runs under the runtime, as a trace for the planners."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ..compat.autograd import next_node_number, running_node_number
from ..compat.dispatch_hooks import HIDDEN_VIEWS
from ..planning.costs import Costs
from ..residency.graph import Value
from ..residency.trace import GRADIENT_READY, Kind, Operator, Parameter, Storage, Trace
from ..runtime.estimates import Estimate
from ..runtime.events import Event
from .pricing import modelled_seconds


class Recorder:
    """An operator belongs to the unit whose weight was read last; in backward, to the unit that it differentiates."""

    def __init__(
        self,
        weights: dict[Value, Storage],
        units: list[str],
        parameters: list[Parameter],
        costs: Costs,
        is_modelled: bool,
        *,
        on_peak: Callable[[int], None] = lambda nbytes: None,
    ) -> None:
        """If ``is_modelled``, times come from operators' arithmetic and ``costs``, and not from the clock.

        ``on_peak`` is told the bytes that are alive, resident or not, whenever they are the most so far.
        """
        self._indices = {value: index for index, value in enumerate(weights)}
        self._values = list(weights)
        self._storages = [replace(storage) for storage in weights.values()]
        self._units, self._parameters, self._weights = units, parameters, len(weights)
        self._costs, self._is_modelled, self._on_peak = costs, is_modelled, on_peak
        self._alive = self._peak = sum(value.nbytes for value in weights if value.live)
        on_peak(self._peak)
        self._operators: list[Operator] = []
        self._timed: list[tuple[Operator, Estimate]] = []
        self._made: set[Value] = set()
        self._unit = -1
        self._visited: dict[int, None] = {}
        self._sequence_numbers: list[int] = []  # of autograd, at each forward operator
        self._node: int | None = None  # that backward ran last
        self._is_half = False
        self._views = 0
        self.in_backward = False
        self._reads_data = self._reads_activations = False

    def escape(self) -> None:
        """Python has seen a tensor's values."""
        self._reads_data = True
        self._reads_activations |= self.in_backward or len(self._visited) > 1

    def operator(self, event: Event) -> None:
        if event.info.name in HIDDEN_VIEWS:
            self._views += 1
            return
        reads = self._name(event.reads)
        self._made.update(event.made)
        self._locate(reads)
        operator = Operator(
            event.info.name,
            reads=reads,
            writes=self._name((*event.written, *event.side_effects)),
            side_effects=self._name(event.side_effects),
            makes=self._name(event.made),
            needs=self._name(event.recipe.inputs) if event.recipe else None,
            packing=event.packing,
            views=self._views,
            is_opaque=event.info.may_write_unseen,
            waits=event.info.reads_data,
            unit=self._unit,
            backward=self.in_backward,
        )
        self._views = 0
        if event.info.reads_data:
            self.escape()
        self._is_half |= getattr(event.result, "dtype", None) in (torch.float16, torch.bfloat16)
        if event.estimate:
            operator.workspace, operator.workspace_bound = event.estimate.workspace, event.estimate.workspace_bound
            if self._is_modelled or event.estimate.seconds is None:
                operator.seconds = modelled_seconds(event, self._costs)
            else:
                self._timed.append((operator, event.estimate))
        self._operators.append(operator)
        if self._alive > self._peak:
            self._peak = self._alive
            self._on_peak(self._peak)

    def gradient_ready(self, parameter: int, gradient: Sequence[Value]) -> None:
        reads = self._name(gradient)
        for index in reads:
            if self._storages[index].kind is Kind.ACTIVATION:
                self._storages[index].kind = Kind.GRADIENT
        self._operators.append(
            Operator(GRADIENT_READY, reads, host_seconds=0.0, unit=self._unit, backward=True, parameter=parameter)
        )
        self._sequence_numbers += [] if self.in_backward else [next_node_number()]

    def death(self, value: Value) -> None:
        if value in self._indices and self._operators:
            self._operators[-1].frees += (self._indices[value],)
            self._alive -= value.nbytes

    def trace(self) -> Trace:
        """Units are numbered in the order of their first use, and those never used come last."""
        order = [*self._visited, *(unit for unit in range(len(self._units)) if unit not in self._visited)]
        number = {unit: place for place, unit in enumerate(order)}
        for operator in self._operators:
            operator.unit = number.get(operator.unit, 0)
        for value, storage in zip(self._values, self._storages, strict=True):
            storage.units = tuple(sorted(number[unit] for unit in storage.units))
            storage.nbytes, storage.pinned = value.nbytes, value.payload.exposed
        # A buffer that the model has replaced, or a gradient that the script has cleared, is not the plan's to move.
        read = {index for operator in self._operators for index in operator.reads}
        for index in (index for index, value in enumerate(self._values[: self._weights]) if not value.live):
            self._storages[index] = Storage(self._storages[index].nbytes if index in read else 0, Kind.INPUT)
        # The least time among the calls of one shape leaves out first-call costs and other programs' turns.
        for operator, estimate in self._timed:
            operator.seconds = estimate.seconds or 0.0
        units = [self._units[unit] for unit in order]
        trace = Trace(self._storages, self._operators, units, self._parameters, is_half=self._is_half)
        trace.reads_data, trace.reads_activations = self._reads_data, self._reads_activations
        return trace

    def _name(self, values: Sequence[Value]) -> tuple[int, ...]:
        for value in values:
            if value not in self._indices:
                self._indices[value] = len(self._storages)
                self._values.append(value)
                self._alive += value.nbytes
                self._storages.append(Storage(value.nbytes, Kind.ACTIVATION if value in self._made else Kind.INPUT))
        return tuple(self._indices[value] for value in values)

    def _locate(self, reads: tuple[int, ...]) -> None:
        holders = next((units for index in reads if (units := self._storages[index].units)), None)
        if self.in_backward:
            node, before = running_node_number(), self._node
            self._node = node
            if node is not None and node == before:  # A compiled graph is one node, which may span many units.
                self._unit = holders[-1] if holders and self._unit not in holders else self._unit
                return
            position = len(self._operators) if node is None else bisect_right(self._sequence_numbers, node)
            if position < len(self._sequence_numbers):
                self._unit = self._operators[position].unit
            return
        self._sequence_numbers.append(next_node_number())
        if holders and self._unit not in holders:
            self._unit = next((unit for unit in holders if unit not in self._visited), holders[-1])
            self._visited[self._unit] = None
            for earlier in reversed(self._operators):  # Compiled code allocates a kernel's outputs just before it.
                if earlier.name != "aten.empty_strided.default" or set(earlier.makes).isdisjoint(reads):
                    break
                earlier.unit = self._unit
