"""The most memory that one operator of an optimizer's step needs, known before the optimizer has stepped.

Everything else can leave the device meanwhile, so this is what the step adds to the minimum budget.
"""

import copy
import inspect
import random
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.overrides import TorchFunctionMode

from ..compat.dispatch import DispatchMode
from ..compat.memory import bar_address
from ..compat.optimizers import attributes_without_hooks, without_global_hooks
from ..compat.tensors import storage_of
from ..residency.trace import SMALLEST_MOVED
from ..runtime.estimates import Estimate, Estimates
from ..runtime.operators import describe, is_plain, tensor_bytes, tensors_in

# An elementwise operator has up to three inputs and an output.
_OPERANDS = 4


def update_bytes(optimizer: Optimizer, may_try_any: bool) -> int:
    """A copy of the optimizer takes a step on the meta device. Call with the runtime paused.

    Unless ``may_try_any``, only one of PyTorch's own does, since another's ``step`` may count or log. Without that
    trial the step is taken to be elementwise.
    """
    groups, weights = optimizer.param_groups, weights_of(optimizer)
    if isinstance(optimizer, LBFGS):  # It works on all the weights as one vector.
        return _OPERANDS * tensor_bytes(weights)
    if _is_stock(optimizer) and all(group.get("fused") for group in groups):
        return 0  # It runs in pieces.
    trial = _trial(optimizer) if may_try_any or _is_stock(optimizer) else None
    return trial.most_bytes if trial else elementwise_bytes(weights)


def state_bytes(optimizer: Optimizer) -> dict[Tensor, int] | None:
    """The state that each weight will have. None for an optimizer that is not PyTorch's own, or cannot be tried."""
    trial = _trial(optimizer) if _is_stock(optimizer) else None
    return dict(zip(weights_of(optimizer), trial.state_bytes, strict=True)) if trial else None


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def elementwise_bytes(weights: list[Tensor]) -> int:
    """State is often kept in single precision, whatever the weight's."""
    return _OPERANDS * max((w.numel() * max(w.element_size(), 4) for w in weights if w.requires_grad), default=0)


def working_set(args: tuple[Any, ...], kwargs: dict[str, Any], estimate: Estimate) -> int:
    """What must be on the device for one call: its arguments' storages, its outputs and its workspace."""
    storages = {storage_of(tensor) for tensor in tensors_in((args, tuple(kwargs.values()))) if is_plain(tensor)}
    return sum(storage.nbytes() for storage in storages) + estimate.nbytes + estimate.workspace


class _Trial(NamedTuple):
    most_bytes: int  # for one operator
    state_bytes: list[int]  # for each weight


def _is_stock(optimizer: Optimizer) -> bool:
    return all(part.__module__.startswith("torch.optim.") for part in (type(optimizer), _step_of(optimizer)))


def _step_of(optimizer: Optimizer) -> Callable[[Optimizer], object]:
    return inspect.unwrap(type(optimizer).step)  # Whatever a script has wrapped around it is for the real steps.


def _trial(optimizer: Optimizer) -> _Trial | None:
    """The step may need a closure, real values, or a kernel that has no shape function.

    A thread of its own has none of this one's modes, and can have others though the runtime is paused.
    """
    with suppress(Exception), ThreadPoolExecutor(1) as thread:
        return thread.submit(_tried, optimizer).result()
    return None


@torch.no_grad()
def _tried(optimizer: Optimizer) -> _Trial:
    twin, step = object.__new__(type(optimizer)), _step_of(optimizer)
    with _MetaCopies():
        vars(twin).update(copy.deepcopy(attributes_without_hooks(optimizer), {id(optimizer): twin}))
    for group in twin.param_groups:
        group.update({way: False for way in ("foreach", "fused", "capturable") if way in group})
        for weight in group["params"]:
            weight.grad = torch.empty_like(weight) if weight.requires_grad else None
            bar_address(weight)
    python_draws = random.getstate()
    try:
        with without_global_hooks(), torch.random.fork_rng([]), warnings.catch_warnings(), _Sizing() as sizing:
            warnings.simplefilter("ignore")
            step(twin)
            step(twin)  # The first one may only start the state.
    finally:
        random.setstate(python_draws)
    states = (tensors_in(list(twin.state.get(weight, {}).values())) for weight in weights_of(twin))
    return _Trial(sizing.most_bytes, [sum(t.nbytes for t in state if t.nbytes >= SMALLEST_MOVED) for state in states])


class _MetaCopies(TorchFunctionMode):
    """Makes ``deepcopy`` give tensors that have no memory. A parameter copies itself through ``clone``."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__ or func is Tensor.clone:
            tensor = args[0]
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)
        return func(*args, **(kwargs or {}))


class _Sizing(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._estimates = Estimates()
        self.most_bytes = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        info, kwargs = describe(func), kwargs or {}
        if info.reads_data and info.is_lone_view and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype, device="cpu").item()  # for `item`, which has nothing to read
        # The runtime cuts a list of tensors into single ones if it has to.
        is_list = "foreach" in info.base and isinstance(args[0], list)
        single = tuple([max(item, key=_numel)] if is_list and isinstance(item, list) else item for item in args)
        self.most_bytes = max(
            self.most_bytes, working_set(single, kwargs, self._estimates.before(info, single, kwargs))
        )
        if info.writes == [0] and not info.resizes and isinstance(args[0], Tensor) and args[0].is_meta:
            return args[0]  # There is nothing to write, and the shape functions are slow.
        return func(*args, **kwargs)


def _numel(item: object) -> int:
    return item.numel() if isinstance(item, Tensor) else 0
