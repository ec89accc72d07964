"""Have a script's collectives, such as DDP's all-reduce of a bucket, end before their operator returns.

Left alone they go on in the background, on memory that the ledger takes to be free to evict. A callback on their
result, such as a communication hook's, would run on a thread where no operator is seen.
"""

from typing import Any

from ..compat.collectives import collective_names, wait_for
from ..compat.tensors import storage_of
from .interceptor import Interceptor
from .operators import OperatorInfo, is_plain, tensors_in

_POINT_TO_POINT = ("send", "recv", "p2p")


def finish_collectives(interceptor: Interceptor) -> None:
    is_under_way = False

    def run(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal is_under_way
        if is_under_way:
            return NotImplemented
        is_under_way = True
        try:
            result = info.func(*args, **kwargs)
        finally:
            is_under_way = False
        with interceptor.paused():
            # Two ranks that each send before they receive would wait for each other, so these tensors stay instead.
            if any(word in info.base for word in _POINT_TO_POINT):
                for tensor in filter(is_plain, tensors_in(args)):
                    if value := interceptor.storages.find(storage_of(tensor)):
                        interceptor.storages.pin(value)
            else:
                wait_for(result)
        return result

    interceptor.splitters.update(dict.fromkeys(collective_names(), run))
