"""Watch whole forward passes, to learn the order of a model's units and what is used between one and the next.

A unit's *segment* runs from its first call to the first call of another unit that has not run yet.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from ...batches.containers import tensors_in
from ...compat.ownership import base_of
from ...compat.tensors import storage_of, version_of
from ...profiling.attributes import Attributes
from ..partial.absent import forgetting_activations, reads_values, refusal
from ..partial.counters import Counters, CounterWatch
from ..partial.live import Numbering
from ..partial.module_hooks import ModuleHooks, Watcher
from ..partial.slots import Slot, helper_slots, inside, state_tensors
from .purity import PurityCheck, host_random_state

START = -1  # the segment before any unit
_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


@dataclass
class DependencyAnalysis:
    """What all watched passes showed. Units and segments go by their index in the list of units."""

    orders: list[list[int]] = field(default_factory=list)
    users: dict[Tensor | Slot, set[int]] = field(default_factory=lambda: defaultdict(set))  # parameter or slot
    overwritten: set[Slot] = field(default_factory=set)
    helpers: set[Slot] = field(default_factory=set)  # objects inside which something changed
    replaced: dict[Slot, set[int]] = field(default_factory=lambda: defaultdict(set))
    counters: Counters = field(default_factory=Counters)
    activation_bytes: dict[int, int] = field(default_factory=dict)
    inside_units: set[nn.Module] = field(default_factory=set)
    impure: set[nn.Module] = field(default_factory=set)
    pure: set[nn.Module] = field(default_factory=set)
    draws_on_host: bool = False

    def watch(self, model: nn.Module, hooks: ModuleHooks, forward: Callable[[], Any]) -> None:
        watcher = _AnalysisPass(self, model)
        random = host_random_state()
        with forgetting_activations(watcher.note_saved), watcher.counters.reads_seen(), hooks.watched_by(watcher):
            forward()
        watcher.finish()
        self.draws_on_host |= random != host_random_state()


class _AnalysisPass(Watcher):
    def __init__(self, analysis: DependencyAnalysis, model: nn.Module) -> None:
        super().__init__()
        self._analysis, self._modules = analysis, list(model.modules())
        self._order: list[int] = []
        self._segment = START
        self._numbering = Numbering()
        self._saved: dict[int, dict[StorageWeakRef, int]] = defaultdict(dict)
        self._weights = {weight: (name, version_of(weight)) for name, weight in model.named_parameters()}
        self._state = state_tensors(self._modules)
        # The first pass may only be filling in a helper with what its constructor did not know.
        parents = [module for module in self._modules if module not in analysis.inside_units] if analysis.orders else []
        self.counters = CounterWatch(
            analysis.counters, self._modules, list(analysis.helpers), helper_slots(parents), START
        )
        self._initial = {slot: (tensor, tensor.detach().clone()) for slot, tensor in self._state.items()}
        helpers = {slot: id(vars(slot[0])[slot[1]]) for slot in helper_slots(self._modules)}
        # Many modules may hold one helper, as with a Hugging Face config.
        walks = {key: inside([slot], self._modules) for key, slot in {k: s for s, k in helpers.items()}.items()}
        self._inside = {slot: walks[key] for slot, key in helpers.items()}
        self._objects = Attributes({id(o): o for objects, _ in self._inside.values() for o in objects}.values())
        inner = {tensor for _, tensors in self._inside.values() for tensor in tensors}
        self._inner = {tensor: tensor.detach().clone() for tensor in inner}
        self._slots: dict[Tensor, list[Slot]] = defaultdict(list)
        for slot, tensor in self._state.items():
            self._slots[tensor].append(slot)

    def on_function(self, func: Any, args: tuple, kwargs: dict) -> Any:
        if func in _DIFFERENTIATING:
            raise refusal("it differentiates inside its own forward, and a gradient cannot be asked for across a cut")
        if reads_values(func):
            self._use(tensors_in((args, kwargs)))
        result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            if tensor not in self._weights and tensor not in self._slots and self._numbering.number(tensor) is None:
                self._numbering.add(tensor)
        return result

    def on_entry(self, unit: int) -> None:
        if unit not in self._order:
            self._end_segment(unit)
            self._order.append(unit)
            self._segment = unit

    def on_unit(self, unit: int, module: nn.Module, forward: Callable, args: tuple, kwargs: dict) -> Any:
        with self.paused():
            # All of them: another batch may be routed to an expert that this one leaves idle.
            self._use([*module.parameters(), *module.buffers()])
            check = PurityCheck(module, (args, kwargs), self._numbering)
        output = forward(*args, **kwargs)
        with self.paused():
            (self._analysis.pure if check.passed(output) else self._analysis.impure).add(module)
        return output

    def note_saved(self, tensor: Tensor) -> None:
        with self.paused():
            base = base_of(tensor)
            if tensor.layout == torch.strided and base not in self._weights and base not in self._slots:
                self._saved[self._segment][StorageWeakRef(storage_of(tensor))] = base.nbytes

    def finish(self) -> None:
        analysis = self._analysis
        self._end_segment(START)
        analysis.orders.append(self._order)
        analysis.overwritten |= {slot for slot, (tensor, before) in self._initial.items() if _differs(tensor, before)}
        changed = {*self._objects.changed(), *(id(now) for now, before in self._inner.items() if _differs(now, before))}
        analysis.helpers |= {slot for slot, parts in self._inside.items() if changed & set(map(id, chain(*parts)))}
        for segment, sizes in self._saved.items():
            analysis.activation_bytes[segment] = max(analysis.activation_bytes.get(segment, 0), sum(sizes.values()))
        for weight, (name, version) in self._weights.items():
            if version_of(weight) != version:
                raise refusal(f"its forward writes to the parameter {name}, which earlier micro-batches still need")

    def _use(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            for key in [tensor] if tensor in self._weights else self._slots.get(tensor, ()):
                self._analysis.users[key].add(self._segment)

    def _end_segment(self, following: int) -> None:
        state = state_tensors(self._modules)
        for slot, tensor in state.items():
            if self._state.get(slot) is not tensor:
                self._analysis.replaced[slot].add(self._segment)
        self._state = state
        self.counters.end_segment(following)


def _differs(now: Tensor, before: Tensor) -> bool:
    if now.layout != torch.strided or now.is_meta:
        return False
    return now.shape != before.shape or not bool(((now == before) | ((now != now) & (before != before))).all())


def order_of_use(count: int, orders: Sequence[Sequence[int]]) -> list[int] | None:
    """One order of ``count`` units that agrees with all those seen, and otherwise with their definition."""
    earlier: list[set[int]] = [set() for _ in range(count)]
    for order in orders:
        for first, second in pairwise(order):
            earlier[second].add(first)
    ready, merged = [unit for unit in range(count) if not earlier[unit]], []
    while ready:
        merged.append(heapq.heappop(ready))
        for unit, waiting in enumerate(earlier):
            if merged[-1] in waiting:
                waiting.remove(merged[-1])
                if not waiting:
                    heapq.heappush(ready, unit)
    return merged if len(merged) == count else None
