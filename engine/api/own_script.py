"""``fit`` with no optimizer: the script keeps its own backward and optimizers, and the block learns its passes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..control.controller import Controller
from ..spec.errors import ConfigError, Unsupported
from ..spec.options import MemoryOptions
from .arguments import check_not_parallel, made
from .events import Events
from .listener import OTHER_THREAD, ScriptListener


class OwnScript:
    """What ``with fit(model)`` gives."""

    model: nn.Module

    def __init__(self, options: MemoryOptions, events: Events) -> None:
        self._options, self._events = options, events
        self._controller: Controller | None = None
        self._session = ExitStack()

    def describe(self) -> str:
        """The plan, with its predicted peak and slowdown, and the minimum budget."""
        return self._controller.report.describe() if self._controller else "The model has not been used yet."

    def step(self, *_: object) -> NoReturn:
        raise ConfigError(
            "fit was given no optimizer, so the script calls backward() and optimizer.step() itself. "
            "To have fitted.step do that, write fit(model, optimizer)."
        )

    @contextmanager
    def _open(self, model: nn.Module | Callable[[], nn.Module], is_device_given: bool) -> Iterator[None]:
        """With no device given, a model stays where the script has it, or sends it before it uses it."""
        with self._session:
            if is_device_given or not isinstance(model, nn.Module):
                self._start(model)
            elif self._options.device == "cpu" and torch.cuda.is_available():
                self.model = model
                check_not_parallel(*model.modules())
                self._session.enter_context(self._events.heard_by(_Waiting(model, self._start_on)))
            else:
                self._start(model, moves=False)
            yield

    def _start_on(self, device: torch.device) -> ScriptListener:
        self._session.close()
        self._options = replace(self._options, device=str(device))
        return self._start(self.model, moves=False)

    def _start(self, model: nn.Module | Callable[[], nn.Module], moves: bool = True) -> ScriptListener:
        options, session = self._options, self._session
        controller = Controller(options, in_own_process=False)
        session.callback(controller.close, keep_tensors=True)
        self.model = controller.build(partial(made, model), moves)
        check_not_parallel(*self.model.modules())
        self._controller, listener = controller, ScriptListener(controller, self._events, learns=True)
        session.enter_context(listener.installed())
        session.enter_context(listener.listening())
        return listener


class _Waiting:
    """Listens for the first sign of the device that the script trains on."""

    def __init__(self, model: nn.Module, start: Callable[[torch.device], ScriptListener]) -> None:
        self._weights, self._start = set(map(id, model.parameters())), start

    def call(self, run: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (weight := self._first_weight(module)) is None or torch.is_inference_mode_enabled():
            return run(module, *args, **kwargs)
        return self._start(weight.device).call(run, module, args, kwargs)

    def before_move(self, module: nn.Module, device: torch.device) -> None:
        if device.type in ("cpu", "cuda") and self._first_weight(module) is not None:
            self._start(device)

    def backward(self, run: Callable[[], Any], ends_pass: bool) -> Any:
        return run()

    def on_other_thread(self, weights: Iterable[Tensor], trains: bool) -> None:
        if trains and any(id(weight) in self._weights and weight.requires_grad for weight in weights):
            raise Unsupported(OTHER_THREAD)

    def _ignore(self, *_: Any) -> None:
        pass

    before_step = after_step = before_inference_mode = before_wrapping = _ignore

    def _first_weight(self, module: nn.Module) -> nn.Parameter | None:
        return next((weight for weight in module.parameters() if id(weight) in self._weights), None)
