"""What compat/modules.py relies on. A failure here names the part that a new torch has changed."""

import pytest
import torch
from torch import nn

from tightfit.engine.compat import modules


def test_the_buffer_table_is_live_and_has_the_buffers_that_are_none():
    module = nn.Module()
    module.register_buffer("later", None)
    assert modules.buffer_table(module) == {"later": None}
    modules.buffer_table(module)["later"] = filled = torch.ones(1)
    assert module.later is filled


def test_a_child_that_is_there_twice_has_both_names():
    assert modules.child_names(nn.Sequential(*[nn.ReLU()] * 2)) == ["0", "1"]


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_forward_hooks_are_seen_while_they_are_there(register):
    module = nn.ReLU()
    with getattr(module, register)(print):
        assert modules.has_forward_hooks(module)
    assert not modules.has_forward_hooks(module)


def test_a_module_has_no_attributes_but_its_own_and_the_known_internals():
    assert vars(nn.ReLU()).keys() - modules.MODULE_INTERNALS == {"inplace"}


def test_every_batch_norm_and_no_other_norm_has_the_one_base():
    kinds = nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.InstanceNorm1d, nn.LayerNorm
    assert [issubclass(kind, modules.BatchNorm) for kind in kinds] == [True, True, True, False, False]


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_module_shows_its_attributes_and_its_table():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 7

        def forward(self):
            return self.calls

    module = torch.jit.script(Counting())
    (write,) = [write for read, write in modules.script_attributes(module) if read() == 7]
    write(8)
    assert module() == 8
    assert type(modules.buffer_table(module)) is modules.ScriptTable
