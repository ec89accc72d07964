"""``fit``: a strategy and a budget inside a user's own training loop."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from .budget import parse_budget, parse_size
from .errors import ConfigError, Unsupported
from .fitter import Fitter, StepShape
from .options import HEURISTICS, SOLVERS, STRATEGIES, MemoryOptions, Strategy
from .training.adascale import AdaScale

_OWN_OPTIONS = {
    "auto": {"step_in_backward", "step_on_host"},
    "none": set(),
    "checkpoint": {"step_in_backward"},
    "offload": {"step_in_backward", "step_on_host", "slices", "checkpoint_activation", "prefetch"},
    "region": {"step_in_backward", "step_on_host", "solver"},
    "dtr": {"step_in_backward", "heuristic", "max_recompute"},
}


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

    def step(self, loss: Callable[..., Tensor], *inputs: Any) -> Tensor:
        """Train on one batch, and return its detached loss.

        This stands for ``loss(*inputs).backward()``, ``optimizer.step()`` and ``optimizer.zero_grad()``. A new loss
        function, and inputs larger than any before, are first profiled in a pass that is then undone.
        """
        self._between_steps.close()
        try:
            return self._step(loss, inputs)
        finally:
            self._watch()

    def describe(self) -> str:
        """The plan, with its predicted peak and slowdown, and the minimum budget."""
        return self._fitter.describe() if self._planned else "There is no plan before the first step."

    def _watch(self) -> None:
        self._between_steps.enter_context(self._fitter.managed())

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
        losses.append(whole.detach())
        return whole / self._accumulate


def _spare(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


@contextmanager
def fit(
    model: nn.Module | Callable[[], nn.Module],
    optimizer: Optimizer | Callable[[Any], Optimizer],
    budget: str | float = "auto",
    strategy: str = "auto",
    *,
    accumulate: int = 1,
    clip_norm: float | None = None,
    device: str | torch.device | None = None,
    host_budget: str | None = None,
    spill_dir: str | None = None,
    **strategy_options: Any,
) -> Iterator[Fitted]:
    """Train ``model`` within ``budget``, to the weights that a plain loop reaches.

        with fit(model, optimizer, budget="1GiB") as fitted:
            for x, y in loader:
                loss = fitted.step(lambda x, y: cross_entropy(model(x), y), x, y)

    Other work inside the block, such as validation, keeps to the budget too. To build a model that is larger than
    the budget, pass a function that makes it and one that makes an optimizer from its parameters.
    """
    if not (isinstance(accumulate, int) and accumulate >= 1) or (clip_norm is not None and not clip_norm > 0):
        raise ConfigError(f"accumulate={accumulate} must be a whole number from 1, and clip_norm={clip_norm} above 0.")
    if isinstance(optimizer, Optimizer) and not isinstance(model, nn.Module):
        raise ConfigError("model is a function, so optimizer must be one too, as in lambda weights: AdamW(weights).")
    options = MemoryOptions(
        _strategy(strategy, strategy_options),
        parse_budget(budget),
        str(device or _device_of(model)),
        None if host_budget is None else parse_size(host_budget, "host_budget"),
        None if spill_dir is None else str(spill_dir),
    )
    fitter = Fitter(options, in_own_process=False)
    try:
        built = fitter.build(partial(_identity, model) if isinstance(model, nn.Module) else model)
        stepper = optimizer if isinstance(optimizer, Optimizer) else optimizer(built.parameters())
        _refuse_wrappers(built, stepper)
        fitter.attach(built, stepper, StepShape(accumulate, whole_gradients=clip_norm is not None))
        fitted = Fitted(fitter, built, stepper, accumulate, clip_norm)
        with fitted._between_steps:
            fitted._watch()
            yield fitted
    finally:
        fitter.close(keep_tensors=True)


def _identity(model: nn.Module) -> nn.Module:
    return model


def _device_of(model: object) -> str:
    weight = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    return "auto" if weight is None else str(weight.device)


def _strategy(name: str, options: dict[str, Any]) -> Strategy:
    if name not in _OWN_OPTIONS:
        hint = " A pipeline needs several processes: use the launch command." if name in STRATEGIES else ""
        raise ConfigError(f"strategy={name} is not one of {', '.join(_OWN_OPTIONS)}.{hint}")
    for key in options.keys() - _OWN_OPTIONS[name]:
        raise ConfigError(
            f"strategy={name} has no option {key}. It has: {', '.join(sorted(_OWN_OPTIONS[name])) or 'none'}."
        )
    strategy = Strategy(name, **options)
    checks = {
        "slices": (strategy.slices is None or _is_count(strategy.slices, 1), "a whole number from 1"),
        "prefetch": (_is_count(strategy.prefetch, 0), "a whole number from 0"),
        "solver": (strategy.solver in SOLVERS, " or ".join(SOLVERS)),
        "heuristic": (strategy.heuristic in HEURISTICS, f"one of {', '.join(HEURISTICS)}"),
        "max_recompute": (isinstance(strategy.max_recompute, int | float) and strategy.max_recompute > 0, "above 0"),
    }
    for key, (is_valid, wanted) in checks.items():
        if not is_valid:
            raise ConfigError(f"{key}={options[key]} must be {wanted}.")
    return strategy


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and value >= least


def _refuse_wrappers(model: nn.Module, optimizer: Optimizer) -> None:
    """Their hooks read ``.grad`` during backward, where it has been taken, and would count the profiled passes."""
    if isinstance(optimizer, AdaScale):
        raise Unsupported("fit cannot take an AdaScale optimizer. Use the launch command with optimizer=adascale_sgd.")
    if any(type(module).__name__.startswith(_DISTRIBUTED) for module in model.modules()):
        raise Unsupported("fit cannot take a model in DDP or FSDP. Use the launch command with nproc=N.")


_DISTRIBUTED = ("DistributedDataParallel", "FullyShardedDataParallel", "FSDP")
