"""Run foreach operators and fused optimizer steps on a few tensors at a time, since a whole list may not fit.

Each tensor's result is independent of the others in its list, so the bits are those of the one call.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ..compat.list_operators import foreach_names, fused_step_names
from ..residency.ledger import Ledger
from .grouped_updates import update_lists
from .interceptor import Interceptor
from .operators import OperatorInfo

# A group of tensors takes at most this share of what is on the device now, which is known to fit.
_GROUP_SHARE = 1 / 8
_LARGEST_GROUP = 256 * 2**20


def split_list_operators(interceptor: Interceptor) -> None:
    splitter = _ListSplitter(interceptor)
    interceptor.splitters.update(dict.fromkeys(foreach_names(), splitter.foreach))
    interceptor.splitters.update(dict.fromkeys(fused_step_names(), splitter.fused_step))


def _in_groups(ledger: Ledger, sizes: Sequence[int]) -> Iterator[slice]:
    """Cut a list into runs whose bytes fit together. An item that is larger than that is a run of its own."""
    most = min(_GROUP_SHARE * min(ledger.limit, ledger.resident_bytes), _LARGEST_GROUP)
    start = taken = 0
    for place, size in enumerate(sizes):
        if taken + size > most and place > start:
            yield slice(start, place)
            start, taken = place, 0
        taken += size
    yield slice(start, len(sizes))


class _ListCall:
    """The arguments of a call, of which some are lists with an item for each tensor."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        lists = [item for item in (*args, *kwargs.values()) if isinstance(item, list | tuple) and item]
        # Lists of unequal lengths are left whole, for PyTorch to reject.
        self.items: list[tuple[Any, ...]] = list(zip(*lists, strict=True)) if len(set(map(len, lists))) == 1 else []

    @property
    def sizes(self) -> list[int]:
        return [sum(t.numel() * t.element_size() for t in item if isinstance(t, Tensor)) for item in self.items]

    def part(self, run: slice) -> tuple[list[Any], dict[str, Any]]:
        def cut(item: Any) -> Any:
            return item[run] if isinstance(item, list | tuple) else item

        return list(map(cut, self._args)), {name: cut(item) for name, item in self._kwargs.items()}


class _ListSplitter:
    def __init__(self, interceptor: Interceptor) -> None:
        self._interceptor = interceptor
        self._is_part = False

    def foreach(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_part:
            return NotImplemented
        if "scalars" in info.argument_names and isinstance(args[-1], Tensor):  # a factor for each item
            call, factors = _ListCall(args[:-1], kwargs), args[-1:]
        else:
            call, factors = _ListCall(args, kwargs), ()
        runs = list(_in_groups(self._interceptor.ledger, call.sizes))
        if len(runs) == 1:
            return NotImplemented
        results = [self._call(info, *call.part(run), *(tensor[run] for tensor in factors)) for run in runs]
        return None if results[0] is None else [tensor for result in results for tensor in result]

    def fused_step(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_done = update_lists(self._interceptor, info.call, args, kwargs, temporaries=0)
        return None if is_done else self.foreach(info, args, kwargs)

    def _call(self, info: OperatorInfo, args: list[Any], kwargs: dict[str, Any], *more: Tensor) -> Any:
        self._is_part = True
        try:
            return info.func(*args, *more, **kwargs)
        finally:
            self._is_part = False
