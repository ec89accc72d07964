"""The operators that extend a chain. Each gives a node per result, unless the call is not row-wise or not exact."""

from collections.abc import Callable
from copy import copy
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...compat.dispatch import is_in_backward
from ...compat.row_operators import CAST, SOFTMAX_GRADIENTS, SOFTMAXES
from .calls import Call, Operands, inner_size, require
from .chains import Grid, Node, Padding, Rows, Total, as_rows, grain
from .convolutions import convolution, convolution_gradients
from .deferred import Deferred, node_of
from .exactness import ELEMENTWISE, channel_step, is_channel_softmax_exact, is_elementwise_exact
from .outline import MUCH

Link = Callable[[Call], Node | tuple[Node | None, ...]]

# With fewer rows for its weight's shorter side, a product's time goes into reading that weight once more.
_SIDE_PER_ROW = 4
BLANKS = ("new_zeros", "new_empty_strided")


def link_of(call: Call) -> Link | None:
    return LINKS.get(call.info.base, _elementwise if call.may_round and call.info.is_pointwise else None)


def last_grid(call: Call, shape: torch.Size) -> Grid:
    """For a kernel that adds up each row along the last dimension."""
    return Grid(prod(shape[:-1]), grain(call.device))


def _elementwise(call: Call) -> Node:
    like, first = call.result, call.args[0]
    require(isinstance(like, Tensor) and not (call.info.is_random or call.info.writes))
    if isinstance(total := node_of(first), Total) and call.info.base == CAST:
        return _cast_total(call, first, total)
    require(like.dim() >= max(-call.dim, 2))
    require(call.may_round or is_elementwise_exact(call.info, call.args, call.kwargs))
    changed = {"memory_format": None} if call.kwargs.get("memory_format") else {}
    return call.node(like, call.dim, call.by_rows(like.shape, call.dim, **changed))


def _cast_total(call: Call, view: Deferred, total: Total) -> Total:
    """Autocast's cast of a weight's gradient: the sum is given in that type instead."""
    like = call.result
    require(like.is_floating_point() and like.stride() == view.stride() and view.nbytes == total.like.nbytes)
    require(total.like.is_contiguous())
    call.sources |= view.contents.sources
    cast = copy(total)
    cast.like = call.meta(total.like.shape, like.dtype)
    return cast


def _softmax(call: Call) -> Node:
    """A softmax or its gradient."""
    shape, dim = call.args[0].shape, call.only_dim(call.args[0])
    like = call.meta(shape, call.result.dtype)  # Unlike the shape function's, the kernel's result is contiguous.
    rows, compute, _ = operands = call.by_rows(shape, dim, dim=1)
    if dim == -1:
        node = call.node(like, dim, operands, last_grid(call, shape))
    else:  # Other kernels do this, and they must run on a tile too.
        grid = Grid(prod(shape[dim + 1 :]), channel_step(call.device))
        require(grid.sample > 1 and (call.may_round or is_channel_softmax_exact(call.info, grid, call.device)))

        def over_channels(count: int, *tiles: Tensor) -> Tensor:
            return as_rows(compute(count, *map(grid.as_channels, tiles)))

        node = call.node(like, dim, (rows, over_channels, []), grid)
    node.has_softmax = True
    return node


def _scatter(call: Call) -> Node:
    """The gradient of ``gather``. Several additions to one element would be in no fixed order on a GPU."""
    target, _, index, values = call.args
    dim, column = call.only_dim(target), list(target.shape)
    column[dim] = 1
    require(index.shape == values.shape == tuple(column))
    return call.node(call.result, dim, call.by_rows(target.shape, dim, dim=1))


def _cat(call: Call) -> Node:
    """Of the halves of a gated MLP's gradient, for one."""
    parts, like = call.args[0], call.result
    dim = (call.argument("dim") or 0) % like.dim() - like.dim()
    require(dim == call.dim and all(part.dim() == like.dim() for part in parts))
    rows = [call.rows(part, like.shape, dim) for part in parts]
    return call.node(like, dim, (rows, lambda _, *tiles: torch.cat(tiles, 1), []))


def _zeros(call: Call) -> Node:
    """What backward scatters a gradient into, or copies it into after a view was changed in place."""
    like, device = call.result, call.device
    require(is_in_backward() and like.is_contiguous())
    width = (like if like.dim() > 1 else call.args[0]).shape[call.dim]
    height, inner = like.numel() // width, inner_size(like, call.dim)

    def zeros(count: int) -> Tensor:
        return torch.zeros(count, width, dtype=like.dtype, device=device)

    return Node(like, height, call.grid([], height, inner), [], zeros, inner=inner)


def _copy(call: Call) -> Node:
    like, given = call.result, call.args[1]
    require(given.shape == like.shape and like.dim() >= max(-call.dim, 2))
    rows = [call.rows(given, like.shape, call.dim)]
    return call.node(like, call.dim, (rows, lambda _, tile: tile.to(like.dtype, copy=True), []))


def _nll_gradient(call: Call) -> Node:
    gradient, scores, labels, weight, reduction, ignored, total_weight = call.args
    require(scores.dim() > 1)
    is_per_row, is_image = gradient.dim() > 0 and not reduction, scores.dim() > 2
    rows = [call.rows(column, labels.shape, None) for column in [labels, gradient][: 1 + is_per_row]]
    wholes = [call.whole(t) for t in (gradient, total_weight, weight)[is_per_row:] if t is not None]
    width, operator = scores.shape[1], call.info.func

    def compute(count: int, labels: Tensor, gradient: Tensor, total: Tensor, weight: Tensor | None = None) -> Tensor:
        places = (1, 1, count) if is_image else (count,)
        unread = total.expand(places[0], width, *places[1:])  # Only the shape of the scores matters.
        gradient = gradient.reshape(places) if is_per_row else gradient
        tile = operator(gradient, unread, labels.reshape(places), weight, reduction, ignored, total)
        return as_rows(tile) if is_image else tile

    return call.node(call.result, 1, (rows, compute, wholes))


def _slice_gradient(call: Call) -> Node:
    gradient, sizes, dim, start, end, step = call.args
    require(len(sizes) > 1)
    dim %= len(sizes)
    rows = call.rows(gradient, gradient.shape)
    if dim == len(sizes) - 1:
        operator, width = call.info.func, sizes[-1]
        pad: Operands = [rows], lambda count, tile: operator(tile, (count, width), 1, start, end, step), []
        return call.node(call.result, -1, pad)
    kept, inner = range(sizes[dim])[start:end], prod(sizes[dim + 1 : -1])
    require(step == 1 and kept)
    return Padding(call.result, call.device, rows, sizes[dim] * inner, kept.start * inner, len(kept) * inner)


def _layer_norm(call: Call) -> tuple[Node, ...]:
    """Its means and deviations are computed with whatever next takes a sweep of its input."""
    operands, grid = _by_normalized_rows(call), last_grid(call, call.args[0].shape)
    nodes = [call.node(like, -1, nth(number, operands), grid) for number, like in enumerate(call.result)]
    nodes[1].is_exit = nodes[2].is_exit = True
    return tuple(nodes)


def _layer_norm_gradients(call: Call) -> tuple[Node | None, ...]:
    grid, wanted = last_grid(call, call.args[0].shape), call.argument("output_mask")
    require(call.may_round or not any(wanted[1:]))

    def gradient(number: int, like: Tensor) -> Node:
        alone = nth(number, _by_normalized_rows(call, output_mask=[place == number for place in range(3)]))
        if not number:
            return call.node(like, -1, alone, grid)
        rows, term, wholes = alone
        return Total(like, grid.sample, grid, rows, lambda total, *tiles: total.add_(term(0, *tiles)), wholes)

    return tuple(gradient(number, like) if wanted[number] else None for number, like in enumerate(call.result))


def _by_normalized_rows(call: Call, **changed: Any) -> Operands:
    # In half precision, a CPU's kernel gives its statistics in another type than the shape function says.
    given = call.argument("input")
    require(len(call.argument("normalized_shape")) == 1 and (given.element_size() > 2 or not given.is_cpu))
    return call.by_rows(given.shape, -1, ("weight", "bias"), **changed)


def nth(number: int, operands: Operands) -> Operands:
    rows, compute, wholes = operands
    return rows, lambda *args: compute(*args)[number], wholes


def _product(call: Call) -> Node:
    """A library picks its kernel by shape, so a range of rows is equal to the whole's only to rounding."""
    *bias, left, right = call.args
    require(call.may_round and all(isinstance(item, Tensor) and item.dim() for item in call.args))
    if node_of(right) or (node_of(left) and left.stride(1) != 1):
        require(not (bias or call.kwargs))
        return _weight_gradient(call, left, right)
    operator, options, like = call.info.func, call.kwargs, call.result
    rows = [call.rows(operand, like.shape) for operand in (*bias, left)]
    node = call.node(like, -1, (rows, lambda _, *operands: operator(*operands, **options), [call.whole(right)]))
    node.least_rows = _least_rows(right, node.height)
    node.is_exit = bool(node_of(left)) and MUCH * like.shape[1] <= left.shape[1]
    return node


def _weight_gradient(call: Call, left: Tensor, right: Tensor) -> Total:
    """Each tile gives one term of a sum."""
    operands, height = [call.rows(left, left.shape, 0), call.rows(right, right.shape)], len(right)

    def add(total: Tensor, first: Tensor, second: Tensor) -> Tensor:
        return total.addmm_(first.t(), second) if total.dtype == first.dtype else total.add_(first.t() @ second)

    total = Total(call.result, height, call.grid(operands, height), operands, add)
    total.least_rows = _least_rows(call.result, height)
    total.term_bytes *= total.dtype != call.result.dtype
    return total


def _least_rows(weight: Tensor, height: int) -> int:
    return min(min(weight.shape), height) // _SIDE_PER_ROW


def sum_of_rows(call: Call, dim: int) -> Total:
    """A bias's gradient, for one."""
    operand, like = call.args[0], call.result
    require(call.may_round and like.is_floating_point())
    rows: list[Rows] = [call.rows(operand, operand.shape, dim)]
    height = operand.numel() // like.numel()

    def add(total: Tensor, tile: Tensor) -> Tensor:
        return total.add_(tile.sum(0, dtype=total.dtype).view(total.shape))

    return Total(like, height, call.grid(rows, height), rows, add)


LINKS: dict[str, Link] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(SOFTMAXES | SOFTMAX_GRADIENTS, _softmax),
    **dict.fromkeys(("nll_loss_backward", "nll_loss2d_backward"), _nll_gradient),
    **dict.fromkeys(("mm", "addmm"), _product),
    "scatter_add": _scatter,
    "cat": _cat,
    **dict.fromkeys(BLANKS, _zeros),
    "copy": _copy,
    "slice_backward": _slice_gradient,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_gradients,
    "convolution": convolution,
    "convolution_backward": convolution_gradients,
}
