"""``fit`` with no optimizer: the script keeps its own backward and its own optimizers, and the block learns its passes.

A pass begins at a call of one of the model's modules with gradients on, and ends with backward.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..batches.containers import children_of
from ..compat.dispatch import is_inside_backward
from ..compat.modes import without_transforms
from ..control.controller import Controller
from ..control.learner import Learner
from ..control.overrun import Way
from ..profiling.units import find_units
from ..runtime.pointer_guards import end_loans
from ..spec.errors import ConfigError, Unsupported
from ..spec.options import MemoryOptions
from ..strategies.offload import check_slices
from .arguments import check_not_parallel
from .events import Events
from .placing import placed
from .supervisor import OTHER_THREAD, Supervisor

# The runtime looks away only if twice the tensors' peak fits.
_DEEPER = 1.5
# Calls of modules, past which a pass that starts over is taken for validation that has left gradients on.
_MOST_CALLS = 20_000


class OwnScript:
    """What ``with fit(model)`` gives."""

    model: nn.Module

    def __init__(self, options: MemoryOptions, events: Events) -> None:
        self._options, self._events = options, events
        self._supervisor: _LearningSupervisor | None = None
        self._session = ExitStack()

    def describe(self) -> str:
        """The plan, with its predicted peak and slowdown, and the minimum budget."""
        return self._supervisor.learner.describe() if self._supervisor else "The model has not been used yet."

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

    def _start_on(self, device: torch.device) -> "_LearningSupervisor":
        self._session.close()
        self._options = replace(self._options, device=str(device))
        return self._start(self.model, moves=False)

    def _start(self, model: nn.Module | Callable[[], nn.Module], moves: bool = True) -> "_LearningSupervisor":
        options, session = self._options, self._session
        controller = Controller(options, in_own_process=False)
        session.callback(controller.close, keep_tensors=True)
        self.model = placed(controller, model, moves)
        check_not_parallel(*self.model.modules())
        if options.strategy.name == "offload":
            check_slices(options.strategy.slices, len(find_units(self.model)))
        self._supervisor = supervisor = _LearningSupervisor(controller, self.model, options, self._events)
        session.enter_context(supervisor.installed())
        session.enter_context(supervisor.in_charge())
        return supervisor


class _LearningSupervisor(Supervisor):
    def __init__(self, controller: Controller, model: nn.Module, options: MemoryOptions, events: Events) -> None:
        super().__init__(controller, model, options, events)
        self.learner = Learner(controller, self._roster, options)
        self._awake: ExitStack | None = None
        self._entry: tuple[nn.Module, bool] | None = None  # of the pass under way, and whether it was training
        self._calls, self._most_calls = 0, float("inf")
        self._waits_for_tensors = True

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        self._runtime.keeps_fast_paths = True
        with ExitStack() as stack:
            # Also while the runtime looks away, or the result would depend on the budget.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.callback(self.learner.close)
            stack.callback(self._sleep)
            self._wake()
            with super().in_charge():
                yield

    def call(self, run: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._entry is None or (module is self._entry[0] and self._starts_over(module)):
            with without_transforms():
                self._outside_a_pass(module, args, kwargs)
        self._calls += 1
        if self._calls > self._most_calls:
            self._watch()
        return run(module, *args, **kwargs) if self._depth else super().call(run, module, args, kwargs)

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if not (self._depth or self._overrun.has_pretended):
            self._end_pass(is_whole=False)
        super().before_step(optimizer, has_closure)

    def after_step(self, optimizer: Optimizer) -> None:
        if not self._depth:
            self._end_pass(is_whole=False)
        self.learner.note_step(optimizer)
        super().after_step(optimizer)

    # Passes

    def _starts_over(self, module: nn.Module) -> bool:
        assert self._entry
        if self._depth or self._overrun.is_under_way:
            return False
        if module.training == self._entry[1] and self._calls < _MOST_CALLS:
            return False
        self._end_pass(is_whole=False)
        return True

    def _outside_a_pass(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_training = torch.is_grad_enabled()
        if (self._depth and not is_training) or (weight := next(module.parameters(), None)) is None:
            return
        is_ours = weight in self._roster if self._depth else self._roster.claims(weight)
        if not (is_training and is_ours) or is_inside_backward() or torch.jit.is_tracing():
            self._watch()
            return
        inputs = list(_tensors_among([*args, *kwargs.values()]))
        if self._waits_for_tensors and (args or kwargs) and not inputs and next(module.children(), None) is not None:
            return  # The size of a batch of texts or graphs shows at an inner module, and the pass begins there.
        if not self._overrun.is_under_way and self._is_past_budget():
            self._watch()
            self._overrun.begin(0)
        size = sum(tensor.numel() * tensor.element_size() for tensor in inputs if not tensor.is_nested)
        with self._explaining_errors():
            end_loans(self._runtime.interceptor)
            may_look_away = self.learner.prepare((id(module), module.training), size, not self._must_finish)
            self._entry, self._calls = (module, module.training), 0
            if may_look_away and (self._awake is None or (self._may_switch() and self.learner.look_away())):
                self._sleep()
                self._most_calls = _DEEPER * self.learner.calls
            elif self._watch():
                self.learner.begin()

    def _end_pass(self, is_whole: bool) -> None:
        if self._entry is not None:
            self._entry, self._most_calls = None, float("inf")
            self.learner.end(self._calls, is_whole)

    def _before_weights(self) -> None:
        if self._entry is None:
            super()._before_weights()

    def _after_overrun_call(self) -> None:
        if self._entry is None and not self._must_finish:
            self._refuse(before_backward=not self.learner.has_seen_a_pass)

    def _before_backward(self) -> None:
        self.learner.note_backward()

    def _after_backward(self) -> None:
        self._waits_for_tensors &= self._entry is not None or self.learner.has_seen_a_pass
        self._end_pass(is_whole=True)

    def _abandon(self) -> None:
        super()._abandon()
        self._end_pass(is_whole=False)

    def _finish(self) -> None:
        if self._overrun.is_under_way:
            self._refuse(before_backward=self._entry is not None or not self.learner.has_seen_a_pass)
        self._end_pass(is_whole=False)

    def _way(self) -> Way:
        way = super()._way()
        if way is not Way.STOP:
            return way
        # Only a pass can tell what budget would work.
        return Way.STOP if self._entry is None and self.learner.has_seen_a_pass else Way.BY_SHAPES

    def _least(self) -> int:
        return self.learner.minimum()

    # Where everything fits, the runtime is off from one pass to the next, until the script does something new.

    def _is_watching(self) -> bool:
        return self._awake is not None and super()._is_watching()

    def _watch(self) -> bool:
        if self._awake is None and self._events.listener is not None and self._may_switch():
            self._wake()
            with self._runtime.interceptor.paused():
                self._roster.adopt()
        return self._is_watching()

    def _may_switch(self) -> bool:
        """Inference mode and backward put the dispatcher's settings back when they end."""
        may_switch = self._runtime.interceptor.tap.may_switch(is_on=self._awake is not None)
        return may_switch and not (torch.is_inference_mode_enabled() or is_inside_backward())

    def _wake(self) -> None:
        self._awake, self._most_calls = ExitStack(), float("inf")
        self._awake.enter_context(self._runtime.on())

    def _sleep(self) -> None:
        if self._awake is not None:
            awake, self._awake = self._awake, None
            has_fast_path = torch.backends.mha.get_fastpath_enabled()  # The script may have set it meanwhile.
            awake.close()
            torch.backends.mha.set_fastpath_enabled(has_fast_path)


class _Waiting:
    """Listens for the first sign of the device that the script trains on."""

    def __init__(self, model: nn.Module, start: Callable[[torch.device], Supervisor]) -> None:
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


def _tensors_among(inputs: list[Any]) -> Iterator[Tensor]:
    """A module takes any argument: a tree whose nodes know their parents, or a config with values left to fill."""
    seen: dict[int, Any] = {}
    while inputs:
        item = inputs.pop()
        if isinstance(item, Tensor):
            yield item
        elif id(item) not in seen:
            with suppress(Exception):
                if children := children_of(item):
                    seen[id(item)] = item
                    inputs += children.values()
