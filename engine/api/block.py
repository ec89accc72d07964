"""``fit``: a strategy and a budget inside a user's own training loop."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from ..control.fitter import Fitter, StepShape
from ..spec.budget import parse_budget, parse_size
from ..spec.errors import ConfigError
from ..spec.options import MemoryOptions
from .arguments import check_given, check_pair, check_values, checked_model, kind_of, read_strategy, with_unit

_NEEDS_BLOCK = "fit works only inside its block: write `with fit(model, optimizer) as fitted:`, and train in there."


class Fitted:
    """A model and its optimizer under a budget. Made by ``fit``."""

    def __init__(
        self, fitter: Fitter, model: nn.Module, optimizer: Optimizer, accumulate: int, clip_norm: float | None
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self._fitter, self._accumulate, self._clip_norm = fitter, accumulate, clip_norm
        self._between_steps = ExitStack()
        self._planned: dict[object, int] = {}
        self._passes = 0
        self._is_open = False
        # While gradients accumulate: the weights that have a sum, and its version after the last pass.
        self._sums: dict[Tensor, int] = {}

    def step(self, loss: Callable[..., Tensor], *inputs: Any) -> Tensor:
        """Train on one batch, and return its detached loss.

        This stands for ``loss(*inputs).backward()``, ``optimizer.step()`` and ``optimizer.zero_grad()``. A new loss
        function, and inputs larger than any before, are first profiled in a pass that is then undone.
        """
        if not self._is_open:
            raise ConfigError(_NEEDS_BLOCK)
        if not callable(loss):
            raise ConfigError(
                f"The loss is {kind_of(loss)}. Pass a function that computes it, and then its inputs, as in "
                "fitted.step(lambda x, y: cross_entropy(model(x), y), x, y)."
            )
        self._check_sums()
        self._between_steps.close()
        try:
            return self._step(loss, inputs)
        finally:
            self._watch()

    def describe(self) -> str:
        """The plan, with its predicted peak and slowdown, and the minimum budget."""
        return self._fitter.describe() if self._planned else "There is no plan before the first step."

    @contextmanager
    def _open(self) -> Iterator[None]:
        with self._between_steps:
            self._watch()
            self._is_open = True
            try:
                yield
            finally:
                self._is_open = False

    def _watch(self) -> None:
        self._between_steps.enter_context(self._fitter.managed())
        self._sums = {}
        if self._passes % self._accumulate:
            weights = (weight for group in self.optimizer.param_groups for weight in group["params"])
            self._sums = {weight: weight.grad._version for weight in weights if weight.grad is not None}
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
        fitter = self._fitter
        size = sum(leaf.numel() * leaf.element_size() for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor))
        # A lambda written in the loop is a new object each time, with the same code.
        key = getattr(loss, "__code__", type(loss))
        if self._passes:
            fitter.check()
        if fitter.is_stale:
            self._planned.clear()
        if size > self._planned.get(key, -1):
            trial = partial(self._share, loss, tree_map_only(Tensor, _spare, inputs), [])
            fitter.plan([trial] * 2, [size] * 2, type(self.model).__name__)
            self._planned[key] = size
        is_last = (self._passes + 1) % self._accumulate == 0
        losses: list[Tensor] = []
        fitter.backward(partial(self._share, loss, inputs, losses), last=is_last)
        self._passes += 1
        if is_last:
            if self._clip_norm is not None:
                with fitter.managed():
                    nn.utils.clip_grad_norm_(self.model.parameters(), self._clip_norm, foreach=False)
            fitter.step()
        return losses[0]

    def _share(self, loss: Callable[..., Tensor], inputs: tuple[Any, ...], losses: list[Tensor]) -> Tensor:
        whole = loss(*inputs)
        if not isinstance(whole, Tensor):
            raise ConfigError(
                f"The loss function's result is {kind_of(whole)}. It must be one scalar tensor: "
                "return the loss alone, without .item()."
            )
        losses.append(whole.detach())
        return whole / self._accumulate


def _is_cleared(gradient: Tensor | None, version: int) -> bool:
    return gradient is None or (gradient._version != version and not gradient.any())


def _spare(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


def fit(
    model: nn.Module | Callable[[], nn.Module],
    optimizer: Optimizer | Callable[[Any], Optimizer],
    budget: str | float = "auto",
    strategy: str = "auto",
    *,
    accumulate: int = 1,
    clip_norm: float | None = None,
    device: str | torch.device | None = None,
    host_budget: str | int | None = None,
    spill_dir: str | None = None,
    spill_cache: bool = True,
    **strategy_options: Any,
) -> AbstractContextManager[Fitted]:
    """Train ``model`` within ``budget``, to the weights that a plain loop reaches.

        with fit(model, optimizer, budget="1GiB") as fitted:
            for x, y in loader:
                loss = fitted.step(lambda x, y: cross_entropy(model(x), y), x, y)

    Other work inside the block, such as validation, keeps to the budget too. To build a model that is larger than
    the budget, pass a function that makes it and one that makes an optimizer from its parameters.
    """
    check_given(model, optimizer)
    check_values(accumulate=accumulate, clip_norm=clip_norm, spill_cache=spill_cache)
    options = MemoryOptions(
        read_strategy(strategy, strategy_options),
        parse_budget(with_unit(budget)),
        str(device or _device_of(model)),
        None if host_budget is None else parse_size(with_unit(host_budget), "host_budget"),
        None if spill_dir is None else str(spill_dir),
        spill_cache,
    )
    return _Block(_fitting(model, optimizer, options, accumulate, clip_norm))


class _Block(AbstractContextManager[Fitted]):
    """Names the mistake when it is taken for the ``Fitted`` that entering it gives."""

    def __init__(self, fitting: AbstractContextManager[Fitted]) -> None:
        self._fitting = fitting

    def __enter__(self) -> Fitted:
        return self._fitting.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self._fitting.__exit__(*error)

    def __getattr__(self, name: str) -> NoReturn:
        raise ConfigError(_NEEDS_BLOCK) if name in ("step", "describe", "model", "optimizer") else AttributeError(name)


@contextmanager
def _fitting(
    model: nn.Module | Callable[[], nn.Module],
    optimizer: Optimizer | Callable[[Any], Optimizer],
    options: MemoryOptions,
    accumulate: int,
    clip_norm: float | None,
) -> Iterator[Fitted]:
    fitter = Fitter(options, in_own_process=False)
    try:
        built = fitter.build(lambda: model if isinstance(model, nn.Module) else checked_model(model()))
        stepper = optimizer if isinstance(optimizer, Optimizer) else optimizer(built.parameters())
        check_pair(built, stepper)
        fitter.attach(built, stepper, StepShape(accumulate, whole_gradients=clip_norm is not None))
        fitted = Fitted(fitter, built, stepper, accumulate, clip_norm)
        with fitted._open():
            yield fitted
    finally:
        fitter.close(keep_tensors=True)


def _device_of(model: object) -> str:
    weight = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    return "auto" if weight is None else str(weight.device)
