"""Trace a pass that runs in tiles, and beside it the pass that plain training would have run.

A share and a slowdown are measured against plain training, whose operators may be too large to run even once.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, finalize

from torch import Tensor

from ..compat.dispatch import without_modes
from ..compat.tensors import storage_of
from ..residency.graph import Recipe, Value
from ..residency.trace import Operator, Trace
from ..runtime.events import Event
from ..runtime.operators import OperatorInfo, map_tensors, tensors_in
from ..runtime.runtime import Runtime
from ..runtime.storages import Holding
from ..runtime.tiling.deferred import Contents, Deferred, Source
from ..runtime.tiling.sweep import Sweep
from ..runtime.workspace import SWEEP
from .pricing import modelled_seconds
from .recorder import Recorder


class TilingRecorder(Recorder):
    """Its trace holds the untiled one as ``whole``, in which each deferred result counts as a real storage."""

    def __init__(self, runtime: Runtime, *args: Any, on_peak: Callable[[int], None]) -> None:
        super().__init__(*args)
        self._runtime, self._tiler = runtime, runtime.interceptor.tiler
        self._whole = Recorder(*args, on_peak=on_peak)
        self._deferred: WeakKeyDictionary[Contents, Value] = WeakKeyDictionary()
        self._filled: dict[Value, Value] = {}  # for a real storage, the deferred result that it has come to hold
        self._dying: list[Value] = []
        self._dead: set[Value] = set()
        self._held: WeakSet[Source] = WeakSet()  # those that plain training would still have
        self._lasting = set(runtime.weights)
        self._seconds: dict[Sweep, float] = {}
        self._tiler.witness = self

    def operator(self, event: Event) -> None:
        if not self._tiler.is_in_tiles:
            self._catch_up()
            reads, written, made = map(self._in_whole, (event.reads, event.written, event.made))
            recipe = event.recipe and Recipe(self._in_whole(event.recipe.inputs))
            self._whole.operator(replace(event, reads=reads, written=written, made=made, recipe=recipe))
        super().operator(event)
        if event.info.name.startswith(SWEEP):
            self._price(self._operators[-1], event)

    def gradient_ready(self, parameter: int, gradient: Sequence[Value]) -> None:
        self._catch_up()
        self._whole.gradient_ready(parameter, self._in_whole(gradient))
        super().gradient_ready(parameter, gradient)

    def death(self, value: Value) -> None:
        self._dying += self._in_whole([value])
        super().death(value)

    def trace(self) -> Trace:
        self._catch_up()
        self._tiler.witness = None
        return replace(super().trace(), whole=self._whole.trace())

    def untiled(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        with self._runtime.interceptor.paused():
            self._catch_up()
            for contents in (tensor.contents for tensor in tensors_in(result) if isinstance(tensor, Deferred)):
                if contents not in self._deferred:
                    value = self._deferred[contents] = Value(contents.nbytes, Holding())
                    finalize(contents, self._on_collected, value)
            reads, results = self._values_of((*args, *kwargs.values())), self._values_of(result)
            with without_modes():
                args, kwargs, result = map_tensors((args, kwargs, result), Deferred.meta, Deferred)
            event = Event(info, args, kwargs, reads, result, recipe=None if self.in_backward else Recipe(reads))
            event.written, event.made = (results, ()) if info.writes else ((), results)
            event.estimate = self._runtime.kernels.estimates.before(info, args, kwargs)
            self._whole.operator(event)

    def filled(self, contents: Contents) -> None:
        assert contents.elements is not None
        if contents in self._deferred and (real := self._runtime.storages.find(storage_of(contents.elements))):
            self._dying += self._in_whole([real])  # whatever it was written over
            self._filled[real] = self._deferred[contents]

    def held(self, source: Source) -> None:
        if self._runtime.storages.find(source.storage) not in self._lasting:
            self._held.add(source)

    def _price(self, operator: Operator, event: Event) -> None:
        """A sweep that was not timed takes what its operators would take whole, beside the copying of its results."""
        sweep: Sweep = event.args[0]
        if sweep not in self._seconds:
            events = (replace(node.event, made=event.made) for node in sweep.nodes if node.event)
            self._seconds[sweep] = sum(modelled_seconds(each, self._costs) for each in events)
        if self._is_modelled or not (event.estimate and event.estimate.seconds):
            operator.seconds += self._seconds[sweep]
        if self._costs.overlaps:  # Each tile of each node is a view and a kernel.
            operator.host_seconds = 2 * sweep.tiles * len(sweep.nodes) * self._costs.host.operator

    def _on_collected(self, value: Value) -> None:
        if value not in self._filled.values():
            self._dying.append(value)

    def _in_whole(self, values: Sequence[Value]) -> list[Value]:
        return [self._filled.get(value, value) for value in values]

    def _values_of(self, item: Any) -> list[Value]:
        return self._in_whole(list(dict.fromkeys(filter(None, map(self._value_of, tensors_in(item))))))

    def _value_of(self, tensor: Tensor) -> Value | None:
        if isinstance(tensor, Deferred):
            return self._deferred.get(tensor.contents)
        return self._runtime.storages.find(storage_of(tensor))

    def _catch_up(self) -> None:
        """In plain training, a storage that only chains hold would have died."""
        self._whole.in_backward = self.in_backward
        for source in [source for source in self._held if not source.is_shared]:
            self._held.remove(source)
            if value := self._runtime.storages.find(source.storage):
                self._dying += self._in_whole([value])
        while self._dying:
            if (value := self._dying.pop()) not in self._dead:
                self._dead.add(value)
                self._whole.death(value)
