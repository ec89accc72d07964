import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tightfit.engine.pipeline import balance
from tightfit.engine.pipeline.balance import balance_by_size, balance_by_time


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["time", "size"])
def profile(request, device):
    if request.param == "time":
        return lambda *args: balance_by_time(*args, timeout=0, device=device)
    return lambda *args: balance_by_size(*args, device=device)


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when a layer says so."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(balance, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def sleeper(clock, seconds):
    def sleep(x):
        clock.now += seconds()
        return x

    return Layer(sleep)


def adder(count, weights=None):
    def add(x):
        for _ in range(count):
            x = x + torch.rand_like(x, requires_grad=True)
        return x

    layer = Layer(add)
    layer.unused = weights
    return layer


@pytest.mark.parametrize("timeout", [0, 1.0])
def test_slower_layers_get_shorter_partitions(clock, device, timeout):
    model = nn.Sequential(*[sleeper(clock, lambda i=i: i / 100) for i in range(1, 7)])
    assert balance_by_time(2, model, torch.rand(1), timeout=timeout, device=device) == [4, 2]


def test_a_slow_first_call_is_not_counted(clock):
    calls = iter([100.0])
    model = nn.Sequential(sleeper(clock, lambda: next(calls, 1.0)), *[sleeper(clock, lambda: 1.0) for _ in range(3)])
    assert balance_by_time(2, model, torch.rand(1), device="cpu") == [2, 2]


def test_every_sweep_starts_from_the_sample(clock):
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.Flatten(), nn.Linear(128, 10), sleeper(clock, lambda: 0.3))
    assert sum(balance_by_time(2, model, torch.rand(10, 3, 8, 8), device="cpu")) == 4
    assert clock.now > 1  # several sweeps ran


def test_tuples_pass_between_layers(profile):
    model = nn.Sequential(Layer(lambda x: (x, x.detach())), Layer(lambda pair: pair[0] + pair[1]))
    assert profile(1, model, torch.rand(1, requires_grad=True)) == [2]


def test_the_model_the_sample_and_the_random_state_are_left_alone(profile):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.Dropout())
    sample = torch.randn(1, 3, 10, 10, requires_grad=True)
    before = copy.deepcopy((model.state_dict(), sample, torch.get_rng_state()))
    profile(1, model, sample)
    torch.testing.assert_close((model.state_dict(), sample, torch.get_rng_state()), before, rtol=0, atol=0)
    assert [tensor.grad for tensor in (sample, *model.parameters())] == [None] * 3


def test_layers_are_measured_in_training_mode(profile):
    class MustTrain(nn.Module):
        def forward(self, x):
            assert self.training
            return x

    model = nn.Sequential(MustTrain()).eval()
    assert profile(1, model, torch.rand(1)) == [1]
    assert not model.training and not model[0].training


@pytest.mark.parametrize("rows", [1, 8])
def test_size_handles_batch_norm_on_flat_features(device, rows):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    assert balance_by_size(2, model, torch.rand(rows, 4), device=device) == [1, 1]


def test_an_existing_gradient_is_refused():
    model, sample = nn.Sequential(nn.Conv2d(3, 3, 1)), torch.rand(1, 3, 32, 32)
    model(sample).sum().backward()
    with pytest.raises(ValueError, match="some parameter already has gradient"):
        balance_by_time(1, model, sample, device="cpu")


@pytest.mark.parametrize(("counts", "expected"), [(range(1, 7), [4, 2]), (range(6, 0, -1), [2, 4])])
def test_size_counts_activations(device, counts, expected):
    model = nn.Sequential(*map(adder, counts))
    assert balance_by_size(2, model, torch.rand(10, 100, 100), device=device) == expected


def test_size_counts_parameters(device):
    growing = nn.Sequential(*[nn.Linear(i + 1, i + 2) for i in range(6)])
    shrinking = nn.Sequential(*[nn.Linear(i + 2, i + 1) for i in reversed(range(6))])
    assert balance_by_size(2, growing, torch.rand(7, 1), param_scale=100, device=device) == [4, 2]
    assert balance_by_size(2, shrinking, torch.rand(1, 7), param_scale=100, device=device) == [2, 4]


def test_param_scale_trades_activations_against_parameters(device):
    model = nn.Sequential(*[adder(7 - i, nn.Linear(i, i)) for i in range(1, 7)])
    assert balance_by_size(2, model, torch.rand(1), param_scale=0, device=device) == [2, 4]
    # CUDA rounds each of these tiny activations up to 512 bytes.
    expected = [4, 2] if device == "cuda" else [5, 1]
    assert balance_by_size(2, model, torch.rand(1), param_scale=100, device=device) == expected


@pytest.mark.parametrize("partitions", [0, 2])
def test_an_impossible_number_of_partitions_is_named(profile, partitions):
    with pytest.raises(ValueError, match="partitions"):
        profile(partitions, nn.Sequential(nn.ReLU()), torch.rand(1))
