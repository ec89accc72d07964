"""Have the calls of a function that is written in C go through Python, whoever holds a reference to it.

Replacing a module's attribute would miss every ``from extension import kernel`` that has already run. So the function
itself becomes, for a block, an instance of a subclass with another ``__call__``. Nothing else in it changes.
"""

import ctypes
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import MethodType
from typing import Any

from .patching import replaced

# Where CPython keeps an object's type and a type's flags, and the flag that allows subclasses.
_WORD = ctypes.sizeof(ctypes.c_void_p)
_TYPE_AT, _FLAGS_AT = object.__basicsize__ - _WORD, object.__basicsize__ + 19 * _WORD
_BASETYPE = 1 << 10


class _Spec(ctypes.Structure):
    """CPython's ``PyType_Spec``."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("basicsize", ctypes.c_int),
        ("itemsize", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.c_void_p),
    )


_NO_SLOTS = (ctypes.c_void_p * 2)()
_SAME_LAYOUT = _Spec(b"tightfit.redirected", 0, 0, 0, ctypes.addressof(_NO_SLOTS))
_derive = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_Spec), ctypes.py_object)(
    ("PyType_FromSpecWithBases", ctypes.pythonapi)
)


@contextmanager
def redirected(function: Any, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Have its calls go to ``wrap(own)``, where ``own`` does what the function does."""
    kind: Any = type(function)
    subclass, own = _subclass_for(function, kind), inspect.getattr_static(kind, "__call__").__get__(function)
    field = ctypes.c_void_p.from_address(id(function) + _TYPE_AT)
    with replaced(subclass, {"__call__": staticmethod(wrap(own))}):
        try:
            field.value = id(subclass)  # Assigning ``__class__`` is refused for these types.
            yield
        finally:
            field.value = id(kind)


@cache
def _subclass_for(function: Any, kind: type) -> type:
    flags = ctypes.c_ulong.from_address(id(kind) + _FLAGS_AT)
    if (own := flags.value) != kind.__flags__:
        raise RuntimeError("This Python lays out its types in another way than CPython 3.11 to 3.14. Use one of those.")
    try:
        flags.value = own | _BASETYPE
        subclass = _derive(_SAME_LAYOUT, kind)
    finally:
        flags.value = own
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(subclass))  # The garbage collector counts one for each instance.
    for name in ("__doc__", "__module__"):  # The subclass has its own. Cython's metaclass would refuse ``setattr``.
        vars(type)[name].__set__(subclass, getattr(function, name, None))
    subclass.__copy__ = subclass.__deepcopy__ = lambda function, memo=None: function
    if hasattr(kind, "__get__"):  # Its own would make a bound method that calls the C code directly.
        subclass.__get__ = lambda method, instance, _=None: method if instance is None else MethodType(method, instance)
    return subclass
