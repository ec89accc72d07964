"""Run a model by its shapes alone, where its tensors would not fit.

A large result is a mapping of zeros that is never written, so it takes no memory. Small operators run for real,
which keeps masks, lengths and control flow working where the meta device fails.
"""

import mmap
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..compat.operator_traits import UNIQUES
from ..residency.ledger import Ledger
from ..runtime.estimates import Estimate, infer_outputs
from ..runtime.operators import OperatorInfo, is_plain, map_tensors, tensor_bytes, tensors_in
from ..runtime.replay import View
from ..runtime.workspace import workspace_bound

_LARGE = 2**20
# A selection from less than this is run, since its true size may steer the model.
_LARGE_SELECTION = 8 * 2**20
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class ShapeOnly:
    """Stands in for the kernels, and notes the most memory that the real ones would have needed at once."""

    def __init__(self, ledger: Ledger, as_on_gpu: bool = False, only_measures: bool = False) -> None:
        """On a GPU even untouched memory counts, so there it ``only_measures``, and the kernels run."""
        self._ledger, self._as_on_gpu, self._only_measures = ledger, as_on_gpu, only_measures
        self.most_bytes = 0

    def result(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], estimate: Estimate) -> Any:
        if self._as_on_gpu:
            estimate.workspace = workspace_bound(info, args, estimate.inferred, as_on_gpu=True)
        self.most_bytes = max(self.most_bytes, self._ledger.resident_bytes + estimate.nbytes + estimate.workspace)
        return NotImplemented if self._only_measures else _result(info, args, kwargs)


def _result(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = list(tensors_in((args, tuple(kwargs.values()))))
    try:
        result, inputs = infer_outputs(info, args, kwargs)
    except Exception:  # a shape that depends on the data
        return _largest_selection(info, args, kwargs) if tensor_bytes(given) >= _LARGE_SELECTION else NotImplemented
    outputs = list(tensors_in(result))
    if not all(map(is_plain, (*given, *outputs))):
        return NotImplemented
    # Only an output that has its size already can be left unwritten.
    is_resized = any(meta.shape != tensor.shape for meta, tensor in zip(inputs, given, strict=True))
    if is_resized or info.base == "set_" or max((tensor.nbytes for tensor in (*inputs, *outputs)), default=0) < _LARGE:
        return NotImplemented
    real = {id(meta): tensor for meta, tensor in zip(inputs, given, strict=True)}
    storages = {id(meta.untyped_storage()) for meta in inputs}
    if any(id(output) not in real and id(output.untyped_storage()) in storages for output in outputs):
        return NotImplemented  # a view, which costs nothing
    return map_tensors(result, lambda output: real[id(output)] if id(output) in real else _zeros(output))


def _largest_selection(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As if a mask chose every element, and every element were unique."""
    first = args[0]
    if not (isinstance(first, Tensor) and is_plain(first)):
        return NotImplemented

    def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return _zeros(torch.empty(shape, dtype=dtype, device="meta"))

    if info.base == "nonzero":
        return zeros(first.numel(), first.dim())
    if info.base == "masked_select":
        return zeros(torch.broadcast_shapes(first.shape, args[1].shape).numel(), dtype=first.dtype)
    if info.base in UNIQUES and info.argument(3, args, kwargs) in (None, True, False):
        return zeros(first.numel(), dtype=first.dtype), zeros(*first.shape), zeros(first.numel())
    if info.base == "index":
        is_mask = [index is not None and index.dtype is torch.bool for index in args[1]]
        places = [[zeros(i.numel())] * i.dim() if masks else [i] for i, masks in zip(args[1], is_mask, strict=True)]
        return _result(info, (first, [*chain.from_iterable(places)]), kwargs) if any(is_mask) else NotImplemented
    return NotImplemented


def _zeros(meta: Tensor) -> Tensor:
    nbytes = meta.untyped_storage().nbytes()
    if nbytes < _LARGE:
        memory = torch.zeros(nbytes, dtype=torch.uint8)
    else:
        memory = torch.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE), dtype=torch.uint8)
    return View.of(meta, 0).on(memory.untyped_storage())
