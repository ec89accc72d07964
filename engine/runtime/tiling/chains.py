"""A tensor that is not computed yet, as a graph that can give any range of its rows.

Invariant: a graph holds no real tensor. It names its inputs, and a sweep is given their memory.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ..events import Event
from ..operators import tensor_bytes
from ..workspace import workspace_bound

# Each run of a view costs a few operators.
_MOST_RUNS = 4096

Span = tuple[int, int]  # a tile's first row, and the row after its last


def grain(device: torch.device) -> int:
    """Tiles start at multiples of this many rows, and have no fewer.

    Kernels take a single row for a scalar. A GPU's also add up a row in an order that depends on how its address is
    aligned, and give a row more threads when there are under 16 rows.
    """
    return 2 if device.type == "cpu" else 16


class Grid(NamedTuple):
    """Where tiles may be cut. A tile is whole samples, or a part of one that starts at a multiple of ``step``."""

    sample: int  # its rows
    step: int

    def around(self, start: int, stop: int) -> Span:
        """The least tile that holds some rows."""
        first, step = start - start % self.sample, self.step
        if stop > first + self.sample:
            return first, stop + -stop % self.sample
        length = min(stop - first + (first - stop) % step, self.sample)
        return first + max(min(start - first, length - step), 0) // step * step, first + length

    def cut(self, height: int, tiles: int) -> list[Span]:
        """Into at most that many tiles, of about one size."""
        samples, step = height // self.sample, self.step
        if tiles <= samples:
            starts = [samples * number // tiles * self.sample for number in range(tiles)]
        else:
            count = max(min(tiles // samples, self.sample // step), 1)
            within = [self.sample * number // count // step * step for number in range(count)]
            starts = [first + start for first in range(0, height, self.sample) for start in within]
        return list(zip(starts, [*starts[1:], height], strict=True))

    def as_channels(self, tile: Tensor) -> Tensor:
        """A matrix of rows as (samples, channels, positions)."""
        return tile.t().unflatten(1, (max(len(tile) // self.sample, 1), -1)).transpose(0, 1)


def as_rows(channels: Tensor) -> Tensor:
    """(samples, channels, ...) as a matrix with a row for each position."""
    return channels.transpose(0, 1).flatten(1).t()


@dataclass(frozen=True, eq=False)
class Input:
    """Stands for a real storage, as a vector of this type."""

    dtype: torch.dtype


Memory = Mapping[Input, Tensor]


@dataclass(frozen=True)
class Whole:
    """An operand that each tile needs all of, such as a scalar or a product's weight."""

    base: Input
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.base.dtype.itemsize

    def tensor(self, memory: Memory) -> Tensor:
        return memory[self.base].as_strided(self.shape, self.strides, self.offset)


@dataclass(frozen=True)
class Rows:
    """An operand as a matrix: a view of an input or of a node, with all its dimensions but one folded together.

    Its rows come in runs that are evenly spaced, such as the positions of one sample in logits that were shifted.
    Offsets and strides in a node count as if its rows lay one after another.
    """

    base: "Input | Node"
    outer: tuple[tuple[int, int], ...]  # the size and stride of each dimension that counts runs
    run: int
    row_stride: int
    width: int
    column_stride: int
    offset: int

    @classmethod
    def of(cls, base: "Input | Node", view: Tensor, shape: Sequence[int], dim: int | None) -> "Rows | None":
        """Along ``dim``, or as one column, and broadcast to ``shape``. None if it cuts across a node's rows."""
        dims, sizes = [(1, 0)] * (len(shape) - view.dim()), list(shape)
        dims += zip(view.shape, view.stride(), strict=True)
        width, column_stride = (1, 1) if dim is None else dims.pop(dim)
        if dim is not None:
            del sizes[dim]
        folded: list[tuple[int, int]] = []
        for size, (own, stride) in zip(sizes, dims, strict=True):
            stride *= own > 1
            if size > 1:
                folded.append((folded.pop()[0] * size if folded and folded[-1][1] == size * stride else size, stride))
        offset = int(view.storage_offset())
        if isinstance(base, Node) and base.inner > 1:
            samples = [(base.height // base.inner, base.width * base.inner)] * (base.height > base.inner)
            is_all = (width, column_stride, offset, folded) == (base.width, base.inner, 0, [*samples, (base.inner, 1)])
            return cls.of_node(base) if is_all else None
        if isinstance(base, Node):
            is_within_row = (width == 1 or column_stride == 1) and offset % base.width + width <= base.width
            if not is_within_row or any(stride % base.width for _, stride in folded):
                return None
            if not folded or folded[-1][1] != base.width:
                folded.append((1, base.width))
        *outer, (run, row_stride) = folded or [(1, 0)]
        if prod(size for size, _ in outer) > _MOST_RUNS:
            return None
        return cls(base, tuple(outer), run, row_stride, width, column_stride, offset)

    @classmethod
    def of_node(cls, node: "Node", first: int = 0) -> "Rows":
        return cls(node, (), node.height - first, node.width, node.width, 1, first * node.width)

    @property
    def height(self) -> int:
        return self.run * prod(size for size, _ in self.outer)

    def runs(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The offset in the base, in elements, and the number of rows of each run in a range."""
        while start < stop:
            number, within = divmod(start, self.run)
            offset, count = self.offset + within * self.row_stride, min(self.run - within, stop - start)
            for size, stride in reversed(self.outer):
                number, index = divmod(number, size)
                offset += index * stride
            yield offset, count
            start += count

    def copied_bytes(self, count: int) -> int:
        """What it takes to have so many rows in one dense block."""
        is_dense = not self.outer and (self.width == 1 or (self.column_stride, self.row_stride) == (1, self.width))
        is_shared = not (self.row_stride or self.outer)
        return 0 if is_dense or is_shared else count * self.width * self.base.dtype.itemsize


Need = tuple[Rows, int, int]


class Node:
    """One result of an operator: a dense tensor, whose rows come from the same rows of its operands."""

    def __init__(
        self,
        like: Tensor,
        height: int,
        grid: Grid,
        operands: Sequence[Rows],
        compute: Callable[..., Tensor],
        wholes: Sequence[Whole] = (),
        inner: int = 1,
    ) -> None:
        """``compute`` gets the number of rows, a range of each operand, and the wholes.

        ``like`` is the result on the meta device, in which a row's elements are ``inner`` apart.
        """
        self.like, self.height, self.grid, self.inner = like, height, grid, inner
        self.width, self.dtype = like.numel() // height, like.dtype
        self.operands, self.wholes, self._compute = operands, wholes, compute
        self.bases = [rows.base for rows in operands if isinstance(rows.base, Node)]
        self.depth: int = 1 + max((node.depth for node in self.bases), default=0)
        self.largest: int = max([like.nbytes, *(node.largest for node in self.bases)])  # bytes
        self.has_softmax: bool = any(node.has_softmax for node in self.bases)
        self.least_rows = 0  # that a tile needs to run at full speed
        self.event: Event | None = None  # the whole operator on the meta device, for what it costs
        # Whether it is a small result of a large chain. Those wait, so that one sweep of the chain gives them all.
        self.is_exit = False

    def graph(self) -> list["Node"]:
        """It and all that it is computed from."""
        nodes = [self]
        for node in nodes:
            nodes += [base for base in dict.fromkeys(node.bases) if base not in nodes]
        return nodes

    def needs(self, start: int, stop: int) -> list[Need]:
        return [(rows, start, stop) for rows in self.operands]

    def compute(self, start: int, stop: int, operands: list[Tensor]) -> Tensor:
        tile = self._compute(stop - start, *operands)
        return tile.contiguous() if self.inner == 1 else tile

    def write(self, result: Tensor, start: int, stop: int, tile: Tensor) -> None:
        (sample, within), samples = divmod(start, self.inner), max((stop - start) // self.inner, 1)
        shape, strides = (samples, (stop - start) // samples, self.width), (self.width * self.inner, 1, self.inner)
        result.as_strided(shape, strides, sample * strides[0] + within).copy_(tile.unflatten(0, shape[:2]))

    def is_row_wise(self, source: Input) -> bool:
        """Whether each of its rows depends on no more of the source than ``needs`` names for that row."""
        return all(whole.base is not source for whole in self.wholes)

    def comes_after(self, row: int, rows: Rows, start: int, stop: int) -> bool:
        """Were it written over an input, whether some rows of that would outlast the writing of all before ``row``."""
        if self.inner == 1:
            first = row * self.width * self.dtype.itemsize
            return all(offset * rows.base.dtype.itemsize >= first for offset, _ in rows.runs(start, stop))
        samples = ((self.height // self.inner, self.width * self.inner),) * (self.height > self.inner)
        is_alike = rows == Rows(rows.base, samples, self.inner, 1, self.width, self.inner, 0)
        return is_alike and start >= row and rows.base.dtype.itemsize == self.dtype.itemsize

    def tile_bytes(self, start: int, stop: int) -> int:
        return (stop - start) * self.width * self.dtype.itemsize

    def workspace(self, start: int, stop: int, on_gpu: bool) -> int:
        """A bound on what the kernel takes beside its operands and its tile."""
        if self.event is None:
            return 0
        whole = workspace_bound(self.event.info, self.event.args, tensor_bytes(self.event.result), on_gpu)
        return whole and whole * (stop - start) // self.height + sum(operand.nbytes for operand in self.wholes)


class Total(Node):
    """A sum over all rows, such as a weight's gradient. It equals the whole operator's only to rounding."""

    def __init__(
        self,
        like: Tensor,
        height: int,
        grid: Grid,
        operands: Sequence[Rows],
        add: Callable[..., Tensor],
        wholes: Sequence[Whole] = (),
    ) -> None:
        """``add`` gets the sum so far, a range of each operand, and the wholes, and adds to that sum in place."""
        super().__init__(like, height, grid, operands, add, wholes)
        self.width, self.is_exit = 0, True
        # In half precision a sum over the tiles would lose more than the whole operator does.
        self.dtype = torch.promote_types(like.dtype, torch.float32)
        self.term_bytes = like.nbytes  # what ``add`` takes for one tile's term

    def add(self, total: Tensor, start: int, stop: int, operands: list[Tensor]) -> None:
        self._compute(total, *operands)

    def is_row_wise(self, source: Input) -> bool:
        return False

    def tile_bytes(self, start: int, stop: int) -> int:
        return self.term_bytes

    def workspace(self, start: int, stop: int, on_gpu: bool) -> int:
        """A CPU computes a term in half precision by way of float32."""
        return super().workspace(start, stop, on_gpu) + (0 if on_gpu else 2 * self.term_bytes)


class Padding(Node):
    """Blocks of zeros, each with the next ``length`` rows of its operand from row ``first`` on: a slice's gradient."""

    def __init__(self, like: Tensor, device: torch.device, operand: Rows, block: int, first: int, length: int) -> None:
        height, width = prod(like.shape[:-1]), like.shape[-1]

        def zeros(count: int) -> Tensor:
            return torch.zeros(count, width, dtype=like.dtype, device=device)

        super().__init__(like, height, Grid(height, grain(device)), [operand], zeros)
        self._block, self._first, self._length = block, first, length

    def needs(self, start: int, stop: int) -> list[Need]:
        return [(self.operands[0], row, row + count) for _, row, count in self._filled(start, stop)]

    def compute(self, start: int, stop: int, operands: list[Tensor]) -> Tensor:
        result = self._compute(stop - start)
        for (row, _, count), tile in zip(self._filled(start, stop), operands, strict=True):
            result.narrow(0, row - start, count).copy_(tile)
        return result

    def _filled(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Where each stretch that is not zeros starts, here and in the operand, and its length."""
        for number in range(start // self._block, -(-stop // self._block)):
            first = number * self._block + self._first
            low, high = max(first, start), min(first + self._length, stop)
            if low < high:
                yield low, number * self._length + low - first, high - low
