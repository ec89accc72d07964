"""Run foreach operators and fused optimizer steps on a few tensors at a time, since a whole list may not fit.

Each tensor's result is independent of the others in its list, so the bits are those of the one call.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ..compat.list_operators import foreach_names, fused_step_names
from ..compat.tensors import storage_of
from ..residency.ledger import Ledger
from .interceptor import Interceptor
from .operators import OperatorInfo, is_plain
from .pieces import in_pieces

# A group of tensors takes at most this share of what is on the device now, which is known to fit.
_GROUP_SHARE = 1 / 8
_LARGEST_GROUP = 256 * 2**20


def split_list_operators(interceptor: Interceptor) -> None:
    splitter = _ListSplitter(interceptor)
    interceptor.splitters.update(dict.fromkeys(foreach_names(), splitter.foreach))
    interceptor.splitters.update(dict.fromkeys(fused_step_names(), splitter.fused_step))


def in_groups(ledger: Ledger, sizes: Sequence[int]) -> Iterator[slice]:
    """Cut a list into runs whose bytes fit together. An item that is larger than that is a run of its own."""
    most = min(_GROUP_SHARE * min(ledger.limit, ledger.resident_bytes), _LARGEST_GROUP)
    start = taken = 0
    for place, size in enumerate(sizes):
        if taken + size > most and place > start:
            yield slice(start, place)
            start, taken = place, 0
        taken += size
    yield slice(start, len(sizes))


class ListCall:
    """The arguments of a call, of which some are lists with an item for each tensor."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        lists = [item for item in (*args, *kwargs.values()) if isinstance(item, list | tuple) and item]
        # Lists of unequal lengths are left whole, for the callee to object to.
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
            call, factors = ListCall(args[:-1], kwargs), args[-1:]
        else:
            call, factors = ListCall(args, kwargs), ()
        runs = list(in_groups(self._interceptor.ledger, call.sizes))
        if len(runs) == 1:
            return NotImplemented
        results = [self._call(info, *call.part(run), *(tensor[run] for tensor in factors)) for run in runs]
        return None if results[0] is None else [tensor for result in results for tensor in result]

    def fused_step(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Tensors on the slow tier are updated there, a piece at a time."""
        if self._is_part or not (call := ListCall(args, kwargs)).items:
            return NotImplemented
        for run in in_groups(self._interceptor.ledger, call.sizes):
            start = run.start
            for place in filter(lambda place: self._streams(call.items[place]), range(run.start, run.stop)):
                if start < place:
                    self._call(info, *call.part(slice(start, place)))
                self._stream(info, *call.part(slice(place, place + 1)))
                start = place + 1
            if start < run.stop:
                self._call(info, *call.part(slice(start, run.stop)))
        return None

    def _call(self, info: OperatorInfo, args: list[Any], kwargs: dict[str, Any], *more: Tensor) -> Any:
        self._is_part = True
        try:
            return info.func(*args, *more, **kwargs)
        finally:
            self._is_part = False

    def _streams(self, tensors: Sequence[Tensor]) -> bool:
        interceptor = self._interceptor
        # Streaming passes the executor by, which must see what is to be undone or only to be run by its shapes.
        if interceptor.executor.is_trial or not interceptor.kernels.are_real:
            return False
        values = (interceptor.storages.find(storage_of(tensor)) for tensor in tensors if is_plain(tensor))
        return tensors[0].numel() > 1 and any(value and value.payload.slot for value in values)

    def _stream(self, info: OperatorInfo, args: list[Any], kwargs: dict[str, Any]) -> None:
        large = [place for place, items in enumerate(args) if items and items[0].numel() > 1]
        # The schema says that the gradient is written, which it is only to be unscaled.
        read = [1] if kwargs.get("grad_scale") is None else []
        written = [place for place in large if place not in read]
        storages = self._interceptor.storages

        def compute(pieces: list[Tensor], is_last: bool) -> None:
            cut = dict(zip(written + read, pieces, strict=True))
            info.call(*([cut[place]] if place in cut else items for place, items in enumerate(args)), **kwargs)

        with self._interceptor.paused():
            # A step count or a learning rate may be a view of a larger storage, which can leave.
            small = [items[0] for place, items in enumerate(args) if items and place not in large]
            small += [item for item in kwargs.values() if isinstance(item, Tensor)]
            held = [storages.value_of(tensor) for tensor in small]
            storages.ledger.acquire(held)
            try:
                in_pieces(storages, [args[p][0] for p in written], [args[p][0] for p in read], compute, is_fused=True)
            finally:
                storages.ledger.unlock(held)
