"""The operators that end a chain: they take it a range at a time, and have a result that is small."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...compat.row_operators import reshaped
from ..operators import tensors_in
from .chains import Rows, evaluate, ranges
from .deferred import node_of
from .exactness import is_sum_exact, weighs_before_adding
from .links import Call, require

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)  # a loss's reduction
_IGNORED = -100


def _each(call: Call, operands: Sequence[Rows], height: int, tiles: int, act: Callable[..., Any]) -> list[Any]:
    """``act`` gets a range's first row and that range of each operand, which is freed before the next is computed."""
    call.hold(tensors_in(call.args))
    return [
        act(start, *evaluate([(rows, start, stop) for rows in operands], call.device))
        for start, stop in ranges(height, tiles, call.device)
    ]


def _reduce(call: Call, tiles: int) -> Any:
    """Each row gives a value, or a few."""
    operand = call.args[0]
    require("dim" in call.info.argument_names)
    changed = call.along_last(operand)
    if call.info.base == "gather":
        require(call.args[2].shape[:-1] == operand.shape[:-1] and not call.kwargs.get("sparse_grad"))
    results = call.result if isinstance(call.result, tuple) else (call.result,)
    require(all(result.is_contiguous() and result.numel() for result in results))
    rows, _, compute = call.by_rows(operand.shape[:-1], **changed)
    parts = _each(call, rows, prod(operand.shape[:-1]), tiles, compute)
    columns = zip(*parts, strict=True) if isinstance(call.result, tuple) else [parts]
    joined = [reshaped(torch.cat(list(part)), like.shape) for part, like in zip(columns, results, strict=True)]
    return tuple(joined) if isinstance(call.result, tuple) else joined[0]


def _sum(call: Call, tiles: int) -> Any:
    operand = call.args[0]
    require("dim" in call.info.argument_names)
    if call.info.base == "sum" and list(call.argument("dim") or ()) == list(range(operand.dim() - 1)):
        return _sum_of_rows(call, tiles)
    require(is_sum_exact(operand))
    return _reduce(call, tiles)


def _sum_of_rows(call: Call, tiles: int) -> Tensor:
    """A bias's gradient, equal to rounding."""
    operand, like = call.args[0], call.result
    require(call.splits_products and like.is_floating_point())
    rows = call.rows(operand, operand.shape[:-1])
    total = _total(call)
    _each(call, [rows], prod(operand.shape[:-1]), tiles, lambda _, x: total.add_(x.sum(0, dtype=total.dtype)))
    return total.to(like.dtype)


def _nll(call: Call, tiles: int) -> tuple[Tensor, Tensor]:
    """Pick each row's score, and let the kernel add those up: its order depends on the number of rows alone."""
    scores, labels, weight, reduction, ignored = call.args
    require(node_of(scores) and scores.dim() == 2 and labels.dim() == 1 and call.result)
    require(not (node_of(labels) or node_of(weight)))
    height = len(scores)
    is_fused = weight is not None and reduction != _NONE and not weighs_before_adding(scores.dtype, call.device)
    require(not is_fused or height < scores.shape[1])
    operands = [call.rows(scores, (height,)), call.rows(labels, (height,), as_column=True)]

    def pick(_: int, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return aten.nll_loss_forward(scores, labels.flatten(), None if is_fused else weight, _NONE, ignored)

    parts = _each(call, operands, height, tiles, pick)
    losses = torch.cat([losses for losses, _ in parts])
    if reduction == _NONE:
        return losses, parts[0][1]
    is_ignored = labels == ignored
    column = torch.where(is_ignored, _IGNORED, 0)
    if weight is None:
        return aten.nll_loss_forward(losses.neg()[:, None], column, None, reduction, _IGNORED)
    weights = weight[labels.long().masked_fill(is_ignored, 0)]
    if is_fused:  # The kernel must do the weighing, so each row becomes a class of its own.
        diagonal = torch.arange(height, device=call.device).masked_fill(is_ignored, _IGNORED)
        return aten.nll_loss_forward(losses.neg().diag(), diagonal, weights, reduction, _IGNORED)
    total, _ = aten.nll_loss_forward(losses.neg()[:, None], column, None, _SUM, _IGNORED)
    total_weight, _ = aten.nll_loss_forward(weights.neg()[:, None], column, None, _SUM, _IGNORED)
    return total / total_weight if reduction == _MEAN else total, total_weight


def _product(call: Call, tiles: int) -> Tensor:
    """The gradients of a product that was split, equal to rounding."""
    left, right = call.args
    require(call.splits_products and not call.kwargs and bool(node_of(left)) != bool(node_of(right)))
    like = call.result
    if node_of(left) and left.stride(1) == 1:  # The input's gradient: each tile gives its own rows.
        rows = call.rows(left, left.shape[:1])
        call.hold([result := torch.empty(like.shape, dtype=like.dtype, device=call.device)])
        _each(call, [rows], len(left), tiles, lambda at, x: result[at : at + len(x)].copy_(x @ right))
        return result
    # The weight's gradient: each tile gives one term of a sum.
    operands = [call.rows(matrix, right.shape[:1]) for matrix in (left.t(), right)]
    total = _total(call)

    def add(_: int, first: Tensor, second: Tensor) -> None:
        total.addmm_(first.t(), second) if total.dtype == like.dtype else total.add_(first.t() @ second)

    _each(call, operands, len(right), tiles, add)
    return total.to(like.dtype)


def _total(call: Call) -> Tensor:
    """For a sum over the ranges, which in half precision would lose more than the whole operator does."""
    dtype = torch.promote_types(call.result.dtype, torch.float32)
    call.hold([total := torch.zeros(call.result.shape, dtype=dtype, device=call.device)])
    return total


ENDS: dict[str, Callable[[Call, int], Any]] = {
    **dict.fromkeys(("gather", "amax", "amin", "argmax", "argmin", "max", "min"), _reduce),
    **dict.fromkeys(("sum", "mean", "logsumexp"), _sum),
    "nll_loss_forward": _nll,
    "mm": _product,
}
