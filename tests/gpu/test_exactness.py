"""On a GPU, moving and recomputing tensors changes no result."""

from functools import partial

import pytest
import torch
from harness import adamw, assert_identical, hard_case, train_fitted, train_plain
from torch import nn

from tightfit.engine.batches.batch import Batch
from tightfit.engine.memory.staged import StagedTier
from tightfit.engine.pipeline.cutting.cutter import Cutter
from tightfit.engine.pipeline.partial.cut import Handover
from tightfit.engine.pipeline.partial.module_hooks import ModuleHooks
from tightfit.engine.pipeline.running.stage import Stage
from tightfit.engine.profiling.units import find_units
from tightfit.engine.spec.options import MemoryOptions, Strategy

pytestmark = pytest.mark.gpu


def mlp(width=512):
    blocks = [nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(0.3)) for _ in range(8)]
    return nn.Sequential(*blocks, nn.Linear(width, 10))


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
    narrow, data = partial(mlp, 64), batches(1024, 64)
    plain = train_plain(narrow, data, device="cuda")
    state = torch.cuda.get_rng_state()
    run = train_fitted(narrow, data, strategy, budget, device="cuda")
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert_agrees(run, plain)
    assert run.tensor_peak < 0.8 * train_fitted(narrow, data, "none", device="cuda").tensor_peak


@pytest.mark.parametrize("strategy", ["none", "checkpoint", "offload"])
def test_a_replay_leaves_the_dropout_of_cudnn_alone(strategy):
    data = batches(32, 24, 128)
    assert_agrees(train_fitted(Recurrent, data, strategy, device="cuda"), train_plain(Recurrent, data, device="cuda"))


def stage_gradients(checkpoint, device):
    torch.manual_seed(0)
    model, pieces = Recurrent().to(device), [Batch(list(batch), 4).to(device) for batch in batches(4, 6, 128, steps=3)]
    units, strategy = find_units(model), Strategy("gpipe", balance="size", checkpoint=checkpoint)
    hooks = ModuleHooks([unit.modules for unit in units])

    def loss(data):
        return nn.functional.cross_entropy(model(data[0]), data[1])

    layout = Cutter(model, units, hooks, loss, pieces, device).layout(MemoryOptions(strategy), 1, 3, 2.0, False)
    stage = Stage(model, hooks, layout, 0, strategy, device)
    for index, piece in enumerate(pieces):
        stage.forward(index, loss, lambda piece=piece: piece.data, Handover(), recompute=stage.recomputes(index, 3))
    for index in reversed(range(3)):
        stage.backward(index, {})
    return [weight.grad for weight in model.parameters()]


def test_a_stage_recomputes_with_the_same_dropout_of_cudnn():
    gpu = torch.device("cuda", 0)
    torch.testing.assert_close(stage_gradients("always", gpu), stage_gradients("never", gpu))


def test_attention_can_be_recomputed():
    def build():
        layers = [nn.TransformerEncoderLayer(128, 4, 256, batch_first=True) for _ in range(4)]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 128, 10))

    data = batches(32, 64, 128, steps=3)
    run = train_fitted(build, data, "checkpoint", device="cuda")
    assert run.losses == pytest.approx(train_plain(build, data, device="cuda").losses, rel=1e-4)
    operators = run.controller.limits.decision.problem.one_pass.operators
    attention = [op for op in operators if "_scaled_dot_product" in op.name and not op.backward]
    assert attention and all(op.needs is not None for op in attention)


@pytest.mark.parametrize("host_budget", [0, 4 * 2**20, 2**30])
def test_the_disk_takes_what_passes_the_host_budget(host_budget, monkeypatch):
    data, pinned, close = batches(64, 512), [], StagedTier.close
    monkeypatch.setattr(StagedTier, "close", lambda tier: (pinned.append(tier.pools.pinned_bytes), close(tier)))
    run = train_fitted(mlp, data, "offload", optimizer=adamw, device="cuda", host_budget=host_budget)
    assert_agrees(run, train_plain(mlp, data, optimizer=adamw, device="cuda"))
    tier = run.controller.runtime.storages.tier
    assert pinned[-1] <= host_budget and (pinned[-1] > 0) == (host_budget > 0)
    assert (tier.disk.peak_bytes > 0) == (host_budget < 2**30)


@pytest.mark.parametrize("host_budget", [0, 2**30])
def test_a_step_on_the_host_agrees_to_rounding(host_budget):
    data = batches(64, 512)
    run = train_fitted(mlp, data, "offload", optimizer=adamw, device="cuda", host_budget=host_budget, step_on_host=True)
    plain = train_plain(mlp, data, optimizer=adamw, device="cuda")
    assert run.losses == pytest.approx(plain.losses, rel=1e-5)
    torch.testing.assert_close(run.state, plain.state, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("host_budget", [None, 2**21])
def test_a_step_on_the_host_has_the_bits_of_the_cpu_s_kernel(card, host_budget):
    case, how = hard_case("tied_lm", steps=2, batch_size=2), {"optimizer": adamw, "device": "cuda"}
    run = train_fitted(*case, "offload", host_budget=host_budget, step_on_host=True, **how)
    assert_identical(run, train_plain(*case, **how))
