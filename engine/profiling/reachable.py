"""Find the Python objects that a pass could change: those that a model holds, and those that its code names.

Whatever a module holds is looked into. Outside modules, the objects of installed libraries are left alone, apart from
containers and optimizers: a logger or a data loader shares its state with threads and processes that run on.
"""

import sys
from argparse import Namespace
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from threading import Thread
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy.random
from torch import Generator, Tensor, nn
from torch.optim import Optimizer

from ..compat.graph import accumulation_hooks, gradient_hooks
from ..compat.modules import MODULE_INTERNALS

ATOMS = (type(None), bool, int, float, str, bytes)
# A model may hold a whole vocabulary or dataset. What is nearest to its modules comes first.
_MOST_OBJECTS = 200_000
_STANDARD_HOLDERS = (SimpleNamespace, Namespace, UserDict, UserList, ChainMap)
_NUMPY_DATA = (numpy.ndarray, numpy.random.Generator, numpy.random.RandomState)
_LIBRARY_DATA = (Tensor, Generator, Optimizer, Mapping, list, tuple, *_NUMPY_DATA)


@dataclass(frozen=True, eq=False)
class Globals:
    """The globals that a function names. The rest of its module is not its to change."""

    table: dict[str, Any]
    names: frozenset[str]

    def values(self) -> dict[str, Any]:
        return {name: self.table[name] for name in self.names if name in self.table}


def reachable(model: nn.Module) -> Iterator[Any]:
    """The model's modules and tensors, what they hold, and the variables of their code."""
    own = [*model.parameters(), *model.buffers(), *model.modules()]
    return _walk(own, own, through_code=True)


def reachable_from(roots: Iterable[Any], modules: Sequence[nn.Module]) -> Iterator[Any]:
    """The data that some of the modules' attributes lead to, short of the modules themselves."""
    distinct = list({id(root): root for root in roots}.values())
    return _walk(distinct, [*distinct, *modules], through_code=False)


def is_helper(name: str, value: Any) -> bool:
    """Whether a module's attribute can have state inside it, as a queue or a generator does."""
    is_flat = isinstance(value, tuple) and all(isinstance(part, (*ATOMS, type)) for part in value)
    return name not in MODULE_INTERNALS and not isinstance(value, (*ATOMS, type, Tensor, nn.Module)) and not is_flat


def slot_values(item: object) -> dict[str, Any]:
    """The attributes that an object keeps in ``__slots__``."""
    values = {}
    for name, slot in slots_of(type(item)).items():
        try:
            values[name] = slot.__get__(item)
        except AttributeError:  # never assigned
            continue
    return values


def slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    declaring = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {name: slot for own in declaring for name, slot in own.items() if isinstance(slot, MemberDescriptorType)}


def class_values(kind: type) -> dict[str, Any]:
    return {name: value for name, value in vars(kind).items() if not name.startswith("__") or callable(value)}


def cell_values(cell: CellType) -> dict[str, Any]:
    """A closure's variable, or nothing if it has not been assigned."""
    try:
        return {"cell_contents": cell.cell_contents}
    except ValueError:
        return {}


def _walk(roots: list[Any], known: list[Any], through_code: bool) -> Iterator[Any]:
    # Each item is queued with whether a module holds it.
    queue, seen = deque((root, True) for root in roots), {id(item): item for item in known}
    most = _MOST_OBJECTS + 32 * len(known)
    while queue:
        item, in_module = queue.popleft()
        in_module |= issubclass(type(item), nn.Module)
        found = [(part, False) for part in _code_parts(item)] if through_code else []
        if _is_ours(item):
            found += [(part, False) for part in _users_parts(item) if through_code]
        elif _may_enter(item, in_module):
            yield item
            found += [(part, in_module) for part in _parts(item)]
        for part, is_held in found:
            if not issubclass(type(part), ATOMS) and id(part) not in seen and len(seen) < most:
                seen[id(part)] = part
                queue.append((part, is_held))


def _may_enter(item: Any, in_module: bool) -> bool:
    kind = type(item)
    if issubclass(kind, type):
        return _origin(item.__module__) == "user"
    if issubclass(kind, Thread) or str(kind.__module__).startswith("torch.utils.data"):
        return False
    if _origin(kind.__module__) == "library" and not (in_module or issubclass(kind, _LIBRARY_DATA)):
        return False
    return not any(issubclass(type(value), Thread) for value in _attributes(item).values())


def _attributes(item: Any) -> dict[str, Any]:
    try:
        attributes = object.__getattribute__(item, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def _parts(item: Any) -> Iterator[Any]:
    kind = type(item)
    if issubclass(kind, dict):
        yield from dict.values(item)
    elif issubclass(kind, list | tuple | deque):
        yield from item
    # The standard library's other objects are loggers, files and locks, whose state must not be restored.
    if _origin(kind.__module__) != "standard" or issubclass(kind, _STANDARD_HOLDERS):
        if kind.__dictoffset__ and not issubclass(kind, type | ModuleType | Globals):
            yield _attributes(item)
        yield from slot_values(item).values()


def _code_parts(item: Any) -> Iterator[Any]:
    """What calling it, or a method of it, can reach besides its attributes."""
    kind = type(item)
    if kind is FunctionType:
        if _origin(item.__module__) != "ours":
            yield from (*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__)
        if _origin(item.__module__) == "user":
            yield from _globals_of(item)
    elif kind is CellType:
        yield from cell_values(item).values()
    elif kind is Globals:
        yield from item.values().values()
    elif kind is MethodType:
        yield from (item.__self__, item.__func__)
    elif kind is staticmethod or kind is classmethod:
        yield item.__func__
    elif issubclass(kind, partial):
        yield from (item.func, item.args, item.keywords)
    elif issubclass(kind, type):
        yield from (*item.__bases__, *class_values(item).values()) if _origin(item.__module__) == "user" else ()
    else:
        if issubclass(kind, Tensor):
            yield from (gradient_hooks(item), accumulation_hooks(item))
        if _origin(kind.__module__) == "user":
            yield kind


def _globals_of(function: FunctionType) -> Iterator[Globals]:
    """In its own module, and as ``settings.count`` in others of the user's."""
    own = Globals(function.__globals__, frozenset(_names(function.__code__)))
    yield own
    for value in own.values().values():
        if type(value) is ModuleType and _origin(value.__name__) == "user":
            yield Globals(vars(value), own.names)


def _names(code: CodeType) -> Iterator[str]:
    yield from (name for name in code.co_names if not name.startswith("__"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_ours(item: Any) -> bool:
    """Whether it is one of the engine's objects, whose state must not be recorded or restored with the model's."""
    return _origin(type(item).__module__) == "ours" and not issubclass(type(item), nn.Module | Globals)


def _users_parts(item: Any) -> Iterator[Any]:
    """What one of our objects holds for the user, such as a runner's criterion. Its containers are its own."""
    for value in _attributes(item).values():
        if callable(value) or _is_ours(value):
            yield value


@cache
def _origin(module_name: str | None) -> str:
    """Whose code a module is: ``standard``, ``ours``, an installed ``library``'s or the ``user``'s."""
    package = str(module_name).partition(".")[0]
    if package in sys.stdlib_module_names and package != "__main__":
        return "standard"
    if package == __name__.partition(".")[0]:
        return "ours"
    files = (_attributes(sys.modules.get(name)).get("__file__") for name in (str(module_name), package))
    is_installed = any(folder in str(file) for file in files for folder in ("site-packages", "dist-packages"))
    return "library" if is_installed else "user"
