"""What deferred tensors need of PyTorch's private interface."""

import torch

from tightfit.engine.compat import ownership, row_operators, wrappers
from tightfit.engine.compat.dispatch import DispatchMode
from tightfit.engine.compat.tensors import storage_of

aten = torch.ops.aten


class Names(DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.storing = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        (self.storing if wrappers.storing_leaf() is not None else self.seen).add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def test_a_storage_counts_the_tensors_on_it():
    tensor = torch.ones(3, requires_grad=True).exp()  # Autograd saves this result.
    storage = storage_of(tensor)
    alias = tensor.detach()
    assert ownership.count_views(storage) == 3, "logits that are still needed would be written over"
    del tensor
    assert ownership.count_views(storage_of(alias)) == 1, "the logits would never be written over"


def test_a_loss_runs_the_operators_that_chains_are_made_of():
    weight = torch.ones(3, 5, dtype=torch.bfloat16, requires_grad=True)
    with Names() as names:
        logits = (torch.ones(2, 2, 3, dtype=torch.bfloat16) @ weight).float()
        (logits.log_softmax(-1) * logits.softmax(-1)).sum().backward()
    private = {row_operators.CAST, row_operators.OWNING_VIEW, *row_operators.SOFTMAXES}
    assert private | row_operators.SOFTMAX_GRADIENTS <= names.seen, "chains would not be found"
    assert names.storing, "a leaf's .grad could be a deferred tensor"


def test_only_an_operator_with_no_kernel_of_its_own_is_composite():
    assert wrappers.is_composite(aten.linear.default)
    assert not wrappers.is_composite(aten.silu_backward.default), "its composite form has other bits"
    with Names() as names:
        wrappers.call_composite(aten.linear.default, (torch.ones(2, 3), torch.ones(4, 3)), {})
    assert "mm" in names.seen


def test_a_wrapper_has_a_view_s_geometry():
    class Empty(wrappers.Wrapper):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise AssertionError(func)

    view = torch.empty(4, 6, device="meta")[1:, :5]
    wrapper = Empty.like(view, torch.device("cpu"))
    wrapper.restride(view.t())
    assert (wrapper.shape, wrapper.stride(), wrapper.storage_offset()) == ((5, 3), (1, 6), 6)
