"""How many bytes an operator will allocate, known before it runs so that room can be made."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compat.memory import bar_address
from ..compat.operator_traits import SPARSE_TO_DENSE
from ..compat.tensors import sparse_parts
from .operators import SCALARS, OperatorInfo, is_plain, map_tensors, tensor_bytes, tensors_in
from .workspace import SWEEP, workspace_bound

# Data whose shapes keep changing would otherwise grow the table for ever.
_MOST_REMEMBERED = 8192


@dataclass(slots=True)
class Estimate:
    """For the calls of one operator with the same shapes and options."""

    nbytes: int
    workspace: int
    seconds: float | None = None
    inferred: int = 0
    workspace_bound: int = 0  # what ``workspace`` was until it was measured
    packing_seconds: float | None = None  # of a mask: to turn it into bits, and about the same back


# What a dry run hands to the process that trains: estimates by their key's text, and ``Estimates._excess``.
Measured = tuple[dict[str, Estimate], dict[str, float]]


class Estimates:
    def __init__(self, is_for_gpu: bool = False) -> None:
        self._is_for_gpu = is_for_gpu
        self._known: dict[tuple[OperatorInfo, Hashable, Hashable], Estimate] = {}
        self._inherited: dict[str, Estimate] = {}
        # Some kernels return buffers that their meta functions leave out. By operator, the largest ratio seen of real
        # to inferred bytes.
        self._excess: dict[str, float] = {"aten.mkldnn_rnn_layer.default": 12}

    def before(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Estimate:
        key = (info, _signature(args), _signature(kwargs.values()) if kwargs else None)
        estimate = self._known.get(key)
        if estimate is None:
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            inherited = self._inherited.pop(_text(*key), None) if self._inherited else None
            estimate = self._known[key] = inherited or self._first(info, args, kwargs)
        return estimate

    def measured(self) -> Measured:
        return {_text(*key): estimate for key, estimate in self._known.items()}, self._excess

    def inherit(self, measured: Measured) -> None:
        """Take what a dry run has measured, in place of the bounds that hold until then."""
        inherited, self._excess = measured
        self._inherited = dict(inherited)
        self._known.clear()

    def correct(self, info: OperatorInfo, estimate: Estimate, nbytes: int) -> None:
        """Learn from a call that allocated something else than was expected."""
        if nbytes > estimate.nbytes or not info.has_dynamic_shape:
            estimate.nbytes = nbytes
        if nbytes > estimate.inferred > 4096:
            self._excess[info.name] = max(self._excess.get(info.name, 1), nbytes / estimate.inferred)

    def _first(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Estimate:
        if self._is_for_gpu and _ends_on_host((*args, *kwargs.values())):
            # A view with gaps is gathered on the GPU before it is copied.
            gathered = [t for t in tensors_in(args) if is_plain(t) and not (t.is_cpu or t.is_contiguous())]
            return Estimate(0, tensor_bytes(gathered))
        inferred = _output_bytes(info, args, kwargs) if info.allocates else 0
        nbytes = int(inferred * self._excess.get(info.name, 1))
        return Estimate(nbytes, workspace_bound(info, args, inferred), inferred=inferred)


def _text(info: OperatorInfo, *signatures: Hashable) -> str:
    return f"{info.name}{signatures}"


def _ends_on_host(items: tuple[Any, ...]) -> bool:
    named = [item for item in items if isinstance(item, torch.device)]
    return all(device.type == "cpu" for device in named or (tensor.device for tensor in tensors_in(items)))


def _signature(items: Iterable[Any]) -> tuple[Any, ...]:
    parts: list[Any] = []
    for item in items:
        kind = type(item)
        if kind in SCALARS:
            parts.append(float if kind is float and not item.is_integer() else item)
        elif kind is list or kind is tuple:
            parts.append(_signature(item))
        elif isinstance(item, Tensor):
            try:
                form = item.is_contiguous() if item.layout is torch.strided else tensor_bytes(item)
                parts += (item.shape, item.dtype, form, item.is_cpu, item.layout)
            except RuntimeError:  # nested
                parts.append(item.numel())
    return tuple(parts)


def infer_outputs(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Tensor]]:
    """Run the operator's shape function. Returns its result and its inputs, on the meta device; may raise anything."""
    inputs: list[Tensor] = []

    def to_meta(tensor: Tensor) -> Tensor:
        inputs.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"))
        if info.may_write_unseen:
            bar_address(inputs[-1])
        return inputs[-1]

    args, kwargs = map_tensors((args, kwargs), to_meta)
    if "device" in info.argument_names[len(args) :]:
        kwargs["device"] = torch.device("meta")
    elif not inputs:
        raise NotImplementedError(f"{info.name} cannot be sent to the meta device")
    kwargs.pop("generator", None)
    kwargs.pop("pin_memory", None)
    return info.func(*args, **kwargs), inputs


def _output_bytes(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    if info.base == "set_" or not info.name.startswith(("aten.", SWEEP)):
        return 0 if info.writes else tensor_bytes(args)
    if any(map(sparse_parts, tensors_in(args))):
        return _sparse_output_bytes(info, list(tensors_in(args)))
    try:
        result, inputs = infer_outputs(info, args, kwargs)
    except Exception:  # a shape that depends on the data, or an operator with no shape function
        per_element = 8 * args[0].dim() if info.base == "nonzero" else 0
        return max(tensor_bytes(args), per_element and per_element * args[0].numel())
    if not all(map(is_plain, tensors_in(result))):
        return tensor_bytes(args)
    given = {id(tensor.untyped_storage()) for tensor in inputs}
    made = {id(storage): storage.nbytes() for storage in (t.untyped_storage() for t in tensors_in(result))}
    if info.resizes:
        return max(sum(made.values()) - tensor_bytes(info.written(args, kwargs)), 0)
    return sum(nbytes for key, nbytes in made.items() if key not in given)


def _sparse_output_bytes(info: OperatorInfo, tensors: list[Tensor]) -> int:
    """Shape functions take a sparse tensor for a dense one. Most operators make about as much as they are given."""
    if info.base == SPARSE_TO_DENSE:
        return tensors[0].numel() * tensors[0].element_size()
    factors = tensors[-2:]
    if "mm" in info.base and sum(map(is_plain, factors)) == 1 and len(factors) == 2:
        left, right = factors
        return left.shape[:-1].numel() * right.shape[-1] * right.element_size()
    return tensor_bytes(tensors)
