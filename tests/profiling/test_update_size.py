"""What one operator of an optimizer's step needs, in multiples of the largest weight."""

import pytest
import torch

from tightfit.engine.compat.dispatch import without_modes, without_torch_function
from tightfit.engine.profiling.update_size import update_bytes


def weights():
    return [torch.ones(512, 64, requires_grad=True), torch.ones(8, 8, requires_grad=True)]


def multiple(optimizer, may_try_any=False):
    with without_modes(), without_torch_function(), torch.no_grad():  # as while the runtime is paused
        return update_bytes(optimizer, may_try_any) / (512 * 64 * 4)


class Stacking(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})
        self.steps = 0

    def step(self):
        self.steps += 1
        for weight in self.param_groups[0]["params"]:
            weight.data.sub_(torch.stack([weight.grad] * 9).sum(0) * torch.rand(()))


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        (torch.optim.SGD, {}, 2),
        (torch.optim.RMSprop, {"foreach": True}, 3),
        (torch.optim.AdamW, {"fused": True}, 0),
        (torch.optim.LBFGS, {}, 4),
    ],
)
def test_torchs_own_optimizers_are_sized(kind, options, expected):
    assert multiple(kind(weights(), **options)) == pytest.approx(expected, abs=0.01)


def test_another_optimizer_is_tried_only_if_allowed_and_then_on_a_copy():
    optimizer, draws = Stacking(given := weights()), torch.get_rng_state()
    assert multiple(optimizer) == 4
    assert multiple(optimizer, may_try_any=True) >= 10
    assert optimizer.steps == 0 and torch.equal(torch.get_rng_state(), draws)
    assert all(weight.grad is None and weight.eq(1).all() for weight in given)
