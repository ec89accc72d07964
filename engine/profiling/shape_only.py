"""Run a model by its shapes alone, where its tensors would not fit.

A large result is a mapping of zeros that is never written, so it takes no memory. Small operators run for real,
which keeps masks, lengths and control flow working where the meta device fails.
"""

import mmap
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.kernel_kinds import GROUPED_MATMUL
from ..compat.operator_traits import UNIQUES
from ..residency.ledger import Ledger
from ..runtime.estimates import Estimate, infer_outputs
from ..runtime.operators import SCALARS, OperatorInfo, is_plain, map_tensors, tensor_bytes, tensors_in
from ..runtime.replay import View
from ..runtime.workspace import workspace_bound
from .update_size import working_set

_LARGE = 2**20
# A selection from less than this is run, since its true size may steer the model.
_LARGE_SELECTION = 8 * 2**20
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_DEPENDS_ON_DATA = object()
_NEEDS_VALUES = ContextVar("needs_values", default=True)


def needs_values() -> bool:
    """False while a model is built only to be planned for: its weights then need not be read or computed."""
    return _NEEDS_VALUES.get()


@contextmanager
def without_values() -> Iterator[None]:
    token = _NEEDS_VALUES.set(False)
    try:
        yield
    finally:
        _NEEDS_VALUES.reset(token)


class _Output(NamedTuple):
    """One tensor of a result: new zeros, or else the argument that the operator writes to."""

    view: View
    nbytes: int  # of its storage
    argument: int | None  # its place among the tensors that the operator was given


class ShapeOnly:
    """Stands in for the kernels, and notes the most memory that the real ones would have needed at once."""

    def __init__(self, ledger: Ledger, as_on_gpu: bool = False, only_measures: bool = False) -> None:
        """On a GPU even untouched memory counts, so there it ``only_measures``, and the kernels run."""
        self._ledger, self._as_on_gpu, self._only_measures = ledger, as_on_gpu, only_measures
        self.most_bytes = 0
        # Shape functions are slow Python, and a model's blocks call the same operators on the same shapes.
        self._known: dict[Hashable, tuple[Any, int | None]] = {}

    def result(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], estimate: Estimate) -> Any:
        given = list(tensors_in((args, tuple(kwargs.values()))))
        outline, workspace = NotImplemented, None
        if not self._only_measures and all(map(is_plain, given)):
            key = info, _signature(args), *kwargs, _signature(kwargs.values())
            if key not in self._known:
                bound = workspace_bound(info, args, estimate.inferred, as_on_gpu=True) if self._as_on_gpu else None
                self._known[key] = _outline(info, args, kwargs, given), bound
            outline, workspace = self._known[key]
        if workspace is not None:
            estimate.workspace = workspace
        if self._as_on_gpu:  # Zeros are never evicted, so the ledger would count every weight.
            self.most_bytes = max(self.most_bytes, working_set(args, kwargs, estimate))
        else:
            self.most_bytes = max(self.most_bytes, self._ledger.resident_bytes + estimate.nbytes + estimate.workspace)
        if outline is _DEPENDS_ON_DATA:
            return _largest_selection(info, args, kwargs) if tensor_bytes(given) >= _LARGE_SELECTION else NotImplemented
        return _filled(outline, given)


def _signature(items: Any) -> tuple[Any, ...]:
    """All that a shape function sees of some arguments. 1, 1.0 and True are equal, and give different dtypes."""
    parts: list[Any] = []
    for item in items:
        if type(item) in SCALARS or type(item) is complex:
            parts += (type(item), item)
        elif isinstance(item, Tensor):
            parts += (item.shape, item.stride(), item.dtype)
        else:
            parts.append(_signature(item) if isinstance(item, list | tuple) else type(item))
    return tuple(parts)


def _outline(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], given: list[Tensor]) -> Any:
    """The result with an ``_Output`` for each tensor, or NotImplemented if the operator has to run."""
    try:
        result, inputs = (_infer_grouped if info.base == GROUPED_MATMUL else infer_outputs)(info, args, kwargs)
    except Exception:
        return _DEPENDS_ON_DATA
    outputs = list(tensors_in(result))
    if not all(map(is_plain, outputs)):
        return NotImplemented
    # Only an output that has its size already can be left unwritten.
    is_resized = any(meta.shape != tensor.shape for meta, tensor in zip(inputs, given, strict=True))
    if is_resized or info.base == "set_" or max((tensor.nbytes for tensor in (*inputs, *outputs)), default=0) < _LARGE:
        return NotImplemented
    places = {id(meta): place for place, meta in enumerate(inputs)}
    storages = {id(meta.untyped_storage()) for meta in inputs}
    if any(id(output) not in places and id(output.untyped_storage()) in storages for output in outputs):
        return NotImplemented  # a view, which costs nothing
    return map_tensors(result, lambda t: _Output(View.of(t, 0), t.untyped_storage().nbytes(), places.get(id(t))))


def _infer_grouped(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Tensor]]:
    """The product of a mixture of experts. Its kernel takes any type, and its shape function only bfloat16."""
    matrices = (torch.empty_strided(t.shape, t.stride(), dtype=torch.bfloat16, device="meta") for t in args[:2])
    result, inputs = infer_outputs(info, (*matrices, *args[2:]), kwargs)
    return result.to(args[0].dtype), inputs


def _filled(outline: Any, given: list[Tensor]) -> Any:
    return map_tensors(
        outline, lambda out: _zeros(out.view, out.nbytes) if out.argument is None else given[out.argument], _Output
    )


def _largest_selection(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As if a mask chose every element, and every element were unique."""
    first = args[0]
    if not isinstance(first, Tensor):
        return NotImplemented

    def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        meta = torch.empty(shape, dtype=dtype, device="meta")
        return _zeros(View.of(meta, 0), meta.nbytes)

    if info.base == "nonzero":
        return zeros(first.numel(), first.dim())
    if info.base == "masked_select":
        return zeros(torch.broadcast_shapes(first.shape, args[1].shape).numel(), dtype=first.dtype)
    if info.base in UNIQUES and info.argument(3, args, kwargs) in (None, True, False):
        return zeros(first.numel(), dtype=first.dtype), zeros(*first.shape), zeros(first.numel())
    if info.base == "index" and any(is_mask := [index is not None and index.dtype is torch.bool for index in args[1]]):
        places = [[zeros(i.numel())] * i.dim() if masks else [i] for i, masks in zip(args[1], is_mask, strict=True)]
        meta = infer_outputs(info, (first, [*chain.from_iterable(places)]), kwargs)[0]
        return zeros(*meta.shape, dtype=meta.dtype)
    return NotImplemented


def _zeros(view: View, nbytes: int) -> Tensor:
    if nbytes < _LARGE:
        memory = torch.zeros(nbytes, dtype=torch.uint8)
    else:
        memory = torch.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE), dtype=torch.uint8)
    return view.on(memory.untyped_storage())
