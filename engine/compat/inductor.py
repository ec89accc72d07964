"""The Python module that Inductor writes for a graph: a function that allocates buffers and launches kernels on them.

It finds its allocators and kernels among its globals, so each can be replaced without compiling anything anew.
"""

import ast
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from .patching import replaced

ALLOCATORS = {"empty_strided_cpu": "cpu", "empty_strided_cuda": "cuda"}
LIBRARY_KERNELS, MATMULS = "extern_kernels", ("mm", "addmm", "bmm", "baddbmm")
ALIGNER, ALIGNMENT = "copy_if_misaligned", 16

_KERNEL = re.compile(r"^(\w+) = async_compile\.(?:cpp_pybinding\((\[.*?\])|\w+\()", re.MULTILINE)
_POINTER = re.compile(r"(in|out|in_out|ws)_ptr\d*")
Graph = Callable[[list[Any]], Any]


class Kernel(NamedTuple):
    name: str
    launch: Callable[..., Any]
    is_method: bool  # whether the module calls ``name.run``, as for Triton's
    writes: list[bool] | None  # for each tensor among its arguments; None if that is not known
    is_repeatable: bool


def is_loaded() -> bool:
    """Importing Inductor would take seconds, and a hundred megabytes."""
    return "torch._inductor.output_code" in sys.modules


def around_graphs(run: Callable[[Graph, Any, list[Any]], Any]) -> AbstractContextManager[None]:
    """Have each call of a graph go to ``run(call, graph, inputs)``."""
    from torch._inductor.output_code import CompiledFxGraph

    call = CompiledFxGraph.__call__
    return replaced(CompiledFxGraph, {"__call__": lambda graph, inputs: run(call.__get__(graph), graph, inputs)})


def globals_of(graph: Any) -> dict[str, Any] | None:
    """None if the function is not in Python, as under ``cpp_wrapper``."""
    function = graph.current_callable
    while code := getattr(function, "__code__", None):
        if ALLOCATORS.keys() <= function.__globals__.keys():
            return function.__globals__
        if "model" not in code.co_freevars:  # what the wrapper that aligns the inputs calls it
            break
        function = function.__closure__[code.co_freevars.index("model")].cell_contents
    return None


def kernels_in(graph: Any, names: dict[str, Any]) -> Iterator[Kernel]:
    source = getattr(graph, "source_code", None) or Path(names["__file__"]).read_text()
    is_repeatable = "atomic_add" not in source  # Its sums come in any order.
    for name, types in dict(_KERNEL.findall(source)).items():
        kernel: Any = names.get(name)
        if types:
            writes = [not kind.startswith("const ") for kind in ast.literal_eval(types) if kind.endswith("*")]
            yield Kernel(name, kernel, False, writes, is_repeatable)
        elif hasattr(kernel, "run"):
            yield Kernel(name, kernel.run, True, _triton_writes(kernel), is_repeatable)
        elif callable(kernel):
            yield Kernel(name, kernel, False, None, False)


def _triton_writes(kernel: Any) -> list[bool] | None:
    """Only the kernels that Inductor writes itself name their pointers by what they do."""
    signature = getattr(kernel, "triton_meta", {}).get("signature", {})
    pointers = [name for name, kind in signature.items() if str(kind).startswith("*")]
    if not pointers or kernel.custom_kernel or not all(map(_POINTER.fullmatch, pointers)):
        return None
    return [name in kernel.mutated_arg_names or not name.startswith("in_ptr") for name in pointers]
