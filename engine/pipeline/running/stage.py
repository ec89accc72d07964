"""One stage's forward and backward of each micro-batch, with or without recomputation. It knows of no other process."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.operators import is_plain
from ...runtime.randomness import generator_state, restore_generators
from ...spec.options import Strategy
from ..layout import Layout
from ..partial.absent import forgetting_activations, refusal, release
from ..partial.counters import changed_among, plain_values
from ..partial.cut import Gradients, Handover, Route, StagePass, backward_from
from ..partial.module_hooks import ModuleHooks
from ..partial.slots import Slot, cudnn_dropouts, slot_names, slots_named, snapshot_of
from ..partial.snapshot import Snapshot
from .batch_norm import DeferredBatchNorm

Forward = Callable[[Any], Any]  # a micro-batch's data -> its loss or score
_SMALL = 64 * 1024  # a buffer up to this size is copied for recomputation even if no analysis saw it change


@dataclass(frozen=True)
class Turn:
    piece: int
    is_forward: bool
    crosses: bool = False  # what it sends passes, on the way, what the next turn receives from that neighbour


@dataclass
class _Kept:
    result: Handover | Tensor
    gradients: Gradients


@dataclass
class _Dropped:
    forward: Forward
    data: Callable[[], Any]
    received: Handover
    before: Snapshot
    numbers: set[int]


class Stage:
    """Construction frees every parameter and buffer of ``model`` that the stage does not use."""

    def __init__(
        self, model: nn.Module, hooks: ModuleHooks, layout: Layout, index: int, strategy: Strategy, device: torch.device
    ) -> None:
        self.index, self.count = index, len(layout.balance)
        self.first, self.last = index == 0, index == self.count - 1
        self._strategy, self._span = strategy, layout.span(index)
        self._modules = list(model.modules())
        positions = {unit: position for position, unit in enumerate(layout.order)}
        skippable = {model.get_submodule(name) for name in layout.skippable}
        self._route = Route(hooks, positions, skippable, device, layout.draws_on_host)
        self._model, self._mutable = model, set(slots_named(model, layout.mutable))
        self._read_earlier = slots_named(model, [n for n, at in layout.first_reads.items() if at < self._span.start])
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if index not in layout.holders[name]:
                release(tensor, f"this batch uses {name} in stage {index}, and those planned for did not")
        self.batch_norm = DeferredBatchNorm(self._modules if strategy.deferred_batch_norm else [], hooks)
        self._reseeds = bool(cudnn_dropouts(self._modules, device))
        self._in_flight: dict[int, _Kept | _Dropped] = {}

    def alternates(self, microbatches: int) -> bool:
        """Whether the schedule is 1F1B, which needs a micro-batch for each stage."""
        return self._strategy.schedule == "1f1b" and microbatches >= self.count

    def turns(self, microbatches: int, *, backward: bool = True) -> list[Turn]:
        """A batch's forwards and backwards, in the order that the schedule asks for them."""
        pieces = range(microbatches)
        if not (backward and self.alternates(microbatches)):
            return [Turn(p, True) for p in pieces] + [Turn(p, False) for p in reversed(pieces) if backward]
        ahead = self.count - self.index
        turns = [Turn(p, True, crosses=p == ahead - 1) for p in pieces[:ahead]]
        for piece in pieces:
            has_next = piece + ahead < microbatches
            turns.append(Turn(piece, False, crosses=has_next))
            if has_next:
                turns.append(Turn(piece + ahead, True, crosses=True))
        return turns

    def recomputes(self, piece: int, microbatches: int) -> bool:
        if self._strategy.checkpoint != "except_last":
            return self._strategy.checkpoint == "always"
        # Dropping activations saves nothing when their backward comes next.
        return piece < microbatches - 1 and not (self.last and self.alternates(microbatches))

    def infer(self, forward: Forward, data: Callable[[], Any], received: Handover) -> Any:
        """A forward that no backward follows."""
        forgetting = forgetting_activations() if torch.is_grad_enabled() else contextlib.nullcontext()
        with self.batch_norm.deferred(), forgetting:
            result, _ = self._run(forward, data, received)
        return result.detached() if isinstance(result, Handover) else result

    def forward(
        self, piece: int, forward: Forward, data: Callable[[], Any], received: Handover, *, recompute: bool
    ) -> Handover | Tensor:
        """The Handover for the next stage, or the loss, detached. ``data`` gives a fresh copy of the micro-batch."""
        if self._reseeds:  # A recomputation sets the generator's state, so the first pass has to as well.
            restore_generators(generator_state(self._route.device), self._route.device)
        if recompute:
            before = self.snapshot(list(self._mutable))
            # On copies, since a layer may overwrite its input.
            with self.batch_norm.deferred(), forgetting_activations():
                result, _ = self._run(forward, data, received.detached(copy=True))
            numbers = set() if self.last else result.differentiable
            self._in_flight[piece] = _Dropped(forward, data, received, before, numbers)
        else:
            with self.batch_norm.deferred():
                result, gradients = self._run(forward, data, received)
            self._in_flight[piece] = _Kept(result, gradients)
        return result.detach() if self.last else result.detached()

    def backward(self, piece: int, gradients: Gradients) -> Gradients:
        """Add to ``.grad``, and return the gradients of what was received. A value that has none is left out."""
        flight = self._in_flight.pop(piece)
        if isinstance(flight, _Kept):
            with self.batch_norm.deferred():  # The model's own checkpoints run their forward again in here.
                return _backward(flight, gradients)
        # The replay must see the buffers and draw the dropout masks of the first pass, and must not update either.
        with flight.before.visited() as return_objects, self.batch_norm.deferred(), torch.enable_grad():
            kept = _Kept(*self._run(flight.forward, flight.data, flight.received))
            if isinstance(kept.result, Handover) and not flight.numbers <= kept.result.values.keys():
                raise refusal("recomputing a micro-batch took another path; strategy.checkpoint=never avoids that")
            return_objects()  # What a backward hook notes in them is real.
            return _backward(kept, gradients)

    def snapshot(self, helpers: list[Slot] | None = None) -> Snapshot:
        def may_change(slot: Slot, tensor: Tensor) -> bool:
            return slot in self._mutable or (is_plain(tensor) and tensor.nbytes <= _SMALL)

        return snapshot_of(self._modules, self._route.device, may_change, helpers)

    def abandon(self) -> None:
        self._in_flight.clear()

    def _run(self, forward: Forward, data: Callable[[], Any], received: Handover) -> tuple[Any, Gradients]:
        read = partial(plain_values, self._read_earlier)
        at_start = read()
        at_cut = dict(at_start)
        stage = StagePass(self._route, self._span, received, on_resume=lambda: at_cut.update(read()))
        result = stage.run(forward, data() if self.first else None)
        # What was changed before the cut, or has been put back, is the same in the earlier stages.
        now = read()
        if changed := [slot for slot in changed_among(at_cut, now) if slot in changed_among(at_start, now)]:
            name = slot_names(self._model, changed)[changed[0]]
            raise refusal(f"this batch changed {name} in stage {self.index}, which an earlier stage reads")
        return result, stage.gradients


def _backward(kept: _Kept, gradients: Gradients) -> Gradients:
    try:
        if isinstance(kept.result, Handover):
            backward_from(kept.result, gradients)
        elif kept.result.requires_grad:
            kept.result.backward()
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        raise refusal(
            "a tensor that one micro-batch needs for backward was overwritten before then; if a later micro-batch "
            "did it, as by updating a buffer, strategy.checkpoint=always avoids that"
        ) from error
    return kept.gradients
