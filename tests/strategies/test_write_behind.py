"""Spills that another thread writes while operators run."""

import time

import pytest
import torch
from harness import assert_identical, train_fitted, train_plain
from torch import nn

from tightfit.engine.memory.spill_file import SpillFile
from tightfit.engine.profiling import hardware
from tightfit.engine.strategies import auto

ROWS, WIDTH = 2048, 128


class Net(nn.Module):
    """With ``strays``, its fourth pass leaves the plan, and changes a tensor whose write has begun."""

    def __init__(self, strays):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(12))
        self.strays, self.calls = strays, 0

    def forward(self, x):
        self.calls += 1
        kept = []
        for layer in self.layers:
            kept.append(x := torch.tanh(layer(x)))
            if self.strays and self.calls == 4 and len(kept) == 4:
                for earlier in kept:
                    earlier.data.mul_(0.5)
        return x


@pytest.fixture
def slow_writer(monkeypatch):
    write = SpillFile.write
    monkeypatch.setattr(hardware, "usable_cores", lambda: 1000)
    monkeypatch.setattr(SpillFile, "write", lambda *args: (write(*args), time.sleep(0.002))[0])
    monkeypatch.setattr(hardware, "_remembered", lambda *_: hardware.Costs(1e11, 1e10, 1e10, 2e10, 1e11))
    monkeypatch.setattr(hardware, "_speed_of", lambda folder: 1e10)
    monkeypatch.setattr(auto, "_recompute_cap", lambda trace: 0)
    monkeypatch.setattr(auto.checkpoint, "leanest", auto.leanest)


@pytest.mark.parametrize("strays", [False, True])
@pytest.mark.parametrize("spill_cache", [True, False])
def test_a_plan_that_writes_behind_is_exact_and_keeps_its_share(slow_writer, strays, spill_cache):
    case = lambda: Net(strays), [(torch.randn(ROWS, WIDTH), torch.arange(ROWS) % 4) for _ in range(5)]
    run = train_fitted(*case, "auto", "50%", spill_cache=spill_cache)
    assert "save" in [
        action for actions in run.controller.limits.decision.plan.actions.values() for action, _ in actions
    ]
    assert_identical(run, train_plain(*case))
    assert run.tensor_peak <= run.controller.limits.share_bytes
