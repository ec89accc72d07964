"""Make the job's optimizer, with the parameter groups that ``param_groups`` picks by name."""

from collections.abc import Callable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from ..spec.adapter_folder import PEFT_PREFIX
from ..spec.errors import ConfigError
from ..spec.job import Job
from .muon import Muon


def build_optimizer(
    job: Job, model: nn.Module, holds: Callable[[str], bool] = lambda name: True
) -> torch.optim.Optimizer:
    """Over the trained parameters that this process ``holds``, in the same groups on every process.

    The first group has the parameters that no glob matches, if the model has any.
    """
    first_names = {weight: name for name, weight in model.named_parameters() if weight.requires_grad}
    groups = [
        options | {"params": [weight for weight in weights if holds(first_names[weight])]}
        for options, weights in _groups(job, model)
    ]
    if not any(group["params"] for group in groups):  # A stage may be frozen, and an optimizer wants a parameter.
        groups[0]["params"] = [nn.Parameter(torch.zeros(1, device=next(iter(first_names)).device), False)]
    optimizer = job.optimizer(groups if job.param_groups else groups[0]["params"])
    if isinstance(optimizer, Muon):
        optimizer.divide(model)
    for group in job.param_groups:
        _check_options(group, optimizer)
    return optimizer


def _groups(job: Job, model: nn.Module) -> list[tuple[dict[str, Any], list[nn.Parameter]]]:
    """A tied weight answers to each of its names, and one under an adapter also to its name in the base model."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        names.setdefault(weight, []).extend([name, name.removeprefix(PEFT_PREFIX)])
    left = dict.fromkeys(weight for weight in names if weight.requires_grad)
    groups = []
    for group in job.param_groups:
        glob = group["match"]
        matched = [weight for weight, known in names.items() if any(fnmatchcase(name, glob) for name in known)]
        if not any(weight.requires_grad for weight in matched):
            trained = [known[1] for weight, known in names.items() if weight.requires_grad]
            raise ConfigError(_no_match_message(glob, trained, bool(matched)))
        taken = [weight for weight in matched if weight in left]
        if not taken:
            raise ConfigError(
                f"param_groups: every parameter that {glob} matches is taken by an earlier entry, since the first "
                "match wins. Move this entry up, or remove it."
            )
        for weight in taken:
            del left[weight]
        groups.append(({key: value for key, value in group.items() if key != "match"}, taken))
    return [({}, list(left)), *groups] if left else groups


def _no_match_message(glob: str, trained: list[str], only_frozen: bool) -> str:
    examples = get_close_matches(glob, trained, cutoff=0.4) or list(dict.fromkeys([trained[0], trained[-1]]))
    found = "only frozen parameters" if only_frozen else "no parameter"
    return (
        f"param_groups: {glob} matches {found}. A glob covers a whole name, as *norm* does; "
        f"the trained parameters have names such as {', '.join(examples)}."
    )


def _check_options(group: dict[str, Any], optimizer: torch.optim.Optimizer) -> None:
    """An optimizer checks its own arguments, and keeps whatever a group says without looking at it."""
    for key, value in group.items():
        if key == "match":
            continue
        where = f"param_groups: {key}={value} for {group['match']}"
        if key not in optimizer.defaults:
            known = ", ".join(optimizer.defaults)
            raise ConfigError(f"{where} is no option of {type(optimizer).__name__}. It has {known}.")
        default = optimizer.defaults[key]
        if _is_number(default) and not ((_is_number(value) and value >= 0) or value == default):
            raise ConfigError(f"{where} must be a number from 0.")
        if isinstance(default, tuple) and not (isinstance(value, tuple | list) and len(value) == len(default)):
            raise ConfigError(f"{where} must be a list such as {list(default)}.")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
