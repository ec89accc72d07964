"""Where autograd stands: which node it makes or runs, and which hooks a weight has."""

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which forward makes them."""
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """The number of the node that backward is running."""
    node = torch._C._current_autograd_node()
    return node._sequence_nr() if node else None


def run_after_other_hooks(weight: Tensor, handle: RemovableHandle) -> bool:
    """Make a post-accumulate hook the weight's last, and say whether it has others."""
    hooks = weight._post_accumulate_grad_hooks
    if len(hooks) == 1:
        return False
    hooks[handle.id] = hooks.pop(handle.id)
    return True
