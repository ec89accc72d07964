"""A collated batch of any nesting: its size, its micro-batches and its copies."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..spec.errors import ConfigError
from .containers import children_of, map_tensors, tensors_in, with_children

Dimensions = tuple[int, int, int]


@dataclass(frozen=True)
class Batch:
    data: Any  # (input, target) or a mapping, as collated
    samples: int
    key: Any = None  # with which its reader can read it again

    def split(self, count: int) -> list["Batch"]:
        """Micro-batches as ``torch.tensor_split`` makes them, less the empty ones of a short batch."""
        if count == 1 or self.samples == 1:
            return [self]
        rows = _row_count(self)
        count = min(count, rows)
        pieces, start = [], 0
        for index in range(count):
            size = rows // count + (index < rows % count)
            pieces.append(Batch(_rows_of_children(self.data, slice(start, start + size), rows, "batch"), size))
            start += size
        return pieces

    def to(self, device: torch.device) -> "Batch":
        """In containers of its own, so that a pass which takes something out of them does not spoil the next."""
        return Batch(map_tensors(self.data, lambda tensor: tensor.to(device, non_blocking=True)), self.samples)

    def clone(self) -> "Batch":
        """A copy for an extra pass: a model may write into its input."""
        return Batch(map_tensors(self.data, torch.clone), self.samples)

    @property
    def nbytes(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(self.data))

    @property
    def dimensions(self) -> Dimensions:
        """Samples, bytes and the longest row. A batch that passes another in none of them needs no more memory."""
        rows = [tensor.numel() // len(tensor) for tensor in tensors_in(self.data) if tensor.dim() and len(tensor)]
        return self.samples, self.nbytes, max(rows, default=0)


class Microbatch(NamedTuple):
    batch: Batch
    factor: float  # on its loss


def growth(dimensions: Dimensions, others: Iterable[Dimensions]) -> float:
    """At most how many times the activations of the closest other batch this one needs: 1 if it is within one.

    They grow with the samples or the bytes, and under attention with the length once more.
    """

    def beyond(other: Dimensions) -> float:
        samples, size, length = (
            max(1.0, ours / max(theirs, 1)) for ours, theirs in zip(dimensions, other, strict=True)
        )
        return max(samples, size) * length

    return min(map(beyond, others), default=math.inf)


def _row_count(batch: Batch) -> int:
    """The sample count, unless the collate function dropped or repeated samples in every tensor alike."""
    lengths = {len(tensor) for tensor in tensors_in(batch.data) if tensor.dim()}
    listed = any(_is_per_sample(child, batch.samples) for child in children_of(batch.data).values())
    return lengths.pop() if len(lengths) == 1 and not listed else batch.samples


def _is_per_sample(value: Any, rows: int) -> bool:
    """Tell a list with an item per sample from a record whose fields are each a whole batch."""
    if not isinstance(value, list | tuple) or len(value) != rows or hasattr(value, "_fields"):
        return False
    tensors = list(tensors_in(value))
    return not tensors or any(tensor.dim() == 0 or len(tensor) != rows for tensor in tensors)


def _rows_of_children(value: Any, part: slice, rows: int, path: str) -> Any:
    children = children_of(value).items()
    return with_children(value, {key: _rows_of(child, part, rows, f"{path}[{key!r}]") for key, child in children})


def _rows_of(value: Any, part: slice, rows: int, path: str) -> Any:
    if _is_per_sample(value, rows):
        return value[part]
    shape = getattr(value, "shape", None)  # a tensor or an array
    if shape is None:
        return _rows_of_children(value, part, rows, path)
    if len(shape) and shape[0] == rows:
        return value[part]
    if len(shape) == 0 or shape[0] == 1:
        return value
    raise ConfigError(
        f"microbatches cannot split {path}: its shape is {list(shape)}, and the batch has {rows} samples. "
        "Put the samples on the first dimension, or use accumulate with a smaller batch_size."
    )
