"""A dry run traces few passes of a large model, and the one that needs most must be among them."""

import json
from functools import partial

import pytest
import torch
from torch import nn
from toy_jobs import memory, run, toy

from tightfit.engine.control import dry_run
from tightfit.engine.data.info import DataInfo

SHORT, ROWS = 40, 48


class Rows(torch.utils.data.Dataset):
    """One row is padded, and comes after the first steps."""

    def __init__(self):
        self.info = DataInfo(lengths=torch.tensor([4 if row == SHORT else 6 for row in range(ROWS)]).numpy())

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        return (torch.arange(6) < self.info.lengths[row]) * (row + 1.0), 0


class Branching(nn.Module):
    """It makes a large tensor for a batch with padding, or for one that its hidden layer picks."""

    def __init__(self, picked=None):
        super().__init__()
        self.layers, self.picked = nn.ModuleList(nn.Linear(6, 6) for _ in range(3)), picked

    def forward(self, x):
        is_padded, hidden = not x.all(), self.layers[1](self.layers[0](x))
        if (x[0, 0].tolist() == self.picked) if self.picked else is_padded:
            hidden = hidden + hidden.repeat(2**14, 1).mean(0)
        return self.layers[2](hidden)


@pytest.mark.parametrize("picked", [None, 5])
def test_a_later_pass_of_the_same_size_that_needs_more_is_planned_for(tmp_path, monkeypatch, picked):
    monkeypatch.setattr(dry_run, "_SMALL_OPERATORS", 0)
    job = toy(tmp_path, command="plan", model=partial(Branching, picked), data=Rows, steps=12, memory=memory("auto"))
    assert run(job).status == "ok"
    assert json.loads((tmp_path / "plan.json").read_text())["predicted_tensor_peak_bytes"] > 2**20
