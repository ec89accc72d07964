"""Decide a model's Layout: analyse its dependencies, keep the cuts that are exact, and balance the stages over them."""

import contextlib
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ...batches.batch import Batch
from ...batches.containers import tensors_in
from ...compat.modules import buffer_table, child_names
from ...compat.ownership import storage_key
from ...memory.select import product_name
from ...planning.partition import partition
from ...profiling.cache import recall, remember
from ...profiling.units import Unit
from ...runtime.operators import is_plain
from ...spec.errors import ConfigError, TightfitError
from ...spec.options import MemoryOptions
from ..layout import Layout
from ..partial.absent import refusal, stored_bytes
from ..partial.counters import plain_values
from ..partial.cut import Route
from ..partial.module_hooks import ModuleHooks
from ..partial.slots import Slot, slot_names, snapshot_of
from .dependencies import START, DependencyAnalysis, order_of_use
from .trial import Trial

_PIECES = 4  # micro-batches analysed
_CACHE = "balance"


class Cutter:
    """Finds the cuts. Positions count units in the order of first use; a cut at p lies before unit p."""

    def __init__(
        self,
        model: nn.Module,
        units: Sequence[Unit],
        hooks: ModuleHooks,
        forward: Callable[[Any], Tensor],
        pieces: Sequence[Batch],
        device: torch.device,
        is_shape_only: Callable[[], bool] = lambda: False,
    ) -> None:
        """``is_shape_only``: the model did not fit and runs by its shapes alone, to find the minimum budget."""
        self._is_shape_only = is_shape_only
        self._model, self._units, self._piece, self._device = model, units, pieces[0], device
        self._analysis = DependencyAnalysis(
            inside_units={inner for u in units for outer in u.modules for inner in outer.modules()}
        )
        self._order, entered = self._watch(hooks, forward, pieces)
        self._positions = {unit: position for position, unit in enumerate(self._order)}
        self._names = [units[unit].name for unit in self._order]
        self._entries = sorted(self._positions[unit] for unit in entered)
        self._route = Route(
            hooks, self._positions, self._analysis.pure - self._analysis.impure, device, self._analysis.draws_on_host
        )
        self._trial = Trial(model, self._route, forward, pieces[0], list(self._analysis.helpers))
        self._barred = self._cuts_through_state() | self._cuts_through_helpers()
        candidates = [position for position in self._entries[1:] if position not in self._barred]
        self.cuts = self._trial.sound_cuts(candidates, is_shape_only)

    def layout(self, options: MemoryOptions, stages: int, microbatches: int, param_scale: float, timed: bool) -> Layout:
        """``timed`` asks for the units' times even where the balance needs none."""
        strategy = options.strategy
        if stages > len(self.cuts) + 1:
            raise self._too_few_cuts(stages)
        balance = None if isinstance(strategy.balance, str) else self._checked(list(strategy.balance), stages)
        seconds = self._seconds(options.budget.size is not None) if timed or strategy.balance == "time" else None
        if balance is None:
            in_flight = min(microbatches, stages) if strategy.schedule == "1f1b" else microbatches
            sizes = self._sizes(param_scale, in_flight if strategy.checkpoint == "never" else 1)
            balance = self._balanced(seconds if seconds and strategy.balance == "time" else sizes, stages)
        modules = {module: name for name, module in self._model.named_modules()}
        slots = slot_names(self._model, [*self._analysis.overwritten, *self._analysis.helpers])
        return Layout(
            self._order,
            self._names,
            balance,
            self._holders(balance),
            [modules[module] for module in self._route.skippable],
            sorted(slots.values()),
            self._first_reads(),
            self._analysis.draws_on_host,
            seconds,
            self._ordinary_peak(param_scale, microbatches > 1),
        )

    def _watch(self, hooks: ModuleHooks, forward: Callable[[Any], Tensor], pieces: Sequence[Batch]) -> tuple[list, set]:
        """The order of the units, and those at whose call a training pass can be cut."""
        model, analysis = self._model, self._analysis

        def watch(piece: Batch) -> None:
            data = piece.to(self._device).clone().data
            analysis.watch(model, hooks, lambda: forward(data))

        with snapshot_of(list(model.modules()), self._device).visited():
            # At least two, so that state carried from one pass to the next shows.
            for piece in pieces[:_PIECES] if len(pieces) > 1 else [*pieces, *pieces]:
                watch(piece)
            training = list(analysis.orders)
            # Validation may use other weights. A model that is never validated need not run in eval mode at all.
            with torch.no_grad(), contextlib.suppress(Exception):
                model.eval()
                watch(pieces[0])
            model.train()  # the snapshot restores the flags, but not what else a module does when its mode changes
        order = order_of_use(len(self._units), analysis.orders) or order_of_use(len(self._units), training)
        if order is None:
            raise refusal("the order of its layers depends on the data, as in a recursion over trees")
        return order, {unit for seen in training for unit in seen}

    def _at(self, segments: set[int]) -> list[int]:
        return sorted(0 if segment == START else self._positions[segment] for segment in segments)

    def _cuts_through_state(self) -> dict[int, str]:
        """Cuts with a reader of some changing state on one side and its writer on the other, and the state's name."""
        barred: dict[int, str] = {}
        for slot, name in slot_names(self._model, [*self._analysis.overwritten, *self._analysis.replaced]).items():
            readers, writers = self._at(self._analysis.users[slot]), self._at(self._analysis.replaced[slot])
            if slot in self._analysis.overwritten:
                writers = sorted(writers + readers)
            if readers and writers:
                barred |= dict.fromkeys(range(readers[0] + 1, writers[-1] + 1), name)
        counters = self._analysis.counters
        for slot, name in slot_names(self._model, list(counters.writers)).items():
            if readers := self._at(counters.readers[slot]):
                barred |= dict.fromkeys(range(readers[0] + 1, self._at(counters.writers[slot])[-1] + 1), name)
        # Two parameters over the same memory are updated through both, which no sum of gradients reproduces.
        twins: dict[tuple, list[int]] = {}
        for name, weight in self._model.named_parameters():
            if is_plain(weight) and weight.numel():
                key, places = (storage_key(weight), weight.storage_offset()), self._places(weight, weight)
                if earlier := twins.get(key):
                    barred |= dict.fromkeys(range(min(earlier + places) + 1, max(earlier + places) + 1), name)
                twins[key] = (earlier or []) + places
        return barred

    def _cuts_through_helpers(self) -> dict[int, str]:
        """A look-up of a helper object may be only to log into it, so a trial tells whether its contents matter."""
        counters, suspects = self._analysis.counters, []
        barred: dict[int, str] = {}
        holders: dict[int, list[Slot]] = defaultdict(list)
        for module, name in self._analysis.helpers:
            holders[id(vars(module).get(name))].append((module, name))
        for slots in holders.values():
            readers = self._at({segment for slot in slots for segment in counters.readers[slot]})
            # A helper with no known writers changed in the first pass only, so any of its readers may have written.
            writers = self._at({segment for slot in slots for segment in counters.inner_writers[slot]}) or readers
            if readers and readers[0] < writers[-1]:
                suspects += slots
                name = min(slot_names(self._model, slots).values())
                barred |= dict.fromkeys(range(readers[0] + 1, writers[-1] + 1), name)
        return barred if suspects and self._trial.depends_on(suspects) else {}

    def _first_reads(self) -> dict[str, int]:
        """Of the plain values that a pass could write later, as one that changes every hundred steps is."""
        read_at = {
            slot: self._at(segments)[0] for slot, segments in self._analysis.counters.readers.items() if segments
        }
        first: dict[object, Slot] = {}
        for slot in sorted(read_at, key=read_at.__getitem__):
            if slot not in self._analysis.helpers and (values := plain_values([slot])):
                # A helper that many modules hold is listed under one name.
                first.setdefault(slot if slot in values else id(vars(slot[0])[slot[1]]), slot)
        names = slot_names(self._model, list(first.values()))
        return {name: read_at[slot] for slot, name in names.items()}

    def _too_few_cuts(self, stages: int) -> TightfitError:
        if self.cuts:
            most = len(self.cuts) + 1
            return ConfigError(f"stages={stages} is more than the {most} that this model can be cut into. Lower it.")
        if self._barred:
            name = next(iter(self._barred.values()))
            return refusal(f"{name} changes in its forward, and may be used on both sides of any cut")
        return refusal("it does not call two modules with weights one after the other")

    def _checked(self, balance: list[int], stages: int) -> list[int]:
        given = f"strategy.balance={str(balance).replace(' ', '')}"
        if len(balance) != stages or min(balance) < 1:
            raise ConfigError(f"{given} must have one count above zero for each of the {stages} stages.")
        if sum(balance) != len(self._names) and isinstance(self._model, nn.Sequential):
            balance = self._from_layers(self._model, balance)
        if sum(balance) != len(self._names):
            raise ConfigError(
                f"{given} adds up to {sum(balance)}, but the model has {len(self._names)} units, from "
                f"{self._names[0]} to {self._names[-1]}. Make it add up to that, or use strategy.balance=time."
            )
        for start, stop in list(pairwise(accumulate(balance))):
            # A stage begins at the first of its units that the model calls.
            if next((position for position in self._entries if start <= position < stop), None) not in self.cuts:
                raise ConfigError(
                    f"{given} makes a stage that cannot begin where it does. Stages can begin after these counts of "
                    f"units: {self.cuts}. Choose among them, or use strategy.balance=time."
                )
        return balance

    def _from_layers(self, model: nn.Sequential, balance: list[int]) -> list[int]:
        """Read a balance that counts an nn.Sequential's own layers, as `balance_by_time` returns it."""
        if sum(balance) != len(model):
            return balance
        layers = child_names(model)
        blocks = [layers[start:stop] for start, stop in pairwise([0, *accumulate(balance)])]
        return [sum(name.partition(".")[0] in block for name in self._names) for block in blocks]

    def _seconds(self, has_budget: bool) -> list[float] | None:
        """Measured once and remembered, so that the same job is cut in the same place every time it runs.

        The cut decides which process draws each dropout mask and how much memory each needs. If noise could move it,
        a run would not repeat, and the budget that a refusal names might not be enough for the next try.
        """
        device = product_name(self._device), torch.get_num_threads()
        weights = [(name, p.shape, p.dtype, p.requires_grad) for name, p in self._model.named_parameters()]
        shapes = [tensor.shape for tensor in tensors_in(self._piece.data)]
        identity = (
            torch.__version__,
            device,
            weights,
            shapes,
            self.cuts,
            sorted(self._analysis.activation_bytes.items()),
        )
        stretches = recall(_CACHE, identity, partial(_times, len(self.cuts) + 1))
        if stretches is None:
            # A model that cannot be timed within its budget is cut by size. The minimum that the refusal then
            # names holds for that cut, so the next try must make it too.
            untimed = self._is_shape_only() or (has_budget and recall(_CACHE, ("untimed", identity), list) is not None)
            stretches = [] if untimed else self._trial.seconds(self.cuts)
            if untimed or self._is_shape_only():
                remember(_CACHE, ("untimed", identity), [])
                return None
            remember(_CACHE, identity, stretches)
        starts = dict(zip([0, *self.cuts], stretches, strict=True))
        return [starts.get(position, 0.0) for position in range(len(self._order))]

    def _ordinary_peak(self, param_scale: float, accumulates: bool) -> int:
        """What the whole model's tensors take in one process, at the least: operators' workspace is left out."""
        model, activations = self._model, sum(self._analysis.activation_bytes.values())
        trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
        persistent = sum(map(stored_bytes, (*model.parameters(), *model.buffers()))) + trained * (param_scale - 2)
        return int(persistent + (trained + activations if accumulates else max(trained, activations)))

    def _sizes(self, param_scale: float, in_flight: int) -> list[float]:
        sizes = [0.0] * len(self._order)
        for segment, size in self._analysis.activation_bytes.items():
            sizes[self._at({segment})[0]] += size * in_flight
        for weight in self._model.parameters():
            places = self._places(weight, weight)
            # A weight that is used all along is held by every stage, wherever the cuts are.
            for position in places if len(places) <= 2 else ():
                sizes[position] += stored_bytes(weight) * (param_scale if weight.requires_grad else 1)
        return sizes

    def _balanced(self, costs: list[float], stages: int) -> list[int]:
        edges = [0, *self.cuts, len(costs)]
        lengths = partition([sum(costs[start:stop]) for start, stop in pairwise(edges)], stages)
        return [edges[stop] - edges[start] for start, stop in pairwise([0, *accumulate(lengths)])]

    def _places(self, key: Tensor | Slot, tensor: Tensor) -> list[int]:
        """The positions that use a weight or buffer; for one that none did, that of the unit which holds it."""
        writers = self._at(self._analysis.replaced.get(key, set())) if isinstance(key, tuple) else []
        places = writers[-1:] + self._at(self._analysis.users[key])
        if places:
            return places
        units = (self._units[unit] for unit in self._order)
        holding = (p for p, unit in enumerate(units) if any(tensor is t for t in (*unit.weights, *unit.buffers)))
        return [next(holding, 0)]

    def _holders(self, balance: list[int]) -> dict[str, list[int]]:
        ends = list(accumulate(balance))
        slots = {name: slot for slot, name in slot_names(self._model).items()}
        places = {name: self._places(weight, weight) for name, weight in self._model.named_parameters()}
        places |= {name: self._places(slots[name], buffer) for name, buffer in self._model.named_buffers()}
        # A buffer that the first pass creates decides a branch that every later stage retraces.
        for slot, name in slot_names(self._model, list(self._analysis.replaced)).items():
            if buffer_table(slot[0]).get(slot[1], 0) is None:
                places[name] = [self._at(self._analysis.replaced[slot])[-1], *range(len(self._order))]
        return {name: list(dict.fromkeys(bisect_right(ends, p) for p in found)) for name, found in places.items()}


def _times(count: int, stored: Any) -> list[float] | None:
    seconds = [float(value) for value in stored]
    return seconds if len(seconds) == count and all(0 <= value < math.inf for value in seconds) else None
