"""A validation set that needs more memory than training does."""

import json
import subprocess
import sys

MIB = 2**20
CODE = """\
import torch
from torch import nn


class Growing(nn.Linear):
    def forward(self, x):
        wide = super().forward(x).repeat(1, 1, 2**12)
        return torch.cat([wide, wide], 1).mean(1)[:, :4]


def model():
    return Growing(4, 4)


def data():
    def rows(length):
        return [(torch.ones(length, 4), 0)] * 8

    return {"train": rows(1), "val": rows(1) + rows(200) + rows(300)}
"""


def launch(folder, name, *keys):
    command = [sys.executable, "-m", "tightfit.launcher", "job.yaml", "device=cpu", f"hydra.run.dir={name}", *keys]
    subprocess.run(command, cwd=folder, check=False)
    return json.loads((folder / name / "result.json").read_text())


def test_the_minimum_that_validation_names_covers_its_later_operators_and_batches(tmp_path):
    (tmp_path / "growing.py").write_text(CODE)
    (tmp_path / "job.yaml").write_text("model: {_target_: growing.model}\ndata: {_target_: growing.data}\nsteps: 2\n")
    budget = launch(tmp_path, "plan", "plan")["minimum_budget_bytes"]
    refused = launch(tmp_path, "refused", f"budget={budget // MIB}MiB")
    assert (refused["status"], refused["steps"]) == ("infeasible", 2) and "validation" in refused["error"]
    assert refused["peak_bytes"] <= budget
    minimum = refused["minimum_budget_bytes"]
    again = launch(tmp_path, "again", f"budget={minimum // MIB}MiB", "resume=refused")
    assert again["status"] == "ok", again["error"]
    assert 0.8 * minimum < again["peak_bytes"] <= minimum
