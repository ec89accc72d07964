"""``fit``: a strategy and a budget inside a user's own script."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NoReturn, TypeVar, overload

import torch
from torch import nn
from torch.optim import Optimizer

from ..control.controller import Controller
from ..planning.step import StepShape
from ..spec.budget import parse_budget, parse_size
from ..spec.errors import ConfigError
from ..spec.options import MemoryOptions
from ..spec.spelling import spelled_for_python
from .arguments import (
    NEEDS_BLOCK,
    check_given,
    check_left_to_script,
    check_pair,
    check_values,
    made,
    read_strategy,
    with_unit,
)
from .events import Events
from .fitted import Fitted
from .listener import ScriptListener
from .own_script import OwnScript

log = logging.getLogger(__name__)

Model = nn.Module | Callable[[], nn.Module]
Stepper = Optimizer | Callable[[Any], Optimizer]
Given = TypeVar("Given")


@overload
def fit(
    model: Model | None = None, optimizer: None = None, budget: str | float = ..., strategy: str = ..., **options: Any
) -> AbstractContextManager[OwnScript]: ...


@overload
def fit(
    model: Model, optimizer: Stepper, budget: str | float = ..., strategy: str = ..., **options: Any
) -> AbstractContextManager[Fitted]: ...


def fit(
    model: Model | None = None,
    optimizer: Stepper | None = None,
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
) -> AbstractContextManager[Any]:
    """Train ``model`` within ``budget``, to the weights that the script reaches without it.

        with fit(model, budget="8GiB"):
            trainer.train()

    Any other model that runs in the block is found and held to the budget too, so ``model`` may be left out.
    Given the optimizer, the block takes the steps itself, which needs less memory and is checked before any update:

        with fit(model, optimizer, budget="1GiB") as fitted:
            for x, y in loader:
                loss = fitted.step(lambda x, y: cross_entropy(model(x), y), x, y)

    Other work inside the block, such as validation, keeps to the budget too. To build a model that is larger than
    the budget, pass a function that makes it, and make the optimizer inside the block or pass a function for that too.
    """
    with spelled_for_python():
        check_given(model, optimizer)
        check_values(accumulate=accumulate, clip_norm=clip_norm, spill_cache=spill_cache)
        options = MemoryOptions(
            read_strategy(strategy, strategy_options),
            parse_budget(with_unit(budget)),
            str(device or _device_of(model)),
            None if host_budget is None else parse_size(with_unit(host_budget), "host_budget"),
            None if spill_dir is None else str(spill_dir),
            spill_cache,
            local_processes=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        )
        if model is not None and optimizer is not None:
            return _Block(partial(_fitting, model, optimizer, options, accumulate, clip_norm))
        check_left_to_script(accumulate, clip_norm, strategy_options)
        return _Block(partial(_learning, model, options, device is not None))


class _Block(AbstractContextManager[Given]):
    """Names the mistake when it is never entered, or is taken for what entering it gives."""

    _entered: "_Block[Any] | None" = None  # or one that a notebook enters by hand would close when it is collected

    def __init__(self, make: Callable[[], AbstractContextManager[Given]]) -> None:
        self._make, self._is_used = make, False
        self._open: AbstractContextManager[Given] | None = None

    def __enter__(self) -> Given:
        self._is_used, fitting = True, self._make()
        given = fitting.__enter__()
        self._open, _Block._entered = fitting, self
        return given

    def __exit__(self, *error: Any) -> bool | None:
        assert self._open is not None
        fitting, self._open, _Block._entered = self._open, None, None
        return fitting.__exit__(*error)

    def __del__(self) -> None:
        if not self._is_used:
            log.warning("fit was called without `with`, so no budget holds. Train inside `with fit(model, ...):`.")

    def __getattr__(self, name: str) -> NoReturn:
        raise ConfigError(NEEDS_BLOCK) if name in ("step", "describe", "model", "optimizer") else AttributeError(name)


@contextmanager
def _learning(model: Model | None, options: MemoryOptions, is_device_given: bool) -> Iterator[OwnScript]:
    script = OwnScript(options)
    with spelled_for_python(), script._open(model, is_device_given):
        yield script


@contextmanager
def _fitting(
    model: Model, optimizer: Stepper, options: MemoryOptions, accumulate: int, clip_norm: float | None
) -> Iterator[Fitted]:
    events = Events()
    with spelled_for_python(), events.installed():
        controller = Controller(options, in_own_process=False)
        try:
            built = controller.build(partial(made, model))
            with controller.runtime.building():  # Some optimizers make their state at once.
                stepper = optimizer if isinstance(optimizer, Optimizer) else optimizer(built.parameters())
            check_pair(built, stepper)
            controller.attach(
                built, stepper, StepShape(accumulate, whole_gradients=clip_norm is not None), type(built).__name__
            )
            fitted = Fitted(controller, built, stepper, accumulate, clip_norm)
            with fitted._open(ScriptListener(controller, events)):
                yield fitted
        finally:
            controller.close(keep_tensors=True)


def _device_of(model: object) -> str:
    weight = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    return "auto" if weight is None else str(weight.device)
