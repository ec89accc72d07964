"""Tell whether a call to a unit did nothing but return a value, so that a later stage may skip it.

A unit that fails this is still cut correctly: its torch functions are retraced one by one, which takes longer.
"""

import enum
import random
import types
from collections.abc import Mapping
from typing import Any

import numpy.random
import torch
from torch import Tensor, nn

from ...compat.modules import MODULE_INTERNALS, has_forward_hooks
from ..partial.encoding import NotData, encode
from ..partial.live import Numbering

_IMMUTABLE = (int, float, complex, str, bytes, range, slice, type(None), enum.Enum, torch.dtype, torch.device)
_FIXED = (Tensor, nn.Module, type, types.BuiltinFunctionType)
_DEPTH = 6


def host_random_state() -> tuple:
    legacy: Any = numpy.random.get_state()
    return random.getstate(), legacy[1].tobytes(), legacy[2:]


class PurityCheck:
    """Made just before the call. ``numbering`` must see every tensor that the call makes."""

    def __init__(self, module: nn.Module, arguments: Any, numbering: Numbering) -> None:
        self._module, self._arguments, self._numbering = module, arguments, numbering
        self._first = numbering.count
        self._mutables: set[int] = set()
        self._before = self._surroundings()

    def passed(self, output: Any) -> bool:
        inner = list(self._module.modules())[1:]
        if any(map(has_forward_hooks, inner)):
            return False
        returned: set[int] = set()
        mutables: set[int] = set()
        try:
            encode(output, lambda tensor: returned.add(id(tensor)))
        except NotData:
            return False
        _fingerprint(output, mutables, _DEPTH)
        kept = {id(tensor) for tensor in self._numbering.live(self._first).values()}
        return kept <= returned and not mutables & self._mutables and self._surroundings() == self._before

    def _surroundings(self) -> Any:
        attributes = [
            _fingerprint(value, self._mutables, 2, strict=False)
            for module in self._module.modules()
            for name, value in vars(module).items()
            if name not in MODULE_INTERNALS
        ]
        return attributes, _fingerprint(self._arguments, self._mutables, _DEPTH), host_random_state()


def _fingerprint(value: Any, mutables: set[int], depth: int, *, strict: bool = True) -> Any:
    """Equal for an unchanged value. With ``strict``, never equal for one whose inside is hidden, as an iterator's."""
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, _FIXED):
        return id(value)
    if isinstance(value, Mapping):
        children = [*value.keys(), *value.values()]
    elif isinstance(value, list | tuple | set):
        children = list(value)
    elif hasattr(value, "__dict__") and not callable(value):
        children = list(vars(value).values())
    else:
        return object() if strict else id(value)
    if not isinstance(value, tuple):
        mutables.add(id(value))
    return [_fingerprint(child, mutables, depth - 1, strict=strict) for child in children] if depth else len(children)
