"""A block around a script that keeps its own backward and optimizers: ``fit`` with no optimizer, and ``launch run``.

The controller starts at the first sign of a model on the device that the budget is for. Until then the script may
choose its GPU and its threads, and a process that only starts others loads no more than this module.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..compat.dispatch import count_modes, is_inside_backward, without_autocast, without_torch_function
from ..compat.pretrained import loading_on_this_thread
from ..spec.errors import BudgetTooSmall, ConfigError, Unsupported
from ..spec.options import MemoryOptions
from ..spec.spelling import setting
from .events import OTHER_THREAD, Events, Listener
from .parallel import check_can_be_watched

if TYPE_CHECKING:
    from ..control.controller import Controller

Model = nn.Module | Callable[[], nn.Module]


class OwnScript:
    """What ``with fit(model)`` gives."""

    def __init__(self, options: MemoryOptions, owns_process: bool = False) -> None:
        """A block that ``owns_process`` answers for all of its peak, and ends with it."""
        self._options, self._owns_process = options, owns_process
        self._events = Events(threading.main_thread() if owns_process else None)
        self._given: nn.Module | None = None
        self._controller: Controller | None = None
        self._session = ExitStack()

    @property
    def model(self) -> nn.Module:
        """The one that was given, or else those that were found so far."""
        if self._given is not None:
            return self._given
        return self._controller.tensors.model if self._controller else nn.ModuleList()

    def describe(self) -> str:
        """The plan, with its predicted peak and slowdown, the minimum budget, and what the steps so far took."""
        return self._tally.describe() if self._controller else "No model has been used yet."

    def step(self, *_: object) -> NoReturn:
        raise ConfigError(
            "fit was given no optimizer, so the script calls backward() and optimizer.step() itself. "
            "To have fitted.step do that, write fit(model, optimizer)."
        )

    @contextmanager
    def _open(self, model: Model | None, is_device_given: bool) -> Iterator[None]:
        """With no device given, a model stays where the script has it, or sends it before it uses it."""
        with self._events.installed(), loading_on_this_thread(), self._session:
            if model is None:
                waiting = _Waiting(None, self._options.device, self._start_on)
                self._session.enter_context(self._events.heard_by(waiting))
                if not self._owns_process:  # The models may be there already, and be called from compiled code.
                    waiting.before_weights(_device_in_use())
            elif is_device_given or not isinstance(model, nn.Module):
                self._start(model, moves=True)
            elif self._options.device == "cpu" and torch.cuda.is_available():
                self._given = model
                check_can_be_watched(*model.modules())
                self._session.enter_context(self._events.heard_by(_Waiting(model, "auto", self._start_on)))
            else:
                self._start(model, moves=False)
            yield

    def _start_on(self, device: str) -> Listener:
        self._session.close()
        self._options = replace(self._options, device=device)
        return self._start(self._given, moves=False)

    def _start(self, model: Model | None, moves: bool) -> Listener:
        with _in_plain_settings():
            from ..control.controller import Controller
            from .arguments import made
            from .listener import ScriptListener
            from .tally import Tally

            controller = Controller(self._options, in_own_process=self._owns_process)
        self._session.callback(controller.close, keep_tensors=not self._owns_process)
        if model is None:
            controller.register(None)
        else:
            self._given = controller.build(partial(made, model), moves)
            check_can_be_watched(*self._given.modules())
        self._controller, self._tally = controller, Tally(controller)
        listener = ScriptListener(controller, self._events, self._on_outcome)
        self._session.enter_context(listener.installed(self._owns_process))
        self._session.enter_context(listener.listening())
        return listener

    def _on_outcome(self, refusal: BudgetTooSmall | None) -> None:
        if refusal is None:
            self._tally.note_step()


def _device_in_use() -> torch.device:
    """The one GPU that holds tensors, if there is such a one."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    used = [index for index in gpus if torch.cuda.memory_allocated(index)]
    return torch.device("cuda", used[0]) if len(used) == 1 else torch.device("cpu")


@contextmanager
def _in_plain_settings() -> Iterator[None]:
    """The script may be half-way through building a model, on the meta device or in 16 bits."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with without_torch_function(), without_autocast():
            yield
    finally:
        torch.set_default_dtype(dtype)


class _Waiting:
    """Listens for the first sign of the device that the script trains on.

    A given model's first use settles it. With no model given it is the GPU, if there is one: a script may well run a
    model on the CPU before it moves it, to find its shapes.
    """

    def __init__(self, model: nn.Module | None, device: str, start: Callable[[str], Listener]) -> None:
        self._weights = None if model is None else set(map(id, model.parameters()))
        self._device, self._start = device, start

    def call(self, run: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        weight = self._first_weight(module)
        if weight is not None and (listener := self._start_if_wanted(weight.device)):
            return listener.call(run, module, args, kwargs)
        return run(module, *args, **kwargs)

    def backward(self, run: Callable[[], Any], ends_pass: bool) -> Any:
        """A script may train bare tensors."""
        listener = self._start_if_wanted(torch.device("cpu")) if self._weights is None else None
        return listener.backward(run, ends_pass) if listener else run()

    def before_move(self, module: nn.Module, device: torch.device) -> None:
        is_sign = device.type in ("cpu", "cuda") and self._first_weight(module) is not None
        if is_sign and (listener := self._start_if_wanted(device)):
            listener.before_move(module, device)

    def before_weights(self, device: torch.device) -> None:
        if self._weights is None:
            self._start_if_wanted(device)

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if self._weights is None and self._wants_gpu() and weights and all(weight.is_cpu for weight in weights):
            raise ConfigError(
                f"The script trains on the CPU, and the budget is for a GPU. Set {setting('device', 'cpu')}."
            )

    def on_other_thread(self, weights: Iterable[Tensor], trains: bool) -> None:
        if trains and any(self._is_ours(weight) and weight.requires_grad for weight in weights):
            raise Unsupported(OTHER_THREAD)

    def _ignore(self, *_: Any) -> None:
        pass

    after_step = before_inference_mode = before_wrapping = _ignore

    def _start_if_wanted(self, device: torch.device) -> Listener | None:
        """Not in a stretch that puts the dispatcher's settings back when it ends."""
        if torch.is_inference_mode_enabled() or is_inside_backward() or (self._weights is None and count_modes()):
            return None
        if self._weights is not None:
            return self._start(str(device))
        if not self._wants_gpu():
            return self._start("cpu")
        return self._start(self._device if ":" in self._device else str(device)) if device.type == "cuda" else None

    def _wants_gpu(self) -> bool:
        """Counting the GPUs does not start CUDA, so the script can still set CUDA_VISIBLE_DEVICES."""
        return torch.cuda.device_count() > 0 if self._device == "auto" else self._device != "cpu"

    def _first_weight(self, module: nn.Module) -> nn.Parameter | None:
        return next(filter(self._is_ours, module.parameters()), None)

    def _is_ours(self, weight: Tensor) -> bool:
        return self._weights is None or id(weight) in self._weights
