"""Record the state of Python objects and put it back: containers, variables, generators, and what a tensor is.

A tensor's values are not recorded here, unless they lie where the runtime cannot copy them, as a sparse one's do.
"""

import hashlib
import operator
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import chain
from types import CellType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ..compat.graph import accumulation_hooks, gradient_hooks
from ..compat.modules import ScriptTable, script_attributes
from ..compat.ownership import base_of, owns_storage, storage_key
from ..compat.tensors import version_of
from ..runtime.operators import is_plain
from .reachable import ATOMS, Globals, cell_values, class_values, slot_values, slots_of

_MOST_COPIED_BYTES = 16 * 2**20
_CONTAINERS = (OrderedDict, dict, list, set, deque)

Accessor = tuple[Callable[[], Any], Callable[[Any], Any]]  # reads a piece of an object's state, and writes it


class Attributes:
    """A record of the objects' state. Use it with the runtime paused."""

    def __init__(self, items: Iterable[Any]) -> None:
        # By the id of each object: ways to read a piece of its state and to write it, and what that was.
        self._records: list[tuple[int, Callable[[], Any], Callable[[Any], Any], Any]] = []
        self._copied_bytes = 0
        for item in items:
            self._records += [(id(item), read, write, read()) for read, write in self._accessors(item)]

    def changed(self) -> Iterator[int]:
        """The ids of the objects that are no longer as they were."""
        return (key for key, read, _, earlier in self._records if not _same(read(), earlier))

    def restore(self, substitutes: Mapping[int, Any] | None = None) -> None:
        """A container gets, for an item whose id is among ``substitutes``, the one that is given there."""
        for _, read, write, earlier in self._records:
            if substitutes and isinstance(earlier, _Contents):
                earlier = _Contents(map(substitutes.get, map(id, earlier), earlier))
            if not _same(read(), earlier):
                write(earlier)

    def _accessors(self, item: Any) -> Iterator[Accessor]:
        kind = type(item)
        if issubclass(kind, _CONTAINERS):
            yield partial(_contents, item), partial(_refill, item)
        elif issubclass(kind, Tensor):
            yield from self._tensor_accessors(item)
        elif issubclass(kind, nn.Module):
            yield _attribute(item, "__class__")  # which a lazy module and a parametrization change
            yield from script_attributes(item) if isinstance(item, torch.jit.ScriptModule) else ()
        elif kind is ScriptTable:
            yield _variables(lambda: dict(item.items()), item.__setitem__, lambda name: None)
        elif issubclass(kind, numpy.ndarray):
            if item.flags.writeable and not item.dtype.hasobject and self._may_copy(item.nbytes):
                values = item.copy()
                yield partial(_digest, item), lambda _: numpy.copyto(item, values)
        elif accessor := _generator_accessor(item) or _variables_accessor(item):
            yield accessor

    def _tensor_accessors(self, tensor: Tensor) -> Iterator[Accessor]:
        if nn.parameter.is_lazy(tensor):
            yield lambda: type(tensor), partial(_make_lazy, tensor, tensor.data)
            return
        if has_storage(tensor):
            yield lambda: _Data(tensor.data), lambda earlier: setattr(tensor, "data", earlier.tensor)
        elif tensor.is_sparse and self._may_copy(2 * _sparse_bytes(tensor)):
            values = tensor.detach().clone()
            yield partial(version_of, tensor), lambda _: tensor.copy_(values)
        if tensor.is_leaf:
            yield lambda: tensor.is_leaf, lambda _: base_of(tensor).detach_()
            yield _attribute(tensor, "requires_grad")
            yield _attribute(tensor, "grad")
        for hooks in (gradient_hooks, accumulation_hooks):
            yield _hooks_accessor(partial(hooks, tensor))

    def _may_copy(self, nbytes: int) -> bool:
        """These copies are made outside the runtime, so they cannot be spilled."""
        fits = self._copied_bytes + nbytes <= _MOST_COPIED_BYTES
        self._copied_bytes += nbytes * fits
        return fits


def has_storage(tensor: Tensor) -> bool:
    is_ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not nn.parameter.is_lazy(tensor)
    return is_ordinary and is_plain(tensor) and owns_storage(tensor)


def _sparse_bytes(tensor: Tensor) -> int:
    """The most bytes that its values take. An uncoalesced tensor does not say how many it has."""
    return tensor.values().nbytes if tensor.is_coalesced() else tensor.numel() * tensor.element_size()


def _digest(array: numpy.ndarray) -> bytes:
    """A hash to compare an array by, without a second copy."""
    return hashlib.sha256(numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8).data).digest()


def _make_lazy(tensor: Tensor, data: Tensor, kind: type) -> None:
    tensor.grad = None
    tensor.data, tensor.__class__ = data, kind


def _attribute(item: object, name: str) -> Accessor:
    return partial(getattr, item, name), partial(object.__setattr__, item, name)


def _hooks_accessor(table: Callable[[], Any]) -> Accessor:
    return lambda: _contents(table() or {}), lambda earlier: _refill(table(), earlier)


def _generator_accessor(item: Any) -> Accessor | None:
    kind = type(item)
    if item is random or (issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom)):
        return item.getstate, item.setstate
    if item is numpy.random or issubclass(kind, numpy.random.RandomState):
        return item.get_state, item.set_state
    if issubclass(kind, numpy.random.Generator):
        return _attribute(item.bit_generator, "state")
    if issubclass(kind, torch.Generator):
        return item.clone_state, lambda earlier: item.set_state(earlier.get_state())
    return None


def _variables_accessor(item: Any) -> Accessor | None:
    """For names that are bound somewhere other than in a dictionary that the object has to itself."""
    kind = type(item)
    if kind is CellType:
        return _variables(partial(cell_values, item), partial(setattr, item), item.__delattr__)
    if kind is Globals:
        return _variables(item.values, item.table.__setitem__, item.table.__delitem__)
    if issubclass(kind, type):
        return _variables(partial(class_values, item), partial(type.__setattr__, item), partial(type.__delattr__, item))
    if slots := slots_of(kind):
        return _variables(
            partial(slot_values, item),
            lambda name, value: slots[name].__set__(item, value),
            lambda name: slots[name].__delete__(item),
        )
    return None


def _variables(
    values: Callable[[], dict[str, Any]], bind: Callable[[str, Any], Any], unbind: Callable[[str], Any]
) -> Accessor:
    def write(contents: _Contents) -> None:
        earlier, now = dict(zip(contents[::2], contents[1::2], strict=True)), values()
        for name in now.keys() - earlier.keys():
            unbind(name)
        for name, value in earlier.items():
            if name not in now or now[name] is not value:
                bind(name, value)

    return lambda: _contents(values()), write


class _Data:
    """Where a tensor's values are and how they are laid out, which ``.data = ...`` and ``resize_`` change."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.place = storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class _Contents(list[Any]):
    """A container's items, or its keys and values in turn, which are compared by identity."""


@lru_cache
def _base(kind: type) -> Any:
    """The built-in container that it derives from. Its own methods may forbid changes, as a frozen config's do."""
    return next(base for base in _CONTAINERS if issubclass(kind, base))


def _contents(container: Any) -> _Contents:
    kind: type = type(container)
    base = _base(kind)
    if isinstance(container, dict):
        return _Contents(chain.from_iterable(base.items(container)))
    return _Contents(base.__iter__(container))


def _refill(container: Any, contents: _Contents) -> None:
    kind: type = type(container)
    base = _base(kind)
    base.clear(container)
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, contents)


def _same(now: Any, earlier: Any) -> bool:
    if isinstance(now, _Contents):
        return len(now) == len(earlier) and all(map(operator.is_, now, earlier))
    if isinstance(now, _Data):
        return now.place == earlier.place
    if isinstance(now, torch.Generator):
        return torch.equal(now.get_state(), earlier.get_state())
    if isinstance(now, numpy.ndarray):
        return bool(now.tobytes() == earlier.tobytes())
    if isinstance(now, dict):
        return _same([*now.items()], [*earlier.items()])
    if isinstance(now, list | tuple):
        return len(now) == len(earlier) and all(map(_same, now, earlier))
    return now is earlier or (isinstance(now, ATOMS) and type(now) is type(earlier) and now == earlier)
