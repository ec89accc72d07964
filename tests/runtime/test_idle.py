"""When everything fits the runtime stops looking at operators, and looks again when the work changes."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tightfit.engine import fit
from tightfit.engine.runtime.executor import Executor


class Ponder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))

    def forward(self, x, rounds=1):
        for block in [*self.blocks] * rounds:
            x = x + block(x).tanh()
        return x.square().mean()


@pytest.fixture
def seen(monkeypatch):
    names, run = [], Executor.run
    monkeypatch.setattr(Executor, "run", lambda self, info, *rest: (names.append(info.base), run(self, info, *rest))[1])
    return names


def fitted_ponder():
    model = Ponder()
    return fit(model, torch.optim.SGD(model.parameters(), lr=0.01))


def test_a_deeper_pass_is_watched_and_the_next_one_is_not(seen):
    counts = []
    with fitted_ponder() as fitted:
        for rounds in (1, 1, 1, 1, 10, 1, 1):
            seen.clear()
            fitted.step(lambda x, rounds=rounds: fitted.model(x, rounds), torch.ones(32, 64))
            counts.append(seen.count("addmm"))
    assert counts[3:] == [0, 26, 0, 0]


def test_a_mode_of_the_callers_own_is_called():
    def loss(x):
        with FlopCounterMode(display=False) as counter:
            result = fitted.model.blocks[0](x).sum()
        flops.append(counter.get_total_flops())
        return result

    flops = []
    with fitted_ponder() as fitted:
        for _ in range(6):
            fitted.step(loss, torch.ones(32, 64))
    assert set(flops) == {2 * 32 * 64 * 64}
