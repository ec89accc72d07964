"""Write a batch, or what a call returned, as JSON, and read it back in another process.

Unlike pickle, reading imports nothing and calls nothing that the text names. An object is made blank, from a class
that the process has loaded already, and is given its items and attributes. What is more than such data, as a function
or a file is, cannot be written.

A number, a string or None stands for itself. Anything else is a list that begins with its kind.
"""

import base64
import enum
import sys
from argparse import Namespace
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable
from functools import cache
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy
import torch
from torch import Tensor

from ...profiling.reachable import slot_values, slots_of
from .absent import refusal

_SCALARS = frozenset({type(None), bool, int, float, str})
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_BY_FIELDS = {complex: ("real", "imag"), slice: ("start", "stop", "step"), range: ("start", "stop", "step")}
_BASES = (OrderedDict, defaultdict, dict, list, set, deque, SimpleNamespace, tuple, frozenset)
_STANDARD_DATA = (*_BASES, Namespace, UserDict, UserList, PurePath, BaseException)
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}  # of a defaultdict


class NotData(TypeError):
    """Its text is the name of a class."""


class Unsent:
    """In the place of what could not be written. Using it refuses the job."""

    def __init__(self, name: str) -> None:
        self._cause = f"it uses a {name} from before a cut, and only tensors and plain data are sent between stages"

    def __getattr__(self, name: str) -> NoReturn:
        # Whoever looks through a batch for tensors asks for these.
        raise AttributeError(name) if name == "shape" or name.startswith("_") else refusal(self._cause)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise refusal(self._cause)

    __bool__ = __call__ = __eq__ = __getitem__ = __iter__ = __len__ = __str__ = __array__ = _refuse  # type: ignore[assignment]


def encode(value: Any, refer: Callable[[Tensor], Any], *, lenient: bool = False) -> Any:
    """With what ``refer`` returns in the place of each tensor. ``lenient`` writes what is NotData as Unsent."""
    return _Encoder(refer, lenient).encode(value)


def decode(tree: Any, resolve: Callable[[Any], Tensor]) -> Any:
    return _Decoder(resolve).decode(tree)


class _Encoder:
    def __init__(self, refer: Callable[[Tensor], Any], lenient: bool) -> None:
        self._refer, self._lenient = refer, lenient
        self._seen: dict[int, tuple[int, Any]] = {}  # an object that occurs twice is still one when it is read

    def encode(self, value: Any) -> Any:
        kind: type = type(value)
        if kind in _SCALARS:
            return value
        if isinstance(value, Tensor):
            return ["tensor", self._refer(value)]
        if kind in _CONSTANTS:
            return ["constant", str(value).removeprefix("torch.")]
        if kind is torch.device:
            return ["device", str(value)]
        if kind is bytes:
            return ["bytes", base64.b64encode(value).decode()]
        if kind in _BY_FIELDS:
            return ["fields", kind.__name__, [self.encode(getattr(value, name)) for name in _BY_FIELDS[kind]]]
        if (kind is numpy.ndarray or isinstance(value, numpy.generic)) and value.dtype.kind not in "OVT":
            return ["array", value.dtype.str, self.encode(value.tobytes()), list(value.shape), kind is numpy.ndarray]
        if kind is numpy.ndarray and value.dtype.kind == "O":
            return ["objects", [self.encode(item) for item in value.flat], list(value.shape)]
        if isinstance(value, enum.Enum) and _is_named(kind):
            return ["enum", _name_of(kind), self.encode(value.value)]
        if _is_named(kind) and _holds_only_data(kind):
            return self._object(value)
        if self._lenient:
            return ["unsent", kind.__name__]
        raise NotData(kind.__name__)

    def _object(self, value: Any) -> Any:
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0]]
        kind: type = type(value)
        base, number = _base_of(kind), len(self._seen)
        if base not in (tuple, frozenset):
            self._seen[id(value)] = number, value
        attributes = {**getattr(value, "__dict__", {}), **slot_values(value)}
        return [
            "object",
            _name_of(type(value)),
            number,
            [self.encode(item) for item in _items(value, base)],
            {name: self.encode(attribute) for name, attribute in attributes.items()},
        ]


class _Decoder:
    def __init__(self, resolve: Callable[[Any], Tensor]) -> None:
        self._resolve = resolve
        self._made: dict[int, Any] = {}

    def decode(self, tree: Any) -> Any:
        match tree:
            case ["tensor", reference]:
                return self._resolve(reference)
            case ["object", name, number, items, attributes] if _holds_only_data(kind := _class_named(name)):
                return self._object(kind, number, items, attributes)
            case ["again", number]:
                return self._made[number]
            case ["constant", name] if type(vars(torch).get(name)) in _CONSTANTS:
                return vars(torch)[name]
            case ["device", name]:
                return torch.device(name)
            case ["bytes", text]:
                return base64.b64decode(text)
            case ["fields", name, fields]:
                return next(kind for kind in _BY_FIELDS if kind.__name__ == name)(*map(self.decode, fields))
            case ["array", dtype, data, shape, is_array]:
                array = numpy.frombuffer(self.decode(data), dtype).reshape(shape).copy()
                return array if is_array else array[()]
            case ["objects", items, shape]:
                return numpy.fromiter(map(self.decode, items), object, len(items)).reshape(shape)
            case ["enum", name, value] if issubclass(kind := _class_named(name), enum.Enum):
                return kind(self.decode(value))
            case ["unsent", name]:
                return Unsent(name)
            case [kind, name, *_]:
                raise refusal(f"another stage sent the {kind} {name}, which is not plain data")
        return tree

    def _object(self, kind: Any, number: int, trees: list[Any], attributes: dict[str, Any]) -> Any:
        base = _base_of(kind)
        if base in (tuple, frozenset):
            made = (kind if _is_torch_tuple(kind) else base).__new__(kind, [*map(self.decode, trees)])
        else:
            made = self._made[number] = base.__new__(kind)
            _fill(made, base, [*map(self.decode, trees)])
        slots = slots_of(kind) if attributes else {}
        for name, tree in attributes.items():
            if name in slots:
                slots[name].__set__(made, self.decode(tree))
            else:
                vars(made)[name] = self.decode(tree)
        return made


def _items(value: Any, base: Any) -> list[Any]:
    """Through the base class, as ``_fill`` is, since a subclass may present or guard its items in its own way."""
    if issubclass(base, dict):
        pairs = [part for pair in base.items(value) for part in pair]
        return [getattr(value.default_factory, "__name__", None), *pairs] if base is defaultdict else pairs
    if base is deque:
        return [value.maxlen, *base.__iter__(value)]
    if issubclass(base, BaseException):
        return list(value.args)
    return [] if base in (object, SimpleNamespace) else list(base.__iter__(value))


def _fill(made: Any, base: Any, items: list[Any]) -> None:
    if base is defaultdict and (factory := items.pop(0)) is not None:
        made.default_factory = _FACTORIES.get(factory, Unsent("default_factory"))
    if issubclass(base, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(made, key, value)
    elif base is deque:
        base.__init__(made, items[1:], items[0])
    elif issubclass(base, BaseException):
        made.args = tuple(items)
    elif base in (list, set):
        base.__init__(made, items)


@cache
def _base_of(kind: type) -> Any:
    """The built-in class that makes a blank one and holds its items."""
    if issubclass(kind, BaseException):
        return next(base for base in kind.__mro__ if base.__module__ == "builtins")
    return next((base for base in _BASES if issubclass(kind, base)), object)


@cache
def _holds_only_data(kind: type) -> bool:
    """Whether items and attributes are all that there is to it, and it does nothing unasked."""
    is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    acts = any(name in vars(base) for base in kind.__mro__ for name in ("__call__", "__del__"))
    if acts or (is_standard and not issubclass(kind, _STANDARD_DATA)):
        return False
    try:
        return _is_torch_tuple(kind) or _base_of(kind).__new__(kind) is not None
    except TypeError:  # An extension's class, with state that Python cannot see.
        return False


def _is_torch_tuple(kind: type) -> bool:
    """A shape, or the named results of a function such as ``max``."""
    return kind is torch.Size or (issubclass(kind, tuple) and kind.__module__ == "torch.return_types")


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _is_named(kind: type) -> bool:
    """A class that is defined inside a function cannot be found by another process."""
    return _find(_name_of(kind)) is kind


def _find(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _class_named(name: str) -> Any:
    if not isinstance(found := _find(name), type):
        raise refusal(f"a stage was sent a {name}, and has not imported that class; import it at the top of a file")
    return found
