"""On a GPU, moving and recomputing tensors changes no result."""

import pytest
import torch
from harness import adamw, train_fitted, train_plain
from torch import nn

pytestmark = pytest.mark.gpu


def mlp():
    blocks = [nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Dropout(0.3)) for _ in range(8)]
    return nn.Sequential(*blocks, nn.Linear(512, 10))


class Recurrent(nn.Module):
    """cuDNN flattens these weights into one storage, and keeps a dropout state of its own."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.LSTM(128, 128, 2, batch_first=True, dropout=0.3) for _ in range(3))
        self.dropout, self.head = nn.Dropout(0.3), nn.Linear(128, 10)

    def forward(self, x):
        for layer in self.layers:
            x = self.dropout(layer(x)[0]).tanh()
        return self.head(x.mean(1))


def batches(*shape, steps=5):
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randn(shape, generator=generator), torch.randint(10, shape[:1], generator=generator))
        for _ in range(steps)
    ]


def assert_agrees(ours, theirs):
    assert ours.losses == pytest.approx(theirs.losses, rel=1e-6)
    torch.testing.assert_close(ours.state, theirs.state, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(("strategy", "budget"), [("checkpoint", "auto"), ("offload", "auto"), ("dtr", "60%")])
def test_a_replay_draws_the_same_dropout_masks(strategy, budget):
    data = batches(4096, 512)
    plain = train_plain(mlp, data, device="cuda")
    state = torch.cuda.get_rng_state()
    run = train_fitted(mlp, data, strategy, budget, device="cuda")
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert_agrees(run, plain)
    assert run.tensor_peak < 0.8 * train_fitted(mlp, data, "none", device="cuda").tensor_peak


@pytest.mark.parametrize("strategy", ["none", "checkpoint", "offload"])
def test_a_replay_leaves_the_dropout_of_cudnn_alone(strategy):
    data = batches(32, 24, 128)
    assert_agrees(train_fitted(Recurrent, data, strategy, device="cuda"), train_plain(Recurrent, data, device="cuda"))


@pytest.mark.parametrize("host_budget", [0, 4 * 2**20, 2**30])
def test_the_disk_takes_what_passes_the_host_budget(host_budget):
    data = batches(64, 512)
    run = train_fitted(mlp, data, "offload", optimizer=adamw, device="cuda", host_budget=host_budget)
    assert_agrees(run, train_plain(mlp, data, optimizer=adamw, device="cuda"))
    tier = run.fitter._runtime.storages.tier
    assert tier._unclaimed >= 0 and (tier._unclaimed < host_budget) == (host_budget > 0)
    assert (tier._overflow._mapped_bytes > 0) == (host_budget < 2**30)


@pytest.mark.parametrize("host_budget", [0, 2**30])
def test_a_step_on_the_host_agrees_to_rounding(host_budget):
    data = batches(64, 512)
    run = train_fitted(mlp, data, "offload", optimizer=adamw, device="cuda", host_budget=host_budget, step_on_host=True)
    plain = train_plain(mlp, data, optimizer=adamw, device="cuda")
    assert run.losses == pytest.approx(plain.losses, rel=1e-5)
    torch.testing.assert_close(run.state, plain.state, rtol=1e-3, atol=1e-4)
