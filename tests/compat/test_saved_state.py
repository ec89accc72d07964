import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from tightfit.engine.compat.saved_state import is_in_state_dict, put_together, slot_names, take_apart


def test_a_module_names_its_empty_slots_and_what_state_dict_leaves_out():
    module = nn.Linear(1, 1, bias=False)
    module.register_buffer("later", None)
    module.register_buffer("hidden", torch.ones(1), persistent=False)
    assert slot_names(module) == ["weight", "bias", "later", "hidden"], (
        "a resume would refuse a buffer made in training"
    )
    assert is_in_state_dict(module, "later") and not is_in_state_dict(module, "hidden")


def test_a_wrapper_subclass_comes_apart_and_goes_together_again():
    wrapper = TwoTensor(torch.ones(2), torch.zeros(2))
    again = put_together(TwoTensor, *take_apart(wrapper), wrapper.shape, wrapper.stride())
    assert again.a is wrapper.a and again.b is wrapper.b, "quantized optimizer state would not resume"
    assert take_apart(torch.ones(1)) is None
