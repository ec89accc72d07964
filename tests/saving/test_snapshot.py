"""What an optimizer learns, state that is a tensor subclass, and the frozen weights under an adapter."""

import json
from functools import partial

import numpy
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from toy_jobs import assert_identical, memory, mlp, run, toy, trained

from tightfit.engine.saving.values import unpack
from tightfit.engine.spec.errors import ConfigError

GROUPS = ({"match": "*.bias", "damping": 2.0},)


class Learning(torch.optim.Optimizer):
    """Keeps what it learns in every place but each weight's state."""

    def __init__(self, params, lr=0.1, damping=1.0):
        super().__init__(params, {"lr": lr, "damping": damping, "squares": 1e-8, "norms": []})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        self.state["pace"] = self.state.get("pace", numpy.float32(1)) * numpy.float32(0.9)
        for group in self.param_groups:
            norm = sum(weight.grad.square().sum() for weight in group["params"])
            group["squares"] += norm.item()
            group["norms"] = [*group["norms"], norm]
            rate = group["lr"] * self.state["pace"] / (group["squares"] + group["damping"]) ** 0.5 / self.count
            for weight in group["params"]:
                weight.sub_(weight.grad * rate / (1 + group["norms"][0]))


def resumed_and_whole(tmp_path, **keys):
    whole = trained(toy(tmp_path / "whole", **keys, steps=4, save_every=2))
    return trained(toy(tmp_path / "resumed", **keys, resume=halfway(tmp_path), steps=4)), whole


def halfway(tmp_path):
    return tmp_path / "whole/checkpoints/step-00000002"


def test_what_an_optimizer_learns_comes_back_in_each_group(tmp_path):
    assert_identical(*resumed_and_whole(tmp_path, optimizer=Learning, param_groups=GROUPS))
    regrouped = run(toy(tmp_path / "regrouped", optimizer=Learning, resume=halfway(tmp_path)))
    assert regrouped.exit_code == 2 and "param_groups" in regrouped.error


def test_a_setting_of_the_resuming_job_wins(tmp_path):
    made = []
    trained(toy(tmp_path / "first", optimizer=Learning, steps=2, save_every=2))
    damped = lambda weights: made.append(Learning(weights, damping=5.0)) or made[0]  # noqa: E731
    trained(toy(tmp_path / "then", optimizer=damped, resume=tmp_path / "first"))
    assert made[0].param_groups[0]["damping"] == 5.0 and made[0].count == 4


@pytest.mark.parametrize(("name", "strategy"), [("AdamW8bit", "none"), ("AdamW4bit", "offload")])
def test_torchaos_quantized_state_resumes(tmp_path, name, strategy):
    optimizer = getattr(pytest.importorskip("torchao.optim"), name)
    assert_identical(*resumed_and_whole(tmp_path, model=partial(mlp, 64), optimizer=optimizer, memory=memory(strategy)))
    assert load_file(halfway(tmp_path) / "state-00000.safetensors")["optimizer/2.weight/exp_avg/codes"].itemsize == 1


@pytest.mark.parametrize("name", ["this:Zen", "os:system", "torch:nn.Linear"])
def test_a_checkpoint_can_name_only_an_imported_tensor_class(name):
    with pytest.raises(ConfigError, match="has not imported"):
        unpack({"wrapper": name, "of": []}, {}, None)


class Adapted(nn.Module):
    """Marked as peft marks a model. One frozen weight is a running average, which training changes."""

    def __init__(self):
        super().__init__()
        self.peft_config = {}
        self.base, self.adapter = mlp().requires_grad_(False), nn.Linear(6, 3)
        self.average = nn.Parameter(torch.zeros(6), requires_grad=False)

    def forward(self, x):
        self.average.data.lerp_(x.mean(0), 0.5)
        return self.base(x) + self.adapter(x - self.average)


def saved_names(folder):
    return {name for name in load_file(folder / "state-00000.safetensors") if name.startswith("model/")}


def frozen_but_for_a_head():
    model = mlp().requires_grad_(False)
    model[4].requires_grad_(True)
    return model


def test_frozen_weights_are_left_out_under_an_adapter_unless_training_changed_them(tmp_path):
    assert_identical(*resumed_and_whole(tmp_path, model=Adapted, memory=memory("offload", slices=2)))
    assert saved_names(halfway(tmp_path)) == {"model/adapter.weight", "model/adapter.bias", "model/average"}
    other_base = run(toy(tmp_path / "other", model=Adapted, seed=1, resume=halfway(tmp_path)))
    assert other_base.exit_code == 2 and "base.0.weight" in other_base.error and "seed" in other_base.error


def test_frozen_weights_are_saved_without_an_adapter(tmp_path):
    trained(toy(tmp_path, model=frozen_but_for_a_head, steps=1, save_every=1))
    assert "model/0.weight" in saved_names(tmp_path / "checkpoints/step-00000001")


def test_only_what_a_checkpoint_wrote_is_removed(tmp_path):
    trained(toy(tmp_path, steps=1, save_every=1))
    theirs = [tmp_path / "checkpoints" / name for name in ("step-0/a.pt", "step-00000001/notes", "step-00000004/notes")]
    theirs.append(tmp_path / "checkpoints/step-0/checkpoint.json")
    for file in theirs:
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps({"format": 1}))
    trained(toy(tmp_path, steps=4, save_every=1, resume=tmp_path / "checkpoints/step-00000001"))
    ours = {path.parent.name for path in tmp_path.glob("checkpoints/*/state-*")}
    assert all(file.exists() for file in theirs) and ours == {"step-00000003", "step-00000004"}
