"""CUDA's three fused attention kernels, among which PyTorch's own code chooses. All compute the plain formula.

Like the real ones, they keep their dropout's seed for backward, and no matrix of scores.
"""

import math

import torch

from .gradients import gradients
from .kernel import StaysOnHost
from .randomness import draw_seed, seeded
from .shadow import CPU

aten = torch.ops.aten


def _attend(query, key, value, bias, dropout, is_causal, scale, seed):
    key, value = (shared.repeat_interleave(query.shape[1] // key.shape[1], 1) for shared in (key, value))
    scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5) + (0 if bias is None else bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool, device=CPU).triu(1), -math.inf)
    with seeded(seed if dropout else None):
        weights = torch.dropout(torch._safe_softmax(scores, -1), dropout, True)
    # The real kernels lay their output out by position, and then by head.
    return (weights @ value.float()).to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _forward(query, key, value, bias, dropout, is_causal, scale):
    """The output, a placeholder for the log-sum-exp, and the generator's seed and offset."""
    seed = draw_seed() if dropout else 0
    output = _attend(query, key, value, bias, dropout, is_causal, scale, seed)
    log_sum = query.new_zeros(query.shape[:3], dtype=torch.float)
    return output, log_sum, torch.tensor(seed, device=CPU), torch.tensor(0, device=CPU)


def _backward(gradient, query, key, value, *settings):
    return gradients(lambda *inputs: [_attend(*inputs, *settings)], (query, key, value), [gradient])


def flash(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    output, log_sum, seed, offset = _forward(query, key, value, None, dropout, is_causal, scale)
    return output, log_sum, None, None, query.shape[2], key.shape[2], seed, offset, query.new_empty(0)


def flash_backward(gradient, query, key, value, *saved, scale=None):
    *_, dropout, is_causal, seed, _offset = saved
    return _backward(gradient, query, key, value, None, dropout, is_causal, scale, seed)


def cudnn(query, key, value, bias, wants_log_sum, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    output, log_sum, seed, offset = _forward(query, key, value, bias, dropout, is_causal, scale)
    return output, log_sum[..., None], None, None, query.shape[2], key.shape[2], seed, offset, None


def cudnn_backward(gradient, query, key, value, output, log_sum, seed, offset, bias, *rest, scale=None):
    *_, dropout, is_causal = rest
    return _backward(gradient, query, key, value, bias, dropout, is_causal, scale, seed)


def efficient(query, key, value, bias, wants_log_sum, dropout=0.0, is_causal=False, *, scale=None):
    output, log_sum, seed, offset = _forward(query, key, value, bias, dropout, is_causal, scale)
    return output, log_sum, StaysOnHost(seed), StaysOnHost(offset)


def efficient_backward(
    gradient, query, key, value, bias, output, log_sum, seed, offset, dropout, wanted, is_causal=False, *, scale=None
):
    settings = dropout, is_causal, scale, seed
    if wanted[3]:  # the bias's gradient too
        return gradients(lambda *inputs: [_attend(*inputs, *settings)], (query, key, value, bias), [gradient])
    return *_backward(gradient, query, key, value, bias, *settings), None


COMPUTE = {
    aten._scaled_dot_product_flash_attention.default: flash,
    aten._scaled_dot_product_flash_attention_backward.default: flash_backward,
    aten._scaled_dot_product_cudnn_attention.default: cudnn,
    aten._scaled_dot_product_cudnn_attention_backward.default: cudnn_backward,
    aten._scaled_dot_product_efficient_attention.default: efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: efficient_backward,
}
