"""The private parts of ``torch.optim``: a step's hooks, and the functions that do the optimizers' arithmetic."""

import sys
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from .patching import replaced

_OWN_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_GLOBAL_HOOKS = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
_ELEMENTWISE = ("adadelta", "adagrad", "adam", "adamax", "asgd", "nadam", "radam", "rmsprop", "rprop", "sgd")


def attributes_without_hooks(optimizer: Optimizer) -> dict[str, Any]:
    """What a copy needs in order to step. A scheduler's wrapper around ``step`` would step the original."""
    own = {name: item for name, item in vars(optimizer).items() if name != "step"}
    return own | {name: {} for name in own if name in _OWN_HOOKS or name.endswith("state_dict_hooks")}


def without_global_hooks() -> AbstractContextManager[None]:
    return replaced(sys.modules["torch.optim.optimizer"], {name: {} for name in _GLOBAL_HOOKS})


def update_functions() -> list[tuple[ModuleType, str]]:
    """Each takes a list of weights, and lists of their gradients and state. ``step`` finds it in its module."""
    return [(sys.modules[f"torch.optim.{name}"], name) for name in _ELEMENTWISE]


def has_step_hooks(optimizer: Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def note_step(optimizer: Optimizer) -> None:
    """After a step that was taken for it, or a scheduler warns that the optimizer has not stepped."""
    vars(optimizer)["_opt_called"] = True
