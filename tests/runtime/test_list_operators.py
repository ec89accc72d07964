"""Foreach operators and fused steps, on tensors of which only a few fit on the device."""

import pytest
import torch
from late_device import LateDevice

from tightfit.engine.memory.cpu import Cpu
from tightfit.engine.runtime.runtime import Runtime
from tightfit.engine.spec.options import MemoryOptions

SIZES = (1, 7, 5000, 30001, 30001, 2**20 + 4099, 30001, 9)
DEVICES = pytest.mark.parametrize("device", [Cpu, LateDevice])


def tensors(dtype=torch.float32, sizes=SIZES):
    return [torch.randn(size).to(dtype) for size in sizes]


def with_and_without_runtime(work, device, limit):
    torch.manual_seed(0)
    expected = work()
    backend = device()
    runtime = Runtime(backend, backend.open_tier(MemoryOptions()))
    runtime.ledger.limit = limit
    torch.manual_seed(0)
    with runtime.on():
        got = work()
    peak = runtime.ledger.peak_bytes
    runtime.close(keep_tensors=True)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    return peak


@DEVICES
@pytest.mark.parametrize(
    ("kind", "options", "dtype"),
    [
        (torch.optim.AdamW, {"amsgrad": True}, torch.float32),
        (torch.optim.Adam, {"lr": torch.tensor(0.1)}, torch.bfloat16),
        (torch.optim.SGD, {"momentum": 0.9}, torch.float32),
        (torch.optim.Adagrad, {}, torch.float32),
    ],
)
def test_a_fused_step_is_exact_in_pieces(device, kind, options, dtype):
    def work():
        weights = [tensor.requires_grad_() for tensor in tensors(dtype)]
        optimizer = kind(weights, fused=True, **options)
        for scale in (None, torch.tensor(4.0)):
            for weight, gradient in zip(weights, tensors(dtype), strict=True):
                weight.grad = gradient
            optimizer.grad_scale, optimizer.found_inf = scale, scale and torch.tensor(0.0)
            optimizer.step()
        return weights, [weight.grad for weight in weights], list(optimizer.state.values())

    with_and_without_runtime(work, device, limit=2**19)


@DEVICES
def test_foreach_operators_keep_to_a_limit_that_their_lists_pass(device):
    def work():
        first, second = tensors(sizes=[20001] * 24), tensors(sizes=[20001] * 24)
        torch._foreach_addcmul_(first, second, second, torch.arange(24.0))
        torch._foreach_mul_(second, [float(number) for number in range(24)])
        second[-1][-1] = torch.inf
        found = torch.zeros(1)
        torch._amp_foreach_non_finite_check_and_unscale_(second, found, torch.tensor([0.5]))
        return torch._foreach_add(first, second, alpha=3), torch._foreach_norm(first), found

    assert with_and_without_runtime(work, device, limit=2**19) <= 2**19


def test_an_extensions_undeclared_write_is_kept():
    def double(weight):
        weight.mul_(2)

    def work():
        weights = tensors(sizes=[20001] * 8)
        for weight in weights * 2:
            torch.ops.undeclared.double(weight)
        return weights

    library = torch.library.Library("undeclared", "DEF")
    library.define("double(Tensor weight) -> ()")
    library.impl("double", double, "CPU")
    with_and_without_runtime(work, LateDevice, limit=2**18)
