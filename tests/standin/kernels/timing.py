"""Modelled time: a kernel takes the longer of its arithmetic and of its bytes. The host's own work takes none."""

import os

from .. import library
from .shadow import current_stream

MATRIX_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_LOOKUPS = ("embedding", "index_select", "nll_loss_forward")  # They read little of their first input.
_LAUNCH_SECONDS, _CYCLES_PER_SECOND = 3e-6, 2e9
_FLOAT32_SLOWDOWN = 10  # without tensor cores


def kernel_seconds(name, args, tensors):
    nbytes = sum(tensor.numel() * tensor.element_size() for tensor in (tensors[1:] if name in _LOOKUPS else tensors))
    arithmetic = _flops(name, args) / (float(os.environ.get("STANDIN_TFLOPS", 600)) * 1e12)
    return _LAUNCH_SECONDS + max(arithmetic, nbytes / (float(os.environ.get("STANDIN_MEMORY_GBPS", 2500)) * 1e9))


def _flops(name, args):
    """In operations at the rate of a 16-bit matrix product."""
    if name in MATRIX_PRODUCTS:
        left, right = args[1:3] if "add" in name else args[:2]
        return 2 * left.numel() * right.shape[-1] * _slowdown(left)
    if "attention" in name:  # A causal mask halves the work, which runs at half the rate.
        query, products = (args[1], 5) if "backward" in name else (args[0], 2)
        return products * 2 * query.numel() * query.shape[-2] * _slowdown(query)
    return 0


def _slowdown(operand):
    return 1 if operand.element_size() == 2 else _FLOAT32_SLOWDOWN


def sleep(cycles):
    """In place of ``torch.cuda._sleep``, with which tests keep a stream busy."""
    library.enqueue(current_stream(), cycles / _CYCLES_PER_SECOND)
