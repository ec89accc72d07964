"""Where autograd stands: which node it makes or runs, in which backward, and which hooks a weight has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which forward makes them."""
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """The number of the node that backward is running."""
    node = running_node()
    return node._sequence_nr() if node else None


def run_after_other_hooks(weight: Tensor, handle: RemovableHandle) -> bool:
    """Make a post-accumulate hook the weight's last, and say whether it has others."""
    hooks = weight._post_accumulate_grad_hooks
    if len(hooks) == 1:
        return False
    hooks[handle.id] = hooks.pop(handle.id)
    return True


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


def nodes_since(number: int, tensors: Sequence[Tensor]) -> list[Any]:
    """The nodes behind some tensors that were made once ``next_node_number`` had reached a number."""
    found: dict[Any, None] = {}
    todo, numbers = [tensor.grad_fn for tensor in tensors], range(number, next_node_number())
    while todo:
        if (node := todo.pop()) is not None and node not in found and node._sequence_nr() in numbers:
            found[node] = None
            todo += [earlier for earlier, _ in node.next_functions]
    return list(found)


def is_written_in_cpp(node: Any) -> bool:
    """Whether it is the backward of an extension's ``torch::autograd::Function``."""
    return "CppNode" in node.name()
