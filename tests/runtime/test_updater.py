"""The steps that a script takes with PyTorch's elementwise optimizers, in groups and in windows."""

from functools import partial

import pytest
import torch
from torch import optim

from tightfit.engine.memory.cpu import Cpu
from tightfit.engine.residency import trace
from tightfit.engine.runtime.grouped_updates import grouped_updates
from tightfit.engine.runtime.runtime import Runtime
from tightfit.engine.spec.options import MemoryOptions

PIECE, LIMIT = 2**17, 3 * 2**19
SIZES = (1, 7, 5000, 5000, 2**17 + 4099, 9)
OPTIMIZERS = [
    (optim.AdamW, {"amsgrad": True}),
    (optim.Adam, {"weight_decay": 0.1, "maximize": True}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (optim.SGD, {}),
    (optim.RMSprop, {"centered": True, "momentum": 0.5}),
    *((kind, {}) for kind in (optim.Adadelta, optim.Adagrad, optim.Adamax, optim.ASGD, optim.NAdam, optim.Rprop)),
    (optim.RAdam, {}),
]


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(trace, "PIECE", PIECE)


def train(kind, options, dtype=torch.float32, sizes=SIZES):
    torch.manual_seed(0)
    weights = [torch.randn(size).to(dtype).requires_grad_() for size in sizes]
    optimizer = kind(weights, lr=0.01, **options)
    for _ in range(3):
        for weight in weights:
            weight.grad = torch.randn(weight.shape).to(dtype)
        versions = [weight._version for weight in weights]
        optimizer.step()
        assert all(weight._version > version for weight, version in zip(weights, versions, strict=True))
    return weights, [weight.grad for weight in weights], list(optimizer.state.values())


def assert_exact_under_a_limit(*arguments):
    device = Cpu()
    runtime = Runtime(device, device.open_tier(MemoryOptions()))
    runtime.ledger.limit = LIMIT
    with runtime.on(), grouped_updates(runtime.interceptor, lambda: True):
        got = train(*arguments)
    peak = runtime.ledger.peak_bytes
    runtime.close(keep_tensors=True)
    torch.testing.assert_close(got, train(*arguments), rtol=0, atol=0)
    return peak


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_weights_gradients_and_state_are_those_of_a_plain_step(kind, options, foreach):
    assert_exact_under_a_limit(kind, options | {"foreach": foreach})


def test_a_step_keeps_to_a_limit_that_one_weights_tensors_pass():
    assert assert_exact_under_a_limit(optim.AdamW, {"foreach": True}) <= LIMIT


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_windows_round_in_16_bits_as_the_whole_does(dtype, threads, monkeypatch, request):
    monkeypatch.setattr(trace, "PIECE", 2**18)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    assert_exact_under_a_limit(optim.SGD, {"momentum": 0.9, "weight_decay": 0.3}, dtype, (2**19 + 189, 2**18 + 61))
