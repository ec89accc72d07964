"""The CUDA device's own code, run against the GPU on paper in conftest.py."""

import math
from contextlib import closing
from types import SimpleNamespace

import pynvml
import pytest
import torch
from harness import assert_identical, hard_case, train_fitted, train_plain

from tightfit.engine.commands.failures import describe_failure
from tightfit.engine.control.controller import Controller
from tightfit.engine.memory import cuda, select
from tightfit.engine.memory.select import name_for_process
from tightfit.engine.runtime.workspace import measured_workspace
from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.options import MemoryOptions

MIB = 2**20
PROCESSES = "nvmlDeviceGetComputeRunningProcesses_v3"
NVML_ASSERTION = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/CUDACachingAllocator.cpp":1165'


def test_a_job_copies_on_two_streams_through_one_pool_and_unpins_it(gpu):
    case = hard_case("structured_io", steps=2, batch_size=2)
    assert_identical(train_fitted(*case, "offload", slices=3, backend=gpu.open()), train_plain(*case))
    assert [stream.is_used for stream in gpu.streams] == [True, True]
    assert len(gpu.pools) <= 2  # The other is for measuring transfers, and goes back at once.
    assert not gpu.pinned


def test_more_steps_make_the_host_wait_no_more(gpu):
    waits = []
    for steps in (3, 5):
        gpu.host_waits = 0
        train_fitted(*hard_case("structured_io", steps, batch_size=2), "offload", slices=3, backend=gpu.open())
        waits.append(gpu.host_waits)
    assert waits[0] == waits[1] > 0  # all in profiling


def test_the_allocator_gets_the_ceiling_less_the_context(gpu):
    device = gpu.open()
    device.confine(math.inf, 2000 * MIB)
    assert gpu.fraction * gpu.total == 1480 * MIB
    gpu.context += 100 * MIB
    assert device.used_bytes() == gpu.used
    assert gpu.fraction * gpu.total == 1380 * MIB


def test_the_peak_counts_what_came_and_went_between_two_readings(gpu):
    device = gpu.open()
    gpu.allocate(990 * MIB)
    gpu.free(990 * MIB)
    device.trim()
    assert device.peak_bytes() == 1500 * MIB
    gpu.peak_reserved = gpu.reserved  # The user resets PyTorch's peaks.
    assert device.peak_bytes() == 1500 * MIB


def test_a_cache_that_is_past_a_new_cap_is_given_back(gpu):
    device = gpu.open()
    gpu.allocate(3000 * MIB)
    gpu.free(3000 * MIB)
    device.confine(math.inf, 2000 * MIB)
    assert gpu.used <= 2000 * MIB


def test_tensors_that_leave_for_a_new_cap_give_their_memory_back(gpu):
    device = gpu.open()
    gpu.allocate(3000 * MIB)
    device.confine(math.inf, 2000 * MIB)
    gpu.free(device.shortfall(100 * MIB, 0) + MIB)
    assert device.shortfall(100 * MIB, 0) <= 20 * MIB
    assert gpu.used <= 2000 * MIB


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError(NVML_ASSERTION)])
def test_a_request_that_the_gaps_cannot_take_is_a_shortfall(gpu, error):
    device, gpu.no_room = gpu.open(), error
    device.confine(math.inf, 2000 * MIB)
    gpu.allocate(1401 * MIB)
    assert device.shortfall(50 * MIB, 0) == 0
    assert device.shortfall(70 * MIB, 0) > 0


def test_the_users_own_cap_binds_and_is_put_back(gpu):
    gpu.fraction = 0.3
    with closing(gpu.open()) as device:
        assert device.free_bytes() == int(0.3 * gpu.total - gpu.reserved)
        device.confine(math.inf, 8000 * MIB)
        assert gpu.fraction == 0.3
        device.confine(math.inf, 1000 * MIB)
        assert gpu.fraction < 0.1
    assert gpu.fraction == 0.3


def test_the_cap_of_a_job_that_was_not_closed_is_not_taken_for_the_users(gpu):
    gpu.open().confine(math.inf, 1000 * MIB)
    gpu.open().close()
    assert gpu.fraction == 1.0


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ("", "expandable_segments:True"),
        ("max_split_size_mb:128,", "max_split_size_mb:128,expandable_segments:True"),
        ("expandable_segments:False", "expandable_segments:False"),
    ],
)
def test_expandable_segments_join_the_users_settings(gpu, monkeypatch, own, expected):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", own)
    gpu.settings = own
    gpu.open()
    assert gpu.settings == expected


@pytest.mark.parametrize("held", [0, 5 * MIB])
def test_a_driver_that_cannot_map_pages_gets_fixed_segments(gpu, caplog, held):
    gpu.allocate(held)
    gpu.can_map = False
    gpu.open()
    assert gpu.settings == "expandable_segments:False" and "Expandable segments are off" in caplog.text


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [("backend", "cudaMallocAsync", "PYTORCH_ALLOC_CONF"), ("is_caching", False, "PYTORCH_NO_CUDA_MEMORY_CACHING")],
)
def test_an_allocator_that_cannot_be_capped_is_refused(gpu, key, value, named):
    setattr(gpu, key, value)
    with pytest.raises(ConfigError, match=named):
        gpu.open()


def test_a_kernels_own_buffers_are_measured(gpu):
    def kernel():
        gpu.allocate(8 * MIB)
        for _ in range(3):
            gpu.allocate(30 * MIB)
            gpu.free(30 * MIB)
        return "result"

    device = gpu.open()
    assert device.probed(kernel) == ("result", 30 * MIB)
    assert device.probed(lambda: gpu.allocate(MIB)) == (None, 0)


@pytest.mark.parametrize(("operator", "measured", "planned"), [("mm", 30, 30), ("mm", 0, 10), ("convolution", 30, 10)])
def test_a_measurement_only_raises_a_workspace_and_not_that_of_cudnn(operator, measured, planned):
    assert measured_workspace(SimpleNamespace(base=operator), 10, measured, on_gpu=True) == planned


def test_a_process_has_all_that_is_free_on_its_own_gpu(gpu):
    with closing(Controller(MemoryOptions(local_processes=4), device=gpu.open())) as controller:
        assert controller.usage().budget_bytes == gpu.total


def test_each_process_takes_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [name_for_process(name, 1, 2) for name in ("auto", "cuda", "cpu")] == ["cuda:1", "cuda:1", "cpu"]
    with pytest.raises(ConfigError, match="3 processes on this machine and 2 GPUs"):
        name_for_process("auto", 0, 3)
    with pytest.raises(ConfigError, match="CUDA_VISIBLE_DEVICES"):
        name_for_process("cuda:0", 0, 2)


def test_a_script_keeps_the_gpu_that_it_has_set(monkeypatch):
    for name, answer in {"is_available": True, "device_count": 3, "current_device": 1}.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(select, "Cuda", str)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert [select.select_device(name) for name in ("auto", "cuda", "cuda:0")] == ["cuda:1", "cuda:1", "cuda:0"]
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert select.select_device("cuda") == "cuda:2"


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."), "a budget below what is free"),
        (torch.OutOfMemoryError("CUDA out of memory. 1.00 GiB allowed; Of the allocated memory"), "Raise budget"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), "lower batch_size"),
        (RuntimeError("NVML_SUCCESS == r INTERNAL ASSERT FAILED at CUDACachingAllocator.cpp"), "lower batch_size"),
    ],
)
def test_each_way_to_run_out_of_memory_is_reported_with_advice(error, advice):
    failure = describe_failure(error)
    assert (failure.status, failure.exit_code) == ("oom", 1) and advice in failure.message


def test_what_cannot_be_pinned_goes_to_the_disk(gpu, caplog):
    gpu.can_pin = False
    with closing(gpu.open().open_tier(MemoryOptions(host_budget=2**30))) as tier:
        for _ in range(2):
            tier.allocate(MIB)
        assert tier._overflow._mapped_bytes > 0 and len(caplog.records) == 1


@pytest.mark.parametrize("uuid", ["GPU-1234", "MIG-1234"])
def test_nvml_finds_the_gpu_by_uuid_and_the_process_by_id(gpu, caplog, uuid):
    gpu.uuid, gpu.others = uuid, 1000 * MIB
    device = gpu.open()
    assert (device.used_bytes(), device.free_bytes()) == (gpu.used, gpu.total - gpu.used - gpu.others)
    assert not caplog.records


@pytest.mark.parametrize(
    ("key", "value"),
    [
        pytest.param("pid", 1, id="the host's ids"),
        pytest.param("nvml_used", MIB, id="another process of our id"),
        pytest.param("nvml_used", 2**64 - 1, id="not available"),
        pytest.param("nvml_errors", {PROCESSES: pynvml.NVML_ERROR_NO_PERMISSION}, id="no permission"),
        pytest.param("nvml_errors", {"nvmlInitWithFlags": pynvml.NVML_ERROR_LIBRARY_NOT_FOUND}, id="no library"),
        pytest.param("nvml_errors", {"nvmlDeviceGetHandleByUUID": pynvml.NVML_ERROR_NOT_FOUND}, id="no such GPU"),
    ],
)
def test_without_a_figure_from_nvml_it_falls_back_and_says_so_once(gpu, caplog, key, value):
    setattr(gpu, key, value)
    gpu.others = 100 * MIB
    device = gpu.open()
    assert (device.used_bytes(), device.free_bytes()) == (gpu.used + gpu.others, gpu.total - gpu.used - gpu.others)
    gpu.others = 5000 * MIB
    assert device.used_bytes() == gpu.reserved + 2048 * MIB
    assert len(caplog.records) == 1


def test_a_mig_instance_does_not_count_the_whole_gpu_as_free(gpu):
    gpu.nvml_free = 7 * gpu.total
    gpu.others = MIB
    assert gpu.open().free_bytes() == gpu.total - gpu.used - gpu.others


def test_a_gpu_that_shares_the_ram_spills_to_the_disk(gpu, monkeypatch, caplog):
    monkeypatch.setattr(cuda, "available_ram", lambda: 6000 * MIB)
    gpu.is_integrated, gpu.others = True, 7000 * MIB  # mostly page cache
    gpu.nvml_errors = {"nvmlDeviceGetMemoryInfo": pynvml.NVML_ERROR_NOT_SUPPORTED}
    device = gpu.open()
    assert device.free_bytes() == 6000 * MIB
    with closing(device.open_tier(MemoryOptions())) as tier:
        tier.allocate(MIB)
    assert not gpu.pools and not caplog.records
