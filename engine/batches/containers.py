"""Find and replace the tensors of a batch, in whichever containers they come.

PyTorch's pytree takes a class that is not registered with it for a leaf, and so misses what tokenizers and most
collate functions return.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

Keys = tuple[Any, ...]  # from the outermost container to a tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    return (tensor for _, tensor in tensors_by_keys(value))


def tensors_by_keys(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Tensor]]:
    if isinstance(value, Tensor):
        yield keys, value
    else:
        for key, child in children_of(value).items():
            yield from tensors_by_keys(child, (*keys, key))


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """New containers of the same kinds, so that whoever changes the result leaves ``value`` alone."""
    if isinstance(value, Tensor):
        return change(value)
    return with_children(value, {key: map_tensors(child, change) for key, child in children_of(value).items()})


def is_record(value: Any) -> bool:
    """Whether it keeps its children in attributes."""
    return isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def children_of(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if not is_record(value):
        return {}
    if isinstance(value, SimpleNamespace):
        return vars(value)
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if hasattr(value, field.name)}


def with_children(value: Any, children: dict[Any, Any]) -> Any:
    """A container of the kind of ``value`` around other children."""
    if not children:
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*children.values())
    if isinstance(value, list | tuple):
        return type(value)(children.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return children
    rebuilt = copy.copy(value)
    if isinstance(rebuilt, MutableMapping):
        # A mapping that wraps a dict would share it with its shallow copy.
        for name, inner in list(getattr(rebuilt, "__dict__", {}).items()):
            if isinstance(inner, dict):
                vars(rebuilt)[name] = copy.copy(inner)
        for key, child in children.items():
            rebuilt[key] = child
    else:
        for key, child in children.items():
            object.__setattr__(rebuilt, key, child)
    return rebuilt
