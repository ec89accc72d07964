"""A collated batch of any nesting: its size, its micro-batches and its copies."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..spec.errors import ConfigError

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

    def shares(self, count: int) -> list[tuple["Batch", float]]:
        """Each micro-batch with its share of the samples, which is the weight of its loss."""
        pieces = self.split(count)
        total = sum(piece.samples for piece in pieces)
        return [(piece, piece.samples / total) for piece in pieces]

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cpu":
            return self
        return Batch(map_tensors(self.data, lambda tensor: tensor.to(device, non_blocking=True)), self.samples)

    def clone(self) -> "Batch":
        """A copy for a trial run: a model may write into its input."""
        return Batch(map_tensors(self.data, torch.clone), self.samples)

    @property
    def nbytes(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(self.data))

    @property
    def dimensions(self) -> Dimensions:
        """Samples, bytes and the longest row. A batch that passes another in none of them needs no more memory."""
        rows = [tensor.numel() // len(tensor) for tensor in tensors_in(self.data) if tensor.dim() and len(tensor)]
        return self.samples, self.nbytes, max(rows, default=0)


def is_within(dimensions: Dimensions, others: Iterable[Dimensions]) -> bool:
    return any(all(a <= b for a, b in zip(dimensions, other, strict=True)) for other in others)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    else:
        for child in _children(value).values():
            yield from tensors_in(child)


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    return _rebuild(value, {key: map_tensors(child, change) for key, child in _children(value).items()})


def _children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _rebuild(value: Any, children: dict[Any, Any]) -> Any:
    """A container of the kind of ``value`` around other children."""
    if not children:
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*children.values())
    if isinstance(value, list | tuple):
        return type(value)(children.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return children
    rebuilt = copy.copy(value)
    for key, child in children.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)
    return rebuilt


def _row_count(batch: Batch) -> int:
    """The sample count, unless the collate function dropped or repeated samples in every tensor alike."""
    lengths = {len(tensor) for tensor in tensors_in(batch.data) if tensor.dim()}
    listed = any(_is_per_sample(child, batch.samples) for child in _children(batch.data).values())
    return lengths.pop() if len(lengths) == 1 and not listed else batch.samples


def _is_per_sample(value: Any, rows: int) -> bool:
    """Tell a list with an item per sample from a record whose fields are each a whole batch."""
    if not isinstance(value, list | tuple) or len(value) != rows or hasattr(value, "_fields"):
        return False
    tensors = list(tensors_in(value))
    return not tensors or any(tensor.dim() == 0 or len(tensor) != rows for tensor in tensors)


def _rows_of_children(value: Any, part: slice, rows: int, path: str) -> Any:
    children = _children(value).items()
    return _rebuild(value, {key: _rows_of(child, part, rows, f"{path}[{key!r}]") for key, child in children})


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
