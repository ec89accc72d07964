"""Choosing a GPU, and reading its errors. tests/gpu has all that needs one."""

from types import SimpleNamespace

import pytest
import torch

from tightfit.engine.commands.failures import describe_failure
from tightfit.engine.memory import select
from tightfit.engine.memory.select import name_for_process
from tightfit.engine.runtime.workspace import measured_workspace
from tightfit.engine.spec.errors import ConfigError


@pytest.mark.parametrize(("operator", "measured", "planned"), [("mm", 30, 30), ("mm", 0, 10), ("convolution", 30, 10)])
def test_a_measurement_only_raises_a_workspace_and_not_that_of_cudnn(operator, measured, planned):
    assert measured_workspace(SimpleNamespace(name=operator, base=operator), 10, measured, on_gpu=True) == planned


def test_a_sweep_is_not_planned_with_all_that_its_tiles_have_freed():
    sweep, args = SimpleNamespace(name="tightfit.tiles.over", base="tiles"), [SimpleNamespace(tile_bytes=100)]
    assert [measured_workspace(sweep, 10, 3200, on_gpu, args) for on_gpu in (True, False)] == [10, 3100]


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
