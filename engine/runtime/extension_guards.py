"""Run each call into a C++ extension as a launch on its arguments, and on whatever its own operators touch."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import is_written_in_cpp, next_node_number, nodes_since, running_node_number
from ..compat.dispatch import never_compiled
from ..compat.extensions import around_extensions
from ..compat.modes import without_transforms
from ..compat.ownership import base_of, count_holders, count_views, is_held_by_cpp
from ..compat.tensors import inner_tensors, storage_of, tree_leaves, tree_map_only
from ..memory.process import mapped_libraries
from ..residency.graph import Value
from ..spec.errors import Unsupported
from .interceptor import Interceptor
from .launches import Launch
from .operators import is_plain
from .tiling.deferred import Deferred, as_plain


def extensions_guarded(interceptor: Interceptor) -> AbstractContextManager[None]:
    # PyTorch keeps a kernel alive after it is unregistered.
    return around_extensions(mapped_libraries(), partial(_call, weakref.ref(interceptor)))


def check_thread(interceptor: Interceptor, arguments: Any) -> None:
    """On another thread nothing can be locked or noted, so refuse a kernel whose write would be lost."""
    if threading.get_ident() == interceptor.thread or interceptor.is_bypassing:
        return
    for tensor in _tensors_in(arguments):
        reference = interceptor.storages.known.get(id(storage := storage_of(tensor)))
        if reference and reference() is storage and (value := reference.value):
            slot = value.payload.slot
            if value.recipe or value.consumers or (value.saved and slot and not slot.addressable):
                raise Unsupported(
                    "A kernel on another thread takes the address of a tensor that may be offloaded or recomputed, "
                    "which would lose what it writes. Call it on the thread that trains."
                )


def call_unseen_code(interceptor: Interceptor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that may read and write any tensor that it is given or makes, by its address."""
    if not interceptor.is_watching:
        return function(*args, **kwargs)
    originals: dict[int, Tensor] = {}

    def computed(tensor: Deferred) -> Tensor:
        originals[id(plain := as_plain(tensor))] = tensor
        return plain

    if any(isinstance(item, Deferred) for item in tree_leaves((args, kwargs))):
        args, kwargs = tree_map_only(Deferred, computed, (args, kwargs))
    given, first_node = list(_tensors_in((args, kwargs))), next_node_number()
    with interceptor.tiler.suspended():
        is_running = True
        try:
            launch = _begin(interceptor, given, lambda: is_running)
            holders = list(map(count_holders, given))
            result = function(*args, **kwargs)
            with without_transforms(), interceptor.paused():
                _see_to_what_it_keeps(interceptor, launch, given, holders, result, first_node)
        finally:
            is_running = False
            interceptor.end_launch()
    # A function that works in place returns its argument.
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result) if originals else result


@never_compiled
def _call(reference: weakref.ref[Interceptor], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (interceptor := reference()) is None:
        return function(*args, **kwargs)
    check_thread(interceptor, (args, kwargs))
    if interceptor.is_watching:
        interceptor.kernels.has_called_extension = True
        _lend_held(interceptor)
    return call_unseen_code(interceptor, function, *args, **kwargs)


def _lend_held(interceptor: Interceptor) -> None:
    """What C++ has held since before the block, an extension may use in any call."""
    while interceptor.loans.held_by_cpp:
        if (tensor := interceptor.loans.held_by_cpp.pop()()) is not None:
            interceptor.tiler.before_write(tensor)
            with without_transforms(), interceptor.paused():
                interceptor.share(interceptor.storages.value_of(tensor))


def _begin(interceptor: Interceptor, tensors: Sequence[Tensor], is_running: Callable[[], bool]) -> Launch:
    """A call from within another becomes a part of that one."""
    for tensor in tensors:
        interceptor.tiler.before_write(tensor)
    with without_transforms(), interceptor.paused():
        launch = interceptor.begin_launch()
        if not launch.is_running():
            launch.is_running = is_running
        launch.take(tensors)
    return launch


def _see_to_what_it_keeps(
    interceptor: Interceptor, launch: Launch, given: list[Tensor], holders: list[int], result: Any, first_node: int
) -> None:
    """C++ may come back to a tensor without being given it: in a backward that it has written, or in a later call."""
    returned, values_of = list(_tensors_in(result)), interceptor.executor.values_of
    new = [tensor for tensor in returned if not any(tensor is other for other in given)]
    more_held = [tensor for tensor, before in zip(given, holders, strict=True) if count_holders(tensor) > before]
    kept = set(values_of(more_held)) - set(values_of(new))  # A view holds its base.
    kept |= launch.made.intersection(launch.values).difference(values_of(returned))
    for tensor in new:
        if is_held_by_cpp(tensor) or count_views(storage_of(tensor)) > 1 + (base_of(tensor) is not tensor):
            kept.update(values_of([tensor]))
    if not (nodes := nodes_since(first_node, returned)):
        for value in kept:
            interceptor.loans.lend(value, None)
    saved = [value for value in launch.values if value in kept]
    for node in filter(is_written_in_cpp, nodes):
        node.register_prehook(partial(_before_backward, weakref.ref(interceptor), saved))


@never_compiled
def _before_backward(
    reference: weakref.ref[Interceptor], saved: list[Value], gradients: tuple[Tensor | None, ...]
) -> tuple[Tensor | None, ...] | None:
    if not ((interceptor := reference()) and interceptor.is_watching):
        return None
    gradients, node = tree_map_only(Deferred, as_plain, gradients), running_node_number()
    launch = _begin(interceptor, list(_tensors_in(gradients)), lambda: running_node_number() == node)
    with interceptor.paused():
        launch.include(saved)
    return gradients


def _tensors_in(item: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(item):
        if isinstance(leaf, Tensor) and not torch.nn.parameter.is_lazy(leaf):
            yield from filter(is_plain, inner_tensors(torch.func.debug_unwrap(leaf)))
