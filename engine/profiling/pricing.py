"""The time of a kernel that is not timed: from its arithmetic, and from the bytes that it reads and writes."""

import math
from typing import Any

import torch
from torch import Tensor

from ..compat.kernel_kinds import ATTENTION, GROUPED_MATMUL
from ..planning.costs import Costs
from ..runtime.events import Event
from ..runtime.operators import is_plain, tensors_in

# They read no more of their table than they write.
_LOOKUPS = {"embedding", "gather", "index", "index_select", "nll_loss_forward", "nll_loss2d_forward"}
# They take only a shape from their first argument.
_FROM_SHAPE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "rand_like", "randn_like"}
_ATTENTION_EFFICIENCY = 0.5  # as a share of a matrix product's rate


def modelled_seconds(event: Event, costs: Costs) -> float:
    if "empty" in event.info.base or not (event.made or event.written):
        return 0.0
    flops = _flops(event)
    if flops and costs.card:
        flops *= costs.flops / costs.card.flops(_arithmetic(event))
    return costs.kernel_seconds(flops, _traffic(event))


def _arithmetic(event: Event) -> str:
    """The type that a product computes in. By default PyTorch allows TF32 for convolutions alone."""
    dtype = next(tensors_in(event.args)).dtype
    backends: Any = torch.backends
    kernels = backends.cudnn.conv if "conv" in event.info.base else backends.cuda.matmul
    return "tf32" if dtype is torch.float32 and kernels.fp32_precision == "tf32" else str(dtype).removeprefix("torch.")


def _flops(event: Event) -> float:
    from torch.utils.flop_counter import flop_registry

    if event.info.base.startswith(ATTENTION):
        return _attention_flops(event) / _ATTENTION_EFFICIENCY
    if event.info.base == GROUPED_MATMUL:  # The groups divide a matrix of two dimensions among them.
        left, right = event.args[:2]
        return 2 * math.prod(left.shape[-right.dim() :]) * right.shape[-1]
    count = flop_registry.get(event.info.func.overloadpacket)
    return count(*event.args, **event.kwargs, out_val=event.result) if count else 0


def _attention_flops(event: Event) -> float:
    """Two products in forward, and five in backward. A causal mask skips half of each."""
    given = dict(zip(event.info.argument_names, event.args, strict=False)) | event.kwargs
    products = 5 if "backward" in event.info.base else 2
    return products * given["query"].numel() * given["key"].shape[-2] * (1 if given.get("is_causal") else 2)


def _traffic(event: Event) -> int:
    info, written = event.info, sum(map(_distinct_bytes, tensors_in(event.result)))
    if info.base in _LOOKUPS:
        return 2 * written
    is_unread = info.overwrites or info.base in _FROM_SHAPE or info.base.startswith("nll_loss")
    read = event.args[2:] if info.base.startswith("nll_loss") else event.args[is_unread:]
    return written + sum(map(_distinct_bytes, tensors_in(read)))


def _distinct_bytes(tensor: Tensor) -> int:
    """A broadcast dimension is read from the cache."""
    if not is_plain(tensor):
        return tensor.numel() * tensor.element_size()
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()
