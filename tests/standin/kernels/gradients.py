"""The backward of a kernel that the CPU lacks, by autograd through a forward that it has."""

import torch

# Taken at import, when no mode, autocast or kernel's guard is on.
_PLAIN_DISPATCH = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def gradients(forward, inputs, output_gradients):
    """``forward`` returns a sequence. Each gradient has its input's strides, as CUDA's kernels give it."""
    with torch._C._ForceDispatchKeyGuard(*_PLAIN_DISPATCH), torch.enable_grad():
        leaves = tuple(tensor.detach().clone().requires_grad_() for tensor in inputs)
        pairs = [pair for pair in zip(forward(*leaves), output_gradients, strict=False) if pair[1] is not None]
        outputs, seeds = zip(*pairs, strict=True)
        # Not through torch.autograd.grad, which the code under test may have patched.
        found = torch.autograd.Variable._execution_engine.run_backward(
            outputs, seeds, False, False, leaves, allow_unreachable=True, accumulate_grad=False
        )
    return [
        torch.zeros_like(tensor) if gradient is None else torch.empty_like(tensor).copy_(gradient)
        for gradient, tensor in zip(found, inputs, strict=True)
    ]
