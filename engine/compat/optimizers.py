"""What an optimizer keeps about its own step."""

from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def has_step_hooks(optimizer: Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def note_step(optimizer: Optimizer) -> None:
    """After a step that was taken for it, or a scheduler warns that the optimizer has not stepped."""
    vars(optimizer)["_opt_called"] = True
