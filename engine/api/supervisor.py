"""Hold whatever a script does inside a block to the budget, by eviction on demand, or refuse it.

A refusal waits for a moment at which the model is whole: the end of a module's call or of backward, or the start or
the end of an optimizer's step.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..batches.containers import tensors_in
from ..compat.tensors import inner_tensors, storage_of
from ..control.controller import Controller
from ..control.overrun import Overrun, Way
from ..control.roster import Roster
from ..profiling.update_size import update_bytes
from ..runtime.grouped_updates import grouped_updates
from ..runtime.loader import Loader
from ..runtime.operators import is_plain
from ..runtime.pointer_guards import end_loans
from ..spec.errors import ConfigError, Unsupported
from ..spec.options import MemoryOptions
from .arguments import check_not_parallel
from .events import Events
from .files import files_within_budget
from .leaving import prepare_to_leave, warn_if_passed
from .spelling import spelled_for_python

OTHER_THREAD = (
    "The model is used on another thread than the one that opened the fit block, where it cannot be held to the "
    "budget. Open the block on the thread that uses the model."
)


class Supervisor:
    def __init__(self, controller: Controller, model: nn.Module, options: MemoryOptions, events: Events) -> None:
        self._runtime, self._enforcer, self._events = controller.runtime, controller.enforcer, events
        self._roster = Roster(controller.runtime, model)
        self._overrun = Overrun(
            controller.runtime,
            controller.enforcer,
            self._roster,
            options.budget,
            self._way,
            self._refuse,
            self._on_read,
        )
        self._depth = 0  # of the module calls and backward passes under way
        self._closures: list[bool] = []  # for each optimizer's step under way, whether it has one
        self._must_finish = False
        self._sized: WeakSet[Optimizer] = WeakSet()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """For the whole block."""
        runtime = self._runtime
        loader = Loader(runtime.storages, runtime.kernels, runtime.interceptor.update_plan)
        with runtime.interceptor.paused():
            self._roster.find_optimizers()
            self._roster.adopt()
            if self._is_past_budget():  # The model may have been larger than the budget so far.
                runtime.ledger.make_room(0)
                runtime.device.trim(thorough=True)
                self._enforcer.set_up()
        with ExitStack() as stack:
            stack.enter_context(runtime.interceptor.using(loader))
            stack.enter_context(grouped_updates(runtime.interceptor, self._is_watching))
            stack.enter_context(files_within_budget(runtime, loader, self._watch))
            stack.callback(prepare_to_leave, runtime, self._enforcer, self._roster)
            yield
            warn_if_passed(self._enforcer)

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        """For the stretches of the block in which the script runs. Call with the runtime on."""
        storages = self._runtime.storages
        enforcers, storages.on_exhausted = storages.on_exhausted, self._overrun.on_exhausted
        try:
            with self._events.heard_by(self), self._explaining_errors():
                yield
                self._finish()
        finally:
            storages.on_exhausted = enforcers
            self._overrun.end()

    # What the script does

    def call(self, run: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._depth:
            return run(module, *args, **kwargs)
        self._before_call(module)
        result = self._inside(lambda: run(module, *args, **kwargs))
        if self._overrun.is_under_way:
            self._overrun.note_outputs(list(tensors_in(result)))
            self._after_overrun_call()
        return result

    def backward(self, run: Callable[[], Any], ends_pass: bool) -> Any:
        if self._depth:
            return run()
        if not ends_pass:
            return self._inside(run)
        self._before_backward()
        result = self._inside(run, is_backward=True)
        self._after_backward()
        if self._overrun.is_under_way and not (self._closures and self._must_finish):
            self._refuse(after_backward=True)
        # A closure may run again after its optimizer has moved the weights.
        self._must_finish = bool(self._closures)
        return result

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if not (self._must_finish or optimizer in self._sized):
            self._check_updates(optimizer)
        # A closure comes before the update, and its pass tells more of what budget would work.
        if self._overrun.is_under_way and not (self._must_finish or has_closure):
            self._refuse()
        self._closures.append(has_closure)
        self._must_finish |= not has_closure

    def after_step(self, optimizer: Optimizer) -> None:
        del self._closures[-1:]
        if not (self._closures or self._depth):
            self._must_finish = False
            if self._overrun.is_under_way:
                self._refuse()

    def before_move(self, module: nn.Module, device: torch.device) -> None:
        """What arrives is counted, and leaves again as more arrives."""
        ours = self._runtime.device.torch_device
        if device.type == "cuda" and device != ours and any(weight in self._roster for weight in module.parameters()):
            raise ConfigError(
                f'The script moves the model to {device}, and the budget is for {ours}. Pass device="{device}" to fit.'
            )
        self._watch()

    def before_inference_mode(self) -> None:
        """Leaving it puts back the dispatcher's settings, so the runtime cannot be switched on inside."""
        self._watch()

    def before_wrapping(self, wrapper: nn.Module, module: nn.Module) -> None:
        if next(module.parameters(), None) in self._roster:
            check_not_parallel(wrapper)

    def on_other_thread(self, weights: Iterable[Tensor], trains: bool) -> None:
        """No operator is seen there, so it may only read weights that are on the device."""
        for weight in filter(self._roster.__contains__, weights):
            values = (self._runtime.storages.find(storage_of(part)) for part in inner_tensors(weight) if is_plain(part))
            is_away = not nn.parameter.is_lazy(weight) and any(v and (v.pending or not v.resident) for v in values)
            if is_away or (trains and weight.requires_grad):
                raise Unsupported(OTHER_THREAD)

    # What a block that learns does in its own way

    def _watch(self) -> bool:
        """Have the runtime on, and say whether it is, for this thread."""
        return self._is_watching()

    def _is_watching(self) -> bool:
        return self._events.listener is not None

    def _before_call(self, module: nn.Module) -> None:
        end_loans(self._runtime.interceptor)
        if not any(self._closures):  # A step that raised has left its mark.
            self._closures.clear()
            self._must_finish = False
        if (weight := next(module.parameters(), None)) is not None:
            if weight in self._roster:
                check_not_parallel(module)
            self._before_weights()

    def _before_weights(self) -> None:
        if not self._overrun.is_under_way and self._is_past_budget():
            self._overrun.begin(0)

    def _after_overrun_call(self) -> None:
        if not self._must_finish:
            self._refuse(before_backward=torch.is_grad_enabled())

    def _before_backward(self) -> None:
        pass

    def _after_backward(self) -> None:
        pass

    def _abandon(self) -> None:
        """The work under way ends in an error, and so does any step whose closure it is."""
        self._closures.clear()
        self._must_finish = False

    def _finish(self) -> None:
        if self._overrun.is_under_way:
            self._refuse()

    def _way(self) -> Way:
        if self._must_finish:
            return Way.FOR_REAL
        return Way.BY_SHAPES if self._depth else Way.STOP

    def _least(self) -> int:
        """A budget that is known to be needed, whatever the operators need."""
        return 0

    # Refusing

    def _inside(self, run: Callable[[], Any], is_backward: bool = False) -> Any:
        with self._explaining_errors(is_backward):
            self._depth += 1
            try:
                return run()
            finally:
                self._depth -= 1

    @contextmanager
    def _explaining_errors(self, is_backward: bool = False) -> Iterator[None]:
        try:
            with spelled_for_python(), self._runtime.naming_unseen_reads():
                yield
        except BaseException as error:
            is_ours = self._overrun.has_pretended or isinstance(error, torch.OutOfMemoryError)
            if self._overrun.is_under_way and is_ours and isinstance(error, Exception):
                self._refuse(before_backward=True, after_backward=is_backward)
            self._abandon()
            raise

    def _is_past_budget(self) -> bool:
        return self._enforcer.reached() > self._enforcer.process_budget.size

    def _check_updates(self, optimizer: Optimizer) -> None:
        """Before the first weight changes, since the script may go on to step other optimizers."""
        runtime, budget = self._runtime, self._enforcer.process_budget
        with runtime.interceptor.paused():
            unsized = {optimizer, *self._roster.optimizers}.difference(self._sized)
            needed = max(update_bytes(other, may_try_any=False) for other in unsized)
            if not budget.is_ample(needed + runtime.device.used_bytes()):
                runtime.device.trim(thorough=True)
                self._enforcer.measure_floor()
            if budget.floor + needed > budget.ceiling:
                self._overrun.begin(needed)
            else:
                self._sized.update(unsized)

    def _on_read(self) -> None:
        if not self._depth:
            self._refuse(before_backward=True)

    def _refuse(self, before_backward: bool = False, after_backward: bool = False) -> NoReturn:
        overrun = self._overrun
        self._abandon()
        with self._runtime.interceptor.paused():
            if before_backward or not after_backward:
                overrun.expect_loss()
            if before_backward:
                overrun.expect_backward()
            overrun.expect(self._roster.update_bytes())
            refusal = overrun.refusal(max(overrun.measure(), self._least()))
            is_made_up = after_backward and overrun.has_pretended
            overrun.end()
            for weight in self._roster.parameters if is_made_up else ():
                weight.grad = None
        with spelled_for_python():
            raise refusal from None
