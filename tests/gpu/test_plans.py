"""A planned step keeps the host from waiting, and takes about what was predicted."""

import re
import time

import pytest
import torch
from harness import adamw, loss_of
from torch import nn

from tightfit.engine import fit

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("dry")]
WIDTH = 2048


def mlp():
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(16)))


def batch_of(rows):
    return torch.randn(rows, WIDTH, device="cuda"), torch.randint(WIDTH, (rows,), device="cuda")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("budget", ["60%", "25%"])
def test_a_planned_step_never_waits_on_the_host_and_takes_its_predicted_time(budget):
    batch = batch_of(8192)
    with fit(mlp, adamw, budget, device="cuda") as fitted:
        for number in range(8):
            torch.cuda.synchronize()
            started = time.perf_counter()
            torch.cuda.set_sync_debug_mode("error" if number > 5 else "default")  # Earlier ones unpin spare RAM.
            try:
                fitted.step(lambda batch: loss_of(fitted.model, batch, "cuda"), batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            torch.cuda.current_stream().synchronize()
        seconds = time.perf_counter() - started
        assert seconds == pytest.approx(float(re.search(r"([\d.]+) s a step", fitted.describe())[1]), rel=0.25)


def test_pinned_memory_is_unlocked_when_the_job_ends():
    with fit(mlp, adamw, "20%", device="cuda") as fitted:
        for _ in range(3):
            fitted.step(lambda batch: loss_of(fitted.model, batch, "cuda"), batch_of(64))
        during = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] <= during - 256 * 2**20
