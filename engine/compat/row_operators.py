"""The operators of a row-wise chain whose names PyTorch keeps private, without namespace and overload."""

import torch
from torch import Tensor

CAST = "_to_copy"
SOFTMAXES = {"_log_softmax", "_softmax"}
SOFTMAX_GRADIENTS = {"_log_softmax_backward_data", "_softmax_backward_data"}
# A view that its schema does not declare, of a result that nothing else has.
OWNING_VIEW = "_unsafe_view"


def reshaped(result: Tensor, shape: torch.Size) -> Tensor:
    """In another shape, and to autograd no view."""
    return torch.ops.aten._unsafe_view(result, shape)
