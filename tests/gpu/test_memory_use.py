"""What a job takes of the GPU's allocator, of pinned RAM and of the disk."""

import math
from contextlib import closing
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tightfit.engine import fit
from tightfit.engine.memory import pinned
from tightfit.engine.memory.disk import DiskTier
from tightfit.engine.memory.select import select_device
from tightfit.engine.runtime.runtime import Runtime
from tightfit.engine.runtime.storages import Storages
from tightfit.engine.runtime.tracer import Tracer
from tightfit.engine.spec.options import MemoryOptions

pytestmark = pytest.mark.gpu
KIB, MIB = 2**10, 2**20


@pytest.fixture
def open_storages():
    with closing(select_device("cuda")) as device:
        tiers = []

        def opened(host_budget):
            tiers.append(device.open_tier(MemoryOptions(host_budget=host_budget)))
            return Storages(device, tiers[-1])

        yield opened
        for tier in tiers:
            tier.close()


@pytest.fixture
def disk_slots(monkeypatch):
    """The sizes of what was sent to the disk."""
    sizes, allocate = [], DiskTier.allocate
    monkeypatch.setattr(
        DiskTier, "allocate", lambda tier, nbytes, **how: sizes.append(nbytes) or allocate(tier, nbytes, **how)
    )
    return sizes


def unmaps():
    return torch.cuda.memory_stats()["num_device_free"]


def numbered(storages, nbytes, number):
    tensor = torch.arange(number, number + nbytes // 4, dtype=torch.int32, device="cuda")
    return tensor, storages.value_of(tensor, storages.ledger.transient)


def assert_numbered(storages, tensors):
    for number, (tensor, value) in tensors.items():
        storages.ledger.acquire([value])
        assert torch.equal(tensor.cpu(), torch.arange(number, number + len(tensor), dtype=torch.int32))
        storages.ledger.unlock([value])


def fragmented(storages):
    """Every second of twenty 8 MiB tensors. Returns them, and a bound with no room for 40 MiB more."""
    storages.device.trim()
    tensors = {number: numbered(storages, 8 * MIB, number) for number in range(20)}
    bound = storages.device.used_bytes() + 10 * MIB
    tensors = {number: pair for number, pair in tensors.items() if number % 2}
    storages.collect()
    return tensors, bound


@pytest.mark.parametrize("is_cap", [True, False])
def test_free_memory_in_pieces_is_joined_by_moving_tensors(open_storages, is_cap):
    storages = open_storages(256 * MIB)
    tensors, bound = fragmented(storages)
    storages.device.confine(*((math.inf, bound + 40 * MIB) if is_cap else (bound, math.inf)))
    for _, value in tensors.values():  # Their downloads are under way as they move.
        storages.ledger.save(value)
    before = unmaps(), torch.cuda.memory_reserved(), storages.ledger.resident_bytes
    storages.ledger.make_room(48 * MIB)
    large = torch.zeros(48 * MIB, dtype=torch.uint8, device="cuda")
    assert (unmaps(), torch.cuda.memory_reserved(), storages.ledger.resident_bytes) == before
    assert_numbered(storages, tensors)
    for _, value in tensors.values():
        storages.ledger.spill(value)
    del large
    assert_numbered(storages, tensors)


def test_a_tensor_whose_address_is_in_use_is_not_moved(open_storages):
    storages = open_storages(256 * MIB)
    tensors, bound = fragmented(storages)
    for number, (_, value) in tensors.items():
        storages.pin(value) if number % 4 == 1 else storages.ledger.acquire([value])
    addresses = [tensor.data_ptr() for tensor, _ in tensors.values()]
    storages.device.confine(bound, math.inf)
    storages.ledger.make_room(48 * MIB)
    assert [tensor.data_ptr() for tensor, _ in tensors.values()] == addresses


def test_the_bound_of_a_share_fails_no_allocation(open_storages):
    device = open_storages(0).device
    device.confine(device.used_bytes() + 20 * MIB, math.inf)
    unannounced = torch.empty(200 * MIB, dtype=torch.uint8, device="cuda")
    assert device.shortfall(200 * MIB, unannounced.nbytes) == 0


def language_model():
    blocks = (nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)) for _ in range(6))
    return nn.Sequential(nn.Embedding(65536, 1024), *blocks, nn.Linear(1024, 65536))


@pytest.mark.parametrize("budget", ["40%", "4GiB"])
def test_planned_steps_unmap_nothing_and_hold_little_more_than_their_tensors(dry, budget):
    def build():
        with torch.device("cuda"):
            return language_model()

    def loss(tokens):
        return F.cross_entropy(fitted.model(tokens), tokens)

    tokens = torch.randint(1000, (8192,), device="cuda")
    with fit(build, lambda weights: torch.optim.AdamW(weights, fused=True), budget=budget, device="cuda") as fitted:
        for step in range(7):
            if step == 4:
                torch.cuda.reset_peak_memory_stats()
                before = unmaps()
            fitted.step(loss, tokens)
        assert unmaps() == before
        assert torch.cuda.max_memory_reserved() <= torch.cuda.max_memory_allocated() + 640 * MIB


def spilled(storages, sizes):
    tensors = {number: numbered(storages, nbytes, number) for number, nbytes in enumerate(sizes)}
    for _, value in tensors.values():
        storages.ledger.spill(value)
    return tensors


def test_pinned_ram_is_filled_to_its_last_byte(open_storages, disk_slots, monkeypatch):
    monkeypatch.setattr(pinned, "_POOL", 64 * KIB)
    storages = open_storages(300 * KIB)
    tensors = spilled(storages, [132 * KIB, 36 * KIB, 132 * KIB])
    assert not disk_slots and storages.tier.pools.pinned_bytes == 300 * KIB
    assert_numbered(storages, tensors)
    spilled(storages, [4 * KIB])
    assert disk_slots == [4 * KIB]


@pytest.mark.parametrize("on_host", [True, False])
def test_a_window_may_span_two_pools(open_storages, monkeypatch, on_host):
    monkeypatch.setattr(pinned, "_POOL", 64 * KIB)
    storages = open_storages(MIB)
    tensor, value = spilled(storages, [160 * KIB])[0]
    spans = [range(start, start + 40 * KIB) for start in range(0, 160 * KIB, 40 * KIB)]
    for piece in value.payload.slot.windows(spans, write=True, on_host=on_host):
        piece.view(torch.int32).add_(5)
    assert_numbered(storages, {5: (tensor, value)})


def test_pools_that_the_passes_no_longer_need_are_unpinned(open_storages, monkeypatch):
    monkeypatch.setattr(pinned, "_POOL", 64 * KIB)
    storages = open_storages(MIB)
    tensors = spilled(storages, [16 * KIB] * 32)
    tensors = {number: pair for number, pair in tensors.items() if number % 4 == 0}  # one in each pool
    storages.collect()
    before = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    for _ in range(4):
        storages.end_pass()
    assert storages.tier.pools.pinned_bytes == 128 * KIB
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] <= before - 384 * KIB
    assert_numbered(storages, tensors)


def test_ram_that_only_some_passes_need_is_not_pinned_again_and_again(open_storages, monkeypatch):
    monkeypatch.setattr(pinned, "_POOL", 64 * KIB)
    storages, sizes = open_storages(MIB), []
    for number in range(96):
        if number % 8 == 0:
            spilled(storages, [256 * KIB])
            storages.collect()
        storages.end_pass()
        sizes.append(storages.tier.pools.pinned_bytes)
    assert set(sizes[48:]) == {256 * KIB}


def test_what_went_to_the_disk_comes_back_when_the_ram_has_room(open_storages, disk_slots):
    storages = open_storages(128 * KIB)
    tensors = spilled(storages, [64 * KIB] * 4)
    assert len(disk_slots) == 2
    del tensors[0]
    storages.collect()
    for _ in range(4):
        storages.end_pass()
    assert sum(not value.payload.slot.is_on_disk for _, value in tensors.values()) == 2
    assert_numbered(storages, tensors)


def gradients_of(model, inputs):
    torch.manual_seed(1)
    return torch.autograd.grad(model(inputs).square().mean(), list(model.parameters()))


@pytest.mark.parametrize("may_recompute", [True, False])
def test_a_step_with_no_plan_recomputes_rather_than_fill_the_disk(disk_slots, may_recompute):
    blocks = (nn.Sequential(nn.Linear(32, 32), nn.ReLU(inplace=True), nn.Dropout(0.1)) for _ in range(24))
    model, inputs = nn.Sequential(*blocks).cuda(), torch.randn(512, 32, device="cuda")
    expected, device = gradients_of(model, inputs), select_device("cuda")
    runtime = Runtime(device, device.open_tier(MemoryOptions(host_budget=16 * inputs.nbytes)))
    runtime.ledger.limit, runtime.ledger.may_recompute = 12 * inputs.nbytes, may_recompute
    observer = Mock(operator=lambda event: None)  # A mock of its own would keep each operator's tensors alive.
    with runtime.on(), runtime.interceptor.using(Tracer(runtime.storages, runtime.kernels, observer, is_dry_run=False)):
        gradients = gradients_of(model, inputs)
        with runtime.interceptor.paused():
            runtime.storages.end_pass()
    assert runtime.ledger.peak_bytes <= 12 * inputs.nbytes
    runtime.close(keep_tensors=True)
    assert all(map(torch.equal, gradients, expected))
    assert bool(disk_slots) != may_recompute
