"""The optimizer step that a script takes itself moves what its plan says, and beside the kernels."""

import re
from functools import partial

import pytest
import torch
from torch import nn

from tightfit.engine import fit
from tightfit.engine.runtime.update_plan import UpdatePlan
from tightfit.engine.spec.budget import MIB

pytestmark = pytest.mark.gpu
WIDTH = 2048


class SignedMomentum(torch.optim.Optimizer):
    """Not PyTorch's, so its step shows only as operators."""

    def __init__(self, weights):
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state.update({} if state else {"fast": torch.zeros_like(weight), "slow": torch.zeros_like(weight)})
            state["slow"].lerp_(state["fast"].lerp_(weight.grad, 0.1), 0.1)
            weight.sub_(state["slow"], alpha=1e-4)


def in_two_groups(weights):
    weights = list(weights)
    return torch.optim.AdamW([{"params": weights[16:]}, {"params": weights[:16]}], fused=True)


OPTIMIZERS = {
    "fused": in_two_groups,
    "foreach": partial(torch.optim.AdamW, foreach=True),
    "single": partial(torch.optim.AdamW, foreach=False),
    "own": SignedMomentum,
}


def last_step(card, make_optimizer):
    """What the card did in it, and the bytes that its plan uploads."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH, device="cuda"), nn.GELU()) for _ in range(12)))
    inputs, optimizer = torch.randn(4096, WIDTH, device="cuda"), make_optimizer(model.parameters())
    with fit(model, budget="45%") as fitted:
        for _ in range(5):
            before = card.counts()
            model(inputs).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return card.counts() - before, float(re.search(r"each step uploads (\S+)MiB", fitted.describe())[1]) * MIB


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_uploads_what_was_planned_and_waits_less_for_it(card, dry, name, monkeypatch):
    planned, plans_bytes = last_step(card, OPTIMIZERS[name])
    monkeypatch.setattr(UpdatePlan, "expect", lambda *_: None)
    on_demand, _ = last_step(card, OPTIMIZERS[name])
    assert planned.uploaded_bytes <= 1.05 * plans_bytes
    assert planned.stalled_nanoseconds < 0.8 * on_demand.stalled_nanoseconds
