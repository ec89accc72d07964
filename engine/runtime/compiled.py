"""Let ``torch.compile`` stay on, with each kernel of a compiled graph as an operator of its own.

The graphs and their kernels are the ones that PyTorch makes without us. Between two kernels a tensor can leave and
come back as in eager code, so a graph needs no more memory than its largest kernel.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..compat import inductor
from ..compat.compiler import around_compiled_calls, around_compiling, without_traced_patches
from ..compat.dispatch import schema_of
from ..compat.higher_order import higher_order_operators_allowed
from ..compat.tensors import storage_of, tree_leaves
from ..spec.budget import MIB
from .extension_guards import call_unseen_code
from .interceptor import Interceptor
from .operators import SCALARS, Declared
from .tiling.deferred import Deferred, become_plain

# What compiling may take beside the tensors, in RAM for its modules and graphs, or on a GPU to time kernels.
_COMPILER_BYTES = 256 * MIB
# What the floor grows by for graphs still to come, as validation's. The first ones may have come from Inductor's cache.
_LATER_GRAPHS = 64 * MIB


def _declared(operator: Any, **traits: Any) -> Declared:
    return Declared(schema_of(operator), operator, replayable=True, is_predictable=True, resizes=False, **traits)


# Kernels that we see fill the buffer, so a replay may start from any contents.
_ALLOCATE = _declared(torch.ops.aten.empty_strided.default)
# Their ``out`` has its size already.
_MATMULS = {
    name: _declared(getattr(torch.ops.aten, name).out, allocates=False, fills_out=True) for name in inductor.MATMULS
}


class CompiledCode:
    def __init__(self, interceptor: Interceptor, is_here: Callable[[], bool], is_on: Callable[[], bool]) -> None:
        """The two say whether the runtime is this thread's, and whether it is switched on."""
        self._interceptor, self._is_here, self._is_on = interceptor, is_here, is_on
        self.has_run = False
        self.on_call: Callable[[Any, tuple[Any, ...], dict[str, Any]], None] | None = None  # of a compiled function
        self._patches: ExitStack | None = None
        self._covers_inductor = False
        self._stand_ins: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}  # by the id of a graph's globals

    @property
    def reserved_bytes(self) -> int:
        is_on_host = not self._interceptor.storages.device.asynchronous
        return _LATER_GRAPHS * (bool(self._stand_ins) and is_on_host)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """It may be entered again."""
        if self._patches is not None:
            yield
            return
        with ExitStack() as patches:
            self._patches, self._covers_inductor = patches, False
            patches.callback(setattr, self, "_patches", None)
            patches.enter_context(around_compiled_calls(self._calling))
            patches.enter_context(around_compiling(self._compiling))
            patches.enter_context(higher_order_operators_allowed(partial(call_unseen_code, self._interceptor)))
            self._cover_inductor()
            yield

    def _cover_inductor(self) -> None:
        if self._patches is not None and not self._covers_inductor and inductor.is_loaded():
            self._covers_inductor = True
            self._patches.enter_context(inductor.around_graphs(self._run_graph))

    @contextmanager
    def _calling(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        if not self._is_here():
            yield
            return
        interceptor, self.has_run = self._interceptor, True
        self._cover_inductor()
        if self.on_call:
            self.on_call(function, args, kwargs)
        with ExitStack() as stack:
            if interceptor.is_watching:
                for tensor in tree_leaves((args, kwargs)):
                    if isinstance(tensor, Deferred):
                        become_plain(tensor)
                stack.enter_context(interceptor.tiler.suspended())
            stack.enter_context(without_traced_patches())
            stack.enter_context(interceptor.hook.hidden_from_dynamo())
            yield

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        interceptor = self._interceptor
        if self._is_here() and self._is_on() and not (interceptor.is_bypassing or interceptor.busy):
            with interceptor.paused():
                if (short := interceptor.storages.shortfall(_COMPILER_BYTES)) > 0:
                    interceptor.ledger.evict(short)
                    interceptor.storages.device.trim(thorough=True)
        with interceptor.hook.off():
            yield
        self._cover_inductor()

    def _run_graph(self, call: inductor.Graph, graph: Any, inputs: list[Any]) -> Any:
        interceptor = self._interceptor
        if not interceptor.is_watching:
            return call(inputs)
        if (names := inductor.globals_of(graph)) is None:
            return call_unseen_code(interceptor, call, inputs)
        if id(names) not in self._stand_ins:
            self._stand_ins[id(names)] = names, self._stand_ins_for(graph, names)
        stand_ins = self._stand_ins[id(names)][1]
        own = {name: names[name] for name in stand_ins}
        names.update(stand_ins)
        try:
            with interceptor.tiler.suspended():
                return call(inputs)
        finally:
            names.update(own)

    def _stand_ins_for(self, graph: Any, names: dict[str, Any]) -> dict[str, Any]:
        matmuls = {name: partial(self._multiply, name) for name in _MATMULS}
        stand_ins: dict[str, Any] = {inductor.LIBRARY_KERNELS: _Shadow(names[inductor.LIBRARY_KERNELS], **matmuls)}
        for name, device in inductor.ALLOCATORS.items():
            stand_ins[name] = partial(self._allocate, torch.device(device))
        if inductor.ALIGNER in names:
            stand_ins[inductor.ALIGNER] = partial(self._align, names[inductor.ALIGNER])
        for kernel in inductor.kernels_in(graph, names):
            launch = self._launcher(kernel)
            stand_ins[kernel.name] = _Shadow(names[kernel.name], run=launch) if kernel.is_method else launch
        return stand_ins

    def _run(self, operator: Declared, *args: Any, **kwargs: Any) -> Any:
        if not self._interceptor.is_watching:  # Another thread runs the same graph.
            return operator(*args, **kwargs)
        return self._interceptor.hook.dispatch(operator, args, kwargs)

    def _allocate(self, device: torch.device, size: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        return self._run(_ALLOCATE, list(size), list(strides), dtype=dtype, device=device)

    def _multiply(self, name: str, *args: Any, **kwargs: Any) -> Tensor:
        if "out" not in kwargs or "out_dtype" in kwargs:
            return getattr(torch, name)(*args, **kwargs)
        return self._run(_MATMULS[name], *args, **kwargs)

    def _align(self, align: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """It looks at the address, which an absent tensor does not have. Memory that we allocate is aligned."""
        if tensor.storage_offset() * tensor.element_size() % inductor.ALIGNMENT:
            return call_unseen_code(self._interceptor, align, tensor)
        value = self._interceptor.storages.find(storage_of(tensor)) if self._interceptor.is_watching else None
        return tensor if value and value.queue is not None else align(tensor)

    def _launcher(self, kernel: inductor.Kernel) -> Callable[..., Any]:
        operator: Declared | None = None

        def launch(*args: Any, **kwargs: Any) -> Any:
            nonlocal operator
            if operator := operator or _as_operator(kernel, args):
                return self._run(operator, *args, **kwargs)
            return call_unseen_code(self._interceptor, kernel.launch, *args, **kwargs)

        return launch


class _Shadow(SimpleNamespace):
    """Another object, with some attributes replaced."""

    def __init__(self, _original: Any, **attributes: Any) -> None:
        super().__init__(_original=_original, **attributes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _as_operator(kernel: inductor.Kernel, args: tuple[Any, ...]) -> Declared | None:
    """None unless it is known which of the arguments it writes."""
    places = [place for place, item in enumerate(args) if type(item) not in SCALARS]
    if not kernel.writes or len(places) != len(kernel.writes) or not all(isinstance(args[i], Tensor) for i in places):
        return None

    def run(*args: Any, **kwargs: Any) -> None:
        if not args[places[0]].is_meta:  # It is its own shape function.
            kernel.launch(*args, **kwargs)

    return Declared(
        f"inductor::{kernel.name}(Tensor[] tensors) -> ()",
        run,
        tags=[torch.Tag.pointwise],  # It steps through any strides, and allocates nothing.
        writes=[place for place, is_written in zip(places, kernel.writes, strict=True) if is_written],
        replayable=kernel.is_repeatable,
        is_predictable=True,
    )
