"""Run a model by its shapes alone, where its tensors would not fit.

A large result is a mapping of zeros that is never written, so it takes no memory. Small operators run for real,
which keeps masks, lengths and control flow working where the meta device fails.
"""

import mmap
from typing import Any

import torch
from torch import Tensor

from ..residency.ledger import Ledger
from ..runtime.estimates import Estimate, infer_outputs
from ..runtime.operators import OperatorInfo, is_plain, map_tensors, tensors_in
from ..runtime.replay import View
from ..runtime.workspace import workspace_bound

_LARGE = 2**20
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class ShapeOnly:
    """Stands in for the kernels, and notes the most memory that the real ones would have needed at once."""

    def __init__(self, ledger: Ledger, as_on_gpu: bool = False) -> None:
        self._ledger, self._as_on_gpu = ledger, as_on_gpu
        self.most_bytes = 0

    def result(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], estimate: Estimate) -> Any:
        if self._as_on_gpu:
            estimate.workspace = workspace_bound(info, args, estimate.inferred, as_on_gpu=True)
        self.most_bytes = max(self.most_bytes, self._ledger.resident_bytes + estimate.nbytes + estimate.workspace)
        return _result(info, args, kwargs)


def _result(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = list(tensors_in((args, tuple(kwargs.values()))))
    try:
        result, inputs = infer_outputs(info, args, kwargs)
    except Exception:  # a shape that depends on the data
        return NotImplemented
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


def _zeros(meta: Tensor) -> Tensor:
    nbytes = meta.untyped_storage().nbytes()
    if nbytes < _LARGE:
        memory = torch.zeros(nbytes, dtype=torch.uint8)
    else:
        memory = torch.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE), dtype=torch.uint8)
    return View.of(meta, 0).on(memory.untyped_storage())
