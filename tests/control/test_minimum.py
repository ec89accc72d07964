"""A named minimum has to work in a process that has measured nothing yet."""

import torch
from harness import train_fitted
from torch import nn

from tightfit.engine.runtime import estimates
from tightfit.engine.spec.budget import MIB


def test_the_minimum_has_room_for_a_workspace_that_is_not_measured_yet(monkeypatch):
    bound = 2000 * MIB
    monkeypatch.setattr(estimates, "workspace_bound", lambda info, *_: bound * (info.base == "tanh"))
    batches = [(torch.randn(16, 64), torch.arange(16)) for _ in range(2)]
    run = train_fitted(lambda: nn.Sequential(nn.Linear(64, 64), nn.Tanh()), batches, "auto", "auto")
    limits = run.controller.limits
    assert limits.decision.outcome.peak_with_workspace < bound / 2
    assert limits.decision.minimum_bytes > limits.process.floor + bound
