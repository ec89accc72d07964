"""Hear where a script calls a module, runs backward and steps an optimizer, without changing any of its objects."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..compat.dispatch import is_inside_backward
from ..compat.patching import replaced
from ..spec.errors import Unsupported

OTHER_THREAD = (
    "The model is used on another thread than the one that opened the fit block, where it cannot be held to the "
    "budget. Open the block on the thread that uses the model; launch run opens it on the main one."
)
_KEEPING = ("retain_graph", "create_graph")  # the fourth and fifth arguments of torch.autograd.grad


class Listener(Protocol):
    def call(self, run: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a module, as ``run(module, *args, **kwargs)``."""

    def backward(self, run: Callable[[], Any], ends_pass: bool) -> Any:
        """Compute gradients. Those of a gradient penalty are part of a forward, and do not end its pass."""

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None: ...

    def after_step(self, optimizer: Optimizer) -> None: ...

    def before_move(self, module: nn.Module, device: torch.device) -> None: ...

    def before_weights(self, device: torch.device) -> None:
        """A module is about to get a weight there, or a checkpoint to be read."""

    def before_inference_mode(self) -> None: ...

    def before_wrapping(self, wrapper: nn.Module, module: nn.Module) -> None:
        """A module is about to become another's child."""

    def on_other_thread(self, weights: Iterable[Tensor], trains: bool) -> None:
        """Another thread is about to use them, and this is called there."""


class Events:
    """Only the thread that opened the block is heard: a data loader's threads and processes are not the script."""

    _open: "Events | None" = None

    def __init__(self, thread: threading.Thread | None = None) -> None:
        self._listener: Listener | None = None
        self._thread = (thread or threading.current_thread()).ident

    @contextmanager
    def installed(self) -> Iterator[None]:
        if Events._open is not None:
            raise Unsupported(
                "Another fit block is open, and a budget bounds the whole process, so there can be only one. Train all "
                "models in one `with fit(budget=...):`. launch run opens a block too, so a script needs none under it."
            )
        with ExitStack() as patches:
            Events._open = self
            patches.callback(setattr, Events, "_open", None)
            moves = {name: self._moving(getattr(nn.Module, name), name) for name in ("to", "cuda")}
            patches.enter_context(replaced(nn.Module, {"__call__": self._calling(nn.Module.__call__), **moves}))
            gradients = {name: self._backward(getattr(torch.autograd, name)) for name in ("backward", "grad")}
            patches.enter_context(replaced(torch.autograd, gradients))
            inference = self._entering(torch.inference_mode.__enter__)
            patches.enter_context(replaced(torch.inference_mode, {"__enter__": inference}))
            patches.enter_context(replaced(torch.export, {"export": self._exporting(torch.export.export)}))
            patches.enter_context(replaced(torch, {"load": self._loading(torch.load)}))
            patches.enter_context(register_module_module_registration_hook(self._on_registration))
            patches.enter_context(register_module_parameter_registration_hook(self._on_weight))
            yield

    @contextmanager
    def heard_by(self, listener: Listener) -> Iterator[None]:
        """The optimizer's hooks last only this long, since they would keep ``fitted.step`` from updating in pieces."""
        self._listener = listener
        try:
            with register_optimizer_step_pre_hook(self._before), register_optimizer_step_post_hook(self._after):
                yield
        finally:
            self._listener = None

    @property
    def listener(self) -> Listener | None:
        return self._listener if threading.get_ident() == self._thread else None

    @classmethod
    def leave_to_parent(cls) -> None:
        if cls._open is not None:
            cls._open._thread = None

    def _calling(self, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def heard(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self._listener is None:
                return call(module, *args, **kwargs)
            if threading.get_ident() == self._thread:
                return self._listener.call(call, module, args, kwargs)
            self._on_other_thread(module.parameters(), module.training and torch.is_grad_enabled())
            return call(module, *args, **kwargs)

        return heard

    def _on_other_thread(self, weights: Iterable[Tensor], trains: bool) -> None:
        """A forked process has its own copy of the model, and autograd's threads work for the script's."""
        if (listener := self._listener) and self._thread is not None and not is_inside_backward():
            listener.on_other_thread(weights, trains)

    def _exporting(self, export: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(export)
        def refused(*args: Any, **kwargs: Any) -> Any:
            if self.listener:
                raise Unsupported(
                    "torch.export, which torch.onnx.export calls too, cannot trace a model inside a fit block. "
                    "Export it after the block."
                )
            return export(*args, **kwargs)

        return refused

    def _backward(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(backward)
        def heard(*args: Any, **kwargs: Any) -> Any:
            run = functools.partial(backward, *args, **kwargs)
            keeps_graph = backward.__name__ == "grad" and any((*args[3:5], *map(kwargs.get, _KEEPING)))
            return listener.backward(run, not keeps_graph) if (listener := self.listener) else run()

        return heard

    def _moving(self, move: Callable[..., nn.Module], name: str) -> Callable[..., nn.Module]:
        @functools.wraps(move)
        def heard(module: nn.Module, /, *args: Any, **kwargs: Any) -> nn.Module:
            if (listener := self.listener) and (device := _destination(name, kwargs.get("device", *args[:1]))):
                listener.before_move(module, device)
            return move(module, *args, **kwargs)

        return heard

    def _entering(self, enter: Callable[..., None]) -> Callable[..., None]:
        def heard(mode: torch.inference_mode) -> None:
            if listener := self.listener:
                listener.before_inference_mode()
            return enter(mode)

        return heard

    def _loading(self, load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def heard(*args: Any, **kwargs: Any) -> Any:
            if listener := self.listener:
                listener.before_weights(torch.device("cpu"))
            return load(*args, **kwargs)

        return heard

    def _on_weight(self, module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
        if weight is not None and (listener := self.listener):
            listener.before_weights(weight.device)

    def _on_registration(self, wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
        if module is not None and (listener := self.listener):
            listener.before_wrapping(wrapper, module)

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if listener := self.listener:
            listener.before_step(optimizer, any(map(callable, (*args[1:], kwargs.get("closure")))))
        else:
            self._on_other_thread((weight for group in optimizer.param_groups for weight in group["params"]), True)

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        if listener := self.listener:
            listener.after_step(optimizer)


def _destination(method: str, target: object) -> torch.device | None:
    """Where ``to`` or ``cuda`` sends a module. ``to`` may only change its type or its memory format."""
    if isinstance(target, torch.Tensor):
        return target.device
    device = torch.device(target) if isinstance(target, str | int | torch.device) else None
    if (device is None and method == "cuda") or device == torch.device("cuda"):
        return torch.device("cuda", torch.cuda.current_device())
    return device


os.register_at_fork(after_in_child=Events.leave_to_parent)
