"""Room on a GPU is made only for memory that is yet to be taken there."""

from contextlib import closing

import pytest
import torch
from late_device import LateDevice

from tightfit.engine.compat.memory import CAN_SWAP
from tightfit.engine.memory.cpu import Cpu
from tightfit.engine.runtime.estimates import Estimates
from tightfit.engine.runtime.operators import describe
from tightfit.engine.runtime.storages import Storages
from tightfit.engine.spec.options import MemoryOptions

MIB = 2**20
aten = torch.ops.aten


@pytest.mark.parametrize("tier", ["pinned", "disk", "page cache"])
def test_a_fetched_tensor_needs_room_at_its_use_only_if_it_has_no_memory_yet(monkeypatch, tier):
    device, tensor, requests = Cpu() if tier == "page cache" else LateDevice(), torch.ones(MIB // 4), []
    asked, host_budget = MIB * (tier == "page cache" and CAN_SWAP), 0 if tier == "disk" else MIB
    with closing(device), closing(device.open_tier(MemoryOptions(host_budget=host_budget))) as opened:
        storages = Storages(device, opened)
        value = storages.value_of(tensor, storages.ledger.persistent)
        storages.ledger.spill(value)
        storages.ledger.fetch(value)
        monkeypatch.setattr(device, "shortfall", lambda nbytes, _: requests.append(nbytes) or 0)
        storages.ledger.acquire([value])
        assert requests == [asked] and tensor.eq(1).all()


def test_what_the_host_computes_takes_no_room_on_a_gpu():
    def needed(operator, *args, **kwargs):
        estimate = Estimates(is_for_gpu=True).before(describe(operator), args, kwargs)
        return estimate.nbytes + estimate.workspace

    host, gpu = torch.ones(256), torch.ones(256, device="meta")
    assert needed(aten.sort.default, host) == needed(aten.zeros.default, [256], device=host.device) == 0
    assert needed(aten._to_copy.default, gpu, device=host.device) == 0
    assert needed(aten._to_copy.default, gpu[::2], device=host.device) == 512
    assert needed(aten._to_copy.default, host, device=gpu.device) == 1024
    assert needed(aten.mul.Tensor, gpu, host[0]) == 1024
