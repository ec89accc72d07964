"""A bound on the buffers that a kernel allocates and frees by itself, for calls that have not been measured."""

import math
from typing import Any

import torch
from torch import Tensor

from ..compat import kernel_kinds as kinds
from ..compat.dispatch import without_modes
from ..compat.memory import convolution_backend
from .operators import OperatorInfo, is_plain, tensor_bytes, tensors_in

SWEEP = "tightfit.tiles"  # the operator that runs a chain in tiles. Its first argument knows what that takes.
_HALVES = (torch.float16, torch.bfloat16)


def workspace_bound(info: OperatorInfo, args: tuple[Any, ...], outputs: int, as_on_gpu: bool = False) -> int:
    """``as_on_gpu`` takes the CPU's tensors for a GPU's."""
    tensors = [tensor for tensor in tensors_in(args) if is_plain(tensor)]
    on_gpu = as_on_gpu or any(tensor.is_cuda for tensor in tensors)
    if info.name.startswith(SWEEP):
        return int(args[0].workspace(on_gpu))
    if on_gpu and (bound := _leaner_on_gpu(info, tensors, outputs)) is not None:
        return bound
    if info.base == "convolution":
        return convolution_workspace(args[0], args[1], args[3:9], outputs, is_backward=False) + _scattered(tensors)
    if info.base == "convolution_backward":
        return convolution_workspace(args[1], args[2], args[4:10], args[0].nbytes, is_backward=True) + _scattered(
            tensors
        )
    if info.base.startswith(kinds.COPYING):
        return tensor_bytes(tensors) + outputs
    if info.base.startswith(kinds.SORTING):
        return sum(tensor.numel() * (2 * tensor.element_size() + 24) for tensor in tensors)
    if info.base.startswith(kinds.MASKED) and (masks := [tensor for tensor in tensors if tensor.dtype is torch.bool]):
        return sum(8 * (mask.dim() + 1) * mask.numel() for mask in masks)  # the indices of its true elements
    if info.base.startswith(kinds.SCATTERS):  # The CPU sorts the rows of an expanded index, with four copies of them.
        return 4 * 8 * len(tensors[1]) if tensors[1].dim() else 0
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


def measured_workspace(info: OperatorInfo, bound: int, measured: int | None, on_gpu: bool, args: Any = ()) -> int:
    """What to plan with, once a call has been probed."""
    is_sweep = info.name.startswith(SWEEP)
    # cuDNN takes as much as it finds, and makes do with less. A GPU's probe adds up all of a sweep's tiles.
    if measured is None or (on_gpu and (is_sweep or info.base.startswith("convolution"))):
        return bound
    if is_sweep and args:  # Its tiles are counted among its results.
        measured = max(measured - args[0].tile_bytes, 0)
    # A run at the minimum must fit the bound before it can measure, and a GPU has no shape-only pass to show that.
    return max(bound, measured) if on_gpu else measured


def _leaner_on_gpu(info: OperatorInfo, tensors: list[Tensor], outputs: int) -> int | None:
    """A GPU's kernels convert types as they load, and cuBLAS keeps one buffer for good, which is part of the floor."""
    if info.base in kinds.MATMULS:
        return _copied_for_blas(tensors)
    if info.base.startswith("convolution"):
        # cuDNN computes with the channels last, and copies what is laid out otherwise.
        others = [tensor for tensor in tensors if not _is_channels_last(tensor)]
        return tensor_bytes(others) + outputs * (not _is_channels_last(tensors[0]))
    if info.base.startswith(kinds.ATTENTION):
        # The queries' gradient is summed in float32, and those of shared keys and values are first made for each head.
        return (5 if "backward" in info.base else 1) * tensor_bytes(tensors[0])
    if info.base == "embedding_dense_backward":
        return 2 * tensor_bytes(tensors)
    is_float = bool(tensors) and tensors[0].is_floating_point()
    return 0 if torch.Tag.pointwise in info.func.tags or (info.base in kinds.STRIDED and is_float) else None


def _copied_for_blas(tensors: list[Tensor]) -> int:
    return tensor_bytes([tensor for tensor in tensors if tensor.dim() > 1 and 1 not in tensor.stride()[-2:]])


def unfolds_image(image: Tensor, weight: Tensor, options: tuple[Any, ...]) -> bool:
    """Whether a CPU runs this convolution as a matrix product. ``options`` are its arguments after the bias."""
    return _backend(image, weight, options).startswith("Slow")


def _backend(image: Tensor, weight: Tensor, options: tuple[Any, ...]) -> str:
    with without_modes():  # Either may be on the meta device, or deferred.
        image, weight = (torch.empty((), dtype=t.dtype, device="cpu").expand(t.shape) for t in (image, weight))
        return convolution_backend(image, weight, options)


def convolution_workspace(
    image: Tensor, weight: Tensor, options: tuple[Any, ...], output: int, is_backward: bool
) -> int:
    """On a CPU. ``output`` is the size of the convolution's result; ``options`` are its arguments after the bias."""
    stride, padding, _, is_transposed, _, groups = options
    channels = max(weight.shape[1] * groups if is_transposed else weight.shape[0], 1)
    backend, kernel = _backend(image, weight, options), math.prod(weight.shape[2:])
    if backend.startswith("Slow"):
        if kernel == math.prod(stride) == 1 and not (any(padding) or is_transposed):  # It is a matrix product as it is.
            return image.nbytes * is_backward
        # The kernel's windows are unfolded into columns: of the whole batch, or of one sample at a time.
        ratio = channels / image.shape[1]
        columns = kernel * (image.nbytes * ratio if is_transposed else output / ratio)
        columns /= 1 if backend in ("Slow2d", "Slow3d") else max(len(image), 1)
        return int(columns) + output * (is_transposed or is_backward) + image.nbytes * is_backward
    weights = (1 + is_backward) * weight.nbytes
    if _is_channels_last(image) and not is_backward:
        return weights
    # oneDNN copies both to a layout of its own, but for a first layer's few channels.
    is_read_in_place = image.shape[1] <= 3 and not (is_backward or is_transposed)
    copies = (not is_read_in_place) * _padding(image.shape[1]) * image.nbytes + _padding(channels) * output
    # Each of the two gradients makes copies of its own, which do not always fit where the other's were.
    again = image.nbytes + min(image.nbytes, output) if is_backward else 0
    return int(copies) + output * is_transposed + again + weights


def _padding(channels: int) -> float:
    """oneDNN pads the channels to a whole number of vectors."""
    block = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    return math.ceil(channels / block) * block / channels


def _is_channels_last(tensor: Tensor) -> bool:
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    return layout is not None and tensor.is_contiguous(memory_format=layout) and not tensor.is_contiguous()


def _scattered(tensors: list[Tensor]) -> int:
    """The bytes of a convolution's operands that it has to gather first."""
    return tensor_bytes([tensor for tensor in tensors if not (tensor.is_contiguous() or _is_channels_last(tensor))])
