"""What tiling needs of PyTorch's private names. Operators are named without namespace and overload."""

import torch
from torch import Tensor

CAST = "_to_copy"
SOFTMAXES = {"_log_softmax", "_softmax"}
SOFTMAX_GRADIENTS = {"_log_softmax_backward_data", "_softmax_backward_data"}
# Over another dimension than the last, a CPU deals its positions out to the threads with no regard for vector code.
UNEVEN_SOFTMAX = "_softmax"
# A view that its schema does not declare, of a result that nothing else has.
OWNING_VIEW = "_unsafe_view"


def suggests_channels_last(tensor: Tensor) -> bool:
    """Whether a convolution with this operand gives its results in that layout."""
    from torch._prims_common import suggest_memory_format

    return suggest_memory_format(tensor) is not torch.contiguous_format
