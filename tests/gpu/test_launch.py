"""Whole jobs on a GPU, watched from outside through NVML."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import standin
import torch

pytestmark = pytest.mark.gpu
MIB = 2**20
if standin.is_active():  # It computes on the CPU. 25M parameters: 400 MiB with gradients and Adam's state.
    SIZE, ROOM = ("model.width=512", "model.layers=8", "model.context=16", "batch_size=2"), 200 * MIB
else:  # 200M parameters: 3 GiB.
    SIZE, ROOM = ("model.width=1024", "model.layers=16", "batch_size=16"), 1024 * MIB
JOB = ("model=small_gpt", *SIZE, "data=synthetic_tokens", "steps=4")

GREEDY = """\
import torch
from torch import nn


class Greedy(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.zeros(2**40, device=x.device).sum()


def model():
    return Greedy(4, 2)


def data():
    return torch.utils.data.TensorDataset(torch.zeros(8, 4), torch.zeros(8, dtype=torch.long))
"""


def is_under(pid, ancestor):
    with suppress(OSError):
        while pid > 1 and pid != ancestor:
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return pid == ancestor


def launch(folder, *arguments):
    """The job's result, with the most that NVML showed for any of its processes as ``seen``."""
    import pynvml

    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    folder.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "tightfit.launcher", *arguments, "device=cuda", "timeout=3m", "hydra.run.dir=run"]
    seen = 0
    with subprocess.Popen(command, cwd=folder) as job:
        while job.poll() is None:
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu):
                if is_under(process.pid, job.pid):
                    seen = max(seen, process.usedGpuMemory or 0)
            time.sleep(0.005)
    return json.loads((folder / "run" / "result.json").read_text()) | {"seen": seen, "code": job.returncode}


def assert_within(result, budget):
    assert result["status"] == "ok", result["error"]
    assert result["peak_bytes"] <= budget
    if not result["seen"] and not standin.is_active():
        pytest.skip("NVML shows no figure for the job's process, as in a container with its own process ids")
    assert 0 < result["seen"] <= budget
    assert result["seen"] <= 1.02 * result["peak_bytes"]


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory):
    result = launch(tmp_path_factory.mktemp("none"), *JOB, "strategy=none")
    assert result["status"] == "ok", result["error"]
    return result


def test_a_size_budget_holds_by_nvml(tmp_path, ordinary):
    budget = (ordinary["floor_bytes"] + ROOM) // 2**20 * 2**20
    assert ordinary["peak_bytes"] > ordinary["floor_bytes"] + 1.5 * ROOM
    result = launch(tmp_path, *JOB, f"budget={budget // 2**20}MiB")
    assert result["loss"] == pytest.approx(ordinary["loss"], rel=1e-4), result["error"]
    assert_within(result, budget)


@pytest.mark.parametrize("strategy", ["auto", "offload"])
def test_the_minimum_that_a_refusal_names_works(tmp_path, strategy):
    refused = launch(tmp_path / "refused", *JOB, f"strategy={strategy}", "budget=100MiB")
    assert (refused["status"], refused["code"]) == ("infeasible", 3), refused["error"]
    minimum = refused["minimum_budget_bytes"]
    assert_within(launch(tmp_path / "again", *JOB, f"strategy={strategy}", f"budget={minimum // 2**20}MiB"), minimum)


def test_running_out_of_memory_is_reported_with_advice(tmp_path):
    (tmp_path / "greedy.py").write_text(GREEDY)
    (tmp_path / "job.yaml").write_text("model: {_target_: greedy.model}\ndata: {_target_: greedy.data}\n")
    result = launch(tmp_path, "job.yaml", "strategy=none", "steps=1")
    assert (result["status"], result["code"]) == ("oom", 1), result["error"]
    assert "batch_size" in result["error"]


FAILS_IN_TRAINING = """\
import os
from pathlib import Path

import torch
from torch import nn


class Model(nn.Linear):
    def forward(self, x):
        if not (first := Path("first caller")).exists():
            first.write_text(str(os.getpid()))
        if first.read_text() != str(os.getpid()):
            raise RuntimeError("called by a second process")
        return super().forward(x)


def data():
    return torch.utils.data.TensorDataset(torch.zeros(8, 4), torch.zeros(8, dtype=torch.long))
"""


def test_a_plan_from_a_dry_run_is_there_before_the_first_step(tmp_path):
    (tmp_path / "mine.py").write_text(FAILS_IN_TRAINING)
    model = "model: {_target_: mine.Model, in_features: 4, out_features: 2}"
    (tmp_path / "job.yaml").write_text(f"{model}\ndata: {{_target_: mine.data}}\n")
    assert "called by a second process" in launch(tmp_path, "job.yaml", "steps=1")["error"]
    assert (tmp_path / "run" / "plan.json").exists()
