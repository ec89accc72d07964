"""Run one stage's part of an unedited forward pass.

Nothing is traced. Every stage calls the model from the top:

    1. retrace   calls that earlier stages made return at once, from the tape, with empty stand-ins for tensors
                 that are dead by the cut and the received values for those that are not;
    2. compute   from the stage's first unit on, calls run, and are added to the tape;
    3. stop      at the first unit of a later stage, the tape and the live tensors are handed on.

Invariant: after step 1 the model's Python state is what it was at the cut, and it holds no usable stand-in.
"""

import random
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy.random
import torch
from torch import Tensor, nn

from ...batches.containers import tensors_in
from ...compat.graph import gradient_hooks, is_checkpoint_anchor
from ...compat.ownership import storage_key
from ...compat.tensors import version_of
from ...spec.errors import TightfitError
from . import tape
from .absent import forbid, refusal
from .live import Numbering
from .module_hooks import ModuleHooks, Watcher

Gradients = dict[int, Tensor]


@dataclass
class Handover:
    """What crosses a cut, for one micro-batch."""

    events: list[tape.Event] = field(default_factory=list)
    values: dict[int, Tensor] = field(default_factory=dict)
    differentiable: set[int] = field(default_factory=set)
    aliases: list[list[int]] = field(default_factory=list)  # values that shared memory before they were copied

    def detached(self, *, copy: bool = False) -> "Handover":
        return replace(self, values={n: t.detach().clone() if copy else t.detach() for n, t in self.values.items()})

    def stand_in_gradients(self) -> Gradients:
        return {number: torch.zeros_like(self.values[number]) for number in self.differentiable}


@dataclass(frozen=True)
class Route:
    """How a model is walked: the same for all of its stages."""

    hooks: ModuleHooks
    positions: Mapping[int, int]  # each unit's place in the order of first use
    skippable: Collection[nn.Module]  # modules whose call does nothing but return a value
    device: torch.device
    draws_on_host: bool = False  # the forward uses Python's or NumPy's generator


class _Stop(BaseException):
    """Not an Exception, so that the model's own handlers let it through."""


class _Inlet(torch.autograd.Function):
    """Gives a received tensor a history, without a copy. A leaf could not be overwritten by an in-place ReLU."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, hidden: list[Tensor], gradients: Gradients, number: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.target = gradients, number
        return hidden[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None, None, None]:
        gradients, number = ctx.target
        if gradient is not None:
            gradients[number] = gradient
        return None, None, None, None


class StagePass(Watcher):
    """The units at ``span`` of one micro-batch. ``span.stop`` is past every position on the last stage."""

    def __init__(self, route: Route, span: range, received: Handover, *, on_resume: Callable[[], None] | None = None):
        super().__init__()
        self.gradients: Gradients = {}  # of the received values, filled by backward
        self._route, self._span, self._on_resume = route, span, on_resume
        self._last = span.stop >= len(route.positions)
        self._received = received.detached()
        self._events = list(received.events)
        self._cursor: int | None = 0  # None once the retracing is over
        self._numbering = Numbering()
        self._stand_ins: list[int] = []
        self._inlets: dict[int, Any] = {}
        self._used_earlier: set[int] = set()  # received values that a call before the cut computed with
        self._hooks: list[Any] = []  # the table of hooks of each of those
        self._aliases: list[dict[int, tuple[Tensor, int]]] = []
        self._handover: Handover | None = None

    def run(self, forward: Callable[[Any], Any], piece: Any) -> Any:
        """Return the Handover for the next stage, or on the last stage what ``forward`` returns.

        Only the first stage's ``piece`` is read: random augmentation makes each process's copy of a batch differ.
        """
        if self._span.start == 0:
            self._resume()
        with self._route.hooks.watched_by(self):
            try:
                with self.paused():
                    piece = self._event(tape.BATCH, lambda: piece, ())
                    if self._route.draws_on_host:  # every stage must retrace the same draws
                        seed = self._event("a seed", lambda: random.getrandbits(32), ())
                        random.seed(seed)
                        numpy.random.seed(seed)
                result = forward(piece)
                with self.paused():
                    self._resume()
                    if not self._last:  # this micro-batch called none of the later units
                        self._stop()
            except _Stop:
                result, self._handover = self._handover, None
        self._aliases.clear()
        if any(self._hooks):
            raise refusal("it hooks a tensor after a cut, where a part of that tensor's gradient comes from before it")
        return result

    def on_function(self, func: Any, args: tuple, kwargs: dict) -> Any:
        name = getattr(func, "__name__", "")
        return self._event(name, lambda: func(*args, **kwargs), (*args, *kwargs.values()), torch_function=True)

    def on_unit(self, unit: int, module: nn.Module, forward: Callable, args: tuple, kwargs: dict) -> Any:
        if module not in self._route.skippable:
            return forward(*args, **kwargs)
        with self.paused():
            return self._event(type(module).__name__, lambda: forward(*args, **kwargs), (*args, *kwargs.values()))

    def on_entry(self, unit: int) -> None:
        position = self._route.positions[unit]
        if position >= self._span.start:
            self._resume()
        if position >= self._span.stop:
            self._stop()

    def _event(self, name: str, call: Callable[[], Any], args: tuple, *, torch_function: bool = False) -> Any:
        if self._cursor is not None:
            if self._cursor == len(self._events) or self._events[self._cursor][0] != name:
                raise _diverged()
            self._cursor += 1
            result = tape.replay(self._events[self._cursor - 1], call, args, self._tensor)
            for tensor in tensors_in(args) if self._inlets else ():
                number = self._numbering.number(tensor)
                if number in self._inlets and any(made is not tensor for made in tensors_in(result)):
                    self._used_earlier.add(number)
            return result
        try:
            result = call()
        except Exception as error:
            self._events.append(tape.record_error(name, error, self._numbering))  # the model may catch it
            raise
        if self._aliases:
            self._forbid_stale_aliases()
        if not self._last:
            self._events.append(tape.record(name, result, args, self._numbering, torch_function=torch_function))
        return result

    def _tensor(self, number: int, on_cpu: bool) -> Tensor:
        tensor = self._numbering.tensor(number)
        if tensor is not None:
            return tensor
        tensor = self._received.values.pop(number, None)
        if tensor is None:
            tensor = torch.empty(0, device="cpu" if on_cpu else self._route.device)
            self._stand_ins.append(number)
        elif number in self._received.differentiable:
            self._attach(number, tensor)
        self._numbering.add(tensor, number)
        return tensor

    def _attach(self, number: int, tensor: Tensor) -> None:
        with torch.enable_grad():
            _Inlet.apply(torch.empty(0, requires_grad=True), [tensor.detach_()], self.gradients, number)
        self._inlets[number] = tensor.grad_fn

    def _resume(self) -> None:
        if self._cursor is None:
            return
        if self._cursor != len(self._events):
            raise _diverged()
        self._cursor = None
        for number in self._stand_ins:
            if (tensor := self._numbering.tensor(number)) is not None:
                forbid(tensor, "it uses a tensor from before a cut that was not seen to cross it")
            self._numbering.forget(number)
        live = self._numbering.live()
        for number, tensor in live.items():
            # An autograd.Function that was retraced has put its own history on what it returned.
            if number in self._inlets and tensor.grad_fn is not self._inlets[number]:
                self._attach(number, tensor)
            if number in self._used_earlier:
                tensor.register_hook(id).remove()  # creates the table of hooks, so that later ones can be seen
                self._hooks.append(gradient_hooks(tensor))
        for group in self._received.aliases:
            self._aliases.append({n: (live[n].detach(), version_of(live[n])) for n in group if n in live})
        if self._on_resume is not None:
            self._on_resume()

    def _forbid_stale_aliases(self) -> None:
        for group in self._aliases:
            written = [number for number, (twin, version) in group.items() if version_of(twin) != version]
            for number in [number for number in group if written and written != [number]]:
                del group[number]
                if (tensor := self._numbering.tensor(number)) is not None:
                    forbid(tensor, "it writes to one view of a tensor and reads another, after a cut")
                self._numbering.forget(number)

    def _stop(self) -> None:
        values = self._numbering.live()
        by_storage: dict[int, list[int]] = {}
        for number, tensor in values.items():
            if tensor.layout == torch.strided:
                by_storage.setdefault(storage_key(tensor), []).append(number)
        groups = [*by_storage.values(), *([n for n in group if n in values] for group in self._aliases)]
        differentiable = {number for number, tensor in values.items() if _takes_gradient(tensor)}
        # A copy of the events: leaving the model's `with` blocks on the way out adds more.
        self._handover = Handover(list(self._events), values, differentiable, [g for g in groups if len(g) > 1])
        raise _Stop


def _takes_gradient(tensor: Tensor) -> bool:
    """Each stage makes a checkpoint's anchor anew."""
    return tensor.requires_grad and not is_checkpoint_anchor(tensor)


def _diverged() -> Exception:
    if isinstance(error := sys.exception(), TightfitError):  # The call is a handler's, on that error's way out.
        return error
    return refusal("its forward took two paths on the same micro-batch, so it depends on something besides its inputs")


def backward_from(handover: Handover, gradients: Gradients) -> None:
    """Continue backward through the stage that made ``handover``, given the gradients of its values."""
    if gradients:
        torch.autograd.backward([handover.values[number] for number in gradients], list(gradients.values()))
