"""A resume brings back what a model keeps in plain attributes, or says that it cannot."""

import itertools
import random
import sys
from collections import Counter, deque
from dataclasses import dataclass
from enum import Enum
from functools import partial

import numpy
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from toy_jobs import Summing, assert_identical, memory, mlp, run, run_apart, toy, trained, weights

CALLS = 0
Phase = Enum("Phase", ["WARM", "MAIN"])


@dataclass(slots=True)
class Average:
    value: float = 0.0


class Stateful(nn.Module):
    passes = 0

    def __init__(self, scale=1.0):
        super().__init__()
        global CALLS
        CALLS = Stateful.passes = 0
        self.body, self.scale, self.table = mlp(), scale, torch.ones(1000)
        self.count, self.ticket, self.first, self.hidden = 0, itertools.count(3, 2), True, None
        self.total, self.bank = torch.zeros(()), numpy.zeros((4, 3), "f4")
        self.row = self.bank[0]  # which must stay a view
        self.seen, self.recent, self.average = Counter(), deque(maxlen=2), Average()
        self.draws = [random.Random(0), numpy.random.default_rng(0), numpy.random.RandomState(0)]
        self.phase = Phase.WARM
        self.generator = torch.Generator().manual_seed(0)
        self.teacher = [nn.BatchNorm1d(6)]  # hidden from the model's own lists

    def forward(self, x):
        global CALLS
        CALLS, Stateful.passes, self.count = CALLS + 1, Stateful.passes + 1, self.count + 1
        self.bank += 1
        self.seen["rows"] += len(x)
        self.recent.append(self.count)
        self.average.value += 0.5
        numbers = [CALLS, self.passes, self.count, next(self.ticket), float(self.row[0]), self.seen["rows"]]
        numbers += [sum(self.recent), self.average.value, hasattr(self, "first"), *(d.random() for d in self.draws)]
        vars(self).pop("first", None)
        if self.count == 2:
            self.body[0].requires_grad_(False)
            self.phase = Phase.MAIN
        numbers.append(self.phase is Phase.MAIN)
        self.teacher[0](x)
        x = x + self.total.add_(1) * torch.rand((), generator=self.generator) + self.teacher[0].running_mean
        out = self.body(x) + (0 if self.hidden is None else self.hidden.detach())
        self.hidden = out.mean(0)
        return out * self.scale / (1 + 0.01 * sum(numbers))


@pytest.mark.parametrize("options", [memory(), memory("offload", slices=2)], ids=["none", "offload"])
def test_a_resume_keeps_plain_state(tmp_path, capsys, options):
    job = partial(toy, model=Stateful, memory=options)
    trained(job(tmp_path / "first", steps=2))
    trained(job(tmp_path / "second", steps=3, resume=tmp_path / "first"))
    resumed = trained(job(tmp_path / "third", steps=5, resume=tmp_path / "second"))
    assert "warning" not in capsys.readouterr().err
    assert_identical(resumed, trained(toy(tmp_path / "whole", model=Stateful, steps=5)))


class Centered(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("center", torch.zeros(()))

    def forward(self, output, target):
        self.calls += 1
        self.center = 0.5 * self.center + output.detach().abs().mean()
        return nn.functional.cross_entropy(output, target) * self.center / self.calls


def test_a_resume_keeps_the_state_of_the_loss(tmp_path):
    job = partial(toy, loss=Centered)
    trained(job(tmp_path / "first", steps=2))
    assert_identical(trained(job(tmp_path / "then", resume=tmp_path / "first")), trained(job(tmp_path / "whole")))


def test_what_training_left_alone_is_not_saved_and_follows_the_resuming_job(tmp_path):
    trained(toy(tmp_path / "first", model=Stateful, steps=2))
    [file] = tmp_path.glob("first/checkpoints/*/*.safetensors")
    assert "plain/0/model.total" in load_file(file) and "plain/0/model.table" not in load_file(file)
    model = Stateful(scale=2.0)
    trained(toy(tmp_path / "then", model=lambda: model, steps=2, resume=tmp_path / "first"))
    assert (model.scale, model.count, sys.modules[__name__].CALLS) == (2.0, 2, 2)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.noise, self.made_later = mlp(), (n / 100 for n in range(100)), None

    def forward(self, x):
        self.made_later = self.made_later or Average()
        return self.body(x + next(self.noise))


def test_what_cannot_be_kept_is_named_when_it_is_saved_and_when_it_is_missed(tmp_path, capsys):
    for name, resume in (("first", None), ("then", tmp_path / "first")):
        trained(toy(tmp_path / name, model=Streaming, steps=3 if resume else 2, resume=resume))
        assert capsys.readouterr().err.count("cannot hold model.noise, model.made_later.") == 1


def test_a_step_that_fails_after_changing_an_attribute_is_said_to_have(tmp_path, capsys):
    def failing():
        model = Stateful()
        model.register_forward_hook(lambda *_: 1 / 0 if model.count == 6 else None)
        return model

    assert run(toy(tmp_path, model=failing, steps=8)).saved_step == 5
    assert "attributes may hold a part of it" in capsys.readouterr().err


def test_each_replica_gets_its_own_plain_state_back(tmp_path):
    job = partial(toy, model=Summing, batch_size=2)
    for name, keys in (("whole", {}), ("half", {"steps": 2}), ("then", {"resume": tmp_path / "half"})):
        assert run_apart(job(tmp_path / name, **keys), processes=2) == [0, 0]
    assert_identical(weights(tmp_path / "then"), weights(tmp_path / "whole"))


class Calling(nn.Sequential):
    def __init__(self):
        super().__init__(mlp())
        self.service = {"token": "not-a-real-token", "calls": 0}

    def forward(self, x):
        assert self.service["token"] == "not-a-real-token"
        self.service["calls"] += 1
        return super().forward(x) / self.service["calls"]


def test_a_value_from_the_environment_stays_out_of_saved_state(tmp_path, monkeypatch):
    monkeypatch.setattr("tightfit.engine.spec.environment._values", {"TOKEN": "not-a-real-token"})
    job = partial(toy, model=Calling, save_every=2)
    trained(job(tmp_path / "half", steps=2))
    files = list((tmp_path / "half").rglob("checkpoint.json"))
    assert files and not any("not-a-real-token" in file.read_text() for file in files)
    resumed = trained(job(tmp_path / "resumed", steps=4, resume=tmp_path / "half"))
    assert_identical(resumed, trained(job(tmp_path / "whole", steps=4)))


def test_a_finished_run_is_not_passed_off_as_trained_with_another_seed(tmp_path):
    trained(toy(tmp_path / "first", steps=2, save_every=2))
    result = run(toy(tmp_path / "second", steps=2, seed=7, resume=tmp_path / "first"))
    assert result.exit_code == 2 and "the new seed would not be used" in result.error
