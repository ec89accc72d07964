"""A Handover as it travels: an *envelope* of JSON that describes it, and then dense tensors."""

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..partial.absent import refusal
from ..partial.cut import Handover
from ..partial.encoding import decode, encode

_BY_ROWS, _BY_COLUMNS = (torch.sparse_csr, torch.sparse_bsr), (torch.sparse_csc, torch.sparse_bsc)


def pack(handover: Handover) -> tuple[bytes, list[Tensor]]:
    """The envelope, and the tensors to send after it, each laid out in its memory without gaps."""
    tensors: list[Tensor] = []
    layouts = []

    def refer(tensor: Tensor) -> int:
        # Memory order travels too: it decides what `view` allows, and which convolution kernels run.
        order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
        tensors.append(tensor.resolve_conj().resolve_neg().permute(order).contiguous())
        layouts.append([tensor.is_cpu, list(tensor.shape), order, encode(tensor.dtype, refer)])
        return len(tensors) - 1

    values = [[number, [encode(part, refer) for part in _parts(value)]] for number, value in handover.values.items()]
    contents = [layouts, handover.events, values, sorted(handover.differentiable), handover.aliases]
    return json.dumps(contents, separators=(",", ":")).encode(), tensors


class Envelope:
    """One that has arrived. Receive into ``tensors``, then ``open`` it."""

    def __init__(self, text: bytes, device: torch.device) -> None:
        layouts, self._events, self._values, self._differentiable, self._aliases = json.loads(text)
        self.tensors: list[Tensor] = [
            torch.empty_permuted(shape, order, dtype=self._decode(dtype), device="cpu" if on_cpu else device)
            for on_cpu, shape, order, dtype in layouts
        ]

    def open(self) -> Handover:
        values = {number: _joined(*map(self._decode, parts)) for number, parts in self._values}
        return Handover(self._events, values, set(self._differentiable), self._aliases)

    def _decode(self, tree: Any) -> Any:
        return decode(tree, lambda place: self.tensors[place])


def _parts(tensor: Tensor) -> Iterator[Any]:
    """What kind of tensor it is, and the dense tensors and facts that it is made of."""
    if tensor.layout == torch.jagged:
        nested: Any = tensor
        ragged = next(axis for axis, size in enumerate(tensor.shape) if not isinstance(size, int))
        yield from ("jagged", nested.values(), nested.offsets(), nested.lengths(), ragged)
    elif tensor.is_nested or tensor.is_mkldnn or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise refusal(f"a {type(tensor).__name__} with memory of its own kind would have to cross a cut")
    elif tensor.is_sparse:
        tensor = tensor.coalesce()
        yield from ("coordinates", tensor.indices(), tensor.values(), tensor.shape)
    elif tensor.layout in _BY_ROWS:
        yield from ("compressed", tensor.layout, tensor.crow_indices(), tensor.col_indices(), tensor.values())
        yield tensor.shape
    elif tensor.layout in _BY_COLUMNS:
        yield from ("compressed", tensor.layout, tensor.ccol_indices(), tensor.row_indices(), tensor.values())
        yield tensor.shape
    elif tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine:
        yield from ("per tensor", tensor.dequantize(), tensor.q_scale(), tensor.q_zero_point(), tensor.dtype)
    elif tensor.is_quantized:
        yield from ("per channel", tensor.dequantize(), tensor.q_per_channel_scales())
        yield from (tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis(), tensor.dtype)
    else:
        yield from ("dense", tensor)


def _joined(kind: str, *parts: Any) -> Tensor:
    match kind:
        case "jagged":
            return torch.nested.nested_tensor_from_jagged(*parts)
        case "coordinates":
            return torch.sparse_coo_tensor(*parts, check_invariants=True, is_coalesced=True)
        case "compressed":
            return torch.sparse_compressed_tensor(*parts[1:], layout=parts[0], check_invariants=True)
        case "per tensor":
            return torch.quantize_per_tensor(*parts)
        case "per channel":
            return torch.quantize_per_channel(*parts)
    return parts[0]
