from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch import nn
from toy_jobs import memory

from tightfit.engine.control.controller import Controller
from tightfit.engine.memory.host_tensors import READ_BETWEEN_SHEDS


def resident_bytes_of(file):
    mapping = Path("/proc/self/smaps").read_text().partition(str(file))[2]
    return 1024 * int(mapping.partition("Rss:")[2].split()[0])


@pytest.mark.parametrize("change", [torch.Tensor.float, torch.Tensor.neg, lambda weight: weight])
def test_a_mapped_checkpoint_does_not_stay_in_memory(tmp_path, change):
    weight = torch.arange(1.25 * READ_BETWEEN_SHEDS).view(-1, 1024).bfloat16()
    torch.save(weight, file := tmp_path / "checkpoint")
    mapped = torch.load(file, mmap=True)
    with closing(Controller(memory())) as controller:
        model = controller.build(lambda: nn.ParameterList([change(mapped)]))
        assert resident_bytes_of(file) < READ_BETWEEN_SHEDS
        with controller.managed():
            assert torch.equal(model[0], change(weight))
