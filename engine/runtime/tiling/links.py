"""The operators that extend a chain: each gives a node, or None if this call of it is not row-wise or not exact."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...compat.dispatch import is_in_backward, without_modes
from ...compat.row_operators import CAST, SOFTMAX_GRADIENTS, SOFTMAXES
from ...compat.tensors import storage_of
from ..estimates import infer_outputs
from ..operators import OperatorInfo, is_plain
from .chains import Node, Padding, Rows, Source, Whole
from .deferred import node_of
from .exactness import ELEMENTWISE, is_elementwise_exact

# A view this small is copied out of a larger storage, which may be a whole dataset's.
_COPIED = 2**20
# With fewer rows for its inner width, a product's time goes into reading its weight once more.
_INNER_PER_ROW = 4


class CannotTile(Exception):
    """The operator has to run whole."""


@dataclass
class Call:
    """An operator call, and the ways to make operands of its arguments."""

    info: OperatorInfo
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device
    source_of: Callable[[Tensor], Source]
    hold: Callable[[Iterable[Tensor]], None]  # keeps them resident from tile to tile
    splits_products: bool

    @cached_property
    def result(self) -> Any:
        """The operator's result on the meta device."""
        try:
            with without_modes():
                return infer_outputs(self.info, self.args, self.kwargs)[0]
        except Exception as error:  # The kernel will say what is wrong with its arguments.
            raise CannotTile from error

    def argument(self, name: str) -> Any:
        return self.info.argument(self.info.argument_names.index(name), self.args, self.kwargs)

    def rows(self, tensor: Tensor, leading: Sequence[int], as_column: bool = False) -> Rows:
        require(tensor.device == self.device)
        tensor = _apart(tensor)
        rows = Rows.of(node_of(tensor) or self.source_of(tensor), tensor, leading, as_column)
        if rows is None:
            raise CannotTile
        return rows

    def whole(self, tensor: Tensor) -> Whole:
        require(not node_of(tensor))  # Computing it could write over what another operand reads.
        tensor = _apart(tensor)
        return Whole(self.source_of(tensor), tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def along_last(self, tensor: Tensor) -> dict[str, Any]:
        """Require that ``dim`` names a tensor's last dimension, and give it for a matrix."""
        dim = self.argument("dim")
        dims = dim if isinstance(dim, list | tuple) else [dim]
        require(tensor.dim() > 1 and list(dims) in ([-1], [tensor.dim() - 1]))
        return {"dim": [1] if dims is dim else 1}

    def by_rows(self, leading: Sequence[int], **changed: Any) -> tuple[list[Rows], list[Whole], Callable[..., Any]]:
        """The operands, and this call on a range of each. Scalars stay scalars, since the result's type may tell."""
        given = dict(zip(self.info.argument_names, self.args, strict=False)) | self.kwargs | changed
        tensors = {name: item for name, item in given.items() if isinstance(item, Tensor)}
        rows = {name: self.rows(tensor, leading) for name, tensor in tensors.items() if tensor.dim()}
        wholes = {name: self.whole(tensor) for name, tensor in tensors.items() if not tensor.dim()}
        # It must not hold the arguments themselves, which would then count as shared.
        operator, options = self.info.func, {name: item for name, item in given.items() if name not in tensors}
        names = self.info.argument_names[: len(self.args)]

        def compute(_: int, *tiles: Tensor) -> Any:
            named = options | dict(zip(rows, tiles, strict=True)) | {name: w.tensor() for name, w in wholes.items()}
            return operator(*[named.pop(name) for name in names], **named)

        return list(rows.values()), list(wholes.values()), compute

    def node(self, **changed: Any) -> Node:
        rows, wholes, compute = self.by_rows(self.result.shape[:-1], **changed)
        return Node(self.result, rows, compute, wholes)


def require(condition: object) -> None:
    if not condition:
        raise CannotTile


def _apart(tensor: Tensor) -> Tensor:
    is_part = is_plain(tensor) and tensor.nbytes < _COPIED < storage_of(tensor).nbytes() // 4
    return tensor.clone() if is_part else tensor


def _elementwise(call: Call) -> Node:
    require(is_elementwise_exact(call.info, call.args, call.kwargs))
    node = call.node(**{"memory_format": None} if call.kwargs.get("memory_format") else {})
    node.is_copy = call.info.base in ("clone", CAST)
    return node


def _softmax(call: Call) -> Node:
    """A softmax or its gradient, along the last dimension."""
    node = call.node(**call.along_last(call.args[0]))
    node.has_softmax = True
    return node


def _scatter(call: Call) -> Node:
    """The gradient of ``gather``. Several additions to one element would be in no fixed order on a GPU."""
    target, _, index, values = call.args
    require(index.shape == values.shape == (*target.shape[:-1], 1))
    return call.node(**call.along_last(target))


def _zeros(call: Call) -> Node:
    require(is_in_backward())
    width, options = call.result.shape[-1], {"dtype": call.result.dtype, "device": call.device}
    return Node(call.result, [], lambda count: torch.zeros(count, width, **options))


def _nll_gradient(call: Call) -> Node:
    gradient, scores, labels, weight, reduction, ignored, total_weight = call.args
    width, operator, is_per_row = scores.shape[-1], call.info.func, gradient.dim() > 0 and not reduction
    rows = [call.rows(column, labels.shape, as_column=True) for column in [labels, gradient][: 1 + is_per_row]]
    total, weights = call.whole(total_weight), None if weight is None else call.whole(weight)
    scale = None if is_per_row else call.whole(gradient)

    def compute(count: int, labels: Tensor, gradient: Tensor | None = None) -> Tensor:
        gradient = scale.tensor() if scale else gradient.flatten()  # type: ignore[union-attr]
        unread = total.tensor().expand(count, width)  # Only the shape of the scores matters.
        return operator(
            gradient, unread, labels.flatten(), weights and weights.tensor(), reduction, ignored, total.tensor()
        )

    return Node(call.result, rows, compute, [whole for whole in (total, weights, scale) if whole])


def _slice_gradient(call: Call) -> Node:
    gradient, sizes, dim, start, end, step = call.args
    dim %= len(sizes)
    rows = call.rows(gradient, gradient.shape[:-1])
    if dim == len(sizes) - 1:
        operator, width = call.info.func, sizes[-1]
        return Node(call.result, [rows], lambda count, tile: operator(tile, (count, width), 1, start, end, step))
    kept, inner = range(sizes[dim])[start:end], prod(sizes[dim + 1 : -1])
    require(step == 1 and kept)
    return Padding(call.result, call.device, rows, sizes[dim] * inner, kept.start * inner, len(kept) * inner)


def _product(call: Call) -> Node:
    """A library picks its kernel by shape, so a range of rows is equal to the whole's only to rounding."""
    *bias, left, right = call.args
    require(call.splits_products and not is_in_backward() and not any(map(node_of, call.args)))
    operator, options, weight = call.info.func, call.kwargs, call.whole(right)
    require(all(term.dim() for term in bias))
    rows = [call.rows(operand, left.shape[:-1]) for operand in (*bias, left)]
    node = Node(call.result, rows, lambda _, *tiles: operator(*tiles, weight.tensor(), **options), [weight])
    node.least_rows = -(-len(right) // _INNER_PER_ROW)
    return node


LINKS: dict[str, Callable[[Call], Node]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(SOFTMAXES | SOFTMAX_GRADIENTS, _softmax),
    "scatter_add": _scatter,
    "new_zeros": _zeros,
    "nll_loss_backward": _nll_gradient,
    "slice_backward": _slice_gradient,
    "mm": _product,
    "addmm": _product,
}
