"""A bound on the buffers that a kernel allocates and frees by itself, for calls that have not been measured."""

import math
from typing import Any

import torch
from torch import Tensor

from ..compat import kernel_kinds as kinds
from ..compat.memory import convolution_backend
from .operators import OperatorInfo, is_plain, tensor_bytes, tensors_in

_HALVES = (torch.float16, torch.bfloat16)
_CHANNEL_BLOCK = 16  # oneDNN pads channels to a multiple of this


def workspace_bound(info: OperatorInfo, args: tuple[Any, ...], outputs: int, as_on_gpu: bool = False) -> int:
    """``as_on_gpu`` takes the CPU's tensors for a GPU's."""
    tensors = [tensor for tensor in tensors_in(args) if is_plain(tensor)]
    on_gpu = as_on_gpu or any(tensor.is_cuda for tensor in tensors)
    if on_gpu and (bound := _leaner_on_gpu(info, tensors, outputs)) is not None:
        return bound
    if info.base == "convolution":
        return _convolution(args[0], args[1], args[3:9], outputs)
    if info.base == "convolution_backward":
        return _convolution(args[1], args[2], args[4:10], tensor_bytes(args[0])) + outputs
    if info.base.startswith(kinds.COPYING):
        return tensor_bytes(tensors) + outputs
    if info.base.startswith(kinds.SORTING):
        return sum(tensor.numel() * (2 * tensor.element_size() + 24) for tensor in tensors)
    if info.base.startswith(kinds.MASKED) and (masks := [tensor for tensor in tensors if tensor.dtype is torch.bool]):
        return sum(8 * (mask.dim() + 1) * mask.numel() for mask in masks)  # the indices of its true elements
    if info.base in kinds.WIDENING and not (tensors[0].is_floating_point() or tensors[0].is_complex()):
        return 8 * tensors[0].numel()
    halves = [tensor for tensor in tensors if tensor.dtype in _HALVES]
    if info.base in kinds.MATMULS:
        return tensor_bytes(halves) + 2 * outputs if halves else _copied_for_blas(tensors)
    if torch.Tag.pointwise in info.func.tags or info.base in kinds.STRIDED:
        is_mixed = len({tensor.dtype for tensor in tensors if tensor.dim()}) > 1
        return outputs if is_mixed or (halves and info.base in ("sum", "mean")) else 0
    if info.base == kinds.SOFTMAX_GRADIENT and on_gpu:
        return outputs + tensor_bytes([tensor for tensor in tensors if not tensor.is_contiguous()])
    if info.base == "bernoulli_":
        return 4 * tensors[0].numel()
    return tensor_bytes([tensor for tensor in tensors if not tensor.is_contiguous()])


def measured_workspace(info: OperatorInfo, bound: int, measured: int | None, on_gpu: bool) -> int:
    """What to plan with, once a call has been probed."""
    # cuDNN takes as much as it finds, and makes do with less.
    if measured is None or (on_gpu and info.base.startswith("convolution")):
        return bound
    # A run at the minimum must fit the bound before it can measure, and a GPU has no shape-only pass to show that.
    return max(bound, measured) if on_gpu else measured


def _leaner_on_gpu(info: OperatorInfo, tensors: list[Tensor], outputs: int) -> int | None:
    """A GPU's kernels convert types as they load, and cuBLAS keeps one buffer for good, which is part of the floor."""
    if info.base in kinds.MATMULS:
        return _copied_for_blas(tensors)
    if info.base.startswith("convolution"):
        return tensor_bytes(tensors) + outputs  # for cuDNN to change their layout
    if info.base.startswith(kinds.ATTENTION):
        # The queries' gradient is summed in float32, and those of shared keys and values are first made for each head.
        return (5 if "backward" in info.base else 1) * tensor_bytes(tensors[0])
    if info.base == "embedding_dense_backward":
        return 2 * tensor_bytes(tensors)
    is_float = bool(tensors) and tensors[0].is_floating_point()
    return 0 if torch.Tag.pointwise in info.func.tags or (info.base in kinds.STRIDED and is_float) else None


def _copied_for_blas(tensors: list[Tensor]) -> int:
    return tensor_bytes([tensor for tensor in tensors if tensor.dim() > 1 and 1 not in tensor.stride()[-2:]])


def _convolution(image: Tensor, weight: Tensor, options: tuple[Any, ...], output: int) -> int:
    is_transposed, groups = options[3], options[5]
    channels = max(weight.shape[1] * groups if is_transposed else weight.shape[0], 1)
    backend = convolution_backend(image, weight, options)
    if backend.startswith("Slow"):
        # The image is unfolded into a column per output position: of the whole batch, or of one sample at a time.
        columns = output * (1 if is_transposed else image.shape[1] / channels) * math.prod(weight.shape[2:])
        return int(columns / (1 if backend in ("Slow2d", "Slow3d") else max(len(image), 1))) + output
    return int(_padding(image.shape[1]) * tensor_bytes(image) + _padding(channels) * output) + tensor_bytes(weight)


def _padding(channels: int) -> float:
    return 1.0 if channels <= 3 else math.ceil(channels / _CHANNEL_BLOCK) * _CHANNEL_BLOCK / channels
