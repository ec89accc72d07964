"""Tell the controller what a script does inside a block, and choose the moment for a refusal.

A pass begins at a call of one of the model's modules with gradients on, and ends with backward. A refusal waits until
the model is whole: for the end of a module's call or of backward, or the start or the end of an optimizer's step.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..batches.containers import tensors_in
from ..compat.dispatch import is_inside_backward, never_compiled
from ..compat.modes import without_transforms
from ..compat.tensors import inner_tensors, storage_of
from ..control.controller import Controller
from ..control.overrun import Way
from ..profiling.update_size import update_bytes
from ..runtime.collectives import finish_collectives
from ..runtime.grouped_updates import grouped_updates
from ..runtime.loader import Loader
from ..runtime.operators import is_plain, tensor_bytes
from ..runtime.pointer_guards import end_loans
from ..spec.errors import BudgetTooSmall, ConfigError, Unsupported
from ..spec.spelling import setting
from .events import OTHER_THREAD, Events
from .files import files_within_budget
from .finding import modules_near, tensors_among
from .leaving import prepare_to_leave, warn_if_passed
from .parallel import check_can_be_watched, check_not_in_ddp, exchanges_gradients

# Calls of modules, past which a pass that starts over is taken for validation that has left gradients on.
_MOST_CALLS = 20_000


# Told of each step that a script takes, with None, and of each refusal, which the script may go on to catch.
OnOutcome = Callable[[BudgetTooSmall | None], None]


class ScriptListener:
    def __init__(self, controller: Controller, events: Events, on_outcome: OnOutcome | None = None) -> None:
        """With no ``on_outcome``, the script trains through ``fitted.step``, and its own work gets no plan."""
        self._controller, self._events, self._learns = controller, events, on_outcome is not None
        self._on_outcome = on_outcome or (lambda refusal: None)
        self._runtime, self._limits = controller.runtime, controller.limits
        self._tensors, self._passes, self._overrun = controller.tensors, controller.passes, controller.overrun
        self._depth = 0  # of the module calls and backward passes under way
        self._closures: list[bool] = []  # for each optimizer's step under way, whether it has one
        self._must_finish = False
        self._sized: WeakSet[Optimizer] = WeakSet()
        self._entry: tuple[nn.Module, bool] | None = None  # of the pass under way, and whether it was training
        self._calls = 0
        self._waits_for_tensors = True

    @contextmanager
    def installed(self, ends_process: bool = False) -> Iterator[None]:
        """For the whole block. If the process ends with it, nothing will use the tensors afterwards."""
        runtime = self._runtime
        loader = Loader(runtime.storages, runtime.kernels, runtime.interceptor.update_plan)
        finish_collectives(runtime.interceptor)
        with runtime.interceptor.paused():
            self._tensors.find_optimizers()
            self._tensors.adopt()
            if self._limits.is_passed():  # The model may have been larger than the budget so far.
                runtime.ledger.make_room(0)
                runtime.device.trim(thorough=True)
                self._limits.before_plan()
        with ExitStack() as stack:
            stack.enter_context(runtime.interceptor.using(loader))
            stack.enter_context(grouped_updates(runtime.interceptor, self._is_watching))
            stack.enter_context(files_within_budget(runtime, loader, self._watch))
            stack.callback(prepare_to_leave, runtime, self._limits, self._tensors, ends_process)
            with ExitStack() as switched_on:
                if self._learns:
                    runtime.keeps_fast_paths = True
                    runtime.interceptor.tiler.follow(self._controller.plans.tiling())
                    # Also while the runtime is bypassed, since Dynamo would trace the block's own patches.
                    switched_on.enter_context(runtime.compiled.allowed())
                    runtime.compiled.on_call = self._before_compiled_call
                    switched_on.callback(self._tensors.unhook)
                else:
                    switched_on.enter_context(runtime.prepared())
                switched_on.callback(self._passes.switch_off)
                self._passes.switch_on()
                yield
            if not ends_process:
                warn_if_passed(self._limits)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """For the stretches of the block in which the script runs."""
        handling = self._overrun.handling(self._way, self._refuse, self._on_read)
        with handling, self._events.heard_by(self), self._explaining_errors():
            yield
            if self._overrun.is_under_way:
                self._refuse(before_backward=self._entry is not None or not self._has_seen_a_pass)
            self._end_pass(is_whole=False)

    # What the script does

    def call(self, run: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._before_call(module, args, kwargs)
        if self._passes.note_call():
            self._watch()
        if self._depth:
            return run(module, *args, **kwargs)
        self._before_outermost_call(module)
        result = self._inside(lambda: run(module, *args, **kwargs))
        if self._overrun.is_under_way:
            self._overrun.note_outputs(list(tensors_in(result)))
            if self._entry is None and not self._must_finish:
                self._refuse(before_backward=not self._has_seen_a_pass if self._learns else torch.is_grad_enabled())
        return result

    @never_compiled
    def _before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if isinstance(module, DistributedDataParallel):
            self._runtime.storages.stop_barring()
        if self._learns and not (self._depth and self._entry) and self._tensors.is_new(module):
            self._add_model(module)
        if self._learns and (self._entry is None or (module is self._entry[0] and self._starts_over(module))):
            with without_transforms():
                self._begin_pass_if_training(module, args, kwargs)
        self._calls += 1

    def _before_compiled_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """No module's call is heard inside, so each module that the function can reach is taken to be called."""
        if not self._depth and self._events.listener is self:
            inputs = tuple(item for item in args if not isinstance(item, nn.Module))
            for module in modules_near([function, *args, *kwargs.values()]):
                self._before_call(module, inputs, kwargs)

    def backward(self, run: Callable[[], Any], ends_pass: bool) -> Any:
        if self._depth:
            return run()
        if not ends_pass:
            return self._inside(run)
        self._passes.note_backward()
        result = self._inside(run, is_backward=True)
        self._waits_for_tensors &= self._entry is not None or self._has_seen_a_pass
        self._end_pass(is_whole=True)
        if self._overrun.is_under_way and not (self._closures and self._must_finish):
            self._refuse(after_backward=True)
        if self._closures:
            self._check_share()
        # A closure may run again after its optimizer has moved the weights.
        self._must_finish = bool(self._closures)
        return result

    @never_compiled
    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if not (self._depth or self._overrun.has_faked):
            self._end_pass(is_whole=False)
        if not (self._must_finish or optimizer in self._sized):
            self._check_updates(optimizer)
        # A closure comes before the update, and its pass tells more of what budget would work.
        if self._overrun.is_under_way and not (self._must_finish or has_closure):
            self._refuse()
        if not has_closure:
            self._check_share()
        self._closures.append(has_closure)
        self._must_finish |= not has_closure

    @never_compiled
    def after_step(self, optimizer: Optimizer) -> None:
        if not self._depth:
            self._end_pass(is_whole=False)
        if self._learns:
            self._controller.script.note_step(optimizer)
            self._on_outcome(None)
        del self._closures[-1:]
        if not (self._closures or self._depth):
            self._must_finish = False
            if self._overrun.is_under_way:
                self._refuse()

    def before_move(self, module: nn.Module, device: torch.device) -> None:
        """What arrives is counted, and leaves again as more arrives."""
        ours = self._controller.device
        is_ours = self._is_ours if ours.type == "cpu" else self._tensors.__contains__  # A second GPU is the script's.
        if device.type == "cuda" and device != ours and any(map(is_ours, module.parameters())):
            raise ConfigError(
                f"The script moves the model to {device}, and the budget is for {ours}. "
                f"Set {setting('device', str(device))}."
            )
        self._watch()

    def before_weights(self, device: torch.device) -> None:
        """A model that is built between passes keeps to the budget, also where those are bypassed."""
        if not (self._depth or self._entry):
            self._watch()

    def before_inference_mode(self) -> None:
        """Leaving it puts back the dispatcher's settings, so the runtime cannot be switched on inside."""
        self._watch()

    def before_wrapping(self, wrapper: nn.Module, module: nn.Module) -> None:
        if isinstance(wrapper, DistributedDataParallel):
            self._runtime.storages.stop_barring()
        if next(module.parameters(), None) in self._tensors:
            self._check_wrapper(wrapper)

    def on_other_thread(self, weights: Iterable[Tensor], trains: bool) -> None:
        """No operator is seen there, so it may only read weights that are on the device."""
        for weight in filter(self._is_ours, weights):
            values = (self._runtime.storages.find(storage_of(part)) for part in inner_tensors(weight) if is_plain(part))
            is_away = not nn.parameter.is_lazy(weight) and any(v and (v.pending or not v.resident) for v in values)
            if is_away or (trains and weight.requires_grad):
                raise Unsupported(OTHER_THREAD)

    # Models

    def _is_ours(self, weight: Tensor) -> bool:
        """With no model given, any weight may be of one that has not run yet."""
        return self._tensors.given is None or weight in self._tensors

    def _add_model(self, model: nn.Module) -> None:
        check_can_be_watched(*model.modules())
        if self._watch():  # Making room for it may evict, which must not happen in a bypassed pass.
            with without_transforms(), self._runtime.interceptor.paused():
                self._tensors.add_model(model)

    def _check_wrapper(self, wrapper: nn.Module) -> None:
        check_can_be_watched(wrapper)
        if not self._learns:
            check_not_in_ddp(wrapper)

    # Passes

    @property
    def _has_seen_a_pass(self) -> bool:
        return self._controller.script.count > 0 or not self._learns

    def _starts_over(self, module: nn.Module) -> bool:
        assert self._entry
        if self._depth or self._overrun.is_under_way:
            return False
        if module.training == self._entry[1] and self._calls < _MOST_CALLS:
            return False
        self._end_pass(is_whole=False)
        return True

    def _begin_pass_if_training(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_training = torch.is_grad_enabled()
        if (self._depth and not is_training) or (weight := next(module.parameters(), None)) is None:
            return
        is_ours = weight in self._tensors if self._depth else self._tensors.claims(weight)
        if not (is_training and is_ours) or is_inside_backward() or torch.jit.is_tracing():
            self._watch()
            return
        inputs = list(tensors_among([*args, *kwargs.values()]))
        if self._waits_for_tensors and (args or kwargs) and not inputs and next(module.children(), None) is not None:
            return  # The size of a batch of texts or graphs shows at an inner module, and the pass begins there.
        self._overrun_if_passed()
        size = tensor_bytes([tensor for tensor in inputs if not tensor.is_nested])
        with self._explaining_errors():
            end_loans(self._runtime.interceptor)
            entry = id(module), module.training, exchanges_gradients(module)
            self._controller.script.begin(entry, size, may_refuse=not self._must_finish)
            self._entry, self._calls = (module, module.training), 0

    @never_compiled
    def _end_pass(self, is_whole: bool) -> None:
        if self._learns:
            self._entry = None
            self._controller.script.end(is_whole)

    @never_compiled
    def _before_outermost_call(self, module: nn.Module) -> None:
        end_loans(self._runtime.interceptor)
        if not any(self._closures):  # A step that raised has left its mark.
            self._closures.clear()
            self._must_finish = False
        if (weight := next(module.parameters(), None)) is not None:
            if weight in self._tensors:
                self._check_wrapper(module)
            if self._entry is None:
                self._overrun_if_passed()

    def _watch(self) -> bool:
        """Have the runtime see each operator, and say whether it does, for this thread."""
        return self._events.listener is not None and self._passes.watch()

    def _is_watching(self) -> bool:
        return self._events.listener is not None and self._passes.is_switched_on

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
            with self._runtime.naming_unseen_reads():
                yield
        except BaseException as error:
            is_ours = self._overrun.has_faked or isinstance(error, torch.OutOfMemoryError)
            if self._overrun.is_under_way and is_ours and isinstance(error, Exception):
                self._refuse(before_backward=True, after_backward=is_backward)
            self._abandon()
            if isinstance(error, BudgetTooSmall):
                self._on_outcome(error)
            raise

    def _abandon(self) -> None:
        """The work under way ends in an error, and so does any step whose closure it is."""
        self._closures.clear()
        self._must_finish = False
        self._end_pass(is_whole=False)

    def _way(self) -> Way:
        if self._must_finish:
            return Way.FOR_REAL
        # Only a pass can tell what budget would work.
        return Way.BY_SHAPES if self._depth or self._entry or not self._has_seen_a_pass else Way.STOP

    def _overrun_if_passed(self) -> None:
        self._limits.count_exit()
        if not self._overrun.is_under_way and self._limits.is_passed():
            self._watch()
            self._overrun.begin(0)

    def _check_updates(self, optimizer: Optimizer) -> None:
        """Before the first weight changes, since the script may go on to step other optimizers."""
        runtime, budget = self._runtime, self._limits.process
        with runtime.interceptor.paused():
            unsized = {optimizer, *self._tensors.optimizers}.difference(self._sized)
            needed = max(update_bytes(other, may_try_any=False) for other in unsized)
            if not budget.is_ample(needed + runtime.device.used_bytes()):
                runtime.device.trim(thorough=True)
                self._limits.measure_floor()
            if budget.floor + needed > budget.ceiling:
                self._overrun.begin(needed)
            else:
                self._sized.update(unsized)

    def _check_share(self) -> None:
        if self._learns and not (self._must_finish or self._depth):
            with self._explaining_errors():
                self._controller.script.check_share()

    def _on_read(self) -> None:
        """Inside the model a fake value only steers the pass. The script must never see one."""
        if not self._depth:
            self._refuse(before_backward=True)

    def _refuse(self, before_backward: bool = False, after_backward: bool = False) -> NoReturn:
        self._abandon()
        refusal = self._overrun.refuse(before_backward, after_backward, self._controller.script.strategy_minimum)
        self._on_outcome(refusal)
        raise refusal from None
