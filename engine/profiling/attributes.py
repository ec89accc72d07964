"""The state that a model keeps in Python: counters, caches, queues, generators, and which tensor each name holds."""

import random
import sys
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ..runtime.operators import is_plain
from ..runtime.storages import storage_of

# A model may hold a whole vocabulary or dataset. What is nearest to its modules comes first.
_MOST_OBJECTS = 200_000
_MOST_ARRAY_BYTES = 16 * 2**20
MODULE_INTERNALS = {*vars(nn.Module()), "forward"}
_CONTAINERS = (OrderedDict, dict, list, set, deque)
_ATOMS = (type(None), bool, int, float, str, bytes, type)


class Attributes:
    """A record of the objects' state. Use it with the runtime paused."""

    def __init__(self, items: Iterable[Any]) -> None:
        # By the id of each object: ways to read a piece of its state and to write it, and what that was.
        self._records: list[tuple[int, Callable[[], Any], Callable[[Any], Any], Any]] = []
        self._array_bytes = 0
        for item in items:
            self._records += [(id(item), read, write, read()) for read, write in self._accessors(item)]

    def changed(self) -> Iterator[int]:
        """The ids of the objects that are no longer as they were."""
        return (key for key, read, _, earlier in self._records if not _same(read(), earlier))

    def restore(self) -> None:
        for _, read, write, earlier in self._records:
            if not _same(read(), earlier):
                write(earlier)

    def _accessors(self, item: Any) -> Iterator[tuple[Callable[[], Any], Callable[[Any], Any]]]:
        if item is random or item is numpy.random:
            yield (item.getstate, item.setstate) if item is random else (item.get_state, item.set_state)
        elif isinstance(item, _CONTAINERS):
            yield partial(_contents, item), partial(_refill, item)
        elif isinstance(item, Tensor) and has_storage(item):
            yield lambda: _Data(item.data), lambda earlier: setattr(item, "data", earlier.tensor)
            yield lambda: _contents(item._backward_hooks or {}), lambda kept: _refill(item._backward_hooks, kept)
        elif isinstance(item, numpy.ndarray) and item.flags.writeable and not item.dtype.hasobject:
            if self._array_bytes + item.nbytes <= _MOST_ARRAY_BYTES:
                self._array_bytes += item.nbytes
                yield item.copy, partial(numpy.copyto, item)
        elif isinstance(item, torch.Generator):
            yield item.clone_state, lambda earlier: item.set_state(earlier.get_state())
        elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
            yield item.getstate, item.setstate
        elif isinstance(item, numpy.random.RandomState):
            yield item.get_state, item.set_state
        elif isinstance(item, numpy.random.Generator):
            yield lambda: item.bit_generator.state, partial(setattr, item.bit_generator, "state")
        elif isinstance(item, torch.jit.RecursiveScriptModule):
            for name in _script_attributes(item):
                yield partial(item._c.getattr, name), partial(item._c.setattr, name)


def held_tensors(model: nn.Module) -> list[Tensor]:
    return [item for item in reachable(model) if isinstance(item, Tensor) and has_storage(item)]


class _Data:
    """Where a tensor's values are, which ``tensor.data = ...`` changes."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def reachable(model: nn.Module) -> Iterator[Any]:
    """With the modules that hold Python's and NumPy's global generators."""
    own = [*model.parameters(), *model.buffers(), *model.modules()]
    return chain((random, numpy.random), _walk(own, own))


def reachable_from(roots: Iterable[Any], modules: Sequence[nn.Module]) -> Iterator[Any]:
    """What some of the modules' attributes lead to, short of the modules themselves."""
    distinct = list({id(root): root for root in roots}.values())
    return _walk(distinct, [*distinct, *modules])


def is_helper(name: str, value: Any) -> bool:
    """Whether a module's attribute can have state inside it, as a queue or a generator does."""
    return name not in MODULE_INTERNALS and not isinstance(value, (*_ATOMS, Tensor, nn.Module)) and not _is_flat(value)


def _is_flat(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(part, _ATOMS) for part in value)


def _walk(roots: list[Any], known: list[Any]) -> Iterator[Any]:
    queue, seen = deque(roots), {id(item): item for item in known}
    most = _MOST_OBJECTS + 32 * len(known)
    while queue:
        yield (item := queue.popleft())
        for part in _parts(item):
            if not isinstance(part, _ATOMS) and id(part) not in seen and len(seen) < most:
                seen[id(part)] = part
                queue.append(part)


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, dict):
        yield from dict.values(item)
    elif isinstance(item, list | tuple | deque):
        yield from item
    # The standard library's other objects are loggers, files, locks and threads, which must not be turned back.
    is_standard = str(type(item).__module__).partition(".")[0] in sys.stdlib_module_names
    if not (is_standard or isinstance(item, Tensor)) or isinstance(item, SimpleNamespace | Namespace):
        yield getattr(item, "__dict__", None)


def has_storage(tensor: Tensor) -> bool:
    is_ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not nn.parameter.is_lazy(tensor)
    return is_ordinary and is_plain(tensor) and torch._C._has_storage(tensor)


def _script_attributes(module: torch.jit.RecursiveScriptModule) -> list[str]:
    return list(module._concrete_type.get_attributes()) if "_concrete_type" in vars(module) else []


def _base(container: Any) -> Any:
    """Its own methods may forbid changes, as those of a frozen config do."""
    return next(base for base in _CONTAINERS if isinstance(container, base))


class _Contents(list[Any]):
    """A container's items, or its keys and values in turn, which are compared by identity."""


def _contents(container: Any) -> _Contents:
    base = _base(container)
    if isinstance(container, dict):
        return _Contents(part for pair in base.items(container) for part in pair)
    return _Contents(base.__iter__(container))


def _refill(container: Any, contents: _Contents) -> None:
    base = _base(container)
    base.clear(container)
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, contents)


def _same(now: Any, earlier: Any) -> bool:
    if isinstance(now, _Contents):
        return len(now) == len(earlier) and all(a is b for a, b in zip(now, earlier, strict=True))
    if isinstance(now, _Data):
        return storage_of(now.tensor) is storage_of(earlier.tensor)
    if isinstance(now, torch.Generator):
        return torch.equal(now.get_state(), earlier.get_state())
    if isinstance(now, numpy.ndarray):
        return bool(now.tobytes() == earlier.tobytes())
    if isinstance(now, dict):
        return _same([*now.items()], [*earlier.items()])
    if isinstance(now, list | tuple):
        return len(now) == len(earlier) and all(map(_same, now, earlier))
    return now is earlier or (isinstance(now, _ATOMS) and type(now) is type(earlier) and now == earlier)
