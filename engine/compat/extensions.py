"""Find the functions of C++ extensions, and have their calls go through Python.

Such a function takes its tensors' addresses where neither the dispatcher nor a patch of ``Tensor`` sees it. The call
itself is the one thing that can be seen.
"""

import ctypes
import gc
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, lru_cache, partial
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from .operator_traits import PYTORCH_NAMESPACES
from .patching import replaced, variable_set
from .redirects import redirected

_TORCH = os.path.realpath(os.path.dirname(torch.__file__)) + os.sep
# Besides builtin functions, which pybind11 makes: the types of the C API's methods, of nanobind's, and of Cython's.
_OTHER_FUNCTIONS = {"method_descriptor", "nb_func", "nb_method", "cython_function_or_method", "fused_cython_function"}
_KEYS = torch._C.DispatchKey
_AUTOGRAD_KEYS = (_KEYS.AutogradCPU, _KEYS.AutogradCUDA)
_IN_CPP = re.compile(r"^CompositeImplicitAutograd\[alias\]: registered at (?!/dev/null|\S+\.py:|<)", re.MULTILINE)
_code_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyCFunction_GetFunction", ctypes.pythonapi))
_CUSTOM_CLASS = vars(torch._C)["ScriptClass"]  # the type of those in ``torch.classes``
to_dlpack: Any = torch._C._to_dlpack


def without_dlpack_shortcut() -> AbstractContextManager[None]:
    """TVM FFI, which FlashInfer's and TileLang's kernels are called through, would take addresses in C, unseen."""
    return variable_set("TVM_FFI_SKIP_DLPACK_C_EXCHANGE_API", "1")


@contextmanager
def pointers_keeping(kind: type[int]) -> Iterator[None]:
    """Have a ``c_void_p``, or the result of ``ctypes.cast``, keep alive the number of this kind that it was made of."""
    initialize, cast = ctypes.c_void_p.__init__, vars(ctypes)["_cast"]

    def keeping(pointer: Any, source: object = None) -> Any:
        if isinstance(source, kind | ctypes.c_void_p) and hasattr(pointer, "__dict__"):
            pointer.made_of = source
        return pointer

    with (
        replaced(ctypes.c_void_p, {"__init__": lambda pointer, *args: initialize(keeping(pointer, *args), *args)}),
        replaced(ctypes, {"_cast": lambda source, *rest: keeping(cast(source, *rest), source)}),
    ):
        yield


@contextmanager
def around_extensions(libraries: frozenset[str], call: Callable[..., Any]) -> Iterator[None]:
    """Have calls into extensions go to ``call(function, *args, **kwargs)``, also into those that are loaded meanwhile.

    ``libraries`` are the files that are mapped now. An operator from ``torch.library`` is among these only if its C++
    kernel is a composite: that runs before autograd, and so before the dispatch hook.
    """
    functions: set[int] = set()
    operators: set[str] = set()

    def cover(modules: Iterable[ModuleType], composites: set[str]) -> None:
        for module in modules:
            for function in _functions_in(module):
                if id(function) not in functions:
                    functions.add(id(function))
                    patches.enter_context(redirected(function, lambda own: partial(call, own)))
        for name in composites - operators:
            operators.add(name)
            patches.enter_context(_before_autograd(name, call))

    def import_module(loader: ExtensionFileLoader, module: ModuleType) -> None:
        execute(loader, module)
        if _takes_tensors(_library_of(module)):
            cover([module], _composite_operators())

    def load_library(ops: Any, path: str) -> None:
        load(ops, path)
        cover((), _composite_operators())

    def call_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_custom = str(method.schema.arguments[0].type).startswith("__torch__.torch.classes.")
        return call(run.__get__(method), *args, **kwargs) if is_custom else run(method, *args, **kwargs)

    def construct(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call(make.__get__(kind), *args, **kwargs)

    run, make = torch.ScriptMethod.__call__, vars(_CUSTOM_CLASS)["__call__"]
    execute, load = ExtensionFileLoader.exec_module, type(torch.ops).load_library
    with ExitStack() as patches:
        # macOS does not list what is mapped.
        cover(*_brought_by(libraries or frozenset(map(_file_of, filter(inspect.ismodule, list(sys.modules.values()))))))
        patches.enter_context(replaced(ExtensionFileLoader, {"exec_module": import_module}))
        patches.enter_context(replaced(type(torch.ops), {"load_library": load_library}))
        patches.enter_context(replaced(torch.ScriptMethod, {"__call__": call_method}))
        patches.enter_context(replaced(_CUSTOM_CLASS, {"__call__": construct}))
        yield


@lru_cache(maxsize=1)
def _brought_by(libraries: frozenset[str]) -> tuple[list[ModuleType], set[str]]:
    """Their modules and composite operators. The runtime is switched on for each tensor of a checkpoint."""
    return _modules_of(frozenset(map(os.path.realpath, filter(_takes_tensors, libraries)))), _composite_operators()


@cache
def _takes_tensors(library: str) -> bool:
    """Whether it is another's than PyTorch's, and is linked to the code that unpacks a Python tensor."""
    if ".so" not in library or os.path.realpath(library).startswith(_TORCH):
        return False
    try:
        return hasattr(ctypes.CDLL(library, os.RTLD_NOLOAD), "THPVariableClass")
    except OSError:
        return False


@cache
def _modules_of(libraries: frozenset[str]) -> list[ModuleType]:
    """``cpp_extension.load`` leaves its module out of ``sys.modules``, and the collector does not list frozen ones."""
    known = (*sys.modules.values(), *gc.get_objects()) if libraries else ()
    modules = {id(item): item for item in known if type(item) is ModuleType and ".so" in _file_of(item)}
    return [module for module in modules.values() if _library_of(module) in libraries]


def _file_of(module: ModuleType) -> str:
    return str(vars(module).get("__file__"))


def _library_of(module: ModuleType) -> str:
    return os.path.realpath(_file_of(module))


@cache
def _functions_in(module: ModuleType) -> list[Any]:
    return [function for function in _members_of(module, set()) if _is_function_of(module, function)]


def _members_of(owner: Any, seen: set[int]) -> Iterator[Any]:
    """With those of its classes and submodules, and with the functions inside methods and properties."""
    seen.add(id(owner))
    for item in list(vars(owner).values()):
        kind = type(item)
        if kind.__name__ in ("instancemethod", "staticmethod", "classmethod"):
            yield item.__func__
        elif issubclass(kind, property):
            yield from (item.fget, item.fset)
        elif issubclass(kind, type) or (kind is ModuleType and item.__name__.startswith(f"{owner.__name__}.")):
            yield from () if id(item) in seen else _members_of(item, seen)
        else:
            yield item


def _is_function_of(module: ModuleType, item: Any) -> bool:
    """Whether it is written in C, and the module has not only imported it."""
    if type(item) is BuiltinFunctionType:
        return _library_at(_code_of(item)) == _library_of(module)
    if type(item).__name__ not in _OTHER_FUNCTIONS:
        return False
    home = getattr(item, "__objclass__", item).__module__  # None for the getters of nanobind's properties
    return not home or not {*home.split(".")}.isdisjoint(module.__name__.split("."))


def _library_at(address: int) -> str:
    found = (ctypes.c_char_p * 4)()  # a ``Dl_info``, which begins with the file's name
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), found)
    return os.path.realpath(os.fsdecode(found[0] or b""))


def _composite_operators() -> set[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    return {name for name in names if name.partition("::")[0] not in PYTORCH_NAMESPACES and _is_composite_in_cpp(name)}


@cache
def _is_composite_in_cpp(name: str) -> bool:
    """One that is written in Python only calls what is seen anyway."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    has_others = any(
        map(has, (_KEYS.CPU, _KEYS.CUDA, _KEYS.CompositeExplicitAutograd, _KEYS.Autograd, *_AUTOGRAD_KEYS))
    )
    return not has_others and bool(_IN_CPP.search(torch._C._dispatch_dump(name)))


def _before_autograd(name: str, call: Callable[..., Any]) -> AbstractContextManager[Any]:
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    operator = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
    library, registered = torch._C._dispatch_library("IMPL", namespace, ""), ExitStack()
    registered.callback(library.reset)
    for key in _AUTOGRAD_KEYS:
        library.impl(name, key, partial(call, partial(operator._op_dk, _KEYS.CompositeImplicitAutograd)))
    return registered
