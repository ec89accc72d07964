import torch
from torch.utils.checkpoint import checkpoint

from tightfit.engine.compat.autograd import after_backward, backward_id, fills_grad, running_node


def test_a_nested_backward_has_its_own_id_and_ends_inside_a_node():
    weight, seen = torch.ones(2, requires_grad=True), []

    def hook(gradient):
        number = backward_id()
        after_backward(lambda: seen.append((number, running_node() is not None)))

    weight.register_hook(hook)
    checkpoint(lambda x: x * weight, weight * 2, use_reentrant=True).sum().backward()
    (inner, inner_is_nested), (outer, outer_is_nested) = seen
    assert inner != outer, "AdaScale can no longer tell one backward from another"
    assert inner_is_nested and not outer_is_nested, "AdaScale would count a checkpoint's backward as a pass"


def test_a_callback_that_is_queued_again_runs_last():
    weight, order = torch.ones(2, requires_grad=True), []

    def hook(gradient):
        after_backward(lambda: after_backward(lambda: order.append("ours")))
        after_backward(lambda: order.append("DDP's"))

    weight.register_hook(hook)
    weight.sum().backward()
    assert order == ["DDP's", "ours"], "AdaScale would measure gradients before DDP has reduced them"


def test_a_hook_tells_backward_from_autograd_grad():
    weight, seen = torch.ones(2, requires_grad=True), []
    weight.register_hook(lambda gradient: seen.append(fills_grad()))
    weight.sum().backward()
    torch.autograd.grad(weight.sum(), weight)
    assert seen == [True, False], "AdaScale would count a gradient penalty as a pass"
