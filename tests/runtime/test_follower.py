"""The fast path through a planned pass: it is taken, and it keeps the result and the limit."""

from collections import Counter

import pytest
import torch
from harness import adamw, assert_identical, train_fitted, train_plain
from torch import nn

from tightfit.engine import fit
from tightfit.engine.runtime import estimates
from tightfit.engine.runtime.cursor import Cursor
from tightfit.engine.runtime.follower import Follower
from tightfit.engine.runtime.storages import Storages

STEPS = 8


class Stack(nn.Module):
    """``quirk(model, x, block)`` runs before each block from the sixth training step on."""

    def __init__(self, quirk=None):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)) for _ in range(8))
        self.head, self.quirk = nn.Linear(64, 4), quirk

    def forward(self, x):
        is_late, order, self.kept = bool(x[0, 0, 0] > 0), range(8), []
        if is_late and self.quirk is reordered:
            order = reversed(order)
        for block in order:
            if is_late and self.quirk:
                x = self.quirk(self, x, block)
            x = x + self.blocks[block](x * 2)
        return self.head(x.mean(1))


def reordered(model, x, block):
    return x


def masked(model, x, block):
    return x * (x > -1) if block == 1 else x


def hoarding(model, x, block):
    model.kept.append(x.detach() + 1)
    return x


def batches(lengths=(32,) * STEPS):
    generator, made = torch.Generator().manual_seed(0), []
    for step, length in enumerate(lengths):
        x = torch.randn(8, length, 64, generator=generator)
        x[0, 0, 0] = step - 4
        made.append((x, torch.randint(4, (8,), generator=generator)))
    return made


@pytest.fixture
def passes(monkeypatch):
    """For each planned pass, how many operators took the slow path, were lost, or asked a shape function."""
    counts = []

    def count(owner, name, key, applies=lambda *_: True):
        original = getattr(owner, name)

        def counted(*args):
            result = original(*args)
            if counts and applies(*args):
                counts[-1][key] += 1
            return result

        monkeypatch.setattr(owner, name, counted)

    begin = Follower.begin_pass
    monkeypatch.setattr(Follower, "begin_pass", lambda *args: (counts.append(Counter()), begin(*args)))
    count(Follower, "run", "whole")
    count(Cursor, "advance", "lost", lambda cursor, *_: cursor.is_lost)
    count(estimates, "infer_outputs", "inferred")
    return counts


def test_most_operators_take_the_fast_path(passes):
    ours = train_fitted(Stack, batches(), "auto", "90%", adamw)
    assert_identical(ours, train_plain(Stack, batches(), adamw))
    assert passes[-1]["whole"] < passes[0]["whole"] / 3 and not passes[-1]["lost"]


def test_shorter_batches_stay_on_the_fast_path(passes):
    data = batches((32, 32, 32, 31, 17, 25, 9, 30))
    assert_identical(train_fitted(Stack, data, "auto", "90%", adamw), train_plain(Stack, data, adamw))
    assert all(counts["whole"] < passes[0]["whole"] / 5 and not counts["lost"] for counts in passes[3:])
    assert sum(counts["inferred"] for counts in passes[3:]) <= 10


def test_a_pass_finds_its_plan_again_after_operators_that_were_not_planned(passes):
    ours = train_fitted(lambda: Stack(masked), batches(), "auto", "50%", adamw)
    assert_identical(ours, train_plain(lambda: Stack(masked), batches(), adamw))
    assert 0 < passes[-1]["lost"] < 30


@pytest.mark.parametrize("strategy", ["auto", "dtr", "region"])
@pytest.mark.parametrize("quirk", [reordered, masked, hoarding, "longer"])
def test_a_pass_that_differs_from_its_plan_keeps_the_result_and_the_limit(strategy, quirk):
    data = batches((32,) * 5 + (48,) * 3) if quirk == "longer" else batches()

    def build():
        return Stack(None if quirk == "longer" else quirk)

    share = "95%" if strategy == "region" else "60%"
    ours = train_fitted(build, data, strategy, share, adamw, **({"max_recompute": 99.0} if strategy == "dtr" else {}))
    assert_identical(ours, train_plain(build, data, adamw))
    assert ours.tensor_peak <= ours.controller.limits.share_bytes


def test_an_error_in_a_load_on_the_fast_path_is_raised(monkeypatch):
    def failing_once(storages, value):
        monkeypatch.undo()
        raise torch.OutOfMemoryError("while loading")

    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(10)))
    loss, x = lambda x: model(x).square().mean(), torch.randn(16, 256)
    with fit(model, torch.optim.SGD(model.parameters(), lr=0.1), "30%") as fitted:
        for _ in range(4):
            fitted.step(loss, x)
        monkeypatch.setattr(Storages, "wait", failing_once)
        with pytest.raises(torch.OutOfMemoryError, match="while loading"):
            fitted.step(loss, x)
