"""What the updater needs to step SGD, Adam and AdamW one weight at a time: their state, and PyTorch's own rule."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from ..compat.optimizers import has_step_hooks
from ..spec.errors import Unsupported
from .updater import Rule

Group = dict[str, Any]
_SGD_OPTIONS = ("weight_decay", "momentum", "lr", "dampening", "nesterov", "maximize", "foreach", "fused")
_ADAM_OPTIONS = ("amsgrad", "lr", "weight_decay", "eps", "maximize", "foreach", "fused", "decoupled_weight_decay")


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


def temporaries_of(function: str, options: dict[str, Any]) -> int:
    """The most tensors of a weight's size that one of ``torch.optim``'s update functions makes."""
    if options.get("fused"):
        return 0
    decays_gradient = options.get("weight_decay") and not options.get("decoupled_weight_decay")
    return {"sgd": 2, "adam": 3 if decays_gradient or options.get("maximize") else 2}.get(function, 6)


def rule_of(optimizer: Optimizer, group: Group) -> Rule:
    if isinstance(optimizer, SGD):
        options = {name: group[name] for name in _SGD_OPTIONS}
        return Rule(sgd, options, (True, True, bool(group["momentum"])), temporaries_of("sgd", options))
    options = {name: group[name] for name in _ADAM_OPTIONS}
    # True makes PyTorch check each weight.
    options.update(beta1=group["betas"][0], beta2=group["betas"][1], has_complex=True)
    return Rule(adam, options, (True, True, True, True, group["amsgrad"], True), temporaries_of("adam", options))


def prepare_update(
    optimizer: Optimizer, group: Group, rule: Rule, weight: Tensor, zeros: Callable[[int], Tensor]
) -> tuple[Rule, list[Tensor]]:
    """The rule for a weight of the group, and its state, which ``zeros(number)`` makes at its first step."""
    if not (names := state_names(optimizer, group)):
        return rule, []
    state = optimizer.state[weight]
    if is_first := any(state.get(name) is None for name in names):
        state.update({name: zeros(number) for number, name in enumerate(names)})
    if isinstance(optimizer, SGD):
        return replace(rule, function=first_sgd, temporaries=2) if is_first else rule, [state[names[0]]]
    if is_first:
        state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device if group["fused"] else "cpu")
    return rule, [state[name] for name in (*names, "step")]


def first_sgd(weights: list[Tensor], gradients: list[Tensor], buffers: list[Tensor], **options: Any) -> None:
    """The first step starts the momentum from the gradient, not from zero."""
    started: list[Any] = [None] * len(buffers)
    sgd(weights, gradients, started, **options)
    for buffer, momentum in zip(buffers, started, strict=True):
        buffer.copy_(momentum)
