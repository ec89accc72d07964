"""adamw_8bit and muon do what their papers say, and no strategy or resume changes that."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from toy_jobs import assert_identical, memory, mlp, toy, trained

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.training import adamw_8bit
from tightfit.engine.training.adamw_8bit import AdamW8bit
from tightfit.engine.training.muon import Muon


def moved_by(make, shape, steps=20):
    """Gradients have a drift, and span two decades within a block."""
    torch.manual_seed(0)
    start, drift, scale = torch.randn(shape), torch.randn(shape), 10 ** (-2 * torch.rand(shape))
    optimizer = make([weight := nn.Parameter(start.clone())], lr=0.01, weight_decay=0.1)
    for _ in range(steps):
        weight.grad = (drift + torch.randn(shape)) * scale
        optimizer.step()
    return weight.detach() - start, optimizer.state[weight]


def test_8_bits_follow_adamw_in_a_quarter_of_its_state(monkeypatch):
    (ours, state), (theirs, _) = (moved_by(kind, (64, 128)) for kind in (AdamW8bit, torch.optim.AdamW))
    assert (ours - theirs).norm() < 0.1 * theirs.norm()
    assert sum(value.nbytes for value in state.values() if torch.is_tensor(value)) < 0.51 * ours.nbytes
    monkeypatch.setattr(adamw_8bit, "_PIECE", 768)
    assert moved_by(AdamW8bit, (64, 128))[0].equal(ours)


@torch.compiler.set_stance("force_eager")
def test_8_bits_are_as_near_to_adamw_as_torchaos():
    from torchao.optim import AdamW8bit as Theirs

    ours, theirs, exact = (moved_by(kind, (64, 128))[0] for kind in (AdamW8bit, Theirs, torch.optim.AdamW))
    assert (ours - exact).norm() < 1.1 * (theirs - exact).norm()


@pytest.mark.parametrize("kind", [AdamW8bit, Muon])
@pytest.mark.parametrize("option", [{"betas": (0.9, 1.0)}, {"betas": (0.9,)}, {"eps": -1.0}, {"weight_decay": -0.1}])
def test_a_setting_that_adamw_refuses_is_refused(kind, option):
    with pytest.raises(ConfigError, match=f"optimizer.{next(iter(option))}="):
        kind([nn.Parameter(torch.zeros(1))], **option)


@pytest.mark.parametrize("kind", [AdamW8bit, Muon])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(64, 128), (7, 9), (50,)])
def test_a_plan_is_told_the_size_that_the_state_will_have(kind, dtype, shape):
    optimizer = kind([weight := nn.Parameter(torch.ones(shape, dtype=dtype))])
    planned, weight.grad = optimizer.state_sizes(optimizer.param_groups[0], weight), torch.ones_like(weight)
    optimizer.step()
    assert sum(planned) == sum(value.nbytes for value in optimizer.state[weight].values() if torch.is_tensor(value))


def test_a_row_that_stops_getting_gradients_takes_no_large_step():
    optimizer = AdamW8bit([weight := nn.Parameter(torch.zeros(4096))], lr=1, weight_decay=0)
    for small in (1e-5, 0, 0, 0):
        weight.grad = torch.tensor([1.0, small]).repeat(2048)
        optimizer.step()
    assert weight.abs().max() < 4.1


@pytest.mark.parametrize(("kind", "shape"), [(AdamW8bit, (7, 9)), (AdamW8bit, (4099,)), (Muon, (50,))])
def test_other_weights_get_plain_adamw(kind, shape):
    torch.testing.assert_close(moved_by(kind, shape)[0], moved_by(torch.optim.AdamW, shape)[0], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("shape", [(24, 8), (8, 24)])
def test_muon_follows_pytorchs_to_its_rounding(shape):
    theirs, _ = moved_by(partial(torch.optim.Muon, adjust_lr_fn="match_rms_adamw"), shape)
    assert (moved_by(Muon, shape)[0] - theirs).norm() < 0.03 * theirs.norm()


def test_muon_leaves_embeddings_the_head_and_vectors_to_adamw():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Conv1d(4, 4, 3), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 5))
    (optimizer := Muon(model.parameters())).divide(model)
    names = {weight: name for name, weight in model.named_parameters()}
    ours, adamw = ([names[weight] for weight in group["params"]] for group in optimizer.param_groups)
    assert ours == ["1.weight", "2.weight"] and sorted(ours + adamw) == sorted(names.values())


@pytest.mark.parametrize("kind", [AdamW8bit, Muon])
def test_no_strategy_or_resume_changes_the_result(tmp_path, kind):
    groups = ({"match": "*.bias", "weight_decay": 0},)
    job = toy(
        tmp_path / "plain", model=partial(mlp, 64), optimizer=partial(kind, lr=0.01), param_groups=groups, steps=5
    )
    plain = trained(job)
    for options in (memory("offload", slices=3), memory("dtr", "100%")):
        assert_identical(trained(replace(job, folder=tmp_path / options.strategy.name, memory=options)), plain)
    trained(replace(job, folder=tmp_path / "half", steps=2, memory=memory("offload")))
    assert_identical(trained(replace(job, folder=tmp_path / "resumed", resume=tmp_path / "half")), plain)


@pytest.mark.parametrize("kind", [AdamW8bit, Muon])
def test_a_resume_keeps_the_states_types_for_16_bit_weights(tmp_path, kind):
    def model():
        (halved := mlp(64).bfloat16()).register_forward_pre_hook(lambda module, inputs: inputs[0].bfloat16())
        return halved

    job = toy(tmp_path / "whole", model=model, optimizer=partial(kind, lr=0.01))
    trained(replace(job, folder=tmp_path / "half", steps=2))
    assert_identical(trained(replace(job, folder=tmp_path / "resumed", resume=tmp_path / "half")), trained(job))
