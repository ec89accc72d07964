"""An operator call that may join a chain, and the ways to make a node's operands of its arguments."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...compat.dispatch import without_modes
from ...compat.tensors import storage_of
from ..estimates import infer_outputs
from ..events import Event
from ..operators import OperatorInfo, is_plain, map_tensors
from .chains import Grid, Input, Node, Rows, Total, Whole, grain
from .deferred import Deferred, Source, node_of

# A view this small is copied out of a larger storage, which may be a whole dataset's.
_COPIED = 2**20
_EVENTS: dict[Hashable, Event] = {}
_MOST_EVENTS = 1024

Operands = tuple[list[Rows], Callable[..., Any], list[Whole]]  # and between them, what computes a tile


class CannotTile(Exception):
    """The operator has to run whole."""


def require(condition: object) -> None:
    if not condition:
        raise CannotTile


@dataclass
class Call:
    info: OperatorInfo
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device
    source_of: Callable[[Tensor], Source]
    compute_now: Callable[["Call", Sequence[Node]], list[Tensor]]
    may_round: bool  # whether its result may differ from the whole operator's in the last bits
    dim: int = -1  # along which an elementwise operator's rows lie, from the end
    sources: set[Source] = field(default_factory=set)  # of the operands that were made

    @cached_property
    def event(self) -> Event:
        """The same call on the meta device. Shape functions are slow, and a model's blocks repeat their calls."""
        layouts = map_tensors((self.args, self.kwargs), lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype))
        if (key := (self.info, repr(layouts), torch.get_default_dtype())) not in _EVENTS:
            if len(_EVENTS) >= _MOST_EVENTS:
                _EVENTS.clear()
            _EVENTS[key] = self._on_meta()
        return _EVENTS[key]

    def _on_meta(self) -> Event:
        try:
            with without_modes():
                result, inputs = infer_outputs(self.info, self.args, self.kwargs)
        except Exception as error:  # The kernel will say what is wrong with its arguments.
            raise CannotTile from error
        metas = iter(inputs)
        args, kwargs = map_tensors((self.args, self.kwargs), lambda _: next(metas))
        return Event(self.info, args, kwargs, [], result)

    @property
    def result(self) -> Any:
        return self.event.result

    def meta(self, shape: Sequence[int], dtype: torch.dtype, layout: torch.memory_format | None = None) -> Tensor:
        with without_modes():
            return torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)

    def argument(self, name: str) -> Any:
        return self.info.argument(self.info.argument_names.index(name), self.args, self.kwargs)

    def only_dim(self, tensor: Tensor) -> int:
        """The one dimension of a tensor that the ``dim`` argument names, from the end."""
        dim = self.argument("dim")
        dims = dim if isinstance(dim, list | tuple) else [dim]
        require(tensor.dim() > 1 and len(dims) == 1 and dim is not None)
        return dims[0] % tensor.dim() - tensor.dim()

    def rows(self, tensor: Tensor, shape: Sequence[int], dim: int | None = -1) -> Rows:
        """Along ``dim``, or with None as one column. Its other dimensions are broadcast to those of ``shape``."""
        require(tensor.device == self.device)
        tensor = _apart(tensor)
        if isinstance(tensor, Deferred) and (node := tensor.contents.node):
            self.sources |= tensor.contents.sources
            rows = None if isinstance(node, Total) else Rows.of(node, tensor, shape, dim)
        else:
            rows = Rows.of(self._input(tensor), tensor, shape, dim)
        if rows is None:
            raise CannotTile
        return rows

    def whole(self, tensor: Tensor) -> Whole:
        require(not node_of(tensor))  # Computing it could write over what another operand reads.
        tensor = _apart(tensor)
        return Whole(self._input(tensor), tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def by_rows(self, shape: Sequence[int], dim: int, wholes: Sequence[str] = (), /, **changed: Any) -> Operands:
        """This call on a matrix of each operand. Scalars stay scalars, since the result's type may tell."""
        given = dict(zip(self.info.argument_names, self.args, strict=False)) | self.kwargs | changed
        tensors = {name: item for name, item in given.items() if isinstance(item, Tensor)}
        rows = {name: self.rows(t, shape, dim) for name, t in tensors.items() if t.dim() and name not in wholes}
        others = {name: self.whole(tensor) for name, tensor in tensors.items() if name not in rows}
        # It must not hold the arguments themselves, which would then count as shared.
        operator, options = self.info.func, {name: item for name, item in given.items() if name not in tensors}
        positional, names = self.info.argument_names[: len(self.args)], [*rows, *others]

        def compute(_: int, *operands: Tensor) -> Any:
            named = options | dict(zip(names, operands, strict=True))
            return operator(*[named.pop(name) for name in positional], **named)

        return list(rows.values()), compute, list(others.values())

    def grid(self, operands: Sequence[Rows], height: int, inner: int = 1) -> Grid:
        """That of the operands where it will do, so that each of their tiles is computed once."""
        grids = [rows.base.grid for rows in operands if isinstance(rows.base, Node) and rows.base.height == height]
        fitting = [grid for grid in grids if inner in (1, grid.sample)]
        own = Grid(inner if inner > 1 else height, grain(self.device))
        return max([own, *fitting], key=lambda grid: (-grid.sample, grid.step))

    def node(self, like: Tensor, dim: int, operands: Operands, grid: Grid | None = None) -> Node:
        """For a result whose rows lie along ``dim``."""
        height, inner = like.numel() // like.shape[dim], inner_size(like, dim)
        return Node(like, height, grid or self.grid(operands[0], height, inner), *operands, inner=inner)

    def _input(self, tensor: Tensor) -> Input:
        self.sources.add(source := self.source_of(tensor))
        return source.input


def inner_size(like: Tensor, dim: int) -> int:
    """How far apart a row's elements are. The rows must be in order, each in one piece or as a sample's channels."""
    dims = list(zip(like.shape, like.stride(), strict=True))
    dims.append(dims.pop(dim))
    if all(size == 1 or stride == prod(n for n, _ in dims[at + 1 :]) for at, (size, stride) in enumerate(dims)):
        return 1
    require(like.is_contiguous())
    return prod(like.shape[dim:][1:])


def _apart(tensor: Tensor) -> Tensor:
    is_part = is_plain(tensor) and tensor.nbytes < _COPIED < storage_of(tensor).nbytes() // 4
    return tensor.clone() if is_part else tensor
