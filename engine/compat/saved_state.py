"""What a checkpoint must know of a module's slots, and of the tensors inside a wrapper subclass."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


def slot_names(module: nn.Module) -> list[str]:
    """Of its own parameters and buffers, with those that are None."""
    return [*module._parameters.keys(), *module._buffers.keys()]  # TorchScript's tables are no dicts


def is_in_state_dict(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def take_apart(wrapper: Any) -> tuple[dict[str, Tensor], Any] | None:
    """Its tensors by name and whatever else it is made of, or None if its class does not say."""
    if not hasattr(wrapper, "__tensor_flatten__"):
        return None
    names, context = wrapper.__tensor_flatten__()
    return {name: getattr(wrapper, name) for name in names}, context


def put_together(
    kind: Any, parts: dict[str, Tensor], context: Any, shape: Sequence[int], strides: Sequence[int]
) -> Any:
    return kind.__tensor_unflatten__(parts, context, shape, strides)
