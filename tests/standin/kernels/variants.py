"""Operators that the CPU lacks, takes with fewer options, or runs too slowly."""

from functools import partial

import torch
from torch import Tensor

from .shadow import map_tensors

aten = torch.ops.aten


def batch_norm(inputs, *rest):
    return *aten.native_batch_norm(inputs, *rest), inputs.new_empty(0, dtype=torch.uint8)


def batch_norm_backward(inputs, gradient, weight, running_mean, running_variance, mean, inverse_std, epsilon, reserve):
    statistics = running_mean, running_variance, mean, inverse_std
    return aten.native_batch_norm_backward(gradient, inputs, weight, *statistics, True, epsilon, [True] * 3)


def rms_norm(inputs, shape, weight, epsilon):
    mean_square = inputs.float().square().mean(list(range(-len(shape), 0)), keepdim=True)
    scale = (mean_square + (torch.finfo(torch.float32).eps if epsilon is None else epsilon)).rsqrt()
    return (inputs * scale * (1 if weight is None else weight)).to(inputs.dtype), scale


def rms_norm_backward(gradient, inputs, shape, scale, weight, wanted):
    """By the formula, since it is given the scale and not the epsilon."""
    normed, weighted = inputs * scale, gradient.float() * (1 if weight is None else weight)
    along = (weighted * normed).mean(list(range(-len(shape), 0)), keepdim=True)
    of_weight = None if weight is None else (gradient * normed).sum_to_size(weight.shape).to(weight.dtype)
    return ((weighted - normed * along) * scale).to(inputs.dtype), of_weight


def softmax(operator, inputs, dim, half_to_float):
    return operator(inputs.float() if half_to_float else inputs, dim, False)


def softmax_backward(operator, gradient, output, dim, input_dtype):
    return operator(gradient, output, dim, gradient.dtype).to(input_dtype)


def product(operator, *args, **kwargs):
    """A GPU sums 16-bit products in float32. Most CPUs are also far faster that way."""
    if operator is aten.mm.default and all(map(_is_constant, args)):  # Each job times a row of large ones.
        left, right = args
        return operator._op(left[:1], right[:, :1]).repeat(len(left), right.shape[1])
    if args[1].element_size() != 2:
        return operator._op(*args, **kwargs)
    return operator._op(*map_tensors(Tensor.float, args), **kwargs).to(args[1].dtype)


def _is_constant(matrix):
    return matrix.numel() > 2**20 and matrix[0, 0] == matrix[-1, -1] and matrix.amin() == matrix.amax()


COMPUTE = {
    aten.cudnn_batch_norm.default: batch_norm,
    aten.cudnn_batch_norm_backward.default: batch_norm_backward,
    aten._fused_rms_norm.default: rms_norm,
    aten._fused_rms_norm_backward.default: rms_norm_backward,
    aten._softmax.default: partial(softmax, aten._softmax),
    aten._log_softmax.default: partial(softmax, aten._log_softmax),
    aten._softmax_backward_data.default: partial(softmax_backward, aten._softmax_backward_data),
    aten._log_softmax_backward_data.default: partial(softmax_backward, aten._log_softmax_backward_data),
    aten.mm.default: partial(product, aten.mm.default),
    aten.bmm.default: partial(product, aten.bmm.default),
    aten.addmm.default: partial(product, aten.addmm.default),
}
