"""An optimizer's extras: its state that belongs to no weight, such as a step size that it keeps in ``param_groups``.

Those lie among its settings, and a resumed job's own settings must win. So only what differs from the optimizer as it
was built is saved.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..spec.errors import ConfigError
from .tensor_file import Stored
from .values import pack, unpack

_NOT_EXTRAS = ("params", "param_names", "lr")  # the loop sets the rate before each step


@dataclass(frozen=True)
class Settings:
    """An optimizer's values as it was built, in a form that its steps cannot change."""

    tables: list[dict[Any, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, optimizer: Optimizer) -> "Settings":
        return cls([{key: _frozen(value) for key, value in table.items()} for table in _tables(optimizer)])


def save_extras(optimizer: Optimizer, built: Settings, name: str, tensors: dict[str, Tensor]) -> Any:
    changed = [
        {key: value for key, value in table.items() if key not in before or before[key] != _frozen(value)}
        for table, before in zip(_tables(optimizer), built.tables, strict=False)
    ]
    return pack(changed, name, tensors)


def load_extras(saved: Any, stored: Mapping[str, Stored], optimizer: Optimizer, device: torch.device) -> None:
    attributes, state, *groups = unpack(saved, stored, torch.empty(0, device=device))
    if any(groups) and len(groups) != len(optimizer.param_groups):
        raise ConfigError(
            f"{type(optimizer).__name__} has saved values for {len(groups)} parameter groups, and this job has "
            f"{len(optimizer.param_groups)}. Resume with the param_groups that wrote the checkpoint."
        )
    targets: list[Any] = [vars(optimizer), optimizer.state, *optimizer.param_groups]
    for target, values in zip(targets, (attributes, state, *groups), strict=False):
        for key, value in values.items():
            now = target.get(key)
            target[key] = value.to(now.device) if isinstance(now, Tensor) and isinstance(value, Tensor) else value


def _tables(optimizer: Optimizer) -> list[dict[Any, Any]]:
    """Its own numbers, its state that belongs to no weight, and each group's values."""
    numbers = {key: value for key, value in vars(optimizer).items() if _is_number(value)}
    state = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
    groups = [{key: group[key] for key in group if key not in _NOT_EXTRAS} for group in optimizer.param_groups]
    return [numbers, state, *groups]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or (type(value) is Tensor and value.numel() == 1)


def _frozen(value: Any) -> Any:
    """Equal for equal values. A tensor of several elements equals nothing, and so is always saved."""
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 else object()
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return [_frozen(item) for item in value] if isinstance(value, list | tuple) else value
