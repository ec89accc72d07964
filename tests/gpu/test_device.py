"""What the CUDA device assumes of PyTorch's allocator and streams."""

import math
from contextlib import closing

import pytest
import torch

from tightfit.engine.memory.select import select_device
from tightfit.engine.spec.options import MemoryOptions

pytestmark = pytest.mark.gpu
MIB = 2**20


@pytest.fixture
def device(dry):
    with closing(select_device("cuda")) as device:
        device.trim()
        yield device


def take(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


def test_a_new_cap_takes_the_cache_back_and_holds(device):
    ceiling = device.used_bytes() + 256 * MIB
    take(1024 * MIB)
    device.confine(math.inf, ceiling)
    assert device.used_bytes() <= ceiling
    assert device.shortfall(64 * MIB, 0) == 0 < device.shortfall(1024 * MIB, 0)


def test_a_tensor_that_leaves_gives_its_memory_back_though_its_neighbour_stays(device):
    take(512 * MIB)
    leaving, staying = take(500 * MIB), take(8 * MIB)
    before = torch.cuda.memory_reserved()
    leaving.untyped_storage().resize_(0)
    device.trim()
    assert staying.nbytes <= torch.cuda.memory_reserved() < before - 400 * MIB


@pytest.mark.real_gpu("the temporaries of kernels")
def test_the_temporary_of_softmaxs_backward_is_measured(device):
    output = torch.rand(4096, 4096, device="cuda")
    _, hidden = device.probed(lambda: torch._softmax_backward_data(output, output, 1, output.dtype))
    assert hidden >= output.nbytes


def test_the_host_does_not_wait_for_a_spill_or_a_fetch(device, monkeypatch):
    monkeypatch.delenv("STANDIN_DRY")
    with closing(device.open_tier(MemoryOptions(host_budget=256 * MIB))) as tier:
        tensor, slot = take(64 * MIB).fill_(7), tier.allocate(64 * MIB)
        storage = tensor.untyped_storage()
        take(128 * MIB)  # The fetch then finds its memory in the cache.
        torch.cuda._sleep(2 * 10**9)  # cycles: about a second
        busy = torch.cuda.current_stream().record_event()
        for move in (slot.write, slot.vacate, slot.fetch, slot.wait):
            move(storage)
        assert not busy.query()
        assert tensor.eq(7).all()
