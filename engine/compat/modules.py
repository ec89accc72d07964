"""How an ``nn.Module`` keeps its buffers, children and hooks, and how a TorchScript module keeps its attributes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.jit._script import OrderedDictWrapper
from torch.nn.modules.batchnorm import _BatchNorm

# The attributes that every module has for PyTorch's own bookkeeping.
MODULE_INTERNALS = frozenset({*vars(nn.Module()), "forward"})
BatchNorm = _BatchNorm
# A TorchScript module's table of buffers or parameters: no dict, and its names are fixed.
ScriptTable = OrderedDictWrapper


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The table itself, with the buffers that are None."""
    return module._buffers


def child_names(module: nn.Module) -> list[str]:
    """Unlike ``named_children``, with every name of a child that is there twice."""
    return list(module._modules)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def script_attributes(module: torch.jit.ScriptModule) -> Iterator[tuple[Callable[[], Any], Callable[[Any], None]]]:
    """A way to read and a way to write each attribute, which lives in C++."""
    inside: Any = vars(module)
    for name in inside["_concrete_type"].get_attributes() if "_concrete_type" in inside else ():
        yield partial(inside["_c"].getattr, name), partial(inside["_c"].setattr, name)
