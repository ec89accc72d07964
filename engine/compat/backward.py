"""The backward pass that is running, as a gradient hook sees it."""

from collections.abc import Callable
from typing import Any

import torch


def backward_id() -> int:
    """Each call of ``backward`` has its own, also one that reentrant checkpointing starts inside another."""
    return torch._C._current_graph_task_id()


def running_node() -> Any:
    """None between nodes, so a callback that finds one has ended a backward that is nested in another."""
    return torch._C._current_autograd_node()


def fills_grad() -> bool:
    """In a leaf's hook. False under ``torch.autograd.grad``, where the engine refuses this question about a leaf."""
    try:
        torch._C._will_engine_execute_node(running_node())
    except RuntimeError:
        return False
    return True


def after_backward(callback: Callable[[], None]) -> None:
    """Callbacks run in the order in which they were queued, and may queue more."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
