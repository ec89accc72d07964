"""Run the step of one of PyTorch's own optimizers, called by a script, on a few weights at a time.

A foreach step goes over all the weights once for each of its operators, so each would move every absent tensor
again. A step without foreach has ten operators for each weight, which cost the host more than a small weight does.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from ..compat.optimizer_steps import update_functions
from ..compat.patching import replaced
from ..residency.trace import PIECE
from .interceptor import Interceptor
from .list_operators import ListCall, in_groups
from .operators import is_plain, tensors_in
from .writes import changing

# The most tensors of a weight's size that any of these steps holds beside its arguments.
_TEMPORARIES = 6


@contextmanager
def grouped_updates(interceptor: Interceptor, is_watched: Callable[[], bool]) -> Iterator[None]:
    with ExitStack() as patches:
        for module, name in update_functions():
            patches.enter_context(replaced(module, {name: _grouped(getattr(module, name), interceptor, is_watched)}))
        yield


def _grouped(update: Callable[..., None], interceptor: Interceptor, is_watched: Callable[[], bool]) -> Any:
    @functools.wraps(update)
    @interceptor.rows.suspended()
    def grouped(*args: Any, **kwargs: Any) -> None:
        # A fused step is one operator, which is split as such.
        if not is_watched() or kwargs.get("fused") or kwargs.get("differentiable") or not (args and args[0]):
            return update(*args, **kwargs)
        call = ListCall(args, kwargs)
        for run in in_groups(interceptor.ledger, call.sizes) if call.items else [slice(None)]:
            lists, options = call.part(run)
            if interceptor.kernels.are_real and _is_small_and_single(lists, options):
                _update_unseen(functools.partial(update, *lists, **options), lists, interceptor)
            else:
                update(*lists, **options)
            for whole, part in zip(args, lists, strict=True):
                if isinstance(whole, list):  # SGD returns its first momentum in the list that it was given.
                    whole[run] = part

    return grouped


def _is_small_and_single(lists: list[Any], options: dict[str, Any]) -> bool:
    foreach = options.get("foreach")
    items = [item for items in lists if isinstance(items, list) for item in items]
    if foreach or not all(isinstance(item, Tensor) and is_plain(item) for item in items):
        return False
    return all(weight.nbytes <= PIECE and (weight.is_cpu or foreach is False) for weight in lists[0])


def _update_unseen(update: Callable[[], None], lists: list[Any], interceptor: Interceptor) -> None:
    storages = interceptor.storages
    with interceptor.paused():
        values = [storages.value_of(tensor, storages.ledger.persistent) for tensor in tensors_in(lists)]
        gradients = {storages.value_of(gradient) for gradient in lists[1]}
        written = [value for value in values if value not in gradients]
        with changing(storages, written, list(gradients), _TEMPORARIES * max(weight.nbytes for weight in lists[0])):
            update()
