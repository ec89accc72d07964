"""A planned step keeps the host from waiting and takes about what was predicted."""

import time
from contextlib import closing

import pytest
import torch
from harness import adamw, loss_of
from torch import nn

from tightfit.engine.control.controller import Controller
from tightfit.engine.control.dry_run import Work
from tightfit.engine.planning.step import StepShape
from tightfit.engine.spec.budget import parse_budget
from tightfit.engine.spec.options import MemoryOptions

pytestmark = pytest.mark.gpu
WIDTH = 2048


def mlp():
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(16)))


@pytest.mark.parametrize("budget", ["60%", "25%"])
def test_a_planned_step_never_waits_on_the_host_and_takes_its_predicted_time(budget, dry):
    batch = torch.randn(8192, WIDTH, device="cuda"), torch.randint(WIDTH, (8192,), device="cuda")
    with closing(Controller(MemoryOptions(budget=parse_budget(budget), device="cuda"))) as controller:
        model = controller.build(mlp)
        controller.attach(model, adamw(model.parameters()), StepShape())

        def forward():
            return loss_of(model, batch, "cuda")

        controller.plan(Work([forward] * 2, [1, 1]))
        for number in range(8):
            torch.cuda.synchronize()
            started = time.perf_counter()
            torch.cuda.set_sync_debug_mode("error" if number > 5 else "default")  # Earlier ones unpin spare RAM.
            try:
                controller.backward(forward, last=True)
                controller.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            torch.cuda.current_stream().synchronize()
        assert time.perf_counter() - started == pytest.approx(
            controller.report.usage().predicted_step_seconds, rel=0.25
        )


def test_pinned_memory_is_unlocked_when_the_job_ends(dry):
    batch = torch.randn(64, WIDTH), torch.randint(WIDTH, (64,))
    with closing(Controller(MemoryOptions(budget=parse_budget("20%"), device="cuda"))) as controller:
        model = controller.build(mlp)
        controller.attach(model, adamw(model.parameters()), StepShape())
        controller.plan(Work([lambda: loss_of(model, batch, "cuda")]))
        during = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] <= during - 256 * 2**20
