"""The CUDA device against PyTorch's allocator and NVML, on cards and drivers that the stand-in's knobs imitate."""

import math
import os
import subprocess
import sys
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import torch
from harness import hard_case, train_fitted

from tightfit.engine.compat.memory import allocator_settings, release_pinned_cache, set_allocator_settings
from tightfit.engine.control.controller import Controller
from tightfit.engine.memory import cuda
from tightfit.engine.memory.cuda_allocator import PAGE
from tightfit.engine.memory.select import select_device
from tightfit.engine.spec.options import MemoryOptions

pytestmark = pytest.mark.gpu
MIB = 2**20
CONTEXT = 520 * MIB
NVML_ASSERTION = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/CUDACachingAllocator.cpp":1165'


@pytest.fixture
def open_gpu(card, dry):
    """Opens the device, and closes it after the test."""
    torch.cuda.init()
    release_pinned_cache()
    with ExitStack() as opened:
        yield lambda: opened.enter_context(closing(select_device("cuda")))
    torch.cuda.set_per_process_memory_fraction(1.0)
    set_allocator_settings("expandable_segments:True")


def take(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


def total():
    return torch.cuda.get_device_properties(0).total_memory


def cap():
    return round(torch.cuda.get_per_process_memory_fraction() * total())


def used():
    return CONTEXT + torch.cuda.memory_reserved()


def test_a_job_copies_on_two_streams_and_unpins_its_memory(card, monkeypatch):
    release_pinned_cache()
    streams, enter, before = set(), torch.cuda.stream, card.counts()
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: streams.add(stream) or enter(stream))
    monkeypatch.setattr("tightfit.engine.profiling.hardware._measure_link", lambda device, tier, costs: costs)
    monkeypatch.setattr("tightfit.engine.profiling.hardware.remember", lambda *_: None)  # or later tests plan with it
    train_fitted(*hard_case("structured_io", steps=2, batch_size=2), "offload", slices=3, device="cuda")
    assert len(streams - {torch.cuda.current_stream()}) == 2
    assert (card.counts() - before).pinned_bytes < MIB  # PyTorch keeps a few bytes for reading scalars.


def test_the_allocator_gets_the_ceiling_less_the_context(card, open_gpu):
    device = open_gpu()
    device.confine(math.inf, 2000 * MIB)
    assert cap() == 2000 * MIB - CONTEXT - PAGE
    card.set(context_mib=620)
    assert device.used_bytes() == used() + 100 * MIB
    assert cap() == 1900 * MIB - CONTEXT - PAGE


def test_the_peak_counts_what_came_and_went_between_two_readings(card, open_gpu):
    device = open_gpu()
    card.reset_peak()
    take(990 * MIB)
    device.trim()
    assert device.peak_bytes() == card.counts().peak_bytes > used() + 900 * MIB
    torch.cuda.reset_peak_memory_stats()  # as a user may
    assert device.peak_bytes() == card.counts().peak_bytes


def test_tensors_that_leave_for_a_new_cap_give_their_memory_back(open_gpu):
    device, tensors = open_gpu(), [take(100 * MIB) for _ in range(30)]
    device.confine(math.inf, 2000 * MIB)
    del tensors[-math.ceil(device.shortfall(100 * MIB, 0) / (100 * MIB)) :]
    assert device.shortfall(100 * MIB, 0) <= PAGE
    assert used() <= 2000 * MIB


@pytest.mark.parametrize("fails_an_assertion", [False, True])
def test_a_request_that_the_gaps_cannot_take_is_a_shortfall(open_gpu, monkeypatch, fails_an_assertion):
    device, tensors, allocate = open_gpu(), [take(12 * MIB) for _ in range(40)], torch.UntypedStorage

    def as_torch_2_11_under_mig(*args, **kwargs):
        try:
            return allocate(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise RuntimeError(NVML_ASSERTION) from None

    del tensors[::2]  # Half is free, and every page has a tenant.
    device.trim()
    device.confine(math.inf, used() + PAGE)
    if fails_an_assertion:
        monkeypatch.setattr(torch, "UntypedStorage", as_torch_2_11_under_mig)
    assert device.shortfall(70 * MIB, 0) > 0
    assert device.shortfall(12 * MIB, 0) == 0


def test_the_users_own_cap_binds_and_is_put_back(open_gpu):
    torch.cuda.set_per_process_memory_fraction(0.3)
    own = cap()
    with closing(select_device("cuda")) as device:
        assert device.free_bytes() == pytest.approx(own - torch.cuda.memory_reserved(), abs=1)
        device.confine(math.inf, total())
        assert cap() == own
        device.confine(math.inf, 1000 * MIB)
        assert cap() < 1000 * MIB
    assert cap() == own


def test_the_cap_of_a_job_that_was_not_closed_is_not_taken_for_the_users(open_gpu):
    select_device("cuda").confine(math.inf, 1000 * MIB)
    select_device("cuda").close()
    assert cap() == total()


@pytest.mark.skipif(allocator_settings() is None, reason="this PyTorch does not tell its allocator's settings")
@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ("", "expandable_segments:True"),
        ("max_split_size_mb:128,", "max_split_size_mb:128,expandable_segments:True"),
        ("expandable_segments:False", "expandable_segments:False"),
    ],
)
def test_expandable_segments_join_the_users_settings(open_gpu, own, expected):
    set_allocator_settings(own)
    open_gpu()
    assert allocator_settings() == expected


@pytest.mark.parametrize("held", [0, 5 * MIB])
def test_a_driver_that_cannot_map_pages_gets_fixed_segments(card, open_gpu, caplog, held):
    set_allocator_settings("expandable_segments:False")
    _tensor = take(held)
    set_allocator_settings("")
    card.set(no_page_mapping=1)
    open_gpu()
    assert take(100 * MIB).is_cuda and "Expandable segments are off" in caplog.text


@pytest.mark.parametrize(
    ("variable", "value"), [("PYTORCH_ALLOC_CONF", "backend:cudaMallocAsync"), ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")]
)
def test_an_allocator_that_cannot_be_capped_is_refused(variable, value):
    command = [sys.executable, "-c", "from tightfit.engine.memory.select import select_device; select_device('cuda')"]
    run = subprocess.run(command, env=os.environ | {variable: value}, capture_output=True, text=True, check=False)
    assert "ConfigError" in (refusal := run.stderr.splitlines()[-1]) and variable in refusal, run.stderr


def test_a_kernels_own_buffers_are_measured(open_gpu):
    def kernel():
        output = take(8 * MIB)
        for _ in range(3):
            take(30 * MIB)
        return output

    device = open_gpu()
    torch.cuda.reset_peak_memory_stats()
    output, hidden = device.probed(kernel)
    assert (output.nbytes, hidden) == (8 * MIB, 30 * MIB)
    assert device.probed(lambda: take(MIB))[1] == 0


def test_a_process_has_all_that_is_free_on_its_own_gpu(open_gpu):
    with closing(Controller(MemoryOptions(device="cuda", local_processes=4))) as controller:
        assert controller.report.usage().budget_bytes == total()


@pytest.mark.parametrize("nvml", ["", "mig"])
def test_nvml_finds_the_gpu_by_uuid_and_the_process_by_id(card, open_gpu, caplog, nvml):
    """Under MIG, NVML also counts the whole GPU's memory as free."""
    card.set(nvml=nvml, others_mib=1000)
    device = open_gpu()
    assert (device.used_bytes(), device.free_bytes()) == (used(), total() - used() - 1000 * MIB)
    assert not caplog.records


@pytest.mark.parametrize("nvml", ["host_pids", "pid_clash", "no_figure", "no_permission", "no_driver", "unknown_gpu"])
def test_without_a_figure_from_nvml_it_falls_back_and_says_so_once(card, open_gpu, caplog, nvml):
    card.set(nvml=nvml, others_mib=100)
    device = open_gpu()
    assert (device.used_bytes(), device.free_bytes()) == (used() + 100 * MIB, total() - used() - 100 * MIB)
    card.set(others_mib=5000)
    assert device.used_bytes() == torch.cuda.memory_reserved() + 2048 * MIB
    assert len(caplog.records) == 1


def test_a_gpu_that_shares_the_ram_spills_to_the_disk(card, open_gpu, monkeypatch, caplog):
    read_once = torch.cuda.get_device_properties(0)
    integrated = SimpleNamespace(name="Jetson", uuid=read_once.uuid, total_memory=total(), is_integrated=True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: integrated)
    monkeypatch.setattr(cuda, "available_ram", lambda: 6000 * MIB)
    card.set(integrated=1, others_mib=total() // MIB - 1000)  # mostly page cache
    device, before = open_gpu(), card.counts()
    assert device.free_bytes() == 6000 * MIB
    with closing(device.open_tier(MemoryOptions())) as tier:
        tier.allocate(MIB)
        assert (card.counts() - before).pinned_bytes == 0 and not caplog.records
