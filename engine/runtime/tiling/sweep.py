"""Compute some nodes in full, tile by tile, as one operator.

Executors, traces and plans see that operator and none of the kernels within it. So the number of tiles costs the
planner nothing, and a sweep's result can be dropped and recomputed like any other.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from ...compat.memory import hollow
from ..operators import Declared
from .chains import Input, Memory, Node, Rows, Total

Tile = tuple[Node, int, int]


class Sweep:
    """Two sweeps are equal if they cost the same: that is all that caches may take from one for the other."""

    def __init__(self, results: Sequence[Node], tiles: Callable[[list[Node]], int]) -> None:
        """``tiles`` says into how many to cut a graph."""
        self.results = results
        self.nodes = list(dict.fromkeys(node for result in results for node in result.graph()))
        bases = [rows.base for node in self.nodes for rows in node.operands]
        bases += [whole.base for node in self.nodes for whole in node.wholes]
        self.inputs = list(dict.fromkeys(base for base in bases if isinstance(base, Input)))
        self.tiles = tiles(self.nodes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sweep) and self._outline == other._outline

    def __hash__(self) -> int:
        return zlib.crc32(self._outline.encode())

    def call(
        self, handler: Callable[..., Any], memory: Memory, device: torch.device, spent: Input | None
    ) -> list[Tensor]:
        """Have a dispatch handler run it. The first result takes the memory of the ``spent`` input, if there is one."""
        args = self, hash(self), [memory[each] for each in self.inputs]
        if spent is None:
            return handler(_SWEEP, args, {"device": device})[:-1]
        first, dtype = memory[spent], self.results[0].dtype
        first = first if first.dtype == dtype else first.view(dtype)
        return [first, *handler(_SWEEP_OVER, (*args, first), {"device": device})[:-1]]

    def run(self, _: int, inputs: list[Tensor], *spent: Tensor, device: torch.device) -> list[Tensor]:
        """The new results, and one more that takes no memory: it has the tiles' size, so that those are counted."""
        nodes = self.results[len(spent) :]
        made = [torch.empty_strided(n.like.shape, n.like.stride(), dtype=n.dtype, device=device) for n in nodes]
        if device.type == "meta":
            tiles = torch.empty(self.tile_bytes, dtype=torch.uint8, device=device)
        else:
            memory = dict(zip(self.inputs, inputs, strict=True))
            self._evaluate(memory, dict(zip(self.results, (*spent, *made), strict=True)))
            tiles = torch.empty(0, dtype=torch.uint8, device=device).set_(hollow(self.tile_bytes, device))
        return [*(tensor.to(node.like.dtype) for node, tensor in zip(nodes, made, strict=True)), tiles]

    @property
    def tile_bytes(self) -> int:
        """The most that its tiles take at once, with the sums that are kept in a wider type than their results."""
        sums = (node.like.numel() * node.dtype.itemsize for node in self.results if node.dtype != node.like.dtype)
        return max(taken for taken, _ in _peaks(self)) + sum(sums)

    def workspace(self, on_gpu: bool) -> int:
        """A bound on what its kernels take beyond ``tile_bytes``."""
        peaks = _peaks(self)
        most = max(taken + node.workspace(start, stop, on_gpu) for taken, (node, start, stop) in peaks)
        return most - max(taken for taken, _ in peaks)

    def may_overwrite(self, source: Input) -> bool:
        """Whether the first result can take this input's memory: no tile needs what an earlier one has replaced."""
        result = self.results[0]
        if len(self.results) > 1 or not all(node.is_row_wise(source) for node in self.nodes):
            return False
        for (tile,) in self._rounds():
            needs, seen = result.needs(*tile[1:]), set[Tile]()
            for rows, start, stop in needs:
                if rows.base is source and not result.comes_after(tile[1], rows, start, stop):
                    return False
                if isinstance(node := rows.base, Node):
                    read = {(node, at // node.width, at // node.width + count) for at, count in rows.runs(start, stop)}
                    needs += [need for _, first, last in read - seen for need in node.needs(first, last)]
                    seen |= read
        return True

    def steps(self) -> Iterator[tuple[Tile, bool, list[Tile]]]:
        """Each tile in the order of computing, whether it is a part of a result, and the tiles that can go after it."""
        for wanted in self._rounds():
            order: dict[Tile, Tile] = {}  # for each, the last one that reads it
            for tile in wanted:
                _visit(tile, order)
            ends: dict[Tile, list[Tile]] = {}
            for tile, last in order.items():
                ends.setdefault(last, []).append(tile)
            yield from ((tile, tile in wanted, ends.get(tile, [])) for tile in order)

    def _rounds(self) -> Iterator[list[Tile]]:
        cuts = ([(node, *span) for span in node.grid.cut(node.height, self.tiles)] for node in self.results)
        return ([tile for tile in tiles if tile] for tiles in zip_longest(*cuts))

    def _evaluate(self, memory: Memory, results: dict[Node, Tensor]) -> None:
        for node, total in results.items():
            if isinstance(node, Total):
                total.zero_()
        tiles: dict[Tile, Tensor] = {}
        for tile, is_wanted, done in self.steps():
            node, start, stop = tile
            operands = [_read(*need, memory, tiles) for need in node.needs(start, stop)]
            operands += [whole.tensor(memory) for whole in node.wholes]
            if isinstance(node, Total):
                node.add(results[node], start, stop, operands)
            else:
                tiles[tile] = node.compute(start, stop, operands)
                if is_wanted:
                    node.write(results[node], start, stop, tiles[tile])
            del operands
            for each in done:
                tiles.pop(each, None)

    @cached_property
    def _outline(self) -> str:
        numbers = {base: number for number, base in enumerate((*self.nodes, *self.inputs))}
        parts: list[object] = [self.tiles, [numbers[node] for node in self.results]]
        for node in self.nodes:
            parts += (node.event and node.event.info.name, node.like.shape, node.like.stride(), node.like.dtype)
            parts += (node.grid, [whole.shape for whole in node.wholes])
            parts += [(numbers[rows.base], rows.base.dtype, *list(vars(rows).values())[1:]) for rows in node.operands]
        return repr(parts)


def _tiles_of(rows: Rows, start: int, stop: int) -> Iterator[tuple[Tile, int, int]]:
    """For each run of a node's rows: the tile that holds it, its offset in that tile, and its length."""
    if isinstance(node := rows.base, Node):
        for offset, count in rows.runs(start, stop):
            first, last = node.grid.around(offset // node.width, offset // node.width + count)
            yield (node, first, last), offset - first * node.width, count


def _visit(tile: Tile, order: dict[Tile, Tile]) -> None:
    if tile not in order:
        read = [each for need in tile[0].needs(*tile[1:]) for each, _, _ in _tiles_of(*need)]
        for each in read:
            _visit(each, order)
        order.update(dict.fromkeys((*read, tile), tile))


def _read(rows: Rows, start: int, stop: int, memory: Memory, tiles: dict[Tile, Tensor]) -> Tensor:
    if isinstance(rows.base, Input):
        places = [(memory[rows.base], *run) for run in rows.runs(start, stop)]
    else:
        places = [(tiles[tile], offset, count) for tile, offset, count in _tiles_of(rows, start, stop)]
        if rows.base.inner > 1:
            ((tile, offset, count),) = places
            return tile.narrow(0, offset // rows.width, count)
    strides = rows.row_stride, rows.column_stride
    runs = [base.as_strided((count, rows.width), strides, base.storage_offset() + at) for base, at, count in places]
    if rows.row_stride == 1 < rows.column_stride:  # Channels stay apart, which saves transposing them.
        return runs[0] if len(runs) == 1 else torch.cat([run.t() for run in runs], 1).t()
    # Even one run is copied, as a kernel would copy the whole view: that aligns its rows anew.
    return torch.cat(runs) if rows.outer else runs[0]


@lru_cache(256)
def _peaks(sweep: Sweep) -> list[tuple[int, Tile]]:
    """For each node and size of tile: the most bytes that tiles take while it is computed, and a tile of that size."""
    alive, peaks = 0, dict[tuple[Node, int], tuple[int, Tile]]()
    for (node, start, stop), _, done in sweep.steps():
        alive += node.tile_bytes(start, stop)
        taken = alive + sum(rows.copied_bytes(last - first) for rows, first, last in node.needs(start, stop))
        if taken > peaks.get((node, stop - start), (-1,))[0]:
            peaks[node, stop - start] = taken, (node, start, stop)
        alive -= sum(each.tile_bytes(*span) for each, *span in done)
    return list(peaks.values())


def _declared(name: str, *written: str) -> Declared:
    arguments = ", ".join(("Any sweep", "int key", "Tensor[] inputs", *written, "*", "Device device"))
    return Declared(f"tightfit::{name}({arguments}) -> Tensor[]", Sweep.run, replayable=True, may_write_unseen=False)


_SWEEP, _SWEEP_OVER = _declared("tiles"), _declared("tiles.over", "Tensor(a!) spent")
