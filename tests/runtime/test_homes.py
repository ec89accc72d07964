"""A real step sends each tier the bytes that its plan predicts, and one with no plan keeps off the disk if it can."""

from contextlib import nullcontext

import numpy
import pytest
import torch
from harness import adamw, assert_identical, loss_of, train_fitted, train_plain
from torch import nn

from tightfit.engine import fit
from tightfit.engine.strategies import auto

MIB, WIDTH = 2**20, 384
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def mlp():
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(8)))


def batch_of(rows, device):
    source = torch.Generator().manual_seed(0)
    return torch.randn(rows, WIDTH, generator=source).to(device), (torch.arange(rows) % WIDTH).to(device)


def ram_of(device, mib):
    return {"host_budget": f"{mib}MiB"} if device == "cuda" else {"spill_cache": False}


def pinned_bytes(device):
    return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) if device == "cuda" else 0


def traffic(tier):
    return torch.tensor([tier.ram.read_bytes, tier.ram.written_bytes, tier.disk.read_bytes, tier.disk.written_bytes])


@DEVICES
@pytest.mark.parametrize("strategy", ["auto", "offload"])
def test_each_tier_gets_the_bytes_that_were_predicted(device, strategy):
    batch, pinned = batch_of(256, device), []
    batch[0].sum().item()  # PyTorch pins a few bytes of its own for this.
    pinned.append(pinned_bytes(device))
    torch.manual_seed(0)
    plain = mlp().to(device)
    optimizer = adamw(plain.parameters())
    torch.manual_seed(0)
    with fit(mlp, adamw, "40%", strategy=strategy, device=device, **ram_of(device, 8)) as fitted:
        tier, losses = fitted._controller.runtime.storages.tier, []
        for _ in range(5):
            before = traffic(tier)
            losses.append(fitted.step(lambda batch: loss_of(fitted.model, batch, device), batch).item())
            pinned.append(pinned_bytes(device))
        step, moved = fitted._controller.limits.decision.step, traffic(tier) - before
        assert step.disk_write_bytes > 0 and (step.host_bytes > 0) == (device == "cuda")
        in_ram = [step.uploaded_bytes - step.disk_read_bytes, step.downloaded_bytes - step.disk_write_bytes]
        assert moved.tolist() == pytest.approx([*in_ram, step.disk_read_bytes, step.disk_write_bytes], rel=0.01)
        assert (tier.ram.used_bytes <= step.host_bytes) and (tier.disk.used_bytes <= step.disk_bytes)
    assert max(pinned) - pinned[0] <= 8 * MIB
    for loss in losses:
        (expected := loss_of(plain, batch, device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert loss == pytest.approx(expected.item(), rel=1e-5 * (device == "cuda"), abs=0)


def test_replaying_ahead_of_a_use_changes_nothing(monkeypatch):
    def schedule(problem, descent, *rest):
        for gap in [gap for gap in descent.layout.chosen if gap.replay and gap.returns][::2]:
            if gap.way and gap.start < gap.stop - 1:
                descent.layout.stage(gap)
        return own(problem, descent, *rest)

    def build():
        blocks = (nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH), nn.Dropout(), nn.GELU()) for _ in range(8))
        return nn.Sequential(*blocks)

    own, batches = auto._schedule, [batch_of(256, "cpu")] * 3
    monkeypatch.setattr(auto, "_schedule", schedule)
    monkeypatch.setattr(auto._Search, "try_checkpointing", lambda search: None)
    run = train_fitted(build, batches, "auto", "70%", spill_cache=False)
    assert any(action == "replay" for at in run.controller.limits.decision.plan.actions.values() for action, _ in at)
    assert_identical(run, train_plain(build, batches))


class Deep(nn.Module):
    """Its activations dwarf its weights. With ``is_other`` it runs none of the operators that it did."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(24))

    def forward(self, x, is_other):
        for layer in self.layers:
            x = (x @ layer.weight).sin().cos() if is_other else layer(x).tanh().exp()
        return x.square().mean()


def disk_writes_of_last(passes, may_recompute):
    """``passes`` says of each whether it is the other kind, and whether the optimizer steps after it."""
    torch.manual_seed(0)
    model, inputs = Deep().cuda(), torch.randn(1024, 32).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with fit(model, budget="40%", device="cuda", host_budget="2MiB") as fitted:
        runtime = fitted._controller.runtime
        runtime.ledger.may_recompute = may_recompute
        for is_other, steps in passes:
            before = runtime.storages.tier.disk.written_bytes
            model(inputs, is_other).backward()
            written = runtime.storages.tier.disk.written_bytes - before
            if steps:
                optimizer.step()
                optimizer.zero_grad()
        return written, [weight.tolist() for weight in model.parameters()]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "passes",
    [[(False, False)] * 2 + [(False, True)], [(False, True)] * 3 + [(True, True)]],
    ids=["before the first step", "off its plan"],
)
def test_a_pass_with_no_plan_recomputes_rather_than_write_to_the_disk(passes):
    (spilled, expected), (written, weights) = (disk_writes_of_last(passes, may) for may in (False, True))
    assert weights == expected
    assert written < 0.6 * spilled


def test_a_numpy_batch_that_is_refilled_before_backward_is_not_read_by_a_replay():
    def weights(block):
        torch.manual_seed(0)
        model, buffer = Scaled(), numpy.empty((2048, 32), numpy.float32)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with block(model):
            for step in range(4):
                buffer[:] = step + 1
                loss = model(torch.from_numpy(buffer)[:], False)
                buffer[:] = 0
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return [weight.tolist() for weight in model.parameters()]

    class Scaled(Deep):
        def forward(self, x, is_other):
            return sum(layer(x / number).square().mean() for number, layer in enumerate(self.layers, 1))

    assert weights(lambda model: fit(model, budget="65%", strategy="dtr", device="cpu")) == weights(nullcontext)
