"""``fitted.step``: the loop hands over its loss function, and the block runs backward and the optimizer's step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer

from ..batches.batch import Batch, Dimensions, growth
from ..batches.containers import map_tensors, tensors_in
from ..compat.tensors import version_of
from ..control.controller import Controller
from ..spec.errors import ConfigError
from .arguments import NEEDS_BLOCK, kind_of
from .spelling import spelled_for_python
from .supervisor import Supervisor


class Fitted:
    """A model and its optimizer under a budget. Made by ``fit``."""

    def __init__(
        self, controller: Controller, model: nn.Module, optimizer: Optimizer, accumulate: int, clip_norm: float | None
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self._controller, self._accumulate, self._clip_norm = controller, accumulate, clip_norm
        self._supervisor: Supervisor | None = None  # while the block is open
        self._runtime_on, self._between_steps = ExitStack(), ExitStack()
        self._is_runtime_on = False
        self._planned: dict[object, list[Dimensions]] = {}
        self._passes = 0
        # While gradients accumulate: the weights that have a sum, and its version after the last pass.
        self._sums: dict[Tensor, int] = {}

    def step(self, loss: Callable[..., Tensor], *inputs: Any) -> Tensor:
        """Train on one batch, and return its detached loss.

        This stands for ``loss(*inputs).backward()``, ``optimizer.step()`` and ``optimizer.zero_grad()``. A new loss
        function, and inputs larger than any before, are first profiled in a pass that is then undone.
        """
        if self._supervisor is None:
            raise ConfigError(NEEDS_BLOCK)
        if not callable(loss):
            raise ConfigError(
                f"The loss is {kind_of(loss)}. Pass a function that computes it, and then its inputs, as in "
                "fitted.step(lambda x, y: cross_entropy(model(x), y), x, y)."
            )
        self._check_sums()
        try:
            self._take_over()
            with spelled_for_python():
                return self._step(loss, inputs)
        finally:
            self._hand_back()

    def describe(self) -> str:
        """The plan, with its predicted peak and slowdown, and the minimum budget."""
        return self._controller.describe() if self._planned else "There is no plan before the first step."

    @contextmanager
    def _open(self, supervisor: Supervisor) -> Iterator[None]:
        with supervisor.installed(), self._controller.runtime.prepared(), self._runtime_on, self._between_steps:
            self._supervisor = supervisor
            self._hand_back()
            try:
                yield
            finally:
                self._supervisor = None

    def _take_over(self) -> None:
        """The runtime stays on from step to step, unless it has nothing to do in one."""
        self._between_steps.close()
        runtime = self._controller.runtime
        if runtime.is_idle:
            runtime.has_woken = True  # The script's own work may have sent tensors away.
            if runtime.interceptor.tap.may_switch(is_on=True):
                self._runtime_on.close()
                self._is_runtime_on = False

    def _hand_back(self) -> None:
        assert self._supervisor
        if not self._is_runtime_on:
            self._runtime_on.enter_context(self._controller.runtime.on(watching=True))
            self._is_runtime_on = True
        self._between_steps.enter_context(self._controller.splitting.unplanned())
        self._between_steps.enter_context(self._supervisor.in_charge())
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
        self._plan_for(loss, inputs)
        is_last = (self._passes + 1) % self._accumulate == 0
        losses: list[Tensor] = []
        controller.backward(partial(self._share, loss, inputs, losses), last=is_last)
        self._passes += 1
        if is_last:
            if self._clip_norm is not None:
                with controller.managed():
                    nn.utils.clip_grad_norm_(self.model.parameters(), self._clip_norm, foreach=False)
            controller.step()
        return losses[0]

    def _plan_for(self, loss: Callable[..., Tensor], inputs: tuple[Any, ...]) -> None:
        controller = self._controller
        if controller.is_stale:
            self._planned.clear()
        batch = Batch(inputs, max((len(tensor) for tensor in tensors_in(inputs) if tensor.dim()), default=1))
        # A lambda written in the loop is a new object each time, with the same code.
        key, dimensions = getattr(loss, "__code__", type(loss)), batch.dimensions
        if key not in self._planned or not controller.covers(growth(dimensions, self._planned[key])):
            trial = partial(self._share, loss, map_tensors(inputs, _spare), [])
            controller.plan([trial] * 2, [batch.nbytes] * 2, type(self.model).__name__)
            self._planned.setdefault(key, []).append(dimensions)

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


def _spare(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor
