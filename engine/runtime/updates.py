"""The optimizer's step for one parameter, in pieces, on the optimizer's own state and with PyTorch's own kernels."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from ..compat.optimizers import has_step_hooks
from ..spec.errors import Unsupported
from .pieces import Compute

Group = dict[str, Any]


def check_needs_no_closure(optimizer: Optimizer) -> None:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise Unsupported(
            f"{type(optimizer).__name__} needs a closure, to run the model again within its step. Call its step from "
            "a loop of your own, inside `with fit(model, budget=...):` with no optimizer given."
        )


def is_streamable(optimizer: Optimizer) -> bool:
    """Whether its step is known to be elementwise. Any other optimizer takes its whole step after backward."""
    unusual = any(group.get("differentiable") or group.get("capturable") for group in optimizer.param_groups)
    return type(optimizer) in (SGD, Adam, AdamW) and not unusual and not _is_hooked(optimizer)


def _is_hooked(optimizer: Optimizer) -> bool:
    """Whether ``step`` runs code from outside PyTorch. A scheduler's wrapper only notes that it was called."""
    step: Any = optimizer.step
    while step is not None:
        # A wrapper copies the names of what it wraps, but not its globals.
        if not getattr(step, "__globals__", {}).get("__name__", "").startswith("torch."):
            return True
        step = getattr(step, "__wrapped__", None)
    return has_step_hooks(optimizer)


def state_names(optimizer: Optimizer, group: Group) -> tuple[str, ...]:
    """The tensors of a parameter's size that the optimizer keeps. An unknown one is taken to be like Adam."""
    if isinstance(optimizer, SGD):
        return ("momentum_buffer",) if group["momentum"] else ()
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if group.get("amsgrad") else ("exp_avg", "exp_avg_sq")


def existing_state(optimizer: Optimizer, group: Group, weight: Tensor) -> list[Tensor] | None:
    """None before the parameter's first step."""
    state = optimizer.state.get(weight, {})
    found = [state.get(name) for name in state_names(optimizer, group)]
    return None if any(tensor is None for tensor in found) else found


def update_whole(optimizer: Optimizer, group: Group, weights: list[Tensor]) -> None:
    """Step parameters that have a gradient and their state, in one call."""
    gradients: list[Any] = [weight.grad for weight in weights]
    states = [optimizer.state.get(weight, {}) for weight in weights]
    if isinstance(optimizer, SGD):
        sgd(weights, gradients, [state.get("momentum_buffer") for state in states], **_sgd_options(group))
        return
    means, squares, largest, steps = (
        [state[name] for state in states if name in state]
        for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
    )
    has_complex = any(weight.is_complex() for weight in weights)
    adam(weights, gradients, means, squares, largest, steps, has_complex=has_complex, **_adam_options(group))


def prepare_update(
    optimizer: Optimizer, group: Group, weight: Tensor, zeros: Callable[[int], Tensor]
) -> tuple[list[Tensor], Compute]:
    """The parameter's state, made by ``zeros(number)`` at its first step, and the computation on
    pieces of (weight, *state, gradient)."""
    names = state_names(optimizer, group)
    state = optimizer.state[weight] if names else {}
    is_first = any(state.get(name) is None for name in names)
    if is_first:
        state.update({name: zeros(number) for number, name in enumerate(names)})
    if isinstance(optimizer, SGD):
        return [state[name] for name in names], _sgd(group, is_first)
    if is_first:
        state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device if group["fused"] else "cpu")
    return [state[name] for name in names], _adam(group, state["step"])


def _sgd_options(group: Group) -> dict[str, Any]:
    names = ("weight_decay", "momentum", "lr", "dampening", "nesterov", "maximize", "foreach", "fused")
    return {name: group[name] for name in names}


def _adam_options(group: Group) -> dict[str, Any]:
    names = ("amsgrad", "lr", "weight_decay", "eps", "maximize", "foreach", "fused", "decoupled_weight_decay")
    return {"beta1": group["betas"][0], "beta2": group["betas"][1], **{name: group[name] for name in names}}


def _sgd(group: Group, is_first: bool) -> Compute:
    options = _sgd_options(group)

    def compute(pieces: list[Tensor], last: bool) -> None:
        weight, *state, gradient = pieces
        # The first step starts the momentum from the gradient, not from zero.
        buffers: list[Any] = [None if is_first or not state else state[0]]
        sgd([weight], [gradient], buffers, **options)
        if is_first:
            state[0].copy_(buffers[0])

    return compute


def _adam(group: Group, step: Tensor) -> Compute:
    options = _adam_options(group)

    def compute(pieces: list[Tensor], last: bool) -> None:
        weight, mean, square, *largest, gradient = pieces
        # Each call counts a step, and a fused kernel wants the count where the piece is.
        is_apart = weight.is_cpu and not step.is_cpu
        steps = [step.cpu() if is_apart else step if last else step.clone()]
        adam([weight], [gradient], [mean], [square], largest, steps, has_complex=weight.is_complex(), **options)
        if is_apart and last:
            step.add_(1)

    return compute
