"""``fitted.step``: the loop hands over its loss function, and the block runs backward and the optimizer's step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer

from ..batches.batch import Batch, Dimensions, growth
from ..batches.containers import tensors_in
from ..compat.tensors import version_of
from ..control.controller import Controller
from ..spec.errors import BudgetTooSmall, ConfigError
from .arguments import NEEDS_BLOCK, kind_of
from .listener import ScriptListener
from .tally import Tally


class Fitted:
    """A model and its optimizer under a budget. Made by ``fit``."""

    def __init__(
        self, controller: Controller, model: nn.Module, optimizer: Optimizer, accumulate: int, clip_norm: float | None
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self._controller, self._accumulate, self._clip_norm = controller, accumulate, clip_norm
        self._listener: ScriptListener | None = None  # while the block is open
        self._between_steps = ExitStack()
        self._planned: dict[object, list[Dimensions]] = {}
        self._drive: object = None  # that the plans are for
        self._passes = 0
        self._tally = Tally(controller)
        # While gradients accumulate: the weights that have a sum, and its version after the last pass.
        self._sums: dict[Tensor, int] = {}

    def step(self, loss: Callable[..., Tensor], *inputs: Any) -> Tensor:
        """Train on one batch, and return its detached loss.

        This stands for ``loss(*inputs).backward()``, ``optimizer.step()`` and ``optimizer.zero_grad()``. The pass of a
        new loss function, or of inputs larger than any before, is traced, and may be refused before its update.
        """
        if self._listener is None:
            raise ConfigError(NEEDS_BLOCK)
        if not callable(loss):
            raise ConfigError(
                f"The loss is {kind_of(loss)}. Pass a function that computes it, and then its inputs, as in "
                "fitted.step(lambda x, y: cross_entropy(model(x), y), x, y)."
            )
        self._check_sums()
        try:
            self._take_over()
            return self._step(loss, inputs)
        finally:
            self._hand_back()

    def describe(self) -> str:
        """The plan, with its predicted peak and slowdown, the minimum budget, and what the steps so far took."""
        return self._tally.describe() if self._passes else "There is no plan before the first step."

    @contextmanager
    def _open(self, listener: ScriptListener) -> Iterator[None]:
        with listener.installed(), self._between_steps:
            self._listener = listener
            self._hand_back()
            try:
                yield
            finally:
                self._listener = None

    def _take_over(self) -> None:
        """The runtime stays on from step to step, unless it has nothing to do in one."""
        self._between_steps.close()
        runtime = self._controller.runtime
        if runtime.is_bypassed:
            runtime.has_resumed_watching = True  # The script's own work may have sent tensors away.
            if runtime.interceptor.hook.may_switch(is_on=True):
                self._controller.passes.switch_off()

    def _hand_back(self) -> None:
        assert self._listener
        self._controller.passes.switch_on()
        self._between_steps.enter_context(self._controller.tiling())
        self._between_steps.enter_context(self._listener.listening())
        self._sums = {}
        if self._passes % self._accumulate:
            weights = (weight for group in self.optimizer.param_groups for weight in group["params"])
            self._sums = {weight: version_of(weight.grad) for weight in weights if weight.grad is not None}
            self._between_steps.enter_context(self.optimizer.register_step_pre_hook(self._refuse_own_step))

    def _check_sums(self) -> None:
        """A loop may change the gradients between passes, but one that clears them all has kept its zero_grad."""
        sums, self._sums = self._sums, {}
        if sums and all(_is_cleared(weight.grad, version) for weight, version in sums.items()):
            self._passes -= self._passes % self._accumulate
            raise ConfigError(
                f"The gradients were cleared before accumulate={self._accumulate} batches had added up. "
                "Remove zero_grad() from your loop: fitted.step calls it after each update."
            )

    def _refuse_own_step(self, *_: object) -> NoReturn:
        raise ConfigError(
            f"optimizer.step() was called before accumulate={self._accumulate} batches had added up. "
            "Remove it from your loop: fitted.step calls it."
        )

    def _step(self, loss: Callable[..., Tensor], inputs: tuple[Any, ...]) -> Tensor:
        controller = self._controller
        if self._passes:
            controller.check()
        batch = Batch(inputs, max((len(tensor) for tensor in tensors_in(inputs) if tensor.dim()), default=1))
        # A lambda written in the loop is a new object each time, with the same code.
        key: Any = getattr(loss, "__code__", type(loss))
        dimensions = batch.dimensions
        if is_larger := not controller.covers(growth(dimensions, self._planned.get(key, ())), key):
            controller.retrace(key)
        is_last = (self._passes + 1) % self._accumulate == 0
        losses: list[Tensor] = []
        try:
            controller.backward(partial(self._share, loss, inputs, losses), last=is_last, key=key, size=batch.nbytes)
        except BudgetTooSmall:
            controller.drop_gradients()
            self._passes -= self._passes % self._accumulate
            raise
        if controller.plans.drive is not self._drive:  # Other parameters are trained now, and the plans are void.
            self._drive, self._planned, is_larger = controller.plans.drive, {}, True
        if is_larger and not controller.will_trace(key):
            self._planned.setdefault(key, []).append(dimensions)
        self._passes += 1
        if is_last:
            if self._clip_norm is not None:
                with controller.managed():
                    nn.utils.clip_grad_norm_(self.model.parameters(), self._clip_norm, foreach=False)
            controller.step()
            self._tally.note_step()
        return losses[0]

    def _share(self, loss: Callable[..., Tensor], inputs: tuple[Any, ...], losses: list[Tensor]) -> Tensor:
        whole = loss(*inputs)
        if not isinstance(whole, Tensor):
            raise ConfigError(
                f"The loss function's result is {kind_of(whole)}. It must be one scalar tensor: "
                "return the loss alone, without .item()."
            )
        losses.append(whole.detach())
        return whole if self._accumulate == 1 else whole / self._accumulate


def _is_cleared(gradient: Tensor | None, version: int) -> bool:
    return gradient is None or (version_of(gradient) != version and not gradient.any())
