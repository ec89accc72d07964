"""Register stand-ins for PyTorch's CUDA kernels. All that lies above a kernel stays PyTorch's own."""

import warnings

import torch

from . import attention, recurrent, timing, variants
from .kernel import Kernel

aten = torch.ops.aten
# These launch no kernel, or only copy, so PyTorch's own CUDA code runs on the stand-in's runtime.
_WITHOUT_KERNEL = {
    "empty",
    "empty_strided",
    "resize_",
    "set_",
    "is_set_to",
    "record_stream",
    "is_pinned",
    "_pin_memory",
    "_local_scalar_dense",
    "_efficientzerotensor",
    "_sparse_coo_tensor_with_dims_and_tensors",
    "_fused_sdp_choice",
    "_use_cudnn_ctc_loss",
    "_cudnn_rnn_flatten_weight",
}
# These would choose cuDNN further down.
_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_registrations = torch.library.Library("aten", "IMPL")


def install():
    kernels = {operator: Kernel(operator) for operator in (*_operators_with_cuda_kernels(), *_CONVOLUTIONS)}
    for operator, compute in (attention.COMPUTE | recurrent.COMPUTE | variants.COMPUTE).items():
        kernels[operator] = Kernel(operator, compute)
    kernels[aten._cudnn_rnn.default] = recurrent.returning_its_weight_buffer(kernels[aten._cudnn_rnn.default])
    copy = _copy_kernel()
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for operator, kernel in kernels.items():
            _registrations.impl(operator, kernel, "CUDA")
        _registrations.impl("copy_", copy, "CUDA", with_keyset=True)
    torch.cuda._sleep = timing.sleep


def _operators_with_cuda_kernels():
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten" and name not in _WITHOUT_KERNEL:
            operator = getattr(getattr(aten, name), overload or "default")
            if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
                yield operator


def _copy_kernel():
    """Between the host and the card PyTorch's own code runs, with its pinned memory, streams and waits."""
    across, within = torch.library.get_kernel("aten::copy_", "CUDA"), Kernel(aten.copy_.default)

    def copy(keys, target, source, non_blocking=False):
        if isinstance(source, torch.Tensor) and target.is_cuda == source.is_cuda:
            return within(target, source, non_blocking)
        return across.call_boxed(keys, target, source, non_blocking)

    return copy
