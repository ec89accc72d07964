"""When a node is computed: at once, with the other exits of its chain, or only when its bytes are needed."""

from typing import Any

from torch import Tensor

from ...compat.dispatch import is_in_backward
from ..operators import OperatorInfo, tensors_in
from .calls import Call
from .chains import Node, Total
from .deferred import Deferred, node_of
from .exactness import ELEMENTWISE
from .outline import MUCH


def is_due(call: Call, node: Node) -> bool:
    """Whether there is nothing to gain by waiting."""
    if call.info.base.startswith("convolution"):  # It is too dear to compute twice, unless it widens.
        return isinstance(node, Total) or node.like.numel() < MUCH * call.args[0].numel()
    if node.is_exit or node.has_softmax:
        return isinstance(node, Total) and not is_in_backward()
    # A sum of residuals would hold all its terms, and take the chain on from layer to layer.
    by_rows = {rows.base for each in node.graph() for rows in each.operands}
    sizes = [source.elements.nbytes for source in call.sources if source.input in by_rows]
    return sum(sizes) > MUCH * max([node.like.nbytes, *sizes])


def is_exit(tensor: Tensor) -> bool:
    return bool((node := node_of(tensor)) and node.is_exit)


def may_wait_with(exits: list[Deferred], info: OperatorInfo, args: tuple[Any, ...]) -> bool:
    """Whether an operator on exits can be one more of them. If not, their sweep comes first."""
    tensors = list(tensors_in(args))
    if info.base in ("mm", "addmm"):
        left, right = tensors[-2:]
        sizes = [source.elements.numel() for tensor in exits for source in tensor.contents.sources]
        return left.shape[:-1].numel() * right.shape[1:].numel() <= max(sizes, default=0)
    others = [tensor for tensor in tensors if not is_exit(tensor)]
    if not (info.is_pointwise or info.base in ELEMENTWISE) or any(map(node_of, others)):
        return False
    # A large operand would be one more source. Only autograd's sum of gradients is worth that.
    return all(4 * tensor.numel() <= exits[0].numel() for tensor in others) or (info.base == "add" and is_in_backward())
