"""Find the modules and the tensors among what a script passes to a call."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from ..batches.containers import children_of


def modules_near(items: list[Any], reach: int = 3) -> list[nn.Module]:
    """Among some objects, their attributes, and the variables that those which are functions name."""
    found = [item for item in items if isinstance(item, nn.Module)]
    if found or not reach:
        return found
    inner: list[Any] = []
    for item in items:
        if inspect.isfunction(item) or inspect.ismethod(item):
            with suppress(ValueError):  # A variable may have no value yet.
                named = inspect.getclosurevars(item)
                inner += [getattr(item, "__self__", None), *named.nonlocals.values(), *named.globals.values()]
        elif not (inspect.ismodule(item) or inspect.isclass(item)):
            inner += getattr(item, "__dict__", {}).values()
    return modules_near(inner, reach - 1)


def tensors_among(inputs: list[Any]) -> Iterator[Tensor]:
    """A module takes any argument: a tree whose nodes know their parents, or a config with values left to fill."""
    seen: dict[int, Any] = {}
    while inputs:
        item = inputs.pop()
        if isinstance(item, Tensor):
            yield item
        elif id(item) not in seen:
            with suppress(Exception):
                if children := children_of(item):
                    seen[id(item)] = item
                    inputs += children.values()
