"""Run foreach operators and fused optimizer steps on a few tensors at a time, since a whole list may not fit.

Each tensor's result is independent of the others in its list, so the bits are those of the one call.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.list_operators import foreach_names, fused_step_names
from ..residency.ledger import Ledger
from .interceptor import Interceptor
from .operators import OperatorInfo
from .pieces import in_pieces
from .storages import Storages
from .writes import changing

# A group of tensors takes at most this share of what is on the device now, which is known to fit.
_GROUP_SHARE = 1 / 8
_LARGEST_GROUP = 256 * 2**20
_GRADIENT = 1  # among a fused step's lists
_WORTH_LOADING = 256 * 2**10  # Up to this size, loading a weight whole costs less than going through it in pieces.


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
        interceptor, call = self._interceptor, ListCall(args, kwargs)
        # The executor must see what is to be undone, or only to be run by its shapes.
        is_seen = interceptor.executor.is_trial or not interceptor.kernels.are_real
        if is_seen or not call.items or any(weight.layout is not torch.strided for weight in args[0] + args[1]):
            return self.foreach(info, args, kwargs)
        with interceptor.paused():
            _FusedStep(interceptor.storages, info, call, kwargs).run()
        return None

    def _call(self, info: OperatorInfo, args: list[Any], kwargs: dict[str, Any], *more: Tensor) -> Any:
        self._is_part = True
        try:
            return info.func(*args, *more, **kwargs)
        finally:
            self._is_part = False


class _FusedStep:
    """Small weights go in groups. A large one with a tensor on the slow tier is updated there, a piece at a time."""

    def __init__(self, storages: Storages, info: OperatorInfo, call: ListCall, options: dict[str, Any]) -> None:
        self._storages, self._info, self._call, self._options = storages, info, call, options
        self._values = [[storages.value_of(t, storages.ledger.persistent) for t in item] for item in call.items]
        # The schema says that the gradient is written, which it is only to be unscaled.
        self._read = [_GRADIENT] if options.get("grad_scale") is None else []

    def run(self) -> None:
        ledger = self._storages.ledger
        # A learning rate may be a view of a larger storage, which can leave.
        factors = [self._storages.value_of(item) for item in self._options.values() if isinstance(item, Tensor)]
        with changing(self._storages, [], factors, 0):
            for run in in_groups(ledger, [sum(value.nbytes for value in values) for values in self._values]):
                start = run.start
                for place in filter(self._is_streamed, range(run.start, run.stop)):
                    self._whole(slice(start, place))
                    self._in_pieces(place)
                    start = place + 1
                self._whole(slice(start, run.stop))

    def _is_streamed(self, place: int) -> bool:
        is_large = self._call.items[place][0].nbytes > _WORTH_LOADING
        return is_large and not all(value.resident for value in self._values[place])

    def _whole(self, run: slice) -> None:
        if items := self._values[run]:
            written = [value for values in items for kind, value in enumerate(values) if kind not in self._read]
            with changing(self._storages, written, [values[kind] for values in items for kind in self._read], 0):
                self._info.call(*self._call.part(run)[0], **self._options)

    def _in_pieces(self, place: int) -> None:
        tensors, lists = self._call.items[place], self._call.part(slice(place, place + 1))[0]
        counts = [kind for kind, tensor in enumerate(tensors) if tensor.numel() == 1]
        written = [kind for kind in range(len(tensors)) if kind not in counts + self._read]

        def compute(pieces: list[Tensor], is_last: bool) -> None:
            cut = dict(enumerate(tensors)) | dict(zip(written + self._read, pieces, strict=True))
            in_order = (cut[kind] for kind in range(len(tensors)))
            self._info.call(*([next(in_order)] if items else [] for items in lists), **self._options)

        with changing(self._storages, [], [self._values[place][kind] for kind in counts], 0):
            changed, read = ([tensors[kind] for kind in kinds] for kinds in (written, self._read))
            in_pieces(self._storages, changed, read, compute, is_fused=True)
