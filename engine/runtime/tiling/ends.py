"""The operators that end a chain: each row gives a value or a few, so their results are computed at once."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from .calls import Call, require
from .chains import Node
from .deferred import node_of
from .exactness import is_sum_exact, weighs_before_adding
from .links import last_grid, nth, sum_of_rows

_NONE, _MEAN, _SUM = range(3)  # a loss's reduction
_IGNORED = -100


def _reduce(call: Call) -> Any:
    operand = call.args[0]
    require("dim" in call.info.argument_names)
    dim = call.only_dim(operand)
    height, after = operand.numel() // operand.shape[dim], prod(operand.shape[dim:][1:])
    changed: dict[str, Any] = {"dim": [1] if isinstance(call.argument("dim"), list | tuple) else 1}
    if call.info.base == "gather":
        others = [size for at, size in enumerate(operand.shape, -operand.dim()) if at != dim]
        picked = [size for at, size in enumerate(call.args[2].shape, -operand.dim()) if at != dim]
        require(picked == others and not call.kwargs.get("sparse_grad"))
    else:
        changed["keepdim"] = True
    operands, is_single = call.by_rows(operand.shape, dim, **changed), isinstance(call.result, Tensor)
    nodes = []
    for number, like in enumerate([call.result] if is_single else call.result):
        require(like.is_contiguous() and like.numel())
        inner = after if like.numel() > height else 1
        grid = last_grid(call, operand.shape) if dim == -1 else call.grid(operands[0], height, inner)
        nodes.append(Node(like, height, grid, *(operands if is_single else nth(number, operands)), inner=inner))
    results = call.compute_now(call, nodes)
    return results[0] if is_single else tuple(results)


def _sum(call: Call) -> Any:
    operand = call.args[0]
    require("dim" in call.info.argument_names and operand.dim() > 1)
    summed = {dim % operand.dim() for dim in call.argument("dim") or ()}
    kept = [dim for dim, size in enumerate(operand.shape) if dim not in summed and size > 1]
    if call.info.base == "sum" and summed and kept == [call.dim + operand.dim()] and node_of(operand):
        return sum_of_rows(call, call.dim)
    require(call.may_round or (call.only_dim(operand) == -1 and is_sum_exact(operand)))
    return _reduce(call)


def _nll(call: Call) -> tuple[Tensor, Tensor]:
    """Pick each row's score, and let the kernel add those up: its order depends on the number of rows alone."""
    scores, labels, weight, reduction, ignored = call.args
    require(node_of(scores) and scores.dim() > 1 and call.result and not (node_of(labels) or node_of(weight)))
    operator, height, is_image = call.info.func, labels.numel(), scores.dim() > 2
    is_weighted = weight is not None and reduction != _NONE
    is_fused = is_weighted and not (call.may_round or weighs_before_adding(operator, scores.dtype, call.device))
    require(not is_fused or (height < scores.shape[1] and not is_image))
    rows = [call.rows(scores, scores.shape, 1), call.rows(labels, labels.shape, None)]
    wholes = [] if weight is None or is_fused else [call.whole(weight)]

    def pick(count: int, scores: Tensor, labels: Tensor, weight: Tensor | None = None) -> Tensor:
        scores, places = (scores.t()[None, :, None], (1, 1, count)) if is_image else (scores, (count,))
        return operator(scores, labels.reshape(places), weight, _NONE, ignored)[0].view(count, 1)

    like = call.meta(labels.shape, scores.dtype)
    (losses,) = call.compute_now(call, [Node(like, height, call.grid(rows, height), rows, pick, wholes)])
    if reduction == _NONE:
        return losses, losses.new_zeros(())
    is_ignored = labels == ignored
    column = torch.where(is_ignored, _IGNORED, 0)
    if weight is None:
        return operator(losses.neg()[:, None], column, None, reduction, _IGNORED)
    weights = weight[labels.long().masked_fill(is_ignored, 0)]
    if is_fused:  # The kernel must do the weighing, so each row becomes a class of its own.
        diagonal = torch.arange(height, device=call.device).masked_fill(is_ignored, _IGNORED)
        return operator(losses.neg().diag(), diagonal, weights, reduction, _IGNORED)
    total, _ = operator(losses.neg()[:, None], column, None, _SUM, _IGNORED)
    total_weight, _ = operator(weights.neg()[:, None], column, None, _SUM, _IGNORED)
    return total / total_weight if reduction == _MEAN else total, total_weight


ENDS: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(("gather", "amax", "amin", "argmax", "argmin", "max", "min"), _reduce),
    **dict.fromkeys(("sum", "mean", "logsumexp"), _sum),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _nll),
}
