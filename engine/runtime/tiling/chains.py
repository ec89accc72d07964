"""A matrix that is not computed yet, as a graph that can give any range of its rows.

Invariant: a range has the bytes that those rows of the whole would have, and a source is not written while it is read.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor, UntypedStorage

from ...compat.ownership import count_views
from ...compat.tensors import storage_of

# Each run of a view costs a few operators.
_MOST_RUNS = 4096


def grain(device: torch.device) -> int:
    """Ranges start at multiples of this many rows, and have no fewer.

    Kernels take a single row for a scalar. A GPU's also add up a row in an order that depends on how its address is
    aligned, and give a row more threads when there are under 16 rows.
    """
    return 2 if device.type == "cpu" else 16


class Source:
    """A real storage that a graph reads, held through a tensor that nothing else has."""

    def __init__(self, tensor: Tensor) -> None:
        tensor = tensor.detach()  # An absent storage may have no size until an operator touches it.
        self.elements = tensor.as_strided((storage_of(tensor).nbytes() // tensor.element_size(),), (1,), 0)

    @property
    def storage(self) -> UntypedStorage:
        return storage_of(self.elements)

    @property
    def is_shared(self) -> bool:
        """Whether anything but the graphs can read or write it."""
        return count_views(self.storage) > 1

    def move_to_copy(self) -> None:
        self.elements = self.elements.clone()


@dataclass(frozen=True)
class Whole:
    """An operand that each range needs all of, such as a scalar or a product's weight."""

    base: Source
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    def tensor(self) -> Tensor:
        return self.base.elements.as_strided(self.shape, self.strides, self.offset)


@dataclass(frozen=True)
class Rows:
    """An operand as a matrix: a view of a source or of a node, with all its dimensions but the last folded into one.

    Its rows come in runs that are evenly spaced, such as the positions of one sample in logits that were shifted.
    """

    base: "Source | Node"
    outer: tuple[tuple[int, int], ...]  # the size and stride of each dimension that counts runs
    run: int
    row_stride: int
    width: int
    column_stride: int
    offset: int

    @classmethod
    def of(cls, base: "Source | Node", view: Tensor, leading: Sequence[int], as_column: bool = False) -> "Rows | None":
        """Broadcast to the ``leading`` sizes. None if the view cuts across a node's rows."""
        dims = list(zip(view.shape, view.stride(), strict=True))
        width, column_stride = (1, 1) if as_column else dims.pop()
        folded: list[tuple[int, int]] = []
        for size, (own, stride) in zip(leading, [(1, 0)] * (len(leading) - len(dims)) + dims, strict=True):
            stride *= own > 1
            if size > 1:
                folded.append((folded.pop()[0] * size if folded and folded[-1][1] == size * stride else size, stride))
        offset = int(view.storage_offset())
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
    def all_of(cls, node: "Node") -> "Rows":
        return cls(node, (), node.height, node.width, node.width, 1, 0)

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


Need = tuple[Rows, int, int]


class Node:
    """One operator's result: a contiguous matrix, whose rows come from the same rows of its operands."""

    def __init__(
        self, like: Tensor, operands: Sequence[Rows], compute: Callable[..., Tensor], wholes: Sequence[Whole] = ()
    ) -> None:
        """``compute`` gets the number of rows, and a range of each operand."""
        self.height, self.width, self.dtype = prod(like.shape[:-1]), like.shape[-1], like.dtype
        self.operands, self._compute = operands, compute
        bases: list[Source | Node] = [*(rows.base for rows in operands), *(whole.base for whole in wholes)]
        nodes = [base for base in bases if isinstance(base, Node)]
        self.whole_sources: set[Source] = {whole.base for whole in wholes}.union(*(n.whole_sources for n in nodes))
        self.sources: set[Source] = {b for b in bases if isinstance(b, Source)}.union(*(n.sources for n in nodes))
        self.depth: int = 1 + max((node.depth for node in nodes), default=0)
        self.has_softmax: bool = any(node.has_softmax for node in nodes)
        self.least_rows: int = max((node.least_rows for node in nodes), default=0)  # that a product in it wants
        self.is_copy = False  # whether it has its one operand's values, perhaps in another type

    @property
    def nbytes(self) -> int:
        return self.height * self.width * self.dtype.itemsize

    def needs(self, start: int, stop: int) -> list[Need]:
        return [(rows, start, stop) for rows in self.operands]

    def compute(self, start: int, stop: int, tiles: list[Tensor]) -> Tensor:
        return self._compute(stop - start, *tiles).contiguous()


class Padding(Node):
    """Blocks of zeros, each with the next ``length`` rows of its operand from row ``first`` on: a slice's gradient."""

    def __init__(self, like: Tensor, device: torch.device, operand: Rows, block: int, first: int, length: int) -> None:
        super().__init__(like, [operand], lambda count: torch.zeros(count, self.width, dtype=self.dtype, device=device))
        self._block, self._first, self._length = block, first, length

    def needs(self, start: int, stop: int) -> list[Need]:
        return [(self.operands[0], row, row + count) for _, row, count in self._filled(start, stop)]

    def compute(self, start: int, stop: int, tiles: list[Tensor]) -> Tensor:
        result = self._compute(stop - start)
        for (row, _, count), tile in zip(self._filled(start, stop), tiles, strict=True):
            result.narrow(0, row - start, count).copy_(tile)
        return result

    def _filled(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Where each stretch that is not zeros starts, here and in the operand, and its length."""
        for number in range(start // self._block, -(-stop // self._block)):
            first = number * self._block + self._first
            low, high = max(first, start), min(first + self._length, stop)
            if low < high:
                yield low, number * self._length + low - first, high - low


def ranges(height: int, tiles: int, device: torch.device) -> list[tuple[int, int]]:
    """The same number of ranges for any height that has enough rows, so that one plan fits batches of many sizes."""
    step = grain(device)
    count = max(min(tiles, height // step), 1)
    starts = [height * number // count // step * step for number in range(count)]
    return list(zip(starts, [*starts[1:], height], strict=True))


def evaluate(needs: Sequence[Need], device: torch.device) -> list[Tensor]:
    """Each range as a matrix. What several nodes read is computed once, and freed after its last use."""
    evaluation = _Evaluation(grain(device))
    for need in needs:
        evaluation.count(*need)
    return [evaluation.rows(*need) for need in needs]


def reads_only_from(node: Node, source: Source, start: int, stop: int) -> bool:
    """Whether a range reads nothing of the source that lies before the range's own place in the result."""
    if source in node.whole_sources:
        return False
    lowest = start * node.width * node.dtype.itemsize // source.elements.element_size()
    todo = [(node, start, stop)]
    seen = set(todo)
    while todo:
        reader, *span = todo.pop()
        for rows, first, last in reader.needs(*span):
            for offset, count in rows.runs(first, last):
                if rows.base is source and offset < lowest:
                    return False
                if isinstance(rows.base, Node):
                    row = offset // rows.base.width
                    todo += {(rows.base, row, row + count)} - seen
                    seen.update(todo[-1:])
    return True


class _Evaluation:
    def __init__(self, grain: int) -> None:
        self._grain = grain
        self._uses: Counter[tuple[Node, int, int]] = Counter()
        self._kept: dict[tuple[Node, int, int], Tensor] = {}

    def count(self, rows: Rows, start: int, stop: int) -> None:
        if isinstance(rows.base, Node):
            for offset, count in rows.runs(start, stop):
                self._uses[key := self._around(rows.base, offset, count)] += 1
                for need in rows.base.needs(*key[1:]) if self._uses[key] == 1 else ():
                    self.count(*need)

    def rows(self, rows: Rows, start: int, stop: int) -> Tensor:
        runs = []
        for offset, count in rows.runs(start, stop):
            if isinstance(rows.base, Node):
                key = self._around(rows.base, offset, count)
                elements = self._node(*key)
                offset += int(elements.storage_offset()) - key[1] * rows.base.width
            else:
                elements = rows.base.elements
            runs.append(elements.as_strided((count, rows.width), (rows.row_stride, rows.column_stride), offset))
        # Even one run is copied, as a kernel would copy the whole view: that aligns its rows anew.
        return torch.cat(runs) if rows.outer else runs[0]

    def _around(self, node: Node, offset: int, count: int) -> tuple[Node, int, int]:
        """The aligned range that holds some rows."""
        start, step = offset // node.width, self._grain
        stop = min(-(-(start + count) // step) * step, node.height)
        return node, max(min(start, stop - step), 0) // step * step, stop

    def _node(self, node: Node, start: int, stop: int) -> Tensor:
        key = (node, start, stop)
        if (tile := self._kept.pop(key, None)) is None:
            tile = node.compute(start, stop, [self.rows(*need) for need in node.needs(start, stop)])
        self._uses[key] -= 1
        if self._uses[key]:
            self._kept[key] = tile
        return tile
