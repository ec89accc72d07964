"""The stand-in GPU itself: what it must notice, and that its kernels compute what the CPU's do."""

import copy
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("card")]

RACING_TESTS = '''
import subprocess, sys
import pytest

pytestmark = pytest.mark.gpu
RACE = """
import torch
tensor = torch.ones(8, device="cuda")
with torch.cuda.stream(torch.cuda.Stream()):
    tensor.add_(1)
"""

def test_here():
    exec(RACE)

def test_in_a_child():
    subprocess.run([sys.executable, "-c", RACE + "import os; os._exit(0)"], check=True)

def test_afterwards():
    pass
'''


def run_pytest(folder, **variables):
    (folder / "test_racing.py").write_text(RACING_TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "standin.plugin", "-m", "gpu", "-rA", "--tb=line"]
    # As from a shell, with no stand-in loaded.
    outside = {"HOME": str(folder), "PATH": os.environ["PATH"], "PYTHONPATH": str(Path(__file__).parent.parent)}
    outside |= {"CUDA_VISIBLE_DEVICES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
    return subprocess.run(command, cwd=folder, env=outside | variables, capture_output=True, text=True, check=False)


def test_an_unordered_access_fails_its_own_test_also_from_a_child_process(tmp_path):
    run = run_pytest(tmp_path)
    assert run.returncode == 1 and "unordered access: aten.add_.Tensor" in run.stdout, run.stdout + run.stderr
    for outcome, test in [("FAILED", "here"), ("FAILED", "in_a_child"), ("PASSED", "afterwards")]:
        assert f"{outcome} test_racing.py::test_{test}" in run.stdout


def test_without_a_compiler_the_tests_skip_and_say_why(tmp_path):
    shutil.copytree(Path(__file__).parent.parent / "standin", tmp_path / "unbuilt/standin")
    run = run_pytest(tmp_path, PATH="", PYTHONPATH=str(tmp_path / "unbuilt"))
    assert run.returncode == 0 and "3 skipped" in run.stdout and "g++, which is not installed" in run.stdout


@pytest.mark.parametrize(("first", "second"), [("add_", "add"), ("add", "add_"), ("add_", "add_")])
@pytest.mark.parametrize("waits", [True, False])
def test_a_write_and_another_stream_s_access_need_an_event_between_them(card, first, second, waits):
    tensor, side = torch.ones(8, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    getattr(tensor, first)(1)
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        getattr(tensor, second)(1)
    torch.cuda.synchronize()
    assert len(card.take_faults()) == (0 if waits else 1)


def test_a_download_shows_nans_until_the_host_waits():
    host = torch.zeros(8, pin_memory=True).copy_(torch.ones(8, device="cuda"), non_blocking=True)
    assert host.isnan().all()
    torch.cuda.synchronize()
    assert host.eq(1).all()


def test_the_host_may_not_write_what_an_upload_has_yet_to_read(card):
    host = torch.zeros(8, pin_memory=True)
    host.to("cuda", non_blocking=True)
    host.add_(1)
    torch.cuda.synchronize()
    (fault,) = card.take_faults()
    assert "the host wrote to 32 pinned bytes" in fault


def assert_as_on_the_cpu(module, inputs, **tolerance):
    results = []
    for device in ("cpu", "cuda"):
        moved, leaf = copy.deepcopy(module).to(device), inputs.to(device, copy=True).requires_grad_()
        output = moved(leaf)
        output = output[0] if isinstance(output, tuple) else output
        output.float().sin().sum().backward()
        results.append([tensor.cpu() for tensor in (output, leaf.grad, *(w.grad for w in moved.parameters()))])
    torch.testing.assert_close(*results, **tolerance)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(8, 6, 2, bidirectional=True),
        lambda: nn.GRU(8, 6, batch_first=True),
        lambda: nn.RMSNorm(8, eps=0.1),
        lambda: nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.LogSoftmax(-1)),
    ],
    ids=["lstm", "gru", "rms_norm", "batch_norm"],
)
def test_a_layer_that_has_its_own_cuda_kernel_agrees_with_the_cpu(build):
    torch.manual_seed(0)
    assert_as_on_the_cpu(build(), torch.randn(3, 4, 8), rtol=1e-4, atol=1e-4)


class Attention(nn.Module):
    def forward(self, x):
        output = F.scaled_dot_product_attention(x, x.cos(), x * 2, is_causal=True)
        assert x.is_cpu or "ScaledDotProduct" in output.grad_fn.name()
        return output


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_attention_kernel_agrees_with_the_cpu(kernel):
    torch.manual_seed(0)
    with sdpa_kernel([getattr(SDPBackend, kernel), SDPBackend.MATH], set_priority=True):
        assert_as_on_the_cpu(Attention(), torch.randn(2, 2, 16, 32).half(), rtol=2e-2, atol=2e-2)
