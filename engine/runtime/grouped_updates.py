"""Send the steps that a script takes with PyTorch's elementwise optimizers through the updater.

Left alone, a foreach step goes over all the weights once for each of its operators, and moves every absent tensor each
time. A step without foreach has ten operators for each weight, which cost the host more than a small weight does.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from ..compat.optimizers import update_functions
from ..compat.patching import replaced
from ..residency.trace import PIECE
from .interceptor import Interceptor
from .operators import is_plain
from .pieces import same_dense_layout
from .updater import Operands, Rule, Updater
from .updates import first_sgd, temporaries_of


@contextmanager
def grouped_updates(interceptor: Interceptor, is_watched: Callable[[], bool]) -> Iterator[None]:
    with ExitStack() as patches:
        for module, name in update_functions():
            patches.enter_context(replaced(module, {name: _grouped(getattr(module, name), interceptor, is_watched)}))
        yield


def update_lists(
    interceptor: Interceptor,
    update: Callable[..., object],
    lists: Sequence[Any],
    options: dict[str, Any],
    temporaries: int,
) -> bool:
    """Do what ``update(*lists, **options)`` does, and say so; or decline, if the executor has to see its operators."""
    # The executor must see a dry run, a run by shapes, and tensors that are new or have no single storage.
    if interceptor.executor.is_dry_run or not interceptor.kernels.are_real or not _are_plain(lists):
        return False
    weights = list(zip(*filter(None, lists), strict=True))
    if temporaries and not all(map(_fits_windows, weights)):
        return False
    rule, storages = Rule(update, options, list(map(bool, lists)), temporaries), interceptor.storages
    with interceptor.paused():
        updater = Updater(storages)
        for operands in weights:
            weight = storages.value_of(operands[0], storages.ledger.persistent)
            interceptor.update_plan.before_update(weight, updater.flush)
            updater.add(rule, operands)
        updater.flush()
    return True


def _grouped(update: Callable[..., None], interceptor: Interceptor, is_watched: Callable[[], bool]) -> Any:
    @functools.wraps(update)
    @interceptor.tiler.suspended()
    def grouped(*lists: Any, **options: Any) -> None:
        # A fused step is one operator, which reaches the updater as such. Lists given by name cannot be told apart.
        is_apart = options.get("fused") or options.get("differentiable") or list in map(type, options.values())
        temporaries = temporaries_of(update.__name__, options)
        run = _start_momentum if _is_first_sgd(update, lists) else update_lists
        if is_apart or not is_watched() or not run(interceptor, update, lists, options, temporaries):
            return update(*lists, **options)
        torch.autograd.graph.increment_version(lists[0])  # A write through a window does not bump it.

    return grouped


def _is_first_sgd(update: Callable[..., None], lists: Sequence[Any]) -> bool:
    """SGD's third list has None for each momentum that the step is to make."""
    return update.__name__ == "sgd" and len(lists) == 3 and set(map(type, lists[2])) == {NoneType}


def _start_momentum(
    interceptor: Interceptor, update: object, lists: Sequence[Any], options: dict[str, Any], temporaries: int
) -> bool:
    """``update_lists`` for that step, which whole would hold a weight, its gradient and their sum."""
    weights, gradients, buffers = lists
    if not _are_plain([weights, gradients]):
        return False
    started = list(map(torch.empty_like, gradients))
    if is_done := update_lists(interceptor, first_sgd, [weights, gradients, started], options, temporaries):
        buffers[:] = started
    return is_done


def _fits_windows(operands: Operands) -> bool:
    """A large weight that cannot be cut takes less memory one operator at a time."""
    return operands[0].nbytes <= PIECE or same_dense_layout([tensor for tensor in operands if tensor.dim()])


def _are_plain(lists: Sequence[Any]) -> bool:
    """Lists of unequal lengths are left for PyTorch to reject."""
    if len(lists) < 2 or not all(isinstance(items, list | tuple) for items in lists) or not (lists[0] and lists[1]):
        return False
    is_even = all(len(items) in (0, len(lists[0])) for items in lists)
    return is_even and all(isinstance(item, Tensor) and is_plain(item) for items in lists for item in items)
