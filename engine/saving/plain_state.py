"""What a model keeps beside its parameters and buffers: counters, generators, tensors and arrays in plain attributes.

Only what differs from the model as it was built is saved, so a resumed job's own settings win, and constants take no
room. A value goes back into the object that the resumed job has built: no class of the user's is ever called.

Invariant: a change that is found and cannot be saved is named.
"""

import copy
import inspect
import io
import itertools
import sys
import zlib
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from ..compat.tensors import version_of
from ..spec.environment import conceal, reveal
from ..spec.paths import is_users_module
from .tensor_file import Stored, is_dense, tensor_checksum
from .values import GENERATORS, generator_state, pack, set_generator_state, unpack

_SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, itertools.count)
_COLLECTIONS = (list, tuple, set, frozenset, deque, torch.Size)
_SPECIAL_DICTS = (OrderedDict, Counter, defaultdict)  # JSON forgets their class, so the built model must supply it
_OF_EVERY_MODULE = {*vars(nn.Module()), "forward"} - {"training"}
_MAX_DEPTH = 8
_ABSENT = object()


class Mark(NamedTuple):
    """Enough to tell later, in the same process, whether a value has changed."""

    kind: type
    identity: int
    contents: object  # a checksum, if the value is data
    is_data: bool


Marks = dict[str, dict[Any, Mark]]  # by the path of the object that holds the values, then by attribute, key or index


def mark_state(model: nn.Module) -> Marks:
    """Call inside ``managed()``, as the other functions here."""
    return {path: marks for path, _, _, marks in _walk(model)}


def has_changed(model: nn.Module, built: Marks) -> bool:
    return any(_changed_keys(marks, built.get(path, {})) for path, _, _, marks in _walk(model))


def save_state(model: nn.Module, built: Marks, name: str, tensors: dict[str, Tensor]) -> dict[str, list[Any]]:
    """The changed ``values``, whose tensors are added to ``tensors``, and the names of those that are ``lost``."""
    values, lost = [], []
    for path, holder, members, marks in _walk(model):
        if path not in built:  # It is named where it is held.
            continue
        unsaved = [key for key, value in members.items() if _is_iterator(value)]
        for key in _changed_keys(marks, built[path]):
            now, before = marks.get(key), built[path].get(key)
            if now is None and not isinstance(holder, list | deque):
                values.append({"path": path, "key": key})
            elif now and before and before.kind is now.kind and isinstance(members[key], Enum):
                values.append({"path": path, "key": key, "member": members[key].name})
            elif now and now.is_data and (now.kind not in _SPECIAL_DICTS or (before and before.kind is now.kind)):
                own: dict[str, Tensor] = {}
                packed = pack(members[key], f"{name}/{_label(path, key)}", own)
                entry = {"path": path, "key": key, "value": _map_text(packed, partial(conceal, by_line=False))}
                entry["on_device"] = any(tensor.device.type != "cpu" for tensor in own.values())
                values.append(entry | {"in_place": before is not None and before.identity == now.identity})
                tensors |= own
            elif before or not inspect.isroutine(members[key]):  # Libraries cache functions in attributes.
                unsaved.append(key)
        if not _saves_itself(holder):
            lost += [_label(path, key) for key in dict.fromkeys(unsaved)]
    return {"values": values, "lost": lost}


def load_state(model: nn.Module, values: list[Any], stored: Mapping[str, Stored], device: torch.device) -> list[str]:
    """Returns the names of the values that have no place in this model."""
    holders = {path: (holder, members) for path, holder, members, _ in _walk(model)} if values else {}
    lost = []
    for entry in values:
        path, key = entry["path"], entry["key"]
        try:
            holder, members = holders[path]
            value = now = members.get(key, _ABSENT)
            if "value" in entry:
                like = torch.empty(0, device=device) if entry["on_device"] else None
                value = _poured_into(now, unpack(_map_text(entry["value"], reveal), stored, like), entry["in_place"])
            if "member" in entry:
                _assign(holder, key, type(now)[entry["member"]])
            elif "value" not in entry and now is not _ABSENT:
                holder.pop(key) if isinstance(holder, dict) else delattr(holder, key)
            elif value is not now:
                _assign(holder, key, value)
        except (LookupError, TypeError, AttributeError):
            lost.append(_label(path, key))
    return lost


def _map_text(packed: Any, change: Callable[[str], str]) -> Any:
    """A container that has changed may also hold a value from the environment, which is never stored."""
    if isinstance(packed, dict):
        return {key: _map_text(item, change) for key, item in packed.items()}
    if isinstance(packed, list | tuple):
        return type(packed)(_map_text(item, change) for item in packed)
    return change(packed) if isinstance(packed, str) else packed


def _poured_into(now: Any, saved: Any, in_place: bool) -> Any:
    """Where training changed an object in place, so does this: something else may refer to it."""
    if isinstance(now, GENERATORS) and isinstance(now, type(saved)):
        set_generator_state(now, generator_state(saved))
    elif isinstance(now, dict) and isinstance(saved, dict):
        now = now if in_place else copy.copy(now)
        now.clear()
        now.update(saved)
    elif not in_place:
        return saved
    elif isinstance(now, list | deque | set) and type(now) is type(saved):
        now.clear()
        now.update(saved) if isinstance(now, set) else now.extend(saved)
    elif _are_alike(now, saved, numpy.ndarray):
        now[...] = saved
    elif _are_alike(now, saved, Tensor):
        if _checksum(now) != _checksum(saved):  # A view of a weight is up to date, and may not be writable.
            now.detach().copy_(saved)
    else:
        return saved
    return now


def _are_alike(now: Any, saved: Any, kind: type[Any]) -> bool:
    return isinstance(now, kind) and isinstance(saved, kind) and (now.shape, now.dtype) == (saved.shape, saved.dtype)


def _assign(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, dict | list | deque):
        holder[key] = value
    elif isinstance(holder, nn.Module | Tensor | type):
        setattr(holder, key, value)
    else:
        object.__setattr__(holder, key, value)  # also of a frozen dataclass


def _changed_keys(now: dict[Any, Mark], before: dict[Any, Mark]) -> list[Any]:
    def seen(mark: Mark | None) -> object:
        return mark and (mark.kind, mark.contents)

    return [key for key in now | before if seen(now.get(key)) != seen(before.get(key))]


def _walk(model: nn.Module) -> Iterator[tuple[str, Any, dict[Any, Any], dict[Any, Mark]]]:
    """Each object that the model reaches: its path, itself, its members and their marks."""
    registered = set(map(id, (*model.modules(), *model.parameters(), *model.buffers())))
    queue: deque[tuple[str, Any, dict[Any, Any]]] = deque()
    queue += ((path, module, _members(module)) for path, module in model.named_modules(prefix="model"))
    weights = model.named_parameters(prefix="model")
    queue += ((path, weight, {"requires_grad": weight.requires_grad}) for path, weight in weights)
    queue += _classes_and_globals(model)
    entered = set()
    while queue:
        path, holder, members = queue.popleft()
        members = {key: value for key, value in members.items() if id(value) not in registered}
        marks = {}
        for key, value in members.items():
            checksum = _checksum(value, registered)
            inner = _members(value) if checksum is None else None
            if inner is not None and id(value) not in entered:
                entered.add(id(value))
                queue.append((_label(path, key), value, inner))
            contents = checksum if checksum is not None else _outline(value, has_members=inner is not None)
            marks[key] = Mark(type(value), id(value), contents, checksum is not None)
        yield path, holder, members, marks


def _members(holder: Any) -> Any:
    """By attribute, key or index. None for an object whose inside is not the model's state, such as a logger."""
    if isinstance(holder, nn.Module):
        own = {key: value for key, value in vars(holder).items() if key not in _OF_EVERY_MODULE}
        parts = (holder.named_parameters(recurse=False), holder.named_buffers(recurse=False), holder.named_children())
        return own | dict(itertools.chain(*parts))
    if isinstance(holder, Enum):
        return None
    if isinstance(holder, dict):
        return holder if all(type(key) in (str, int) for key in holder) else None
    if isinstance(holder, list | tuple | deque):
        return dict(enumerate(holder))
    package = type(holder).__module__ or "builtins"
    is_machinery = package.partition(".")[0] in sys.stdlib_module_names or package.startswith(("torch._", "tightfit."))
    is_record = isinstance(holder, SimpleNamespace | Namespace) or package.startswith("tightfit.engine.models")
    if (is_machinery and not is_record) or isinstance(holder, type | Tensor | numpy.ndarray | Iterator):
        return None
    slots = (name for name, slot in vars(type(holder)).items() if inspect.ismemberdescriptor(slot))
    return {name: getattr(holder, name) for name in slots if hasattr(holder, name)} | getattr(holder, "__dict__", {})


def _classes_and_globals(model: nn.Module) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """The attributes of the user's own module classes, and the globals that their methods name."""
    named: dict[ModuleType, set[str]] = {}
    for kind in dict.fromkeys(base for module in model.modules() for base in type(module).__mro__):
        if is_users_module(source := sys.modules.get(kind.__module__)):
            assert source is not None
            own = {key: value for key, value in vars(kind).items() if not key.startswith("__")}
            yield f"{kind.__module__}.{kind.__qualname__}", kind, own
            methods = (inspect.unwrap(value) for value in vars(kind).values() if inspect.isfunction(value))
            named.setdefault(source, set()).update(*(m.__code__.co_names for m in methods if inspect.isfunction(m)))
    for source, names in named.items():
        yield f"{source.__name__}.py", source, {key: value for key, value in vars(source).items() if key in names}


def _checksum(value: Any, registered: set[int] | tuple[()] = (), depth: int = 0) -> int | None:
    """None unless the value is data that a checkpoint can hold."""
    kind = type(value)
    if depth > _MAX_DEPTH or id(value) in registered:
        return None
    if kind in _SCALARS or isinstance(value, numpy.number | numpy.bool_):
        return zlib.crc32(ascii(value).encode())
    if kind in (Tensor, nn.Parameter):
        return tensor_checksum(value) if is_dense(value) else None
    if kind is numpy.ndarray and value.dtype.kind in "biufcSU" and not _is_from_file(value):
        return zlib.crc32(numpy.ascontiguousarray(value).data, zlib.crc32(f"{value.dtype} {value.shape}".encode()))
    if isinstance(value, GENERATORS):
        return _checksum(generator_state(value))
    if kind is dict or (kind in _SPECIAL_DICTS and not depth):
        value = itertools.chain.from_iterable(value.items())
    elif kind not in _COLLECTIONS:
        return None
    total = zlib.crc32(kind.__name__.encode())
    for item in value:
        if (checksum := _checksum(item, registered, depth + 1)) is None:
            return None
        total = zlib.crc32(checksum.to_bytes(4, "little"), total)
    return total


def _is_from_file(array: Any) -> bool:
    """A mapped array may be larger than the budget, and its file keeps what is written to it."""
    while isinstance(array, numpy.ndarray) and not isinstance(array, numpy.memmap):
        array = array.base
    return isinstance(array, numpy.memmap)


def _outline(value: Any, has_members: bool) -> object:
    """What shows that a value which is no data has changed. Members are compared one by one."""
    if has_members:
        return None
    if inspect.isroutine(value):
        return getattr(value, "__qualname__", None)
    if isinstance(value, Tensor):
        return id(value), version_of(value)
    return id(value), len(value) if isinstance(value, dict | set) else None


def _is_iterator(value: Any) -> bool:
    """Python does not tell how far one has got."""
    return isinstance(value, Iterator) and not isinstance(value, itertools.count | io.IOBase)


def _saves_itself(holder: Any) -> bool:
    return isinstance(holder, nn.Module) and type(holder).get_extra_state is not nn.Module.get_extra_state


def _label(path: str, key: Any) -> str:
    return f"{path}.{key}"
